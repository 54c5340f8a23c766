//! What comes of the database being a server: sharing, restarts and lost answers.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use postern_store::{Holder, Store, StoreError};
use tempfile::TempDir;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::fixtures::{Place, open, postgres, template, version};

const SOCKET: &str = ".s.PGSQL.5432";

#[derive(Clone, Copy, PartialEq)]
enum Lost {
    Commit,
    Answer,
}

#[tokio::test]
async fn gateways_that_start_together_migrate_once_and_only_one_home_gets_the_database() {
    let place = Place::postgres();
    let (first, second, _) = tokio::join!(place.open(), place.open(), place.open());
    for _ in 0..2 {
        first.claim_for_home("one").await.unwrap();
        let refused = second.claim_for_home("two").await;
        assert!(matches!(refused, Err(StoreError::OtherHome)));
    }
}

#[tokio::test]
async fn a_restart_of_the_server_fails_no_later_query() {
    let mut server = postgres();
    let store = open(&server.url(), "a").await.unwrap();
    store.set_admin_key("admin").await.unwrap();
    server.stop().unwrap();
    let probed = Store::probe(&server.url()).await;
    assert!(matches!(probed, Err(StoreError::Unreachable(_))));
    server.up().unwrap();
    assert!(store.is_api_key(b"admin").await.unwrap());
}

#[tokio::test]
async fn a_commit_whose_connection_breaks_reports_what_became_of_it() {
    let (server, folder) = (postgres(), TempDir::new().unwrap());
    let listener = UnixListener::bind(folder.path().join(SOCKET)).unwrap();
    let (next_loss, socket) = (Arc::new(Mutex::new(None)), server.folder().join(SOCKET));
    let shared = next_loss.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, socket.clone(), shared.clone()));
        }
    });
    let [theirs, ours] = [server.folder(), folder.path()].map(|it| it.to_str().unwrap());
    let store = open(&server.url().replace(theirs, ours), "a").await;
    let store = store.unwrap();

    for (lost, is_stored) in [(Lost::Commit, false), (Lost::Answer, true)] {
        *next_loss.lock().unwrap() = Some(lost);
        let (root, template) = (version("root", None), template("1"));
        let added = store.add_version(&root, Holder::Template(&template)).await;
        assert!(next_loss.lock().unwrap().is_none());
        assert_eq!(added.is_ok(), is_stored);
        assert_eq!(store.versions().await.unwrap().len(), is_stored.into());
    }
}

async fn relay(
    mut client: UnixStream,
    server: PathBuf,
    next_loss: Arc<Mutex<Option<Lost>>>,
) -> io::Result<()> {
    let mut server = UnixStream::connect(server).await?;
    let ((mut asked, mut answer), (mut answered, mut ask)) = (client.split(), server.split());
    let mut buffer = [0; 4096];
    loop {
        let length = tokio::select! {
            read = asked.read(&mut buffer) => read?,
            read = answered.read_u8() => {
                answer.write_u8(read?).await?;
                continue;
            }
        };
        let message = &buffer[..length];
        let is_commit = message.ends_with(b"COMMIT\0");
        let lost = next_loss.lock().unwrap().take_if(|_| is_commit);
        if length == 0 || lost == Some(Lost::Commit) {
            return Ok(());
        }
        ask.write_all(message).await?;
        if lost == Some(Lost::Answer) {
            return answered.read_u8().await.map(drop);
        }
    }
}

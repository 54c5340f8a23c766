//! Serves one mount's connection. Its bytes are a guest's, and so hostile.

mod replies;
mod session;
mod wire;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use postern_common::names::{Qualified, SandboxId};
use postern_common::{Context, Error, Result, blocking};
use postern_protocol::volumes::{ACCEPTED, FORMAT, Hello, MAX_MESSAGE_BYTES, REFUSED};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::Volumes;
pub(crate) use replies::RecentReplies;
pub(crate) use session::Session;

const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
const LENGTH_BYTES: usize = size_of::<u32>();

/// A connection that has said which volume it wants. Its word decides nothing.
pub struct Greeted {
    stream: BufReader<TcpStream>,
    hello: Hello,
}

impl Greeted {
    pub async fn read(stream: TcpStream) -> io::Result<Greeted> {
        stream.set_nodelay(true)?;
        let mut stream = BufReader::new(stream);
        let message = tokio::time::timeout(HELLO_TIMEOUT, read_message(&mut stream)).await??;
        let hello: Hello = serde_json::from_slice(&message[LENGTH_BYTES..])?;
        if hello.format != FORMAT {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(Greeted { stream, hello })
    }

    pub fn volume(&self) -> &str {
        &self.hello.volume
    }

    pub async fn refuse(mut self) {
        let _ = self.stream.write_u8(REFUSED).await;
    }

    /// Until the connection ends. Fails only if the volume cannot be opened.
    pub async fn serve(
        self,
        volumes: Arc<Volumes>,
        name: Qualified,
        sandbox: SandboxId,
        is_read_only: bool,
    ) -> Result<()> {
        let Greeted { mut stream, hello } = self;
        let all = volumes.clone();
        let opening = blocking(move || {
            let files = volumes.open(&volumes.get(&name)?)?;
            Session::new(
                files,
                volumes.replies.clone(),
                sandbox,
                is_read_only,
                &hello,
            )
            .context("cannot open the volume")
        });
        match opening.await? {
            Ok(session) => drop(converse(stream, Arc::new(session), &all).await),
            Err(missing @ Error::NotFound(_)) => {
                let _ = stream.write_u8(REFUSED).await;
                return Err(missing);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// One request at a time, so that they take effect in their order.
async fn converse(
    mut stream: BufReader<TcpStream>,
    session: Arc<Session>,
    volumes: &Volumes,
) -> io::Result<()> {
    stream.write_u8(ACCEPTED).await?;
    loop {
        let request = read_message(&mut stream).await?;
        if let Some(wait) = volumes.pace(&session.sandbox, request.len()) {
            tokio::time::sleep(wait).await;
        }
        let turn = session.files.turns.clone().acquire_owned().await;
        let session = session.clone();
        let answering = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            session.answer(&request)
        });
        stream
            .write_all(&answering.await?.ok_or(ErrorKind::InvalidData)?)
            .await?;
    }
}

/// With its length.
async fn read_message(stream: &mut BufReader<TcpStream>) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await?;
    if !(LENGTH_BYTES..=MAX_MESSAGE_BYTES).contains(&(length as usize)) {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length as usize];
    message[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    stream.read_exact(&mut message[LENGTH_BYTES..]).await?;
    Ok(message)
}

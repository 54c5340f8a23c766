//! Running out of descriptors. A test binary of its own, since the limit is the whole process's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use postern_harness::{wait_until, within_deadline};
use postern_proxy::{Access, FrontDoor, FrontDoorConfig, Lease, Sandboxes, WakeError};
use prometheus::Registry;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;

struct NoSandboxes;

#[async_trait]
impl Sandboxes for NoSandboxes {
    fn access(&self, _: &str) -> Option<Access> {
        None
    }

    async fn lease(&self, _: &str) -> Result<Box<dyn Lease>, WakeError> {
        Err(WakeError::NotFound)
    }
}

fn accept_errors(registry: &Registry) -> u32 {
    let mut families = registry.gather().into_iter();
    let errors = families.find(|family| family.name() == "postern_proxy_accept_errors_total");
    errors.unwrap().get_metric()[0].get_counter().get_value() as u32
}

#[tokio::test]
async fn accepting_pauses_without_descriptors_and_then_goes_on() -> Result<()> {
    let config = FrontDoorConfig {
        domain: "localhost".into(),
        api: Arc::new(drop),
    };
    let registry = Registry::new();
    let door = FrontDoor::new(config, Arc::new(NoSandboxes), &registry);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(door.serve(listener, CancellationToken::new()));
    // Starting takes descriptors too.
    is_answered(TcpStream::connect(address).await?).await?;

    let socket = TcpSocket::new_v4()?;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard)?;
    let start = Instant::now();
    let client = socket.connect(address).await?;
    wait_until("several failures", || accept_errors(&registry) >= 3).await?;
    let least_time = Duration::from_millis(100) * (accept_errors(&registry) - 1);
    assert!(start.elapsed() >= least_time, "the accept loop spins");

    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    is_answered(client).await
}

async fn is_answered(mut client: TcpStream) -> Result<()> {
    let request = b"GET / HTTP/1.0\r\nHost: 80-gone.localhost\r\n\r\n";
    client.write_all(request).await?;
    let mut answer = String::new();
    within_deadline("the answer", client.read_to_string(&mut answer)).await??;
    assert!(answer.contains("was not found"), "{answer}");
    Ok(())
}

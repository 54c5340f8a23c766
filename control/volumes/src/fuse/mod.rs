//! Serves one mount's connection. Its bytes are a guest's, and so hostile.

mod replies;
mod session;
mod wire;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_common::names::{Qualified, SandboxId};
use postern_common::{Context, Error, RateLimiter, Result, blocking};
use postern_protocol::volumes::{ACCEPTED, FORMAT, Hello, MAX_MESSAGE_BYTES, REFUSED};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::Volumes;
pub(crate) use replies::RecentReplies;
pub(crate) use session::Session;

const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
const LENGTH_BYTES: usize = size_of::<u32>();
/// What a quiet mount may write at once.
const BURST: Duration = Duration::from_millis(100);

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
        let write_rate = volumes.write_rate;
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
            Ok(session) => drop(converse(stream, Arc::new(session), write_rate).await),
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
    write_rate: u64,
) -> io::Result<()> {
    stream.write_u8(ACCEPTED).await?;
    let mut writes = RateLimiter::by_cost(BURST, Instant::now());
    loop {
        if let Some(wait) = writes.wait(Duration::ZERO, Instant::now()) {
            tokio::time::sleep(wait).await;
        }
        let request = read_message(&mut stream).await?;
        writes.spend(
            Duration::from_secs(request.len() as u64).div_f64(write_rate.max(1) as f64),
            Instant::now(),
        );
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

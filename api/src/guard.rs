//! The local socket that gives `postern guard` a namespace. Only root can reach it, because it
//! lies in the gateway's home.
//!
//! The client sends one line, a [`CreateSandbox`]. The gateway sends one byte, which on success
//! carries the namespace's descriptor, and then one line, an [`Answer`]. The sandbox lasts until
//! the client closes its side; the gateway closes its own once the sandbox is gone.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use postern_sandboxes::Guarded;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};

use crate::error::parse_body;
use crate::wire::CreateSandbox;
use crate::{Api, ApiError, Caller, LARGEST_BODY, Reply};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub type Answer = Result<Grant, String>;

#[derive(Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    pub env: BTreeMap<String, String>,
    pub trusted_pem: String,
}

pub async fn serve(api: Arc<Api>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(attend(api.clone(), stream))),
            Err(error) => {
                tracing::warn!("cannot accept a guard: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn attend(api: Arc<Api>, mut stream: UnixStream) {
    let guarded = match admit(&api, &mut stream).await {
        Ok(guarded) => guarded,
        Err(error) => return drop(answer(&mut stream, &[], &Err(error.message)).await),
    };
    let grant = Grant {
        id: guarded.sandbox.id.clone(),
        env: guarded.env,
        trusted_pem: guarded.trusted_pem,
    };
    let granted = answer(&mut stream, &[guarded.namespace.as_raw_fd()], &Ok(grant)).await;
    drop(guarded.namespace);
    if granted.is_ok() {
        tokio::select! {
            _ = stream.read_u8() => {}
            () = guarded.sandbox.gone() => {}
        }
    }
    let _ = guarded.sandbox.kill().await;
}

async fn admit(api: &Api, stream: &mut UnixStream) -> Reply<Guarded> {
    let mut line = Vec::new();
    let mut reader = BufReader::new(stream.take(LARGEST_BODY as u64));
    let read = tokio::time::timeout(REQUEST_TIMEOUT, reader.read_until(b'\n', &mut line)).await;
    if !matches!(read, Ok(Ok(_))) || line.last() != Some(&b'\n') {
        return Err(ApiError::invalid("the request is cut short or too large"));
    }
    let request: CreateSandbox = parse_body(&line)?;
    let new = api
        .new_sandbox(&Caller::admin(), &request, api.plain_settings())
        .await?;
    Ok(api.sandboxes.guard(new).await?)
}

async fn answer(stream: &mut UnixStream, descriptors: &[RawFd], answer: &Answer) -> io::Result<()> {
    let socket = stream.as_raw_fd();
    let send = || {
        let rights = [ControlMessage::ScmRights(descriptors)];
        let byte = [IoSlice::new(&[0])];
        Ok(sendmsg::<()>(
            socket,
            &byte,
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?)
    };
    stream.async_io(Interest::WRITABLE, send).await?;
    let mut line = serde_json::to_vec(answer)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

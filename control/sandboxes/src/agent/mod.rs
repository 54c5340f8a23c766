//! The calls that the gateway itself makes to a guest's agent. Its replies are a guest's, so they
//! are bounded.

mod events;
mod init_request;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST};
use http::request;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use postern_netpolicy::Network;
use postern_proxy::AGENT_PORT;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::{Context, Error, Result};
pub use events::{Event, Events, Failure, envelope};
pub(crate) use init_request::InitRequest;

/// A booting guest drops packets, and TCP would wait ever longer between its own retries.
const CONNECT_ATTEMPT: Duration = Duration::from_millis(500);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(20);
const MAX_REFUSAL: usize = 1024;
const REFUSED: &str = "the guest's agent refused: ";
const STEP: &str = "cannot reach the guest's agent";

pub type Upload = BoxBody<Bytes, io::Error>;

/// A program for the agent to run. What is left out comes from the guest's defaults.
#[derive(Clone, Default)]
pub struct Command {
    pub words: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

pub fn upload_bytes(bytes: impl Into<Bytes>) -> Upload {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed()
}

/// Streams a file from where it stands.
pub fn upload_file(file: std::fs::File) -> Upload {
    let pieces =
        futures_util::stream::try_unfold(tokio::fs::File::from_std(file), async |mut file| {
            let mut piece = Vec::with_capacity(256 << 10);
            let length = file.read_buf(&mut piece).await?;
            Ok((length > 0).then(|| (Frame::data(piece.into()), file)))
        });
    BodyExt::boxed(StreamBody::new(pieces))
}

/// Has the guest write what it has cached to its disk.
pub(crate) async fn settle(network: &Network, end_processes: bool) -> Result<()> {
    let asked = json!({ "endProcesses": end_processes });
    post_json(network, "/settle", &asked).await.map(drop)
}

/// The command runs on if the events are dropped.
pub(crate) async fn start(network: &Network, command: &Command) -> Result<Events> {
    let (program, arguments) = command
        .words
        .split_first()
        .ok_or(Error::Invalid("the command is empty".into()))?;
    let process =
        json!({"cmd": program, "args": arguments, "envs": command.env, "cwd": command.workdir});
    let mut request = http::Request::post("/process.Process/Start")
        .header(CONTENT_TYPE, "application/connect+json");
    if let Some(user) = &command.user {
        request = request.header(
            AUTHORIZATION,
            format!("Basic {}", STANDARD.encode(format!("{user}:"))),
        );
    }
    let message = envelope(&json!({"process": process, "stdin": false}));
    send(connect(network).await, request, upload_bytes(message))
        .await
        .map(Events::new)
}

pub(crate) async fn post_json(network: &Network, path: &str, message: &Value) -> Result<Incoming> {
    send(
        connect(network).await,
        http::Request::post(path),
        upload_bytes(message.to_string()),
    )
    .await
}

pub(crate) async fn send(
    stream: TcpStream,
    request: request::Builder,
    body: Upload,
) -> Result<Incoming> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.context(STEP)?;
    // It ends with the reply's body, and its errors reach that.
    tokio::spawn(connection);
    let request = request
        .header(HOST, "guest")
        .header(CONNECTION, "close")
        .body(body);
    let response = sender
        .send_request(request.context(STEP)?)
        .await
        .context(STEP)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response.into_body());
    }
    let body = Limited::new(response.into_body(), MAX_REFUSAL)
        .collect()
        .await;
    let failure = body
        .ok()
        .and_then(|body| serde_json::from_slice::<Failure>(&body.to_bytes()).ok());
    let message = failure.map_or(status.to_string(), |failure| {
        failure.message.escape_debug().to_string()
    });
    Err(Error::Failed(format!("{REFUSED}{message}")))
}

/// Tries until the agent listens; the caller bounds the wait.
pub(crate) async fn connect(network: &Network) -> TcpStream {
    loop {
        if let Ok(Ok(stream)) = timeout(CONNECT_ATTEMPT, network.connect(AGENT_PORT)).await {
            return stream;
        }
        sleep(BETWEEN_ATTEMPTS).await;
    }
}

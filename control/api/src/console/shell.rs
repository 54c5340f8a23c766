//! A login shell on a terminal in a guest, driven through its agent.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{Request, header};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use postern_proxy::{AGENT_PORT, Lease};
use postern_sandboxes::{Context, Error, Event, Events, Failure, Result, envelope};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

/// Bash where the image has it, since many give their users a bare `sh`.
const LAUNCHER: &str = "command -v bash >/dev/null && exec bash -il; exec sh -il";
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 4096;
const MAX_REASON: usize = 300;
const UNREACHABLE: &str = "cannot reach the guest's agent";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Size {
    pub cols: u16,
    pub rows: u16,
}

pub(super) enum Output {
    Bytes(Bytes),
    Exit(i32),
}

/// What a shell writes.
pub(super) struct Screen(Events);

/// A connection for calls about one shell, which are answered in turn.
pub(super) struct Remote {
    agent: Agent,
    pid: u32,
}

struct Agent(SendRequest<Body>);

/// Returns the shell's process id.
pub(super) async fn start(lease: &dyn Lease, size: Size) -> Result<(u32, Screen)> {
    let process = json!({"cmd": "/bin/sh", "args": ["-c", LAUNCHER]});
    // With `hangUp` the agent ends it where we cannot: after a freeze, and in a fork.
    let message = envelope(&json!({"process": process, "pty": {"size": size}, "hangUp": true}));
    let mut agent = Agent::connect(lease).await?;
    let mut events = Events::new(
        agent
            .send("Start", "application/connect+json", message)
            .await?,
    );
    match events.next().await? {
        Event::Start { pid } => Ok((pid, Screen(events))),
        Event::Failed(failure) => Err(refusal(&failure.message)),
        _ => Err(refusal("it named no process")),
    }
}

/// Hangs up as a closing terminal does, and kills a shell that ignores that.
pub(super) async fn end(lease: &dyn Lease, pid: u32, mut screen: Screen) {
    for signal in ["SIGNAL_SIGHUP", "SIGNAL_SIGKILL"] {
        let ending = async {
            let mut remote = Remote::connect(lease, pid).await?;
            remote.call("SendSignal", json!({"signal": signal})).await?;
            while let Output::Bytes(_) = screen.next().await? {}
            Ok::<_, Error>(())
        };
        if timeout(HANG_UP_TIMEOUT, ending).await.is_ok() {
            return;
        }
    }
}

impl Screen {
    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Output> {
        loop {
            match self.0.next().await? {
                Event::Data {
                    stdout: Some(data), ..
                } => {
                    let bytes = STANDARD
                        .decode(data)
                        .context("the guest sent malformed output")?;
                    return Ok(Output::Bytes(bytes.into()));
                }
                Event::End { exit_code } => return Ok(Output::Exit(exit_code)),
                Event::Failed(failure) => return Err(refusal(&failure.message)),
                _ => tokio::task::yield_now().await,
            }
        }
    }
}

impl Remote {
    pub async fn connect(lease: &dyn Lease, pid: u32) -> Result<Remote> {
        let agent = Agent::connect(lease).await?;
        Ok(Remote { agent, pid })
    }

    /// Returns once the terminal has taken it all.
    pub async fn type_in(&mut self, input: &[u8]) -> Result<()> {
        let input = json!({"input": {"pty": STANDARD.encode(input)}});
        self.call("SendInput", input).await
    }

    pub async fn resize(&mut self, size: Size) -> Result<()> {
        self.call("Update", json!({"pty": {"size": size}})).await
    }

    async fn call(&mut self, method: &str, mut message: Value) -> Result<()> {
        message["process"] = json!({"pid": self.pid});
        let answer = self
            .agent
            .send(method, "application/json", message.to_string().into());
        read(answer.await?).await;
        Ok(())
    }
}

impl Agent {
    async fn connect(lease: &dyn Lease) -> Result<Agent> {
        let stream = lease.connect(AGENT_PORT).await.context(UNREACHABLE)?;
        stream.set_nodelay(true).context(UNREACHABLE)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await.context(UNREACHABLE)?;
        // It ends with the sender and the last reply's body, and its errors reach those.
        tokio::spawn(connection);
        Ok(Agent(sender))
    }

    async fn send(&mut self, method: &str, content_type: &str, body: Vec<u8>) -> Result<Incoming> {
        let request = Request::post(format!("/process.Process/{method}"))
            .header(header::HOST, "guest")
            .header(header::CONTENT_TYPE, content_type)
            .body(Body::from(body))
            .context(UNREACHABLE)?;
        self.0.ready().await.context(UNREACHABLE)?;
        let response = self.0.send_request(request).await.context(UNREACHABLE)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let failure = serde_json::from_slice::<Failure>(&read(response.into_body()).await);
        Err(refusal(
            &failure.map_or(status.to_string(), |failure| failure.message),
        ))
    }
}

/// Empty if it is cut off or too long.
async fn read(answer: Incoming) -> Bytes {
    let collected = Limited::new(answer, MAX_ANSWER).collect().await;
    collected.map(|body| body.to_bytes()).unwrap_or_default()
}

fn refusal(reason: &str) -> Error {
    let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
    Error::Failed(format!("the guest's agent refused: {reason}"))
}

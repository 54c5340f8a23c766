//! Asks a guest's agent about its jobs. The guest may be hostile, so every answer is bounded in size,
//! and all but a followed output in time.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode, header, request};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use postern_proxy::{AGENT_PORT, Lease};
use postern_sandboxes::{Events, Failure, Sandbox, envelope};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::shapes::{Event, Job, NewJob, OutputOptions, one_line};
use crate::{ApiError, Reply};

/// Generous, because a loaded host may emulate the guest's CPU.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LIST_BYTES: usize = 4 << 20;
/// Of one job, one event or one refusal.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MALFORMED: &str = "the guest's agent sent a malformed or oversized answer";

/// Keeps the sandbox awake.
pub(super) struct Agent {
    lease: Box<dyn Lease>,
    /// As the remedies name it.
    sandbox: String,
}

impl Agent {
    pub async fn of(sandbox: &Sandbox) -> Reply<Agent> {
        if sandbox.worker().is_none() {
            let message = "a guarded command has no VM, so it has no jobs";
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        Ok(Agent {
            lease: sandbox.lease().await?,
            sandbox: sandbox.id.clone(),
        })
    }

    pub fn ended(&self) -> CancellationToken {
        self.lease.ended()
    }

    pub async fn list(&self) -> Reply<Vec<Job>> {
        self.ask(Request::get("/jobs"), MAX_LIST_BYTES).await
    }

    pub async fn describe(&self, job: u32) -> Reply<Job> {
        let request = Request::get(format!("/jobs/{job}"));
        self.ask(request, MAX_MESSAGE_BYTES).await
    }

    pub async fn stop(&self, job: u32) -> Reply<Job> {
        let request = Request::post(format!("/jobs/{job}/stop"));
        self.ask(request, MAX_MESSAGE_BYTES).await
    }

    pub async fn output(&self, job: u32, options: OutputOptions) -> Reply<Output> {
        let request = Request::post(format!("/jobs/{job}/output"));
        let read = json!({"offset": options.offset, "follow": options.follow.unwrap_or(true)});
        let body = self.bounded(self.send(request, read.to_string().into()));
        Ok(Output {
            body: body.await?,
            buffer: Vec::new(),
            searched: 0,
        })
    }

    pub async fn start(&self, asked: NewJob) -> Reply<Job> {
        let empty = || ApiError::invalid("command must name a program");
        let (program, arguments) = asked.command.split_first().ok_or_else(empty)?;
        // An agent without jobs would run the command all the same, and keep nothing.
        self.list().await?;

        let mut request = Request::post("/process.Process/Start")
            .header(header::CONTENT_TYPE, "application/connect+json");
        if let Some(user) = &asked.user {
            let basic = STANDARD.encode(format!("{user}:"));
            request = request.header(header::AUTHORIZATION, format!("Basic {basic}"));
        }
        if let Some(seconds) = asked.timeout {
            request = request.header("connect-timeout-ms", u64::from(seconds.get()) * 1000);
        }
        let process =
            json!({"cmd": program, "args": arguments, "envs": asked.env, "cwd": asked.cwd});
        let message = envelope(&json!({"process": process, "stdin": false, "job": true}));
        let starting = async {
            let mut events = Events::new(self.send(request, message.into()).await?);
            match events.next().await {
                Ok(postern_sandboxes::Event::Start { pid }) => Ok(pid),
                Ok(postern_sandboxes::Event::Failed(failure)) => Err(not_started(&failure)),
                _ => Err(bad_gateway(MALFORMED)),
            }
        };
        self.describe(self.bounded(starting).await?).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: request::Builder, limit: usize) -> Reply<T> {
        let asking = async {
            let answer = read_json(self.send(request, Body::empty()).await?, limit).await;
            answer.ok_or_else(|| bad_gateway(MALFORMED))
        };
        self.bounded(asking).await
    }

    async fn bounded<T>(&self, call: impl Future<Output = Reply<T>>) -> Reply<T> {
        let (ended, call) = (self.ended(), timeout(ANSWER_TIMEOUT, call));
        match ended.run_until_cancelled(call).await {
            Some(Ok(answer)) => answer,
            Some(Err(_)) => Err(bad_gateway("the guest's agent does not answer")),
            None => Err(bad_gateway("the sandbox was frozen or killed")),
        }
    }

    async fn send(&self, request: request::Builder, body: Body) -> Reply<Incoming> {
        let exchange = async {
            let stream = self.lease.connect_from_outside(AGENT_PORT).await.ok()?;
            let (mut sender, connection) = http1::Builder::new()
                .max_buf_size(MAX_MESSAGE_BYTES)
                .handshake(TokioIo::new(stream))
                .await
                .ok()?;
            // It ends with the reply's body, and its errors reach that.
            tokio::spawn(connection);
            let request = request.header(header::HOST, "guest").body(body).ok()?;
            sender.send_request(request).await.ok()
        };
        let unreachable = || bad_gateway("cannot reach the guest's agent");
        let response = exchange.await.ok_or_else(unreachable)?;
        let (status, sandbox) = (response.status(), &self.sandbox);
        match status {
            StatusCode::OK => Ok(response.into_body()),
            StatusCode::NOT_FOUND => Err(ApiError::new(
                status,
                format!("there is no such job; `postern jobs {sandbox}` lists those that are kept"),
            )),
            StatusCode::NOT_IMPLEMENTED => Err(ApiError::new(
                StatusCode::CONFLICT,
                format!(
                    "the sandbox still runs the agent of an earlier release, which keeps no jobs; \
                     `postern reset {sandbox}` brings jobs: it boots the sandbox afresh, which \
                     keeps its files and ends its processes"
                ),
            )),
            _ => {
                let failure = read_json::<Failure>(response.into_body(), MAX_MESSAGE_BYTES).await;
                let reason = failure.map_or(status.to_string(), |it| one_line(&it.message));
                Err(bad_gateway(&format!("the guest's agent refused: {reason}")))
            }
        }
    }
}

/// A job's events, one a line.
pub(super) struct Output {
    body: Incoming,
    buffer: Vec<u8>,
    /// So that a line which arrives byte by byte is searched only once.
    searched: usize,
}

impl Output {
    /// Cancel-safe: a line stays in the buffer until it is whole.
    pub async fn next(&mut self) -> Result<Event, &'static str> {
        loop {
            let fresh = &self.buffer[self.searched..];
            if let Some(at) = fresh.iter().position(|byte| *byte == b'\n') {
                let end = std::mem::take(&mut self.searched) + at;
                let line = self.buffer.drain(..=end);
                return serde_json::from_slice(line.as_slice()).map_err(|_| MALFORMED);
            }
            self.searched = self.buffer.len();
            if self.searched > MAX_MESSAGE_BYTES {
                return Err(MALFORMED);
            }
            let Some(Ok(frame)) = self.body.frame().await else {
                return Err("the guest's agent broke off the output");
            };
            let data = frame.into_data().unwrap_or_default();
            self.buffer.extend_from_slice(&data);
        }
    }
}

async fn read_json<T: DeserializeOwned>(body: Incoming, limit: usize) -> Option<T> {
    let body = Limited::new(body, limit).collect().await.ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}

fn not_started(failure: &Failure) -> ApiError {
    let status = match failure.code.as_str() {
        "resource_exhausted" => StatusCode::TOO_MANY_REQUESTS,
        "internal" => StatusCode::BAD_GATEWAY,
        _ => StatusCode::BAD_REQUEST,
    };
    ApiError::new(status, one_line(&failure.message))
}

fn bad_gateway(message: &str) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}

//! Calls to an agent. Its answers are a guest's, so each is bounded in size; callers bound the time.

mod error;
mod streams;
mod transport;

use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Response, request};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use postern_archive::Mount;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::connect::{MESSAGE, STREAMING, UNARY, envelope};
use crate::files::{LENGTH_HEADER, Received, SendTree, TAR, UNPACK_HEADER, Unpack};
use crate::machine::{ClockCorrection, ClockReading, Flush, Init, Listener, Metrics};
use crate::process::{
    Event, Input, Pty, ReadOutput, Select, SendInput, SendSignal, Size, Start, Update,
};
use crate::volumes::VolumeMount;
pub use error::{Error, Result};
pub use streams::{Events, Lines};
pub use transport::{Body, Connection, Transport, body_of, body_of_file, body_of_writer, tunnel};

/// Of a refusal, or of one job or line.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MAX_REPORT_BYTES: usize = 256 << 10;
const MAX_LIST_BYTES: usize = 4 << 20;
const MAX_LISTENERS: usize = 256;
const MAX_PROCESS_NAME: usize = 64;

/// Makes one call at a time.
pub struct Client {
    transport: Box<dyn Transport>,
    user: Option<String>,
}

impl Client {
    pub fn new(transport: impl Transport + 'static) -> Client {
        Client {
            transport: Box::new(transport),
            user: None,
        }
    }

    /// Acts as this user of the guest, in place of the template's.
    pub fn as_user(self, user: Option<&str>) -> Client {
        let user = user.map(str::to_owned);
        Client { user, ..self }
    }

    pub async fn init(&mut self, init: &Init) -> Result<()> {
        self.call("/init", init).await
    }

    pub async fn flush(&mut self, end_processes: bool) -> Result<()> {
        self.call("/settle", &Flush { end_processes }).await
    }

    /// An agent from before volumes refuses this, and ignores those of an [`Init`].
    pub async fn volumes(&mut self) -> Result<Vec<VolumeMount>> {
        self.get("/volumes", MAX_REPORT_BYTES).await
    }

    pub async fn clock(&mut self) -> Result<ClockReading> {
        self.get("/clock", MAX_MESSAGE_BYTES).await
    }

    pub async fn correct_clock(&mut self, add_micros: i64) -> Result<()> {
        self.call("/clock", &ClockCorrection { add_micros }).await
    }

    pub async fn metrics(&mut self) -> Result<Metrics> {
        self.get("/metrics", MAX_REPORT_BYTES).await
    }

    pub async fn ports(&mut self) -> Result<Vec<Listener>> {
        let mut listeners: Vec<Listener> = self.get("/ports", MAX_REPORT_BYTES).await?;
        listeners.truncate(MAX_LISTENERS);
        for name in listeners.iter_mut().filter_map(|it| it.process.as_mut()) {
            name.truncate(name.floor_char_boundary(MAX_PROCESS_NAME));
        }
        Ok(listeners)
    }

    /// Returns the process id. The command runs on if the events are dropped, unless it hangs up.
    pub async fn start(
        &mut self,
        start: &Start,
        timeout: Option<Duration>,
    ) -> Result<(u32, Events)> {
        let mut request = Request::post("/process.Process/Start")
            .header(CONTENT_TYPE, STREAMING)
            .header("keepalive-ping-interval", "30");
        if let Some(timeout) = timeout {
            request = request.header("connect-timeout-ms", timeout.as_millis().max(1).to_string());
        }
        let message = body_of(envelope(MESSAGE, &json!(start).to_string()));
        let mut events = Events::new(self.send(request, message).await?.into_body());
        match events.next().await? {
            Event::Start { pid } => Ok((pid, events)),
            _ => Err(Error::Malformed),
        }
    }

    /// Returns once the command has taken it all.
    pub async fn send_input(&mut self, pid: u32, input: Input) -> Result<()> {
        let process = pid.into();
        self.call("/process.Process/SendInput", &SendInput { process, input })
            .await
    }

    pub async fn close_stdin(&mut self, pid: u32) -> Result<()> {
        let process = pid.into();
        self.call("/process.Process/CloseStdin", &Select { process })
            .await
    }

    pub async fn resize(&mut self, pid: u32, size: Size) -> Result<()> {
        let update = Update {
            process: pid.into(),
            pty: Some(Pty { size }),
        };
        self.call("/process.Process/Update", &update).await
    }

    /// `name` is as `SIGTERM`.
    pub async fn signal(&mut self, pid: u32, name: &str) -> Result<()> {
        let message = SendSignal {
            process: pid.into(),
            signal: format!("SIGNAL_{name}").into(),
        };
        self.call("/process.Process/SendSignal", &message).await
    }

    /// `Job` is the caller's own view, which decides what of a guest's text it keeps.
    pub async fn jobs<Job: DeserializeOwned>(&mut self) -> Result<Vec<Job>> {
        self.get("/jobs", MAX_LIST_BYTES).await
    }

    pub async fn job<Job: DeserializeOwned>(&mut self, id: u32) -> Result<Job> {
        self.get(&format!("/jobs/{id}"), MAX_MESSAGE_BYTES).await
    }

    pub async fn stop_job<Job: DeserializeOwned>(&mut self, id: u32) -> Result<Job> {
        let answer = self.post(&format!("/jobs/{id}/stop"), &json!({})).await?;
        read_json(answer, MAX_MESSAGE_BYTES).await
    }

    pub async fn job_output(&mut self, id: u32, read: &ReadOutput) -> Result<Lines> {
        let answer = self.post(&format!("/jobs/{id}/output"), read).await?;
        Ok(Lines::new(answer.into_body(), MAX_MESSAGE_BYTES))
    }

    pub async fn unpack(&mut self, unpack: &Unpack, stream: Body) -> Result<()> {
        let header = json!(unpack).to_string().into_bytes();
        let request = Request::post("/unpack").header(UNPACK_HEADER, header);
        self.send(request, stream).await.map(drop)
    }

    /// A tar stream of what these patterns match.
    pub async fn pack(&mut self, patterns: &[String]) -> Result<Body> {
        Ok(self.post("/pack", &patterns).await?.into_body())
    }

    /// Their sources must have been unpacked.
    pub async fn mount(&mut self, mounts: &[Mount]) -> Result<()> {
        self.call("/mount", &mounts).await
    }

    /// Also removes their sources, and the mount points that were made for them.
    pub async fn unmount(&mut self) -> Result<()> {
        self.call("/unmount", &json!({})).await
    }

    /// A tar stream, and its rough length if that is to be measured.
    pub async fn read_tree(&mut self, tree: &SendTree) -> Result<(Body, Option<u64>)> {
        let answer = self.post("/filesystem.Filesystem/SendTree", tree).await?;
        let length = answer.headers().get(LENGTH_HEADER);
        let length = length.and_then(|length| length.to_str().ok()?.parse().ok());
        Ok((answer.into_body(), length))
    }

    /// `name` is the source's, for a `path` that is a folder. Returns what was left out.
    pub async fn write_tree(
        &mut self,
        stream: Body,
        path: &str,
        name: &str,
    ) -> Result<Vec<PathBuf>> {
        let [path, name] = [path, name].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
        let target = format!("/filesystem.Filesystem/ReceiveTree?path={path}&name={name}");
        let request = Request::post(target).header(CONTENT_TYPE, TAR);
        let answer = self.send(request, stream).await?;
        let received: Received = read_json(answer, MAX_LIST_BYTES).await?;
        Ok(received.left_out)
    }

    async fn get<T: DeserializeOwned>(&mut self, path: &str, limit: usize) -> Result<T> {
        read_json(self.send(Request::get(path), body_of("")).await?, limit).await
    }

    /// For a call whose answer says nothing. That is read, so that the connection serves the next.
    async fn call(&mut self, path: &str, message: &(impl Serialize + Sync)) -> Result<()> {
        let answer = self.post(path, message).await?.into_body();
        let _ = Limited::new(answer, MAX_MESSAGE_BYTES).collect().await;
        Ok(())
    }

    async fn post(
        &mut self,
        path: &str,
        message: &(impl Serialize + Sync),
    ) -> Result<Response<Body>> {
        let request = Request::post(path).header(CONTENT_TYPE, UNARY);
        self.send(request, body_of(json!(message).to_string()))
            .await
    }

    async fn send(&mut self, mut request: request::Builder, body: Body) -> Result<Response<Body>> {
        #[derive(Deserialize)]
        struct Refusal {
            message: String,
        }
        if let Some(user) = &self.user {
            let basic = STANDARD.encode(format!("{user}:"));
            request = request.header(AUTHORIZATION, format!("Basic {basic}"));
        }
        let request = request.body(body).map_err(Error::unreachable)?;
        let answer = self.transport.send(request).await?;
        let status = answer.status();
        if status.is_success() {
            return Ok(answer);
        }
        let refusal = read_json::<Refusal>(answer, MAX_MESSAGE_BYTES).await;
        let message = refusal.map_or(status.to_string(), |it| it.message);
        Err(Error::Refused { status, message })
    }
}

async fn read_json<T: DeserializeOwned>(answer: Response<Body>, limit: usize) -> Result<T> {
    let whole = Limited::new(answer.into_body(), limit).collect().await;
    let whole = match whole {
        Ok(whole) => whole.to_bytes(),
        Err(cause) if cause.is::<LengthLimitError>() => return Err(Error::Malformed),
        Err(cause) => return Err(Error::Unreachable(cause)),
    };
    serde_json::from_slice(&whole).map_err(|_| Error::Malformed)
}

//! The guest's process service, reached through the front door. Its replies are a guest's, so
//! they are bounded.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BytesMut};
use http::{Request, header, request};
use hyper::body::Incoming;
use postern_api::wire;
use postern_proxy::AGENT_PORT;
use serde::Deserialize;
use serde_json::Value;

use crate::cli::client::{Client, next_chunk};

const FRAME_HEAD: usize = 5;
const LARGEST_FRAME: usize = 4 * 1024 * 1024;
const END_OF_STREAM: u8 = 0x02;

pub struct Agent<'a> {
    pub client: &'a Client,
    pub sandbox: &'a wire::Sandbox,
}

pub struct Events {
    body: Incoming,
    buffer: BytesMut,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Event {
    Start {
        pid: u32,
    },
    Data {
        stdout: Option<String>,
        stderr: Option<String>,
    },
    Keepalive {},
    End {
        #[serde(default)]
        exit_code: i32,
    },
    /// The stream's last frame, when it holds an error.
    #[serde(skip)]
    Failed(Failure),
}

#[derive(Deserialize)]
pub struct Failure {
    pub code: String,
    #[serde(default)]
    pub message: String,
}

#[derive(Deserialize)]
struct Frame {
    event: Option<Event>,
    error: Option<Failure>,
}

impl Agent<'_> {
    pub async fn start(&self, message: &Value, headers: &[(&str, String)]) -> Result<Events> {
        let message = message.to_string();
        let length = u32::try_from(message.len())?.to_be_bytes();
        let body = [&[0], &length[..], message.as_bytes()].concat();
        let mut request = self.request("Start", "application/connect+json");
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        Ok(Events {
            body: self.client.send(request, body.into()).await?.into_body(),
            buffer: BytesMut::new(),
        })
    }

    pub async fn call(&self, method: &str, message: Value) -> Result<()> {
        let request = self.request(method, "application/json");
        self.client
            .send(request, message.to_string().into())
            .await
            .map(drop)
    }

    fn request(&self, method: &str, content_type: &str) -> request::Builder {
        let token = self.sandbox.envd_access_token.as_deref();
        Request::post(format!("/process.Process/{method}"))
            .header(header::CONTENT_TYPE, content_type)
            .header("connect-protocol-version", "1")
            .header("e2b-sandbox-id", &self.sandbox.id)
            .header("e2b-sandbox-port", AGENT_PORT)
            .header("x-access-token", token.unwrap_or_default())
    }
}

impl Events {
    /// Cancel-safe: a frame stays in the buffer until it is whole.
    pub async fn next(&mut self) -> Result<Event> {
        const CUT_OFF: &str = "the command's output was cut off: the sandbox was frozen or \
                               killed, or the gateway stopped";
        loop {
            if let Some(event) = self.take_frame()? {
                return Ok(event);
            }
            let chunk = next_chunk(&mut self.body).await.ok().flatten();
            self.buffer.extend_from_slice(&chunk.context(CUT_OFF)?);
        }
    }

    fn take_frame(&mut self) -> Result<Option<Event>> {
        let Some(&[flags, length @ ..]) = self.buffer.first_chunk::<FRAME_HEAD>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        ensure!(
            length <= LARGEST_FRAME,
            "the guest sent an oversized message"
        );
        let Some(json) = self.buffer.get(FRAME_HEAD..FRAME_HEAD + length) else {
            return Ok(None);
        };
        let frame: Frame =
            serde_json::from_slice(json).context("the guest sent a malformed message")?;
        self.buffer.advance(FRAME_HEAD + length);
        match (flags & END_OF_STREAM != 0, frame) {
            (
                true,
                Frame {
                    error: Some(error), ..
                },
            ) => Ok(Some(Event::Failed(error))),
            (
                false,
                Frame {
                    event: Some(event), ..
                },
            ) => Ok(Some(event)),
            _ => bail!("the guest ended the stream without an exit code"),
        }
    }
}

//! The stream in which a guest reports on a command.

use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::Deserialize;

use crate::{Context, Error, Result};

const FRAME_HEAD: usize = 5;
const MAX_FRAME: usize = 4 * 1024 * 1024;
const END_OF_STREAM: u8 = 0x02;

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
        #[serde(alias = "pty")]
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

/// A request's one message, as the Connect protocol frames it.
pub fn envelope(message: &serde_json::Value) -> Vec<u8> {
    let message = message.to_string();
    [
        &[0],
        &(message.len() as u32).to_be_bytes()[..],
        message.as_bytes(),
    ]
    .concat()
}

impl Events {
    pub fn new(body: Incoming) -> Events {
        let buffer = BytesMut::new();
        Events { body, buffer }
    }

    /// Cancel-safe: a frame stays in the buffer until it is whole.
    pub async fn next(&mut self) -> Result<Event> {
        const CUT_OFF: &str = "the command's output was cut off: the sandbox was frozen or \
                               killed, or the gateway stopped";
        loop {
            if let Some(event) = self.take_frame()? {
                return Ok(event);
            }
            let Some(Ok(frame)) = self.body.frame().await else {
                return Err(Error::Failed(CUT_OFF.into()));
            };
            self.buffer
                .extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }

    fn take_frame(&mut self) -> Result<Option<Event>> {
        let Some(&[flags, length @ ..]) = self.buffer.first_chunk::<FRAME_HEAD>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_FRAME {
            return Err(Error::Failed("the guest sent an oversized message".into()));
        }
        let Some(json) = self.buffer.get(FRAME_HEAD..FRAME_HEAD + length) else {
            return Ok(None);
        };
        let frame: Frame =
            serde_json::from_slice(json).context("the guest sent a malformed message")?;
        self.buffer.advance(FRAME_HEAD + length);
        let event = match flags & END_OF_STREAM {
            0 => frame.event,
            _ => frame.error.map(Event::Failed),
        };
        let ended = || Error::Failed("the guest ended the stream without an exit code".into());
        event.map(Some).ok_or_else(ended)
    }
}

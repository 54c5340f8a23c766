//! The interpreter's answer: one event a line, from a guest that may send anything.

use anyhow::{Context, Result, bail};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::cli::client::next_chunk;

const MAX_EVENT: usize = 64 << 20;
const CUT_OFF: &str = "the output broke off; the sandbox may have been frozen or killed";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result(Map<String, Value>),
    Error(Failure),
    NumberOfExecutions {
        execution_count: u64,
    },
    EndOfExecution,
    #[serde(other)]
    Other,
}

#[derive(Deserialize, Serialize)]
pub struct Failure {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

pub struct Events {
    body: Incoming,
    buffer: Vec<u8>,
    /// How much of the buffer is known to hold no newline.
    searched: usize,
}

impl Events {
    pub fn new(body: Incoming) -> Events {
        Events {
            body,
            buffer: Vec::new(),
            searched: 0,
        }
    }

    /// With its size on the wire. `None` once the code has ended.
    pub async fn next(&mut self) -> Result<Option<(Event, usize)>> {
        loop {
            if let Some(at) = self.buffer[self.searched..]
                .iter()
                .position(|byte| *byte == b'\n')
            {
                let size = std::mem::take(&mut self.searched) + at + 1;
                let event = serde_json::from_slice(&self.buffer[..size]);
                self.buffer.drain(..size);
                return match event.context("the interpreter's answer is malformed")? {
                    Event::EndOfExecution => Ok(None),
                    event => Ok(Some((event, size))),
                };
            }
            self.searched = self.buffer.len();
            if self.searched > MAX_EVENT {
                bail!("the interpreter sent a result over 64 MiB");
            }
            let chunk = next_chunk(&mut self.body).await.context(CUT_OFF)?;
            self.buffer.extend_from_slice(&chunk.context(CUT_OFF)?);
        }
    }
}

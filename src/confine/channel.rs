//! What passes between the caller and the confining processes, as lines of JSON.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The network is ready.
    Start {
        env: BTreeMap<String, String>,
        trusted_pem: String,
    },
    /// A signal for the command alone.
    ToCommand(i32),
    /// A signal for its process group, as a terminal sends it.
    ToJob(i32),
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The keeper is in the command's network namespace.
    Ready,
    Failed(String),
    Notice(String),
    Stopped,
    Exited(u8),
}

/// The confining processes' end.
pub struct Channel(BufReader<UnixStream>);

pub fn line(message: &impl Serialize) -> Vec<u8> {
    format!("{}\n", serde_json::json!(message)).into_bytes()
}

impl Channel {
    pub fn new(stream: UnixStream) -> Channel {
        Channel(BufReader::new(stream))
    }

    /// The caller may have been killed, which changes nothing about what is left to do.
    pub fn send(&self, report: Report) {
        let _ = self.0.get_ref().write_all(&line(&report));
    }

    /// `None` once the caller has gone.
    pub fn receive(&mut self) -> Option<Order> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).ok()?;
        serde_json::from_slice(&line).ok()
    }

    /// Whether an order has been read ahead, so that no poll would announce it.
    pub fn has_order(&self) -> bool {
        !self.0.buffer().is_empty()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

//! The service's messages, as protobuf's JSON mapping spells them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Environment;
use crate::rpc::{self, Base64, Error};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Start {
    pub process: ProcessConfig,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Absent means true, for clients from before the field.
    pub stdin: Option<bool>,
    /// Postern's own: the command gets SIGHUP when this call's stream goes away.
    #[serde(default)]
    pub hang_up: bool,
    /// Postern's own: the command's output and end are kept, under its process id.
    #[serde(default)]
    pub job: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct ProcessConfig {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Environment,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Deserialize)]
pub(super) struct Selector {
    pub pid: Option<u32>,
    pub tag: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Select {
    pub process: Selector,
}

#[derive(Deserialize)]
pub(super) struct SendInput {
    pub process: Selector,
    pub input: Input,
}

#[derive(Deserialize)]
pub(super) struct Input {
    pub stdin: Option<Base64>,
    pub pty: Option<Base64>,
}

/// With neither field, a keepalive.
#[derive(Deserialize)]
pub(super) struct StreamInput {
    pub start: Option<Select>,
    pub data: Option<InputData>,
}

#[derive(Deserialize)]
pub(super) struct InputData {
    pub input: Input,
}

#[derive(Deserialize)]
pub(super) struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

#[derive(Deserialize)]
pub(super) struct SendSignal {
    pub process: Selector,
    signal: Value,
}

impl SendSignal {
    /// An enum comes by name or by number, and E2B's numbers are Linux's.
    pub(super) fn signal(&self) -> Result<Signal, Error> {
        let by_name = || self.signal.as_str()?.strip_prefix("SIGNAL_")?.parse().ok();
        let by_number = || i32::try_from(self.signal.as_i64()?).ok()?.try_into().ok();
        by_name().or_else(by_number).ok_or_else(|| {
            Error::invalid("unknown signal; use a name such as SIGNAL_SIGTERM or SIGNAL_SIGKILL")
        })
    }
}

pub(super) fn start_event(pid: u32) -> Bytes {
    event(json!({ "start": { "pid": pid } }))
}

pub(super) fn keepalive_event() -> Bytes {
    event(json!({ "keepalive": {} }))
}

/// Written directly, since base64 needs no escaping and all output passes through here.
pub(super) fn data_event(field: &str, data: &[u8]) -> Bytes {
    let data = STANDARD.encode(data);
    rpc::message(&format!(r#"{{"event":{{"data":{{"{field}":"{data}"}}}}}}"#))
}

pub(super) fn end_event(exit: ExitStatus) -> Bytes {
    let (code, status) = match (exit.code(), exit.signal().unwrap_or_default()) {
        (Some(code), _) => (code, format!("exit status {code}")),
        (None, number) => match Signal::try_from(number) {
            Ok(signal) => (128 + number, format!("killed by {signal}")),
            Err(_) => (128 + number, format!("killed by signal {number}")),
        },
    };
    let mut end = json!({ "exitCode": code, "exited": exit.code().is_some(), "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    event(json!({ "end": end }))
}

fn event(event: Value) -> Bytes {
    rpc::message(&json!({ "event": event }).to_string())
}

//! A command in a sandbox: starting it, following it and steering it.

use std::collections::BTreeMap;
use std::io::{stderr, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::StatusCode;
use postern_sandboxes::{Event, Events, Failure, envelope, upload_bytes};
use serde_json::{Value, json};

use crate::cli::agent::{Agent, JSON};
use crate::cli::client::{Line, Refused};
use crate::cli::{output, units};

const TIMED_OUT: u8 = 124;
const NOT_FOUND: u8 = 127;
/// So that a guest that does not answer cannot make Ctrl-C useless.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(3);
/// When input fails, the output usually does too, and can say why.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Surroundings {
    /// [default: the template's, in `base` user]
    #[arg(long)]
    pub user: Option<String>,
    /// A variable; repeatable
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    pub env: Vec<(String, String)>,
    /// [default: the template's, in `base` the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
}

impl Surroundings {
    /// A `Start` message.
    pub fn describe(&self, command: &[String]) -> Value {
        let envs: BTreeMap<_, _> = self.env.iter().cloned().collect();
        json!({"process": {"cmd": command[0], "args": command[1..], "envs": envs, "cwd": self.cwd}})
    }
}

/// The command ended in a way that has an exit code of its own, though not the command's.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Stopped {
    pub code: u8,
    message: String,
}

#[derive(Clone, Copy)]
pub struct Process<'a> {
    agent: &'a Agent<'a>,
    pub pid: u32,
}

impl<'a> Process<'a> {
    pub async fn start(
        agent: &'a Agent<'a>,
        message: &Value,
        timeout: Option<Duration>,
    ) -> Result<(Process<'a>, Events)> {
        let mut request = agent
            .post("/process.Process/Start", "application/connect+json")
            .header("keepalive-ping-interval", "30");
        if let Some(timeout) = timeout {
            request = request.header("connect-timeout-ms", timeout.as_millis().max(1).to_string());
        }
        let response = agent.client.send(request, upload_bytes(envelope(message)));
        let mut events = Events::new(response.await?.into_body());
        match events.next().await? {
            Event::Start { pid } => Ok((Process { agent, pid }, events)),
            Event::Failed(failure) => Err(explain(failure)),
            _ => bail!("the guest did not say that the command started"),
        }
    }

    /// Each has a connection of its own, so that input that waits holds up no signal.
    pub fn control(self) -> Control<'a> {
        Control {
            line: self.agent.client.line(),
            process: self,
        }
    }

    pub async fn signal(self, name: &str) {
        let mut control = self.control();
        let sent = control.call("SendSignal", json!({"signal": name}));
        let _ = tokio::time::timeout(SIGNAL_TIMEOUT, sent).await;
    }
}

pub struct Control<'a> {
    process: Process<'a>,
    line: Line<'a>,
}

impl Control<'_> {
    /// `stream` is `stdin` or `pty`. False once the command takes no more.
    pub async fn write(&mut self, stream: &str, bytes: &[u8]) -> Result<bool> {
        let input = json!({"input": {stream: STANDARD.encode(bytes)}});
        self.call("SendInput", input).await
    }

    /// False if the command has ended, or has closed what the call is about.
    pub async fn call(&mut self, method: &str, mut message: Value) -> Result<bool> {
        let Process { agent, pid } = self.process;
        message["process"] = json!({"pid": pid});
        let request = agent.post(&format!("/process.Process/{method}"), JSON);
        let body = upload_bytes(message.to_string());
        let Err(error) = self.line.call(request, body).await else {
            return Ok(true);
        };
        match error
            .downcast_ref::<Refused>()
            .map(|refused| refused.status)
        {
            Some(StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND) => Ok(false),
            _ => {
                tokio::time::sleep(LAST_WORDS).await;
                Err(error.context("cannot pass input to the command"))
            }
        }
    }
}

pub async fn copy_output(events: &mut Events) -> Result<ExitCode> {
    loop {
        match events.next().await? {
            Event::Data {
                stdout: out,
                stderr: err,
            } => {
                output::write_all(stdout().lock(), &STANDARD.decode(out.unwrap_or_default())?)?;
                output::write_all(stderr().lock(), &STANDARD.decode(err.unwrap_or_default())?)?;
            }
            Event::End { exit_code } => {
                return Ok(u8::try_from(exit_code).unwrap_or(u8::MAX).into());
            }
            Event::Failed(failure) => return Err(explain(failure)),
            Event::Start { .. } | Event::Keepalive {} => {}
        }
    }
}

fn explain(failure: Failure) -> anyhow::Error {
    let message = output::one_line(&failure.message);
    let code = match failure.code.as_str() {
        "deadline_exceeded" => TIMED_OUT,
        "not_found" => NOT_FOUND,
        _ => return anyhow::anyhow!(message),
    };
    Stopped { code, message }.into()
}

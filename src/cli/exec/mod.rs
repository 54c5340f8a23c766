//! `postern exec`.

mod agent;

use std::collections::BTreeMap;
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use postern_sandboxes::{Event, Events, Failure};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::client::Client;
use super::{blocked, output, units};
use agent::Agent;

const TIMED_OUT: u8 = 124;
const NOT_FOUND: u8 = 127;
const INPUT_CHUNK: usize = 256 * 1024;

#[derive(clap::Args)]
pub struct Exec {
    #[arg(value_name = "SB")]
    sandbox: String,
    /// Leave it running, and print its process id
    #[arg(short, long)]
    detach: bool,
    /// [default: the template's, in `base` user]
    #[arg(long)]
    user: Option<String>,
    /// A variable; repeatable
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    env: Vec<(String, String)>,
    /// [default: the template's, in `base` the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Kill it after this long, and exit with 124
    #[arg(long, value_name = "DUR", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// The program and its arguments; no shell reads them
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub async fn run(self) -> Result<ExitCode> {
        let client = &Client::from_environment()?;
        let started = Instant::now();
        let sandbox = &client.sandbox(&self.sandbox).await?;
        ensure!(
            sandbox.template.is_some(),
            "{} is a guarded command, which has no VM to run another in",
            self.sandbox
        );
        let agent = Agent { client, sandbox };
        // Reading a terminal would stop us when we run in the background.
        let forwards_input = !self.detach && !stdin().is_terminal();
        let mut events = self.start(&agent, forwards_input).await?;
        let pid = match events.next().await? {
            Event::Start { pid } => pid,
            Event::Failed(failure) => return exit_code_for(failure),
            _ => bail!("the guest did not say that the command started"),
        };
        if self.detach {
            output::print(pid)?;
            return Ok(ExitCode::SUCCESS);
        }
        let helpers = async {
            let input = async {
                if forwards_input {
                    // A command may close its input or exit at any time.
                    let _ = forward_input(&agent, pid).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                result = forward_signals(&agent, pid) => result,
                never = input => never,
            }
        };
        let code = tokio::select! {
            code = copy_output(&mut events) => code,
            code = helpers => code,
        };
        if code
            .as_ref()
            .is_err_and(|error| error.is::<output::ReaderGone>())
        {
            let _ = send_signal(&agent, pid, "SIGNAL_SIGTERM").await;
        }
        blocked::report(client, &sandbox.id, started).await;
        code
    }

    async fn start(&self, agent: &Agent<'_>, open_input: bool) -> Result<Events> {
        let envs: BTreeMap<_, _> = self.env.iter().cloned().collect();
        let mut process = json!({"cmd": self.command[0], "args": self.command[1..], "envs": envs});
        if let Some(cwd) = &self.cwd {
            process["cwd"] = json!(cwd);
        }
        let mut headers = vec![("keepalive-ping-interval", "30".to_owned())];
        if let Some(user) = &self.user {
            let basic = STANDARD.encode(format!("{user}:"));
            headers.push(("authorization", format!("Basic {basic}")));
        }
        if let Some(timeout) = self.timeout {
            headers.push(("connect-timeout-ms", timeout.as_millis().max(1).to_string()));
        }
        agent
            .start(&json!({"process": process, "stdin": open_input}), &headers)
            .await
    }
}

async fn copy_output(events: &mut Events) -> Result<ExitCode> {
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
            Event::Failed(failure) => return exit_code_for(failure),
            Event::Start { .. } | Event::Keepalive {} => {}
        }
    }
}

fn exit_code_for(failure: Failure) -> Result<ExitCode> {
    let code = match failure.code.as_str() {
        "deadline_exceeded" => TIMED_OUT,
        "not_found" => NOT_FOUND,
        _ => bail!("{}", failure.message),
    };
    eprintln!("postern: {}", output::one_line(&failure.message));
    Ok(code.into())
}

async fn forward_input(agent: &Agent<'_>, pid: u32) -> Result<()> {
    let mut input = tokio::io::stdin();
    let mut chunk = vec![0; INPUT_CHUNK];
    while let Ok(length @ 1..) = input.read(&mut chunk).await {
        let input = json!({"stdin": STANDARD.encode(&chunk[..length])});
        agent
            .call(
                "SendInput",
                json!({"process": {"pid": pid}, "input": input}),
            )
            .await?;
    }
    agent
        .call("CloseStdin", json!({"process": {"pid": pid}}))
        .await
}

/// The first signal is passed on. The second kills the command and gives up on it.
async fn forward_signals(agent: &Agent<'_>, pid: u32) -> Result<ExitCode> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut next = async || {
        tokio::select! {
            _ = interrupts.recv() => "SIGNAL_SIGINT",
            _ = terminations.recv() => "SIGNAL_SIGTERM",
        }
    };
    let _ = send_signal(agent, pid, next().await).await;
    next().await;
    let _ = send_signal(agent, pid, "SIGNAL_SIGKILL").await;
    Ok((128 + libc::SIGKILL as u8).into())
}

/// Bounded, so that a guest that does not answer cannot make Ctrl-C useless.
async fn send_signal(agent: &Agent<'_>, pid: u32, name: &str) -> Result<()> {
    let sent = agent.call(
        "SendSignal",
        json!({"process": {"pid": pid}, "signal": name}),
    );
    tokio::time::timeout(Duration::from_secs(3), sent).await?
}

//! `postern exec`, and its siblings `shell`, `jobs` and `attach`.

mod escape;
pub mod jobs;
mod process;
pub mod shell;

use std::io::{IsTerminal, stdin};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use postern_protocol::connect::Base64;
use postern_protocol::process::{Input, ProcessConfig, Start};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};

use super::agent::{Agent, explain};
use super::client::Client;
use super::{blocked, output};
use crate::units;
use process::{ProcessOptions, copy_output, was_accepted};

/// So that a guest that does not answer cannot make Ctrl-C useless.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(3);
const INPUT_CHUNK: usize = 256 * 1024;

#[derive(clap::Args)]
pub struct Exec {
    #[arg(value_name = "SB")]
    sandbox: String,
    /// Leave it running as a job, and print the job's id, which is its process id
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    options: ProcessOptions,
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

        let agent = Agent::of(client, &self.sandbox, self.options.user.as_deref()).await?;
        let process = self.options.config(&self.command);
        if self.detach {
            let start = Start {
                process,
                stdin: Some(false),
                job: true,
                ..Start::default()
            };
            let running = agent.client().start(&start, self.timeout).await;
            output::print(running.map_err(explain)?.0)?;
            return Ok(ExitCode::SUCCESS);
        }
        let code = follow(&agent, process, self.timeout).await;
        blocked::report(client, &agent).await;
        code
    }
}

/// Runs a command with this process's streams and signals.
pub async fn follow(
    agent: &Agent,
    process: ProcessConfig,
    timeout: Option<Duration>,
) -> Result<ExitCode> {
    // Reading a terminal would stop us when we run in the background.
    let forwards_input = !stdin().is_terminal();
    let start = Start {
        process,
        stdin: Some(forwards_input),
        ..Start::default()
    };
    let (pid, mut events) = agent
        .client()
        .start(&start, timeout)
        .await
        .map_err(explain)?;
    let code = tokio::select! {
        code = copy_output(&mut events) => code,
        code = forward_signals(agent, pid) => code,
        Err(error) = forward_input(agent, pid, tokio::io::stdin()), if forwards_input => Err(error),
    };
    let failed_here =
        |error: &anyhow::Error| error.is::<output::ReaderGone>() || error.is::<UnreadableInput>();
    if code.as_ref().is_err_and(failed_here) {
        send_signal(agent, pid, "SIGTERM").await;
    }
    code
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read stdin")]
struct UnreadableInput;

/// After a failure the command's input stays open, so that it cannot take a part for the whole.
pub async fn forward_input(
    agent: &Agent,
    pid: u32,
    mut source: impl AsyncRead + Unpin,
) -> Result<()> {
    let mut client = agent.client();
    let mut chunk = vec![0; INPUT_CHUNK];
    while let length @ 1.. = source.read(&mut chunk).await.context(UnreadableInput)? {
        let stdin = Some(Base64(chunk[..length].to_vec()));
        if !was_accepted(client.send_input(pid, Input { stdin, pty: None }).await).await? {
            return Ok(());
        }
    }
    was_accepted(client.close_stdin(pid).await).await.map(drop)
}

/// After a failure it waits as for input, so that the output can report the cause.
async fn send_signal(agent: &Agent, pid: u32, name: &str) {
    let sent = async { was_accepted(agent.client().signal(pid, name).await).await };
    let _ = tokio::time::timeout(SIGNAL_TIMEOUT, sent).await;
}

/// The first signal is passed on. The second kills the command and gives up on it.
async fn forward_signals(agent: &Agent, pid: u32) -> Result<ExitCode> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut next = async || {
        tokio::select! {
            _ = interrupts.recv() => "SIGINT",
            _ = terminations.recv() => "SIGTERM",
        }
    };
    send_signal(agent, pid, next().await).await;
    next().await;
    send_signal(agent, pid, "SIGKILL").await;
    Ok((128 + libc::SIGKILL as u8).into())
}

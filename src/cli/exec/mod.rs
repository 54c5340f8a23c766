//! `postern exec`, and its siblings `shell`, `jobs` and `attach`.

mod jobs;
mod process;
mod shell;
mod terminal;

use std::io::{IsTerminal, stdin};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

pub use jobs::{Attach, Jobs};
pub use process::Stopped;
pub use shell::Shell;

use super::agent::Agent;
use super::client::Client;
use super::{blocked, output, units};
use process::{Process, Surroundings, copy_output};

const INPUT_CHUNK: usize = 256 * 1024;

#[derive(clap::Args)]
pub struct Exec {
    #[arg(value_name = "SB")]
    sandbox: String,
    /// Leave it running as a job, and print the job's id, which is its process id
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    surroundings: Surroundings,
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
        let agent = Agent::of(client, &self.sandbox, self.surroundings.user.as_deref()).await?;
        // Reading a terminal would stop us when we run in the background.
        let forwards_input = !self.detach && !stdin().is_terminal();
        let mut message = self.surroundings.describe(&self.command);
        message["stdin"] = forwards_input.into();
        message["job"] = self.detach.into();
        let (process, mut events) = Process::start(&agent, &message, self.timeout).await?;
        if self.detach {
            output::print(process.pid)?;
            return Ok(ExitCode::SUCCESS);
        }
        let code = tokio::select! {
            code = copy_output(&mut events) => code,
            code = forward_signals(process) => code,
            Err(error) = forward_input(process), if forwards_input => Err(error),
        };
        let failed_here = |error: &anyhow::Error| {
            error.is::<output::ReaderGone>() || error.is::<UnreadableInput>()
        };
        if code.as_ref().is_err_and(failed_here) {
            process.signal("SIGNAL_SIGTERM").await;
        }
        blocked::report(client, &agent.sandbox.id, started).await;
        code
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read stdin")]
struct UnreadableInput;

/// After a failure the command's input stays open, so that it cannot take a part for the whole.
async fn forward_input(process: Process<'_>) -> Result<()> {
    let (mut input, mut control) = (tokio::io::stdin(), process.control());
    let mut chunk = vec![0; INPUT_CHUNK];
    while let length @ 1.. = input.read(&mut chunk).await.context(UnreadableInput)? {
        if !control.write("stdin", &chunk[..length]).await? {
            return Ok(());
        }
    }
    control.call("CloseStdin", json!({})).await.map(drop)
}

/// The first signal is passed on. The second kills the command and gives up on it.
async fn forward_signals(process: Process<'_>) -> Result<ExitCode> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut next = async || {
        tokio::select! {
            _ = interrupts.recv() => "SIGNAL_SIGINT",
            _ = terminations.recv() => "SIGNAL_SIGTERM",
        }
    };
    process.signal(next().await).await;
    next().await;
    process.signal("SIGNAL_SIGKILL").await;
    Ok((128 + libc::SIGKILL as u8).into())
}

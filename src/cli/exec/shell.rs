//! `postern shell`.

use std::io::{IsTerminal, Write, stdin};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use postern_protocol::connect::Base64;
use postern_protocol::process::{Input, ProcessConfig, Pty, Start};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::Exec;
use super::escape::Escape;
use super::process::{ProcessOptions, copy_output, was_accepted};
use crate::cli::agent::{Agent, explain};
use crate::cli::blocked;
use crate::cli::client::Client;
use crate::cli::signals::TerminationSignals;
use crate::terminal::{self, RawMode};

/// The user's own shell, if the image has it and it lets anyone in.
const LOGIN: &str = r#"case $SHELL in */nologin | */false) SHELL= ;; esac
[ -x "$SHELL" ] || SHELL=/bin/sh
exec "$SHELL" -l"#;

/// Those that even a small image knows. For any other, the guest's default comes closer.
const COMMON_TERMINALS: [&str; 10] = [
    "dumb",
    "linux",
    "screen",
    "screen-256color",
    "tmux",
    "tmux-256color",
    "vt100",
    "vt220",
    "xterm",
    "xterm-256color",
];
const KEYS_BYTES: usize = 4096;
const WAITING_READS: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "To leave a sandbox that no longer answers, type Enter, `~` and `.`.")]
pub struct Shell {
    #[arg(value_name = "SB")]
    sandbox: String,
    #[command(flatten)]
    options: ProcessOptions,
    /// A program to run on the terminal [default: the user's login shell]
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<String>,
}

impl Shell {
    pub async fn run(mut self) -> Result<ExitCode> {
        if self.command.is_empty() {
            self.command = ["/bin/sh", "-c", LOGIN].map(String::from).into();
        }
        if !stdin().is_terminal() {
            return self.without_terminal().run().await;
        }
        let client = &Client::from_environment()?;

        let agent = Agent::of(client, &self.sandbox, self.options.user.as_deref()).await?;
        let code = on_terminal(&agent, self.options.config(&self.command)).await;
        blocked::report(client, &agent).await;
        code
    }

    /// As in `postern shell SB < script`.
    fn without_terminal(self) -> Exec {
        Exec {
            sandbox: self.sandbox,
            detach: false,
            options: self.options,
            timeout: None,
            command: self.command,
        }
    }
}

/// Runs a command on a terminal in the guest, which the user's own shows meanwhile.
pub async fn on_terminal(agent: &Agent, mut process: ProcessConfig) -> Result<ExitCode> {
    process.envs = terminal_variables().chain(process.envs).collect();
    let resizes = signal(SignalKind::window_change())?;
    let start = Start {
        process,
        pty: Some(Pty {
            size: terminal::size(stdin()),
        }),
        hang_up: true,
        ..Start::default()
    };
    let (pid, mut events) = agent.client().start(&start, None).await.map_err(explain)?;

    let mut signals = TerminationSignals::catch()?;
    let raw_mode = RawMode::enter(stdin()).context("cannot take over the terminal")?;
    let (typed, keys) = mpsc::channel(WAITING_READS);
    let code = tokio::select! {
        code = copy_output(&mut events) => code,
        code = signals.next() => Ok(code),
        Err(error) = read_keys(typed) => Err(error),
        Err(error) = send_keys(agent, pid, keys) => Err(error),
        Err(error) = send_sizes(agent, pid, resizes) => Err(error),
    };
    drop((raw_mode, events));
    if code.is_err() {
        let _ = writeln!(std::io::stderr());
    }
    code
}

fn terminal_variables() -> impl Iterator<Item = (String, String)> {
    let inherit = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
    let kind = inherit("TERM").filter(|(_, kind)| COMMON_TERMINALS.contains(&kind.as_str()));
    kind.into_iter().chain(inherit("COLORTERM"))
}

/// Separate from `send_keys`, so that the escape is seen while the guest takes nothing.
async fn read_keys(typed: mpsc::Sender<Vec<u8>>) -> Result<()> {
    let (mut input, mut escape) = (tokio::io::stdin(), Escape::default());
    let mut keys = [0; KEYS_BYTES];
    while let Ok(length @ 1..) = input.read(&mut keys).await {
        let passed = escape.filter(&keys[..length]).context("disconnected")?;
        let _ = typed.send(passed).await;
    }
    bail!("the terminal was closed")
}

async fn send_keys(agent: &Agent, pid: u32, mut typed: mpsc::Receiver<Vec<u8>>) -> Result<()> {
    let mut client = agent.client();
    let mut reads = Vec::new();
    while typed.recv_many(&mut reads, WAITING_READS).await > 0 {
        let pty = Some(Base64(reads.concat()));
        was_accepted(client.send_input(pid, Input { stdin: None, pty }).await).await?;
        reads.clear();
    }
    Ok(())
}

async fn send_sizes(agent: &Agent, pid: u32, mut resizes: Signal) -> Result<()> {
    while resizes.recv().await.is_some() {
        let size = terminal::size(stdin());
        was_accepted(agent.client().resize(pid, size).await).await?;
    }
    Ok(())
}

//! `postern cp`.

mod git;
mod local;
mod operand;
mod progress;
mod volume;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use postern_archive::tree;
use postern_protocol::client::Body;
use postern_protocol::files::SendTree;

use super::agent::{Agent, explain};
use super::client::Client;
use super::signals::TerminationSignals;
use local::LeftOut;
use operand::Operand;
use progress::Progress;

#[derive(clap::Args)]
#[command(
    after_help = "SB:PATH is a path in a sandbox; a relative one starts at the user's home.
volume:NAME:PATH is a path in a volume.
If DST is a folder or ends in a slash, SRC is copied into it. SRC/. is a folder's content."
)]
pub struct Cp {
    /// A file or a folder: PATH or SB:PATH
    #[arg(value_name = "SRC", value_hint = clap::ValueHint::AnyPath)]
    source: OsString,
    /// PATH or SB:PATH
    #[arg(value_name = "DST", value_hint = clap::ValueHint::AnyPath)]
    destination: OsString,
    /// Who owns the copy in the sandbox [default: the template's, in `base` user]
    #[arg(long)]
    user: Option<String>,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    /// Also copy to this host what git would run, such as hooks and .git/config
    #[arg(long)]
    trust: bool,
}

impl Cp {
    pub async fn run(self) -> Result<ExitCode> {
        let source = Operand::parse(&self.source)?;
        let destination = Operand::parse(&self.destination)?;
        if let Operand::Local(path) = &source {
            if matches!(destination, Operand::Local(_)) {
                bail!(
                    "one side must be in a sandbox or a volume; write it as SB:PATH or volume:NAME:PATH"
                );
            }
            path.metadata()
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        let client = &Client::from_environment()?;
        if let (Operand::Guest { sandbox: from, .. }, Operand::Guest { sandbox: to, .. }) =
            (&source, &destination)
            && client.sandbox(from).await?.id == client.sandbox(to).await?.id
        {
            // The copy could land in the folder that is still being read.
            bail!("to copy within a sandbox, use `postern exec {from} -- cp -a SRC DST`");
        }
        if let (Operand::Volume { name: from, .. }, Operand::Volume { name: to, .. }) =
            (&source, &destination)
            && from == to
        {
            bail!("to copy within a volume, use `cp -a` in a sandbox that mounts it");
        }
        let shows_progress = !self.quiet && Progress::is_shown();
        let (stream, total, reading) = match &source {
            Operand::Local(path) => {
                let total = shows_progress.then(|| tree::measure(path).ok()).flatten();
                let (stream, reading) = local::read(path.clone());
                (stream, total, Some(reading))
            }
            Operand::Guest { sandbox, path } => {
                let agent = self.agent(client, sandbox).await?;
                let tree = SendTree {
                    path: path.clone(),
                    measure: shows_progress,
                };
                let opened = agent.client().read_tree(&tree).await.map_err(explain);
                let (stream, total) = opened.with_context(|| format!("in {sandbox}"))?;
                (stream, total, None)
            }
            Operand::Volume { name, path } => (volume::read(client, name, path).await?, None, None),
        };

        let (stream, progress) = Progress::count(stream, total);
        let mut signals = TerminationSignals::catch()?;
        let mut interruption = None;
        let stop = async { interruption = Some(signals.next().await) };
        let written = tokio::select! {
            biased;
            never = progress.show(), if shows_progress => match never {},
            written = self.write(client, stream, destination, source.name(), stop) => written,
        };
        if shows_progress {
            progress.finish(written.is_ok());
        }
        if let Some(code) = interruption {
            return Ok(code);
        }
        // The guest can only repeat this host's failure, or say that the stream was cut off.
        if let Some(reading) = reading.filter(|reading| reading.is_finished())
            && let Err(error) = reading.await?
            && error.kind() != ErrorKind::BrokenPipe
        {
            bail!("cannot read {error}");
        }
        written?.report();
        Ok(ExitCode::SUCCESS)
    }

    async fn agent(&self, client: &Client, sandbox: &str) -> Result<Agent> {
        let found = Agent::of(client, sandbox, self.user.as_deref()).await;
        match sandbox {
            "volume" => found.context("a path in a volume is written volume:NAME:PATH"),
            _ => found,
        }
    }

    async fn write(
        &self,
        client: &Client,
        stream: Body,
        destination: Operand,
        name: Option<OsString>,
        stop: impl Future,
    ) -> Result<LeftOut> {
        if let Operand::Local(path) = destination {
            return local::write(stream, path, name, self.trust, stop).await;
        }
        let name = name.unwrap_or_default();
        let name = name.to_str().context("the source's name is not UTF-8")?;
        let upload = async {
            let special = match &destination {
                Operand::Guest { sandbox, path } => {
                    let agent = self.agent(client, sandbox).await?;
                    let written = agent.client().write_tree(stream, path, name).await;
                    written
                        .map_err(explain)
                        .with_context(|| format!("in {sandbox}"))?
                }
                Operand::Volume { name: volume, path } => {
                    volume::write(client, stream, volume, path, name).await?
                }
                Operand::Local(_) => unreachable!("handled above"),
            };
            Ok(LeftOut {
                special,
                run_by_git: Vec::new(),
            })
        };
        tokio::select! {
            written = upload => written,
            _ = stop => bail!("interrupted"),
        }
    }
}

/// Copies a local folder into the guest's folder `path`, as `name`.
pub async fn upload(agent: &Agent, source: PathBuf, path: &str, name: &str) -> Result<()> {
    let (stream, reading) = local::read(source);
    let written = agent.client().write_tree(stream, path, name).await;
    written.map_err(explain)?;
    Ok(reading.await??)
}

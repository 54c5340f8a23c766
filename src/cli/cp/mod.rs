//! `postern cp`.

mod git;
mod guest;
mod local;
mod operand;
mod progress;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use postern_archive::tree;
use postern_sandboxes::Upload;

use super::agent::Agent;
use super::client::Client;
use super::output;
use super::signals::Endings;
use operand::Operand;
use progress::Progress;

#[derive(clap::Args)]
#[command(
    after_help = "SB:PATH is a path in a sandbox; a relative one starts at the user's home.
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

#[derive(Default)]
struct LeftOut {
    /// Pipes, sockets and devices.
    special: Vec<PathBuf>,
    run_by_git: Vec<PathBuf>,
}

impl LeftOut {
    fn report(&self) {
        for (paths, reason) in [
            (&self.special, "which is a pipe, a socket or a device"),
            (
                &self.run_by_git,
                "which can make git run commands; --trust copies it",
            ),
        ] {
            for path in paths {
                let path = output::one_line(&path.to_string_lossy());
                eprintln!("postern: left out {path}, {reason}");
            }
        }
    }
}

impl Cp {
    pub async fn run(self) -> Result<ExitCode> {
        let (source, destination) = (
            Operand::parse(&self.source)?,
            Operand::parse(&self.destination)?,
        );
        if let Operand::Here(path) = &source {
            if matches!(destination, Operand::Here(_)) {
                bail!("one side must be in a sandbox; write it as SB:PATH");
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
        let shows_progress = !self.quiet && Progress::is_shown();
        let (stream, total, reading) = match &source {
            Operand::Here(path) => {
                let total = shows_progress.then(|| tree::measure(path).ok()).flatten();
                let (stream, reading) = local::read(path.clone());
                (stream, total, Some(reading))
            }
            Operand::Guest { sandbox, path } => {
                let agent = Agent::of(client, sandbox, self.user.as_deref()).await?;
                let opened = guest::read(&agent, path, shows_progress).await;
                let (stream, total) = opened.with_context(|| format!("in {sandbox}"))?;
                (stream, total, None)
            }
        };

        let (stream, progress) = Progress::count(stream, total);
        let (mut endings, mut interruption) = (Endings::catch()?, None);
        let stop = async { interruption = Some(endings.next().await) };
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

    async fn write(
        &self,
        client: &Client,
        stream: Upload,
        destination: Operand,
        name: Option<OsString>,
        stop: impl Future,
    ) -> Result<LeftOut> {
        let (sandbox, path) = match destination {
            Operand::Here(path) => return local::write(stream, path, name, self.trust, stop).await,
            Operand::Guest { sandbox, path } => (sandbox, path),
        };
        let upload = async {
            let agent = Agent::of(client, &sandbox, self.user.as_deref()).await?;
            let written = guest::write(&agent, stream, &path, name).await;
            Ok(LeftOut {
                special: written.with_context(|| format!("in {sandbox}"))?,
                run_by_git: Vec::new(),
            })
        };
        tokio::select! {
            written = upload => written,
            _ = stop => bail!("interrupted"),
        }
    }
}

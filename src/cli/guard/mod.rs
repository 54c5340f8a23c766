//! `postern guard`: runs a command on this host, confined to its folder and a sandbox's network.

mod local_gateway;
mod session;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use chrono::DateTime;
use postern_api::wire::CreateSandbox;

use super::sudo::sudo_user;
use super::{blocked, create};
use crate::confine::{Account, Confined, Share, Spec, is_shareable};
use crate::gateway::policy_files::looks_like_a_path;
use crate::git::shared_git_directory;
use crate::terminal::notify;
use crate::way::Way;
pub use local_gateway::LocalGateway;
use session::Session;

/// The command needs its own of each.
const NEVER_SHARED: [&str; 4] = ["/", "/dev", "/proc", "/run"];
/// The gateway forgets in time whether a sandbox had records.
const BRIEF: Duration = Duration::from_secs(10);

#[derive(clap::Parser)]
pub struct Guard {
    #[command(flatten)]
    common: create::Common,
    /// Also let it read this file or folder, or use this socket or device; repeatable
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Also let it change this file or folder; repeatable
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Pass on this variable, or set it; repeatable
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The program and its arguments; no shell reads them
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Guard {
    pub async fn run(self) -> Result<ExitCode> {
        let mut spec = self.spec()?;
        let _git = spec.ask_git_ahead();
        let sandbox = self.common.request()?;
        let gateway = LocalGateway::find()?;
        let (code, denied) = run_confined(&gateway, spec, sandbox).await?;
        denied.inspect(|it| notify(it));
        Ok(code.into())
    }

    fn spec(&self) -> Result<Spec> {
        let account = Account::new(sudo_user()?)?;
        let folder = std::env::current_dir().context("cannot find the working folder")?;
        let mut shares = Vec::new();
        for (paths, is_writable) in [(&self.write, true), (&self.read, false)] {
            for path in paths {
                shares.push(Share::in_place(self.checked(path, &account)?, is_writable));
            }
        }
        let is_named = |share: &Share| share.source.canonicalize().is_ok_and(|it| it == folder);
        if is_shareable(&folder, &account) {
            let git = shared_git_directory(&folder).filter(|it| is_shareable(it, &account));
            let own = git.into_iter().chain([folder.clone()]);
            shares.splice(..0, own.map(|it| Share::in_place(it, true)));
        } else if !shares.iter().any(is_named) && folder != Path::new("/") {
            notify(&format!(
                "the command has an empty {} of its own; `--read .` or `--write .` shows yours",
                folder.display()
            ));
        }
        let mut spec = Spec::new(self.command.clone(), account, folder, shares);
        spec.volumes.clone_from(&self.common.volume);
        // Or the command could widen its own next run.
        let policy = self.common.policy().filter(|it| looks_like_a_path(it));
        spec.protected
            .extend(policy.and_then(|it| std::path::absolute(it).ok()));
        for setting in &self.env {
            let mut parts = setting
                .as_bytes()
                .splitn(2, |byte| *byte == b'=')
                .map(OsStr::from_bytes);
            let name = parts.next().filter(|name| !name.is_empty());
            let name = name.context("--env takes NAME or NAME=VALUE")?;
            let value = parts.next().map(OsString::from).or(std::env::var_os(name));
            spec.own_env.extend(value.map(|value| (name.into(), value)));
        }
        Ok(spec)
    }

    fn checked(&self, path: &Path, account: &Account) -> Result<PathBuf> {
        let shown = path.display();
        path.metadata()
            .with_context(|| format!("cannot give the command {shown}"))?;
        let path = PathBuf::from_iter(std::path::absolute(path)?.components());
        let way = Way::to(&path);
        let real = way.end.display();
        ensure!(
            !NEVER_SHARED.iter().any(|it| way.end == Path::new(it))
                && !way.end.starts_with("/proc"),
            "the command needs its own {real}; name the files or folders that it should see"
        );
        let is_named = self.read.iter().chain(&self.write).any(|it| *it == way.end);
        if let Some(link) = account.doubtful_link(&way).filter(|_| !is_named) {
            bail!(
                "{shown} leads to {real}, by the link {}, which a command may have left; if you \
                 mean that, name it too",
                link.display()
            );
        }
        Ok(path)
    }
}

/// Returns the command's exit code, and a line about what the policy denied it.
pub async fn run_confined(
    gateway: &LocalGateway,
    mut spec: Spec,
    sandbox: CreateSandbox,
) -> Result<(u8, Option<String>)> {
    let started = Instant::now();
    let socket = gateway.connect().await?;
    spec.gateway = gateway.to_join(&socket)?;
    // The user's next command may reuse or remove these.
    let holds_something =
        sandbox.name.is_some() || sandbox.policy.is_some() || sandbox.volume_mounts.is_some();
    let has_peers = sandbox.networks.is_some();
    let (mut session, mut confined);
    if gateway.is_own() {
        session = Session::start(socket, None, sandbox).await?;
        spec.network = Some(session.namespace.clone());
        confined = Confined::prepare(spec)?;
    } else {
        confined = Confined::prepare(spec)?;
        session = Session::start(socket, Some(&confined.network().await?), sandbox).await?;
    }
    let sandbox = &session.started;
    let running = confined.run(sandbox.env.clone(), sandbox.trusted_pem.clone());
    let id = sandbox.id.clone();
    let code = tokio::select! {
        biased;
        code = running => code?,
        never = session.maintain(gateway) => match never {},
    };
    // There is nothing to report, no log to complete and nothing to free.
    if !holds_something && started.elapsed() < BRIEF && session.is_unused().await {
        return Ok((code, None));
    }
    // First, since a key that is bound to a policy cannot read the log of a sandbox that is gone.
    let denied = blocked::summary(&gateway.client, &id, has_peers, DateTime::UNIX_EPOCH).await;
    session.release().await;
    Ok((code, denied))
}

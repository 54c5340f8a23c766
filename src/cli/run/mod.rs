//! `postern run`: an agent works on a copy of the repository, and its work comes back as a branch.

mod agents;
mod author;
mod copy;
mod delivery;
mod export;
mod listing;
mod native;
mod place;
mod record;
mod session;
mod summary;
mod turn;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use postern_common::names::check_name;

use super::client::Client;
use super::create::Size;
use super::guard::LocalGateway;
use super::project;
use super::sudo::sudo_user;
use crate::git::Repository;
use crate::units;
pub use agents::CodingAgent;
use author::Author;
pub use listing::list;
use record::{Folder, Record};
use session::Session;

const BRANCH_PREFIX: &str = "postern/";
const MAX_UNNAMED_RUNS: u32 = 100_000;

#[derive(clap::Args)]
#[command(
    override_usage = "postern run [OPTIONS] <AGENT> [ARGUMENT]...\n       postern run [OPTIONS] -- <CMD>...",
    after_help = "AGENT is claude, codex, gemini, opencode, or one of your own in ~/.config/postern/agents.
With --name and neither, it only brings back that run's work."
)]
pub struct Run {
    /// Its work arrives on the branch postern/NAME, and the same name resumes it [default: AGENT-1, AGENT-2, …]
    #[arg(long)]
    name: Option<String>,
    /// A file, a stored policy or a preset [default: postern.yaml, or else the agent's provider, the forge and your package registries]
    #[arg(long)]
    policy: Option<String>,
    /// Run it in a VM, even an emulated one [default where KVM works]
    #[arg(long, conflicts_with = "native")]
    vm: bool,
    /// Confine it on this host, with this host's tools
    #[arg(long, conflicts_with_all = ["template", "cpus", "memory", "disk"])]
    native: bool,
    /// Of its VM [default: agent]
    #[arg(long)]
    template: Option<String>,
    #[command(flatten)]
    size: Size,
    /// A variable; repeatable
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    env: Vec<(String, String)>,
    /// Delete its sandbox once its work has arrived
    #[arg(long)]
    rm: bool,
    /// Delete the run with this --name, and whatever of its work has not arrived
    #[arg(long, requires = "name", conflicts_with_all = ["words", "rm"])]
    discard: bool,
    /// An agent and its arguments, or `--` and any command
    #[arg(
        value_name = "AGENT",
        trailing_var_arg = true,
        required_unless_present = "name"
    )]
    words: Vec<String>,
}

impl Run {
    pub async fn run(self) -> Result<ExitCode> {
        ensure!(
            !nix::unistd::geteuid().is_root() || sudo_user()?.is_none_or(|it| it.uid.is_root()),
            "`run` needs no sudo, under which it would leave root's files in your repository. For \
             the machine's gateway, first run: eval \"$(sudo postern env)\""
        );
        self.name.as_deref().map(check_branch_name).transpose()?;
        if let Some(name) = self.name.as_ref().filter(|_| self.discard) {
            return discard(name).await.map(|()| ExitCode::SUCCESS);
        }
        let repository = project::current_repository()?;
        let agent = self.agent_name().map(CodingAgent::named).transpose()?;
        ensure!(
            repository.commit("refs/heads/postern").is_none(),
            "git cannot have the branch postern/NAME beside your branch `postern`; rename that"
        );
        let author = Author::of(&repository)?;
        let gateway = LocalGateway::find()?;
        let folder = match &self.name {
            Some(name) => Folder::open(name)?,
            None => self.unnamed_folder(&repository, &gateway.client).await?,
        };
        let session = Session {
            options: &self,
            repository: &repository,
            gateway: &gateway,
            folder: &folder,
            agent,
            author,
        };
        let outcome = session.run().await;
        // Without a record it was never set up, or has been deleted.
        if matches!(Record::read(&folder.name), Ok(None)) {
            folder.remove()?;
        }
        outcome
    }

    /// `None` for a command, which follows `--`. Clap does not say whether it saw that.
    fn agent_name(&self) -> Option<&str> {
        let before_words = std::env::args_os().rev().nth(self.words.len());
        let name = self.words.first().map(String::as_str);
        name.filter(|_| before_words.is_none_or(|it| it != "--"))
    }

    async fn unnamed_folder(&self, repository: &Repository, client: &Client) -> Result<Folder> {
        let stem = self.agent_name().unwrap_or("run");
        let runs = record::names();
        let branches = repository
            .git(["for-each-ref", "--format=%(refname)", "refs/heads/postern"])
            .text()?;
        for name in (1..MAX_UNNAMED_RUNS).map(|number| format!("{stem}-{number}")) {
            let branch = format!("refs/heads/{BRANCH_PREFIX}{name}");
            if runs.contains(&name)
                || branches.lines().any(|it| it == branch)
                || client.sandbox(&name).await.is_ok()
            {
                continue;
            }
            if let Some(folder) = Folder::create(&name)? {
                return Ok(folder);
            }
        }
        bail!("every name from {stem}-1 on is taken; give --name")
    }
}

async fn discard(name: &str) -> Result<()> {
    ensure!(
        record::names().iter().any(|it| it == name),
        "there is no run {name}; `postern runs` lists them"
    );
    let folder = Folder::open(name)?;
    if let Ok(Some(Record { vm: Some(vm), .. })) = Record::read(name) {
        vm::discard(&Client::from_environment()?, &vm).await?;
    }
    folder.remove()
}

fn check_branch_name(name: &str) -> Result<()> {
    check_name("run", name)?;
    ensure!(
        !name.contains("..") && !name.ends_with('.') && !name.ends_with(".lock"),
        "git allows no branch {BRANCH_PREFIX}{name}; choose another --name"
    );
    Ok(())
}

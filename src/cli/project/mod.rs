//! The policy of a repository: the one that needs no writing, and its file `postern.yaml`.

mod accepted;
mod forge;
pub mod registries;
mod server;

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use postern_netpolicy::Policy;

use super::output;
use super::run::CodingAgent;
use crate::confine::find_program;
use crate::git::Repository;
pub use accepted::load_accepted;
pub use forge::{Remote, remotes_of};
use registries::Registry;

pub const FILE: &str = "postern.yaml";

const HEADER: &str = "\
# What `postern run` lets an agent reach from this repository.
# After a change, `postern policy accept` has it use this file again. `postern log NAME --denied`
# shows what a run was denied, with the entry that would allow it.

# What no rule covers waits until you answer: see `postern requests`. `deny` refuses it at once.
default: ask
";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write postern.yaml for this repository, with what `run` allows without one
    Init {
        /// Whose providers to allow [default: the agents that are installed, or else claude]
        #[arg(value_name = "AGENT")]
        agents: Vec<String>,
    },
    /// Show this repository's postern.yaml, and let `run` use it as it is now
    Accept,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let repository = current_repository()?;
        let path = repository.root.join(FILE);
        match self {
            Command::Init { agents } => init(&repository, &path, agents),
            Command::Accept if path.symlink_metadata().is_err() => {
                accepted::forget(&repository)?;
                eprintln!("There is no {FILE}, so `postern run` uses its default policy here.");
                Ok(())
            }
            Command::Accept => {
                let policy = Policy::load(&path)?;
                output::print(accepted::in_full(&policy))?;
                accepted::accept(&repository, &policy)?;
                eprintln!("`postern run` uses this policy here, until it changes.");
                Ok(())
            }
        }
    }
}

pub fn current_repository() -> Result<Repository> {
    Repository::around(Path::new(".")).context("this needs a git repository with a working tree")
}

fn init(repository: &Repository, path: &Path, mut agents: Vec<String>) -> Result<()> {
    if agents.is_empty() {
        let is_installed = |name: &String| {
            CodingAgent::named(name).is_ok_and(|it| find_program(&it.program).is_some())
        };
        agents.extend(CodingAgent::names().into_iter().filter(is_installed));
    }
    if agents.is_empty() {
        agents.push("claude".into());
    }
    let mut providers = BTreeSet::new();
    for name in agents {
        providers.extend(CodingAgent::named(&name)?.provider);
    }
    let remotes = remotes_of(repository)?;
    let text = write(&providers, &remotes, &registries::ask_host());
    let policy = Policy::parse(FILE, text.as_bytes())?;
    match File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(
                "{} exists; edit it, or delete it to start anew",
                path.display()
            )
        }
        written => written.with_context(|| format!("cannot write {}", path.display()))?,
    }
    accepted::accept(repository, &policy)?;
    eprintln!("Wrote {FILE}, which `postern run` uses from now on.");
    Ok(())
}

/// As a file for people.
pub fn write(providers: &BTreeSet<String>, remotes: &[Remote], registries: &[Registry]) -> String {
    let mut text = HEADER.to_owned();
    if !providers.is_empty() {
        text +=
            "\n# The gateway adds each key on the way out: postern secret set NAME\nproviders:\n";
        text.extend(providers.iter().map(|name| format!("  {name}: {{}}\n")));
    }
    let forges = BTreeSet::from_iter(remotes.iter().map(Remote::forge));
    let (github, others): (Vec<_>, Vec<_>) = forges.into_iter().partition(|it| it.is_github());
    if !github.is_empty() {
        text += "\n# Reading GitHub, without a token. For a private repository, or to push, add under\n\
                 # `providers`:  github: {repos: [OWNER/NAME], push: [\"agent/**\"]}\n\
                 include: [github-readonly]\n";
    }

    let mut rules = String::new();
    for forge in others {
        let _ = writeln!(
            rules,
            "  # Reading this repository's forge, without a token"
        );
        rules += &forge.rule("GET, HEAD", None);
        rules += &forge.rule("POST", Some("/**/git-upload-pack"));
    }
    let mut written = BTreeSet::new();
    let mut last_client = None;
    for registry in registries {
        let rule = registry.rule();
        if written.insert(rule.clone()) {
            if last_client.replace(registry.client) != Some(registry.client) {
                let _ = writeln!(rules, "  # Downloads for {}", registry.client.name());
            }
            rules += &rule;
        }
    }
    if !rules.is_empty() {
        let _ = write!(text, "\nallow:\n{rules}");
    }
    text
}

//! A run that is confined on this host, as a guarded command is.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use postern_api::wire::CreateSandbox;

use super::place::{Launch, Outcome};
use super::record::Folder;
use crate::cli::guard::{LocalGateway, run_confined};
use crate::confine::{Account, Confined, Share, Spec, find_program, is_shareable};

pub struct Native<'a> {
    pub gateway: &'a LocalGateway,
    pub folder: &'a Folder,
    pub repository: &'a Path,
    /// For Postern's own commits.
    pub identity: BTreeMap<String, String>,
}

impl Native<'_> {
    /// The repository's own path, so that paths in the agent's answers are right for the user.
    pub fn root(&self) -> PathBuf {
        match Account::new(None) {
            Ok(account) if !is_shareable(self.repository, &account) => {
                account.home.join("repository")
            }
            _ => self.repository.into(),
        }
    }

    pub fn has_program(&self, program: &str) -> bool {
        let installed = self.folder.home().join(".agent/bin").join(program);
        let on_host = find_program(program).filter(|it| !it.starts_with(self.repository));
        installed.symlink_metadata().is_ok() || on_host.is_some() || program.contains('/')
    }

    pub async fn attend(&self, launch: &Launch, sandbox: CreateSandbox) -> Result<Outcome> {
        let mut spec = self.spec(launch.words(), &launch.env)?;
        spec.program = launch.command[0].clone().into();
        spec.shares
            .insert(0, share(self.folder.home(), spec.account.home.clone()));
        let (code, denied) = run_confined(self.gateway, spec, sandbox).await?;
        Ok((code.into(), denied))
    }

    /// Without a network, and without the agent's home. Returns the exit code, stdout and stderr.
    pub async fn capture(&self, words: Vec<String>, input: File) -> Result<(u8, [File; 2])> {
        let mut spec = self.spec(words, &self.identity)?;
        let output = tempfile::tempfile_in(self.folder.path())?;
        let errors = tempfile::tempfile_in(self.folder.path())?;
        spec.redirection = Some([input, output.try_clone()?, errors.try_clone()?]);
        let mut confined = Confined::prepare(spec)?;
        Ok((
            confined.run(BTreeMap::new(), String::new()).await?,
            [output, errors],
        ))
    }

    fn spec(&self, words: Vec<String>, env: &BTreeMap<String, String>) -> Result<Spec> {
        let words = words.into_iter().map(Into::into).collect();
        let shares = vec![share(self.folder.copy(), self.root())];
        let mut spec = Spec::new(words, Account::new(None)?, self.root(), shares);
        spec.env
            .extend(env.iter().map(|(name, value)| (name.into(), value.into())));
        Ok(spec)
    }
}

fn share(source: PathBuf, target: PathBuf) -> Share {
    Share {
        source,
        target: Some(target),
        is_writable: true,
    }
}

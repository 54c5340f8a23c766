//! What git would run in the folders that a command is about to get.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::executed::{follow, git_directories_of};
use super::walk::{Found, walk};
use super::{Executed, Listing, Reader, identity_settings, inert, read_text};
use crate::way::Way;

pub(super) const SETTINGS: [&str; 2] = ["config", "config.worktree"];
/// Each entry of these is a program, or says which to run.
const COMMAND_FOLDERS: [&str; 3] = ["branches", "hooks", "remotes"];
/// Git writes these itself during a rebase or the like, and obeys them when that goes on.
pub(super) const INSTRUCTIONS: [&str; 5] = [
    "rebase-apply/apply-opt",
    "rebase-merge/git-rebase-todo",
    "rebase-merge/strategy",
    "sequencer/opts",
    "sequencer/todo",
];

#[derive(Default)]
pub struct Survey {
    pub(super) roots: Vec<PathBuf>,
    pub(super) skipped: Vec<PathBuf>,
    pub(super) before: Found,
    /// What exists of all that git would run. Mounts keep it as it is.
    pub(super) protected: BTreeSet<PathBuf>,
    /// The rest, which no mount can keep from being made.
    pub(super) absent: BTreeSet<PathBuf>,
    /// The entries of [`COMMAND_FOLDERS`].
    pub(super) commands: BTreeSet<PathBuf>,
    /// Of [`SETTINGS`] and [`INSTRUCTIONS`].
    pub(super) texts: BTreeMap<PathBuf, Vec<u8>>,
    /// For each shared git directory, a working tree of it and what git runs there, from its root.
    pub(super) in_trees: BTreeMap<PathBuf, (PathBuf, Vec<PathBuf>)>,
    /// The user's own settings, which also hold for a repository that is new.
    pub(super) users: Executed,
}

impl Survey {
    /// `roots` have no links on their way.
    pub fn take(
        roots: Vec<PathBuf>,
        skipped: &[PathBuf],
        reader: &Reader,
        started: Option<&Listing>,
    ) -> Result<Survey> {
        let mut survey = Survey {
            before: walk(&roots, skipped, false),
            skipped: skipped.into(),
            roots,
            ..Survey::default()
        };
        let mut executed = survey.read_settings(reader, started)?;
        let mut checked_later = BTreeSet::new();
        for directory in &survey.before.git_directories {
            let settings = SETTINGS.map(|name| directory.join(name));
            checked_later.extend(settings.clone());
            executed.extend(settings.clone());
            executed.extend(["commondir", "hooks"].map(|name| directory.join(name)));
            survey.commands.extend(commands_in(directory));
            for path in settings
                .into_iter()
                .chain(INSTRUCTIONS.map(|name| directory.join(name)))
            {
                survey
                    .texts
                    .extend(read_text(&path).ok().map(|text| (path, text)));
            }
            // Git would prune the record of a working tree that the command cannot see.
            let tree = follow(directory, &directory.join("gitdir"), "").map(|it| Way::to(&it).end);
            executed.extend(
                tree.filter(|it| !survey.holds(it))
                    .map(|_| directory.clone()),
            );
        }
        let pointers = survey
            .before
            .dot_gits
            .iter()
            .filter(|it| !it.is_dir() || it.is_symlink());
        executed.extend(
            pointers
                .chain(&survey.before.links)
                .flat_map(|it| Way::to(it).paths()),
        );
        // A `.git` that is a link leads to a folder that commits must be able to write.
        let linked = survey
            .before
            .dot_gits
            .iter()
            .filter(|it| it.is_symlink() && it.is_dir());
        for directory in linked {
            executed.remove(&Way::to(directory).end);
        }
        executed.retain(|path| survey.holds(path));
        let exists = |path: &PathBuf| path.symlink_metadata().is_ok();
        (survey.protected, survey.absent) = executed.into_iter().partition(exists);
        survey.absent.retain(|path| !checked_later.contains(path));
        Ok(survey)
    }

    /// Returns what they have git run, in the working trees within the roots and around them.
    fn read_settings(
        &mut self,
        reader: &Reader,
        started: Option<&Listing>,
    ) -> Result<BTreeSet<PathBuf>> {
        let around = self.roots.iter().flat_map(|root| root.ancestors());
        let around = around.filter(|folder| folder.join(".git").exists());
        let within = self.before.dot_gits.iter().flat_map(|it| it.parent());
        let mut trees = BTreeSet::from_iter(around.chain(within));
        if trees.is_empty() && !self.roots.is_empty() {
            trees.insert(Path::new("/"));
        }
        let mut executed = BTreeSet::new();
        for tree in trees {
            let mut own = match started.filter(|it| it.root == tree) {
                None => reader.read(tree),
                started => reader.finish(tree, started),
            };
            ensure!(
                !own.is_incomplete,
                "git hangs on the repository in {}; mend or remove that",
                tree.display()
            );
            let relative = own.paths.iter().flat_map(|path| path.strip_prefix(tree));
            let relative =
                relative.filter(|it| it.file_name().is_some() && !it.starts_with(".git"));
            let [_, common] = git_directories_of(tree);
            let (_, known) = self
                .in_trees
                .entry(common)
                .or_insert((tree.into(), Vec::new()));
            known.extend(relative.map(PathBuf::from));
            executed.append(&mut own.paths);
            self.users = own;
        }
        Ok(executed)
    }

    /// Whether a git directory that had no working tree may run something in one.
    pub(super) fn has_settings_for_trees(&self, directory: &Path) -> bool {
        let text = self.texts.get(&directory.join(SETTINGS[0]));
        let text = String::from_utf8_lossy(text.map_or(&[][..], |it| it));
        inert::keep(&text, "", |_| true).is_some() || commands_in(directory).next().is_some()
    }

    fn holds(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }

    pub fn roots(&self) -> &[PathBuf] {
        &self.roots
    }

    pub fn protected(&self) -> impl Iterator<Item = &PathBuf> {
        self.protected.iter()
    }

    /// What must stay where it is, though its content may change.
    pub fn pinned(&self) -> impl Iterator<Item = &PathBuf> {
        self.before.git_directories.iter()
    }

    pub fn sockets(&self) -> &[PathBuf] {
        &self.before.sockets
    }

    /// So that commits have their author in a home that lacks the user's settings.
    pub fn write_identity(&self, file: &Path) -> io::Result<()> {
        match (self.users.name.as_deref(), self.users.email.as_deref()) {
            (None, None) => Ok(()),
            (name, email) => fs::write(file, identity_settings(name, email)),
        }
    }
}

pub(super) fn commands_in(git_directory: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = COMMAND_FOLDERS.map(|name| fs::read_dir(git_directory.join(name)));
    let entries = folders.into_iter().flatten().flatten().flatten();
    let is_sample = |path: &PathBuf| path.extension() == Some("sample".as_ref());
    entries
        .map(|entry| entry.path())
        .filter(move |path| !is_sample(path))
}

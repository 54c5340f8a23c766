//! What git would run in the folders that a command is about to get.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::User;

use super::walk::{Found, walk};
use super::{Executed, Reader, identity_settings, is_named};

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
const MAX_TEXT_BYTES: u64 = 4 << 20;

pub struct Survey {
    pub(super) roots: Vec<PathBuf>,
    pub(super) skipped: Vec<PathBuf>,
    pub(super) before: Found,
    /// What exists of all that git would run. Mounts keep it as it is.
    pub(super) protected: BTreeSet<PathBuf>,
    /// The rest, which no mount can keep from being made.
    pub(super) absent: BTreeSet<PathBuf>,
    /// The links on the way to those.
    pub(super) old_links: BTreeSet<PathBuf>,
    /// The entries of [`COMMAND_FOLDERS`].
    pub(super) commands: BTreeSet<PathBuf>,
    /// Of [`SETTINGS`] and [`INSTRUCTIONS`].
    pub(super) texts: BTreeMap<PathBuf, Vec<u8>>,
    /// What a further working tree of these repositories would run, from its root.
    pub(super) in_linked_trees: BTreeSet<PathBuf>,
    /// The user's own settings, which also hold for a repository that is new.
    pub(super) users: Executed,
}

impl Survey {
    /// `roots` have no links on their way. Git runs as `user`, and is looked for in `search_path`.
    pub fn take(
        roots: Vec<PathBuf>,
        skipped: &[PathBuf],
        user: Option<User>,
        search_path: &[PathBuf],
    ) -> Survey {
        let before = walk(&roots, skipped, false);
        let reader = Reader::new(user).searching(search_path);
        let around = roots.iter().flat_map(|root| root.ancestors());
        let around = around.filter(|folder| folder.join(".git").exists());
        let mut trees =
            BTreeSet::from_iter(around.chain(before.dot_gits.iter().flat_map(|it| it.parent())));
        if trees.is_empty() && !roots.is_empty() {
            trees.insert(Path::new("/"));
        }

        let (mut executed, mut in_linked_trees) = (BTreeSet::new(), BTreeSet::new());
        let mut users = None;
        for tree in trees {
            let mut own = reader.read(tree);
            let relative = own
                .paths
                .iter()
                .filter_map(|path| path.strip_prefix(tree).ok());
            let relative =
                relative.filter(|it| it.file_name().is_some() && !it.starts_with(".git"));
            in_linked_trees.extend(
                relative
                    .filter(|_| tree != Path::new("/"))
                    .map(PathBuf::from),
            );
            executed.append(&mut own.paths);
            users.get_or_insert(own);
        }
        let (mut commands, mut texts) = (BTreeSet::new(), BTreeMap::new());
        for directory in &before.git_directories {
            let named = SETTINGS
                .iter()
                .chain(&["commondir", "hooks"])
                .map(|it| directory.join(it));
            executed.extend(named);
            commands.extend(commands_in(directory));
            for path in SETTINGS
                .iter()
                .chain(&INSTRUCTIONS)
                .map(|it| directory.join(it))
            {
                texts.extend(read_text(&path).ok().map(|text| (path, text)));
            }
        }
        executed.extend(
            before
                .dot_gits
                .iter()
                .filter(|it| !it.is_dir() || it.is_symlink())
                .cloned(),
        );
        executed.extend(before.links.iter().cloned());
        executed.retain(|path| roots.iter().any(|root| path.starts_with(root)));
        let (protected, mut absent): (_, BTreeSet<_>) = executed
            .into_iter()
            .partition(|path| path.symlink_metadata().is_ok());
        // The sweep looks into these, and keeps what is harmless.
        absent.retain(|path| {
            !SETTINGS.iter().any(|name| is_named(path, name)) || !is_own(&before, path)
        });
        let ways = absent.iter().flat_map(|path| path.ancestors());
        let old_links = ways
            .filter(|it| it.is_symlink())
            .map(PathBuf::from)
            .collect();
        Survey {
            old_links,
            roots,
            skipped: skipped.into(),
            before,
            protected,
            absent,
            commands,
            texts,
            in_linked_trees,
            users: users.unwrap_or_default(),
        }
    }

    pub fn roots(&self) -> &[PathBuf] {
        &self.roots
    }

    pub fn protected(&self) -> impl Iterator<Item = &PathBuf> {
        self.protected.iter()
    }

    /// What must stay where it is, though its content may change.
    pub fn pinned(&self) -> impl Iterator<Item = &PathBuf> {
        self.before.git_directories.iter().chain(&self.old_links)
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

fn is_own(found: &Found, path: &Path) -> bool {
    path.parent()
        .is_some_and(|it| found.git_directories.contains(it))
}

pub(super) fn commands_in(git_directory: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = COMMAND_FOLDERS.map(|name| fs::read_dir(git_directory.join(name)));
    let entries = folders.into_iter().flatten().flatten().flatten();
    let is_sample = |path: &PathBuf| path.extension() == Some("sample".as_ref());
    entries
        .map(|entry| entry.path())
        .filter(move |path| !is_sample(path))
}

/// Fails for all but a file of ordinary size, and never waits for a pipe.
pub(super) fn read_text(path: &Path) -> io::Result<Vec<u8>> {
    let mut options = File::options();
    let mut file = options
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_TEXT_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut text = Vec::new();
    file.read_to_end(&mut text).map(|_| text)
}

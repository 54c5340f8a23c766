//! Finds the parts of a copy that git on this host would run, or take commands from.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use nix::unistd::User;
use postern_archive::tree::EntryKind;

use crate::git::{Executed, Reader, is_named};

/// In a git directory, these hold commands or say where git finds them.
const CONTROL_FILES: [&str; 8] = [
    "branches",
    "commondir",
    "config",
    "config.worktree",
    "hooks",
    "rebase-merge",
    "remotes",
    "sequencer",
];
/// Among refs, where a branch may have any of those names, no repository works without these.
const REPOSITORY_PARTS: [&str; 2] = ["commondir", "objects"];
/// Matched in any folder, since it may be another account's home.
const USER_SETTINGS: [&str; 2] = [".gitconfig", ".config/git"];
pub struct GitFilter {
    /// In lower case, as some file systems ignore it. A relative one matches in any folder.
    protected: HashSet<PathBuf>,
    /// The working trees whose settings have been read.
    known_roots: HashSet<PathBuf>,
    reader: Reader,
    /// Some settings could not be read, so nothing is known to be safe.
    is_blind: bool,
}

impl GitFilter {
    pub fn new(user: Option<User>) -> GitFilter {
        let mut filter = GitFilter {
            protected: USER_SETTINGS.map(PathBuf::from).into(),
            known_roots: HashSet::new(),
            reader: Reader::new(user),
            is_blind: false,
        };
        // A relative path among the user's own settings also applies to a repository that is new.
        let hooks = filter.read_settings(Path::new("/")).hooks_in_any_tree;
        filter.protected.extend(hooks.as_deref().map(lowercase));
        filter
    }

    /// `path` is absolute, and no folder on the way to it is a link.
    pub fn admits(&mut self, path: &Path, kind: EntryKind) -> bool {
        for folder in path.ancestors() {
            if !self.known_roots.contains(folder) && folder.join(".git").exists() {
                self.read_settings(folder);
            }
        }
        !self.is_blind && !self.is_protected(path, kind) && !controls_a_repository(path, kind)
    }

    fn is_protected(&self, path: &Path, kind: EntryKind) -> bool {
        let path = lowercase(path);
        self.protected.iter().any(|protected| {
            let is_within = path.ancestors().any(|part| part.ends_with(protected));
            // A link on the way could lead to files that were copied under another name.
            let leads_there = || {
                let mut folders = protected.ancestors().filter(|it| it.file_name().is_some());
                folders.any(|folder| path.ends_with(folder))
            };
            is_within || (kind == EntryKind::Symlink && leads_there())
        })
    }

    fn read_settings(&mut self, root: &Path) -> Executed {
        self.known_roots.insert(root.to_owned());
        let executed = self.reader.read(root);
        self.is_blind |= executed.is_incomplete;
        self.protected
            .extend(executed.paths.iter().map(|it| lowercase(it)));
        executed
    }
}

/// Git takes any folder with a `HEAD` for a repository, whatever its name.
fn controls_a_repository(path: &Path, kind: EntryKind) -> bool {
    let is_dot_git = |path: &Path| is_named(path, ".git");
    // As a file or a link, it points at a git directory elsewhere.
    if is_dot_git(path) && kind != EntryKind::Folder {
        return true;
    }
    if kind == EntryKind::Symlink && path.ancestors().any(is_dot_git) {
        return true;
    }
    // Branches may have any name, and these folders hold a `HEAD` too.
    let holds_refs = |folder: &Path| {
        (is_named(folder, "refs") || is_named(folder, "logs"))
            && folder.parent().is_some_and(is_dot_git)
    };
    let mut below_refs = path.ancestors().skip(1).take_while(|it| !is_dot_git(it));
    let is_among_refs = below_refs.any(holds_refs);
    let names: &[&str] = if is_among_refs {
        &REPOSITORY_PARTS
    } else {
        &CONTROL_FILES
    };
    let is_git_directory = |folder: &Path| is_dot_git(folder) || may_exist(&folder.join("HEAD"));
    let is_control_file = |path: &Path| {
        names.iter().any(|name| is_named(path, name)) && path.parent().is_some_and(is_git_directory)
    };
    // The sender chooses the order, so `HEAD` may come after the files that it would bring to life.
    let completes_a_repository = |folder: &Path| {
        // Another spelling is `HEAD` only where the file system ignores case, as this one would show.
        let has = |name: &&str| {
            may_exist(&folder.join(name))
                && (path.ends_with("HEAD") || may_exist(&folder.join(name.to_uppercase())))
        };
        !is_git_directory(folder) && names.iter().any(has)
    };
    let is_head = kind != EntryKind::Folder && is_named(path, "HEAD");
    path.ancestors().any(is_control_file)
        || (is_head && path.parent().is_some_and(completes_a_repository))
}

fn may_exist(path: &Path) -> bool {
    let error = path.symlink_metadata().err();
    error.is_none_or(|error| error.kind() != ErrorKind::NotFound)
}

fn lowercase(path: &Path) -> PathBuf {
    path.as_os_str().to_ascii_lowercase().into()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn no_order_of_files_makes_a_repository_with_settings() {
        for (first, second) in [("HEAD", "config"), ("config", "HEAD"), ("hooks", "HEAD")] {
            let folder = tempfile::tempdir().unwrap();
            let mut filter = GitFilter::new(None);
            assert!(filter.admits(&folder.path().join(first), EntryKind::File));
            fs::write(folder.path().join(first), "").unwrap();
            assert!(!filter.admits(&folder.path().join(second), EntryKind::File));
        }
    }

    #[test]
    fn no_repository_can_hide_among_refs() {
        for (first, second) in [("HEAD", "objects"), ("commondir", "HEAD")] {
            let folder = tempfile::tempdir().unwrap();
            let hidden = folder.path().join(".git/logs/x");
            fs::create_dir_all(&hidden).unwrap();
            fs::write(hidden.join(first), "").unwrap();
            assert!(!GitFilter::new(None).admits(&hidden.join(second), EntryKind::File));
        }
    }

    #[test]
    fn sources_named_head_arrive() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("hooks")).unwrap();
        let mut filter = GitFilter::new(None);
        assert!(filter.admits(&folder.path().join("Head"), EntryKind::Folder));
        assert!(filter.admits(&folder.path().join("head"), EntryKind::File));
    }

    #[test]
    fn a_broken_head_hides_no_settings() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        fs::create_dir(root.join(".git")).unwrap();
        fs::write(root.join(".git/HEAD"), "x").unwrap();
        fs::write(root.join(".git/config"), "[core]\nhooksPath = own\n").unwrap();
        assert!(!GitFilter::new(None).admits(&root.join("own/pre-push"), EntryKind::File));
    }

    #[test]
    fn under_sudo_the_users_own_settings_count() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join(".gitconfig"), "[core]\nhooksPath = own\n").unwrap();
        let user = User {
            dir: home.path().into(),
            ..User::from_uid(nix::unistd::getuid()).unwrap().unwrap()
        };
        let hook = home.path().join("app/own/pre-push");
        assert!(!GitFilter::new(Some(user)).admits(&hook, EntryKind::File));
    }

    #[test]
    fn other_spellings_and_links_on_the_way_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let mut filter = GitFilter::new(None);
        for (name, kind, expected) in [
            (".GIT./Hooks/pre-commit", EntryKind::File, false),
            ("git~1/config", EntryKind::File, false),
            (".git/logs/.git/config", EntryKind::File, false),
            (".git/index", EntryKind::Symlink, false),
            (".config", EntryKind::Symlink, false),
            (".config", EntryKind::Folder, true),
            ("src/hooks/config", EntryKind::File, true),
        ] {
            let path = folder.path().join(name);
            assert_eq!(filter.admits(&path, kind), expected, "{name}");
        }
    }
}

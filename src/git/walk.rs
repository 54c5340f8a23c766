//! Finds the repositories in a folder.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use super::is_named;

/// Of a bare repository, which may also hold working trees.
const OWN_FOLDERS: [&str; 14] = [
    "branches",
    "hooks",
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "reftable",
    "remotes",
    "sequencer",
    "worktrees",
];

#[derive(Default)]
pub struct Found {
    /// Whatever git could take for one, under any name.
    pub git_directories: BTreeSet<PathBuf>,
    /// Each `.git`, be it a folder, a file or a link.
    pub dot_gits: BTreeSet<PathBuf>,
    /// And pipes, within git directories, where git writes through them or waits on them.
    pub links: BTreeSet<PathBuf>,
    pub sockets: Vec<PathBuf>,
    /// Folders whose path is too long to read them.
    pub too_deep: Vec<PathBuf>,
}

/// Follows no link. With `unlocks`, it also enters folders whose owner has been locked out.
pub fn walk(roots: &[PathBuf], skipped: &[PathBuf], unlocks: bool) -> Found {
    let mut found = Found::default();
    let is_in_git = |root: &Path| root.ancestors().any(|it| is_named(it, ".git"));
    let mut folders = Vec::from_iter(roots.iter().map(|it| (it.clone(), is_in_git(it))));
    while let Some((folder, is_within_git)) = folders.pop() {
        if skipped.contains(&folder) {
            continue;
        }
        if unlocks {
            unlock(&folder, AccessFlags::R_OK | AccessFlags::X_OK);
        }
        let entries = match fs::read_dir(&folder) {
            Ok(entries) => entries.flatten(),
            Err(error) if error.kind() == ErrorKind::InvalidFilename => {
                found.too_deep.push(folder);
                continue;
            }
            Err(_) => continue,
        };
        let (mut has_head, mut children, mut links) = (false, Vec::new(), Vec::new());
        for entry in entries {
            let name = PathBuf::from(entry.file_name());
            has_head |= is_named(&name, "HEAD");
            if is_named(&name, ".git") {
                found.dot_gits.insert(entry.path());
            }
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => children.push(entry.path()),
                Ok(kind) if kind.is_symlink() || kind.is_fifo() => links.push(entry.path()),
                Ok(kind) if kind.is_socket() => found.sockets.push(entry.path()),
                _ => {}
            }
        }
        let has = |name: &str| folder.join(name).symlink_metadata().is_ok();
        let is_git_directory = is_named(&folder, ".git")
            || (has_head && (has("commondir") || (has("objects") && has("refs"))));
        if is_within_git || is_git_directory {
            found.links.extend(links);
        }
        let is_gits = |child: &Path| {
            let is_own =
                || is_named(&folder, ".git") || OWN_FOLDERS.iter().any(|it| is_named(child, it));
            is_within_git || (is_git_directory && is_own())
        };
        folders.extend(children.iter().map(|child| (child.clone(), is_gits(child))));
        if is_git_directory {
            found.git_directories.insert(folder);
        }
    }
    found
}

/// Gives the folder's owner every right to it, if they lack one of those `needed`.
pub fn unlock(folder: &Path, needed: AccessFlags) {
    if faccessat(AT_FDCWD, folder, needed, AtFlags::AT_EACCESS).is_err()
        && let Ok(metadata) = folder.metadata()
    {
        let mode = metadata.permissions().mode() | libc::S_IRWXU;
        let _ = fs::set_permissions(folder, Permissions::from_mode(mode));
    }
}

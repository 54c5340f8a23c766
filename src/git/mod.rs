//! The user's repositories on this host, and keeping a sandbox from having git run its commands.

mod executed;
mod inert;
mod repository;
mod survey;
mod sweep;
mod walk;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};

pub use executed::{Executed, Lister, Listing, Reader};
pub use repository::{Git, Repository, Settings, file_of};
pub use survey::Survey;
pub use walk::walk;

const MAX_TEXT_BYTES: u64 = 4 << 20;

/// As on Windows' file systems, which ignore case and final dots, and have a short name for `.git`.
pub fn is_named(path: &Path, wanted: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.trim_end_matches(['.', ' ']);
    name.eq_ignore_ascii_case(wanted) || (wanted == ".git" && name.eq_ignore_ascii_case("git~1"))
}

/// The git directory that a linked working tree shares, if that knows it as its own.
pub fn shared_git_directory(root: &Path) -> Option<PathBuf> {
    let [own, common] = executed::git_directories_of(root);
    let tree = executed::follow(&own, &own.join("gitdir"), "")?
        .canonicalize()
        .ok()?;
    (own.parent() == Some(&common.join("worktrees")) && tree == root.join(".git")).then_some(common)
}

pub fn is_read_only(path: &Path) -> bool {
    statvfs(path).is_ok_and(|it| it.flags().contains(FsFlags::ST_RDONLY))
}

/// As a value in a file of settings.
pub fn quoted(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('"', r#"\""#);
    format!("\"{}\"", text.replace('\n', r"\n"))
}

/// A file of settings with the user's name and address.
pub fn identity_settings(name: Option<&str>, email: Option<&str>) -> String {
    let line = |(key, value): (_, Option<&str>)| Some(format!("\t{key} = {}\n", quoted(value?)));
    let lines = [("name", name), ("email", email)]
        .into_iter()
        .filter_map(line);
    format!("[user]\n{}", String::from_iter(lines))
}

/// Fails for all but a file of ordinary size, and never waits for a pipe.
fn read_text(path: &Path) -> io::Result<Vec<u8>> {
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

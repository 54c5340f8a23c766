//! The user's repositories on this host, and keeping a sandbox from having git run its commands.

mod executed;
mod inert;
mod repository;
mod survey;
mod sweep;
mod walk;

use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};

pub use executed::{Executed, Reader};
pub use repository::{Git, Repository, Settings, file_of};
pub use survey::Survey;

/// As on Windows' file systems, which ignore case and final dots, and have a short name for `.git`.
pub fn is_named(path: &Path, wanted: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.trim_end_matches(['.', ' ']);
    name.eq_ignore_ascii_case(wanted) || (wanted == ".git" && name.eq_ignore_ascii_case("git~1"))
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

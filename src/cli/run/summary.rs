//! Tells the user what has arrived on a branch.

use std::io::Write;

use anyhow::Result;
use postern_common::text::multi_line;

use super::delivery::bounded;
use super::record::{Folder, Part};
use crate::git::{Reader, Repository};
use crate::terminal::notify;

const MAX_NAMED: usize = 5;

/// `before` is where the branch was. The work is safe by now, so a failure is only reported.
pub fn print(
    repository: &Repository,
    folder: &Folder,
    part: &Part,
    branch: &str,
    before: Option<&str>,
    tip: &str,
) {
    let place = if part.path.is_empty() {
        String::new()
    } else {
        format!(" of {}", part.path)
    };
    notify(&format!("the work is on the branch {branch}{place}"));
    // Against the tree that it started with, the user's uncommitted changes are not the agent's.
    let base = before.unwrap_or(&part.start_tree);
    if let Err(error) = describe(repository, folder, base, tip) {
        notify(&format!("cannot say what it changes: {error:#}"));
    }
}

fn describe(repository: &Repository, folder: &Folder, base: &str, tip: &str) -> Result<()> {
    let diff = |options: &[&str], paths: &[String]| {
        let mut git = repository.git(["--literal-pathspecs", "diff-tree", "-r", "--no-color"]);
        git.args(options).args([base, tip, "--"]).args(paths);
        let found = bounded(&mut git)
            .objects_in(&repository.objects(), &[&folder.start_objects()])
            .output();
        found.map(|it| String::from_utf8_lossy(&it).into_owned())
    };
    let changes = diff(&["--stat=100", "--stat-count=20", "--find-renames"], &[])?;
    let _ = std::io::stderr().write_all(multi_line(&changes).as_bytes());

    let executed = Reader::new(None).read(&repository.root).paths;
    let within = executed
        .iter()
        .filter_map(|path| path.strip_prefix(&repository.root).ok());
    let within = Vec::from_iter(within.map(|it| format!("./{}", it.display())));
    if within.is_empty() {
        return Ok(());
    }
    let changed = diff(&["--name-only"], &within)?;
    if !changed.is_empty() {
        let names = Vec::from_iter(changed.lines().take(MAX_NAMED)).join(", ");
        notify(&format!(
            "it changes {names}, which git runs here; read that before you check it out"
        ));
    }
    Ok(())
}

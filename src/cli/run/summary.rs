//! Tells the user what has arrived on a branch.

use std::io::Write;

use anyhow::Result;
use postern_common::text::multi_line;

use super::delivery::Delivery;
use super::record::Part;
use crate::git::Reader;
use crate::terminal::notify;

const MAX_NAMED: usize = 5;

/// `before` is where the branch was. The work is safe by now, so a failure is only reported.
pub fn print(delivery: &Delivery, part: &Part, branch: &str, before: Option<&str>, tip: &str) {
    let place = match &*part.path {
        "" => String::new(),
        path => format!(" of {path}"),
    };
    notify(&format!("the work is on the branch {branch}{place}"));
    if let Err(error) = describe(delivery, part, before, tip) {
        notify(&format!("cannot say what it changes: {error:#}"));
    }
}

/// The first few, for a sentence. `None` if there are none.
pub fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let mut names = names.into_iter();
    let first = Vec::from_iter(names.by_ref().take(MAX_NAMED)).join(", ");
    match names.count() {
        0 => Some(first).filter(|it| !it.is_empty()),
        more => Some(format!("{first} and {more} more")),
    }
}

fn describe(delivery: &Delivery, part: &Part, before: Option<&str>, tip: &str) -> Result<()> {
    let (repository, start_objects) = (delivery.repository, delivery.folder.start_objects());
    let diff = |options: &str, trees: [&str; 2], paths: &[String]| {
        let mut git = repository
            .git(["--literal-pathspecs", "diff-tree", "-r", "--no-color"])
            .bounded();
        git.args(options.split(' '))
            .args(trees)
            .args(["--"])
            .args(paths);
        let found = git
            .objects_in(&repository.objects(), &[&start_objects])
            .output();
        found.map(|it| String::from_utf8_lossy(&it).into_owned())
    };
    // Against the tree that it started with, the user's uncommitted changes are not the agent's.
    let trees = [before.unwrap_or(&part.start_tree), tip];
    let changes = diff("--stat=100 --stat-count=20 --find-renames", trees, &[])?;
    let _ = std::io::stderr().write_all(multi_line(&changes).as_bytes());
    if let (None, Some(start)) = (before, &part.start_commit)
        && let Some(names) = some_of(diff("--name-only", [start, &part.start_tree], &[])?.lines())
    {
        notify(&format!(
            "it started with your uncommitted changes to {names}, which it may hold too"
        ));
    }

    let executed = Reader::new(None).read(&repository.root).paths;
    let within = executed
        .iter()
        .flat_map(|path| path.strip_prefix(&repository.root));
    let within = Vec::from_iter(within.map(|it| format!("./{}", it.display())));
    if !within.is_empty()
        && let Some(names) = some_of(diff("--name-only", trees, &within)?.lines())
    {
        notify(&format!(
            "it changes {names}, which git runs here; read that before you check it out"
        ));
    }

    let written = diff("--name-only --diff-filter=d -z", trees, &[])?;
    let mut git = repository.git(["check-attr", "--stdin", "-z", "filter"]);
    let filters = String::from_utf8_lossy(&git.input(&written)?.output()?).into_owned();
    let filters = Vec::from_iter(filters.split('\0'));
    let filtered = filters
        .as_chunks()
        .0
        .iter()
        .filter(|[_, _, it]| !matches!(*it, "unspecified" | "unset"));
    if let Some(names) = some_of(filtered.map(|[path, _, _]| *path)) {
        notify(&format!(
            "no filter has run on {names}; check it out and run `git add --renormalize .` before you push"
        ));
    }
    Ok(())
}

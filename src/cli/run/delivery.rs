//! Brings a run's work to a branch of the user's repository.
//!
//! The sandbox sends a pack and nothing else. Git checks it in a folder of its own, and only what
//! the new branches reach is then packed into the repository.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, setrlimit};

use super::BRANCH_PREFIX;
use super::place::Place;
use super::record::{Folder, Part};
use super::summary;
use crate::git::{Git, Repository, file_of};
use crate::terminal::notify;

const EXPORT: &str = include_str!("export.sh");
const MESSAGE: &str = "Add what was left uncommitted";
const CATCH_UP: &str = r#"git unpack-objects -q && git merge --quiet --ff-only "$1""#;

pub const MAX_PACK_BYTES: u64 = 4 << 30;
const MAX_TIPS: usize = 100;
const MAX_TIPS_BYTES: u64 = 64 << 10;
/// A small pack can unfold into objects and trees of any size.
const MAX_MEMORY_BYTES: u64 = 4 << 30;
const MAX_CPU_SECONDS: u64 = 600;
const MAX_BRANCHES_OF_NAME: u32 = 1000;

/// A line of work in the sandbox.
struct Tip {
    commit: String,
    /// `None` for the one that is checked out.
    branch: Option<String>,
}

/// Says whether anything new arrived.
pub async fn deliver(
    place: &Place<'_>,
    folder: &Folder,
    repository: &Repository,
    part: &mut Part,
) -> Result<bool> {
    let known = known_commits(repository)?;
    let start = part.start_commit.clone().unwrap_or_default();
    let arguments = [&*part.path, &start, &part.start_tree, MESSAGE];
    let offered = known.clone() + &start + "\n";
    let offered = if repository.commit(&start).is_some() {
        &offered
    } else {
        &known
    };
    let mut export = place
        .script(EXPORT, &arguments, file_of(offered.as_bytes())?)
        .await?;
    let mut tips = read_tips(&mut export)?;
    let is_old = |tip: &Tip| {
        let delivered = part.delivered.as_ref();
        let is_there = |(branch, commit): &(String, String)| {
            *commit == tip.commit && repository.commit(branch).is_some()
        };
        tip.commit == start || delivered.is_some_and(is_there)
    };
    tips.retain(|tip| !is_old(tip));
    if tips.is_empty() {
        return Ok(false);
    }
    import(repository, folder, export, &tips, offered).context("its commits were refused")?;

    let mut is_new = false;
    for tip in tips {
        let suffix = tip.branch.as_ref().map(|name| format!(".{name}"));
        let wanted = format!(
            "{BRANCH_PREFIX}{}{}",
            folder.name,
            suffix.unwrap_or_default()
        );
        let Some((branch, before)) = advance(repository, &wanted, &tip.commit)? else {
            continue;
        };
        is_new = true;
        if branch != wanted {
            notify(&format!(
                "{wanted} is checked out or has other commits, and stays as it is"
            ));
        }
        summary::print(
            repository,
            folder,
            part,
            &branch,
            before.as_deref(),
            &tip.commit,
        );
        if tip.branch.is_none() {
            part.delivered = Some((branch, tip.commit));
        }
    }
    Ok(is_new)
}

/// Gives a resumed run the commits that the user has added to its branch meanwhile.
pub async fn catch_up(
    place: &Place<'_>,
    folder: &Folder,
    repository: &Repository,
    part: &mut Part,
) -> Result<()> {
    let Some((branch, delivered)) = &mut part.delivered else {
        return Ok(());
    };
    let tip = repository.commit(&format!("refs/heads/{branch}"));
    let Some(tip) = tip.filter(|tip| tip != delivered && is_ancestor(repository, delivered, tip))
    else {
        return Ok(());
    };
    let mut pack = tempfile::tempfile_in(folder.path())?;
    let mut git = repository.git(["pack-objects", "--quiet", "--revs", "--stdout"]);
    git.0.stdout(pack.try_clone()?);
    git.input(&format!("{tip}\n^{delivered}\n"))?.output()?;
    pack.rewind()?;
    match place.script(CATCH_UP, &[&tip], pack).await {
        Ok(_) => *delivered = tip,
        Err(error) => notify(&format!(
            "it goes on without your commits on {branch}: {error:#}"
        )),
    }
    Ok(())
}

/// For git's work on what a sandbox has sent.
pub fn bounded(git: &mut Git) -> &mut Git {
    let limit = || {
        // The user's own limits may be lower.
        let _ = setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY_BYTES, MAX_MEMORY_BYTES);
        let _ = setrlimit(Resource::RLIMIT_CPU, MAX_CPU_SECONDS, MAX_CPU_SECONDS);
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { git.0.pre_exec(limit) };
    git
}

/// The tips of its branches, a line each. Only the sandbox's own copy tells it which it has.
fn known_commits(repository: &Repository) -> Result<String> {
    let listed = repository
        .git(["rev-parse", "--branches", "--remotes"])
        .output()?;
    Ok(String::from_utf8(listed)?)
}

/// Leaves the file at the start of the pack.
fn read_tips(export: &mut File) -> Result<Vec<Tip>> {
    let (mut tips, mut length) = (Vec::new(), 0);
    for line in BufReader::new((&*export).take(MAX_TIPS_BYTES)).split(b'\n') {
        let line = line?;
        length += line.len() as u64 + 1;
        if line.is_empty() {
            break;
        }
        ensure!(
            tips.len() < MAX_TIPS,
            "it has more than {MAX_TIPS} new branches; delete some"
        );
        let line = String::from_utf8_lossy(&line);
        let (commit, name) = line.split_once(' ').unwrap_or_default();
        let is_object =
            matches!(commit.len(), 40 | 64) && commit.bytes().all(|it| it.is_ascii_hexdigit());
        ensure!(is_object, "its git does not answer as git does");
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() || c == '_' {
                c
            } else {
                '-'
            }
        };
        let name = String::from_iter(name.chars().take(60).map(plain));
        tips.push(Tip {
            commit: commit.to_ascii_lowercase(),
            branch: Some(format!("branch-{name}")).filter(|_| name != "HEAD"),
        });
    }
    export.seek(SeekFrom::Start(length))?;
    Ok(tips)
}

fn import(
    repository: &Repository,
    folder: &Folder,
    pack: File,
    tips: &[Tip],
    known: &str,
) -> Result<()> {
    let quarantine = tempfile::tempdir_in(folder.path())?;
    let (quarantine, own): (&Path, _) = (quarantine.path(), repository.objects());
    fs::create_dir(quarantine.join("pack"))?;
    let limit = format!("--max-input-size={MAX_PACK_BYTES}");
    let mut checking = repository.git(["index-pack", "--stdin", "--strict", &limit]);
    checking.0.stdin(pack);
    bounded(&mut checking)
        .objects_in(quarantine, &[&own])
        .output()?;

    let wanted = String::from_iter(tips.iter().map(|tip| format!("{}\n", tip.commit)));
    let mut typing = repository.git(["cat-file", "--batch-check=%(objecttype)"]);
    let kinds = bounded(&mut typing)
        .objects_in(quarantine, &[&own])
        .input(&wanted)?
        .text()?;
    ensure!(
        kinds.lines().all(|kind| kind == "commit"),
        "a branch of it names no commit"
    );

    let mut packing = repository.git([
        "pack-objects",
        "--quiet",
        "--revs",
        "--non-empty",
        "--delta-base-offset",
    ]);
    packing
        .args([own.join("pack/pack")])
        .objects_in(&own, &[quarantine]);
    bounded(&mut packing)
        .input(&format!("{wanted}--not\n{known}"))?
        .output()?;
    Ok(())
}

/// Moves forward the first branch of this name, or of this name and a number, that can be moved
/// without losing a commit or changing what a working tree is compared with. Returns it and where
/// it was, or `None` if one has the commit already.
fn advance(
    repository: &Repository,
    wanted: &str,
    commit: &str,
) -> Result<Option<(String, Option<String>)>> {
    let numbered = (2..MAX_BRANCHES_OF_NAME).map(|number| format!("{wanted}.{number}"));
    for branch in [wanted.to_owned()].into_iter().chain(numbered) {
        let name = format!("refs/heads/{branch}");
        let found = repository
            .git([
                "for-each-ref",
                "--format=%(objectname) %(worktreepath)",
                &name,
            ])
            .text()?;
        let (before, working_tree) = found.split_once(' ').unzip();
        if let Some(before) = before {
            if is_ancestor(repository, commit, before) {
                return Ok(None);
            }
            if working_tree != Some("") || !is_ancestor(repository, before, commit) {
                continue;
            }
        }
        let expected = before.unwrap_or_default();
        repository
            .git([
                "update-ref",
                "--no-deref",
                "-m",
                "postern run",
                &name,
                commit,
                expected,
            ])
            .output()?;
        return Ok(Some((branch, before.map(str::to_owned))));
    }
    bail!("there are {MAX_BRANCHES_OF_NAME} branches named {wanted} and a number; delete some")
}

fn is_ancestor(repository: &Repository, older: &str, newer: &str) -> bool {
    let mut git = repository.git(["merge-base", "--is-ancestor", older, newer]);
    bounded(&mut git).output().is_ok()
}

//! Brings a run's work to branches of the user's repository.
//!
//! The sandbox sends a pack and nothing else. Git checks it in a folder of its own, and only what
//! the new branches reach is then packed into the repository.

use std::fs::{self, File};
use std::io::Seek;

use anyhow::{Context, Result, bail, ensure};

use super::export::{Export, Tip};
use super::place::{MAX_OUTPUT_BYTES, Place};
use super::record::{Folder, Part};
use super::{BRANCH_PREFIX, summary};
use crate::git::Repository;
use crate::terminal::notify;

const CATCH_UP: &str = r#"git unpack-objects -q && git merge --quiet --ff-only "$1""#;
const MAX_BRANCHES_OF_NAME: u32 = 1000;
/// In a working tree's git directory, each names the branch that an operation will return to.
const OPERATIONS: [&str; 3] = [
    "BISECT_START",
    "rebase-apply/head-name",
    "rebase-merge/head-name",
];

/// For the repository, or for one of its submodules.
pub struct Delivery<'a> {
    pub place: &'a Place<'a>,
    pub folder: &'a Folder,
    pub repository: &'a Repository,
}

#[derive(Default)]
pub struct Delivered {
    pub is_new: bool,
    /// As [`Export::left`].
    pub left: Vec<String>,
}

impl Delivery<'_> {
    pub async fn deliver(&self, part: &mut Part) -> Result<Delivered> {
        let listed = self
            .repository
            .git(["rev-parse", "--branches", "--remotes"])
            .text()?;
        let mut known = Vec::from_iter(listed.lines().map(String::from));
        known.extend(
            part.start_commit
                .as_ref()
                .and_then(|it| self.repository.commit(it)),
        );
        let Export {
            mut tips,
            left,
            pack,
        } = Export::of(self.place, part, &known).await?;
        tips.retain(|tip| self.is_new(tip, part));

        if !tips.is_empty() {
            self.import(pack, &tips, &known)
                .context("its commits were refused")?;
        }
        let is_new = !tips.is_empty();
        for Tip { commit, name } in tips {
            let suffix = name
                .as_ref()
                .map(|name| format!("+{name}"))
                .unwrap_or_default();
            let wanted = format!("{BRANCH_PREFIX}{}{suffix}", self.folder.name);
            let (branch, before) = self.advance(&wanted, &commit)?;
            if branch != wanted && name.is_none() {
                notify(&format!(
                    "{wanted} is in use or has other commits, and stays as it is"
                ));
            }
            summary::print(self, part, &branch, before.as_deref(), &commit);
            if name.is_none() {
                part.delivered = Some((branch, commit));
            }
        }
        Ok(Delivered { is_new, left })
    }

    /// Gives a resumed run the commits that the user has added to its branch meanwhile.
    pub async fn catch_up(&self, part: &mut Part) -> Result<()> {
        let Some((branch, delivered)) = &mut part.delivered else {
            return Ok(());
        };
        let tip = self.repository.commit(&format!("refs/heads/{branch}"));
        let Some(tip) = tip.filter(|tip| tip != delivered && self.is_ancestor(delivered, tip))
        else {
            return Ok(());
        };
        let mut pack = tempfile::tempfile_in(self.folder.path())?;
        let mut git = self
            .repository
            .git("pack-objects --quiet --revs --stdout".split(' '));
        git.0.stdout(pack.try_clone()?);
        git.input(&format!("{tip}\n^{delivered}\n"))?.output()?;
        pack.rewind()?;
        match self.place.script(CATCH_UP, &[&tip], pack).await {
            Ok(_) => *delivered = tip,
            Err(error) => notify(&format!(
                "it goes on without your commits on {branch}: {error:#}"
            )),
        }
        Ok(())
    }

    /// What is checked out gets its branch once, even if a branch of the user's holds it.
    fn is_new(&self, tip: &Tip, part: &Part) -> bool {
        let has_arrived = part
            .delivered
            .as_ref()
            .is_some_and(|(_, commit)| *commit == tip.commit);
        Some(&tip.commit) != part.start_commit.as_ref()
            && (tip.name.is_none() && !has_arrived || !self.has(&tip.commit))
    }

    /// Whether a branch holds it. Another run's does not count: two runs that do the same in one
    /// second make the same commit, and the user may delete either's branch.
    fn has(&self, commit: &str) -> bool {
        let mut git =
            self.repository
                .git(["for-each-ref", "--format=%(refname)", "--contains", commit]);
        let holders = git.args(["refs/heads", "refs/remotes"]).text();
        let prefix = format!("/{BRANCH_PREFIX}");
        holders.unwrap_or_default().lines().any(|name| {
            name.split_once(&prefix)
                .is_none_or(|(_, run)| run.split('+').next() == Some(&self.folder.name))
        })
    }

    fn import(&self, pack: File, tips: &[Tip], known: &[String]) -> Result<()> {
        let scratch = tempfile::tempdir_in(self.folder.path())?;
        let (quarantine, own) = (scratch.path(), &self.repository.objects());
        fs::create_dir(quarantine.join("pack"))?;
        let git = |line: &str| self.repository.git(line.split(' ')).bounded();
        let mut checking = git(&format!(
            "index-pack --stdin --strict --max-input-size={MAX_OUTPUT_BYTES}"
        ));
        checking.0.stdin(pack);
        checking.objects_in(quarantine, &[own]).output()?;

        let wanted = String::from_iter(tips.iter().map(|tip| format!("{}\n", tip.commit)));
        let mut typing = git("cat-file --batch-check=%(objecttype)");
        let kinds = typing
            .objects_in(quarantine, &[own])
            .input(&wanted)?
            .text()?;
        ensure!(
            kinds.lines().all(|kind| kind == "commit"),
            "a branch of it names no commit"
        );

        let revisions = wanted + &String::from_iter(known.iter().map(|it| format!("^{it}\n")));
        let mut packing = git("pack-objects --quiet --revs --non-empty --delta-base-offset");
        packing
            .args([own.join("pack/pack")])
            .objects_in(own, &[quarantine]);
        packing.input(&revisions)?.output().map(drop)
    }

    /// Moves forward the first branch of this name, or of this name and a number, that loses no
    /// commit by that and that no working tree is using. Returns it, and where it was.
    fn advance(&self, wanted: &str, commit: &str) -> Result<(String, Option<String>)> {
        let numbered = (2..MAX_BRANCHES_OF_NAME).map(|number| format!("{wanted}+{number}"));
        for branch in [wanted.to_owned()].into_iter().chain(numbered) {
            let name = format!("refs/heads/{branch}");
            let format = "--format=%(objectname) %(worktreepath)";
            let found = self
                .repository
                .git(["for-each-ref", format, &name])
                .text()?;
            let (before, working_tree) = found.split_once(' ').unzip();
            let is_in_use = || working_tree != Some("") || self.is_in_an_operation(&branch);
            if before.is_some_and(|before| is_in_use() || !self.is_ancestor(before, commit)) {
                continue;
            }
            let mut git = self
                .repository
                .git(["update-ref", "--no-deref", "-m", "postern run"]);
            git.args([&name, commit, before.unwrap_or_default()])
                .output()?;
            return Ok((branch, before.map(str::to_owned)));
        }
        bail!("there are {MAX_BRANCHES_OF_NAME} branches named {wanted} and a number; delete some")
    }

    fn is_in_an_operation(&self, branch: &str) -> bool {
        let common = &self.repository.common;
        let linked = fs::read_dir(common.join("worktrees"))
            .into_iter()
            .flatten()
            .flatten();
        let directories = linked.map(|entry| entry.path()).chain([common.clone()]);
        let files = directories.flat_map(|directory| OPERATIONS.map(|name| directory.join(name)));
        let mut names = files.flat_map(fs::read_to_string);
        names.any(|name| name.trim().trim_start_matches("refs/heads/") == branch)
    }

    fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        let git = self
            .repository
            .git(["merge-base", "--is-ancestor", older, newer]);
        git.bounded().output().is_ok()
    }
}

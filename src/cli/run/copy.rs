//! The copy that a run works on: history, tracked files and uncommitted changes.
//!
//! It shares no file with the repository, and gets only the objects that branches and tags reach.
//! A stash or a forgotten `git add` may hold what is ignored.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::BRANCH_PREFIX;
use super::record::{Folder, Part};
use crate::cli::project::remotes_of;
use crate::git::{Git, Repository, Settings, quoted};

/// Returns its parts, in the order of [`Record::parts`](super::record::Record::parts).
pub fn make(repository: &Repository, folder: &Folder) -> Result<Vec<Part>> {
    fs::create_dir(folder.start_objects())?;
    let mut parts = Vec::new();
    copy_with_submodules(repository, "", folder, &mut parts)?;
    Ok(parts)
}

fn copy_with_submodules(
    source: &Repository,
    path: &str,
    folder: &Folder,
    parts: &mut Vec<Part>,
) -> Result<()> {
    let copy = Copy {
        source,
        root: &folder.copy().join(path),
        start_objects: &folder.start_objects(),
        branch: format!("{BRANCH_PREFIX}{}", folder.name),
        settings: source.settings()?,
        head: source.commit("HEAD"),
    };
    let made = copy.make();
    let (start_tree, links) =
        made.with_context(|| format!("cannot copy {}", source.root.display()))?;
    for link in links {
        let root = source.root.join(&link);
        if root.join(".git").exists() {
            let path = Path::new(path).join(link);
            copy_with_submodules(
                &Repository::around(&root)?,
                &path.to_string_lossy(),
                folder,
                parts,
            )?;
        }
    }
    parts.push(Part {
        path: path.into(),
        start_commit: copy.head,
        start_tree,
        delivered: None,
    });
    Ok(())
}

struct Copy<'a> {
    source: &'a Repository,
    root: &'a Path,
    start_objects: &'a Path,
    branch: String,
    settings: Settings,
    head: Option<String>,
}

impl Copy<'_> {
    /// Returns the tree that it starts with, and the paths of its submodules.
    fn make(&self) -> Result<(String, Vec<String>)> {
        fs::create_dir_all(self.root)?;
        let format = format!("--object-format={}", self.source.object_format);
        self.git(&[
            "init",
            "--quiet",
            "--template=",
            "--initial-branch",
            &self.branch,
            &format,
        ])
        .output()?;
        self.copy_settings()?;
        let refs = self.write_refs()?;
        std::thread::scope(|scope| {
            let packing = scope.spawn(|| self.pack_history(&refs));
            let checked_out = self.check_out();
            packing.join().map_err(|_| anyhow!("packing panicked"))??;
            checked_out
        })
    }

    /// In the copy, without the user's settings: their filters may be programs that it will lack.
    fn git(&self, arguments: &[&str]) -> Git {
        let mut git = Git::within(self.root);
        git.0
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_CONFIG_NOSYSTEM", "1");
        git.0.env("GIT_DEFAULT_REF_FORMAT", "files");
        git.args(arguments);
        git
    }

    fn is_partial(&self) -> bool {
        let is_promisor = |key: &str| key.starts_with("remote.") && key.ends_with(".promisor");
        self.settings.0.iter().any(|(key, _)| is_promisor(key))
    }

    fn copy_settings(&self) -> Result<()> {
        let (own, common) = (self.root.join(".git"), &self.source.common);
        let mut config = fs::read_to_string(own.join("config"))?;
        for remote in remotes_of(self.source)? {
            let fetch = quoted(&format!("+refs/heads/*:refs/remotes/{}/*", remote.name));
            let (name, url) = (quoted(&remote.name), quoted(&remote.url()));
            writeln!(config, "[remote {name}]\n\turl = {url}\n\tfetch = {fetch}")?;
            if self
                .settings
                .is_true(&format!("remote.{}.promisor", remote.name))
            {
                config += "\tpromisor = true\n";
            }
        }
        fs::create_dir(own.join("info"))?;
        if self.settings.is_true("core.sparsecheckout") {
            let patterns = "info/sparse-checkout";
            fs::copy(
                self.source.index.with_file_name(patterns),
                own.join(patterns),
            )?;
            let is_cone = self.settings.is_true("core.sparsecheckoutcone");
            writeln!(
                config,
                "[core]\n\tsparseCheckout = true\n\tsparseCheckoutCone = {is_cone}"
            )?;
        }
        fs::write(own.join("config"), config)?;
        if common.join("shallow").exists() {
            fs::copy(common.join("shallow"), own.join("shallow"))?;
        }

        let home = std::env::home_dir().unwrap_or_default();
        let default = crate::home::Xdg::Config
            .folder()
            .with_file_name("git/ignore");
        let users = self.settings.get("core.excludesfile");
        let users = users.map_or(default, |it| {
            it.strip_prefix("~/")
                .map_or(it.into(), |rest| home.join(rest))
        });
        let ignored =
            [users, common.join("info/exclude")].map(|it| fs::read(it).unwrap_or_default());
        Ok(fs::write(own.join("info/exclude"), ignored.join(&b'\n'))?)
    }

    /// Returns the objects that they name, a line each.
    fn write_refs(&self) -> Result<String> {
        let format = "--format=%(objectname) %(refname)";
        let listed = self
            .source
            .git([
                "for-each-ref",
                format,
                "refs/heads",
                "refs/remotes",
                "refs/tags",
            ])
            .output()?;
        let listed = String::from_utf8_lossy(&listed);
        let refs = listed.lines().filter_map(|line| line.split_once(' '));
        let mut refs = Vec::from_iter(
            refs.filter(|(_, name)| !name.starts_with(&format!("refs/heads/{BRANCH_PREFIX}"))),
        );
        let own = format!("refs/heads/{}", self.branch);
        refs.extend(self.head.as_deref().map(|head| (head, own.as_str())));
        let packed = String::from_iter(
            refs.iter()
                .map(|(object, name)| format!("{object} {name}\n")),
        );
        fs::write(self.root.join(".git/packed-refs"), packed)?;
        let objects = String::from_iter(refs.iter().map(|(object, _)| format!("{object}\n")));
        // The export tells the agent's branches from the user's by this.
        fs::write(self.root.join(".git/postern-start"), &objects)?;
        Ok(objects)
    }

    fn pack_history(&self, tips: &str) -> Result<()> {
        let objects = self.root.join(".git/objects");
        // Existing deltas are reused, and no new ones are looked for.
        let mut git = self.source.git([
            "pack-objects",
            "--quiet",
            "--revs",
            "--non-empty",
            "--window=0",
        ]);
        git.args(["--delta-base-offset"])
            .args(self.is_partial().then_some("--missing=allow-any"));
        git.args([objects.join("pack/pack")])
            .objects_in(&objects, &[&self.source.objects()]);
        for pack in git
            .input(tips)?
            .text()?
            .lines()
            .filter(|_| self.is_partial())
        {
            fs::write(objects.join(format!("pack/pack-{pack}.promisor")), "")?;
        }
        Ok(())
    }

    fn check_out(&self) -> Result<(String, Vec<String>)> {
        let scratch = tempfile::tempdir_in(self.start_objects)?;
        let index = scratch.path().join("index");
        if let Ok(original) = self.source.index.metadata() {
            fs::copy(&self.source.index, &index)?;
            // Git trusts what the index says of a file only if that is older than the index.
            File::open(&index)?.set_modified(original.modified()?)?;
        }
        let sources = self.source.objects();
        let staging = |arguments: &[&str]| {
            let mut git =
                self.source
                    .git(["-c", "core.splitIndex=false", "-c", "core.safecrlf=false"]);
            git.0.env("GIT_INDEX_FILE", &index);
            git.args(arguments)
                .objects_in(self.start_objects, &[&sources])
                .output()
        };
        staging(&["add", "--all", "--no-warn-embedded-repo"])?;
        let tree = String::from_utf8(staging(&["write-tree"])?)?
            .trim()
            .to_owned();

        let own = self.root.join(".git/objects");
        let in_copy = |arguments: &[&str]| {
            self.git(arguments)
                .objects_in(&own, &[self.start_objects, &sources])
                .output()
        };
        in_copy(&[
            "-c",
            "checkout.workers=0",
            "read-tree",
            "--reset",
            "-u",
            &tree,
        ])?;
        let links = git_link_paths(&in_copy(&["ls-files", "--stage", "-z"])?)?;
        // The user's changes are uncommitted here too.
        match &self.head {
            Some(head)
                if self
                    .source
                    .git(["rev-parse", &format!("{head}^{{tree}}")])
                    .text()?
                    == tree => {}
            Some(_) => {
                self.git(&["hash-object", "-w", "/dev/null"]).output()?;
                in_copy(&["reset", "--quiet", "--intent-to-add"])?;
            }
            None => drop(in_copy(&["read-tree", "--empty"])?),
        }
        Ok((tree, links))
    }
}

/// From `git ls-files --stage -z`.
fn git_link_paths(listed: &[u8]) -> Result<Vec<String>> {
    let links = listed
        .split(|byte| *byte == 0)
        .filter(|it| it.starts_with(b"160000 "));
    let path = |entry| {
        let entry = str::from_utf8(entry).context("the path of a submodule is not UTF-8")?;
        Ok(entry.split_once('\t').unwrap_or_default().1.to_owned())
    };
    links.map(path).collect()
}

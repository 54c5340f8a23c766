//! The copy that a run works on: history, tracked files and uncommitted changes.
//!
//! It shares no file with the repository, and gets only the objects that branches and tags reach.
//! A stash or a forgotten `git add` may hold what is ignored.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::BRANCH_PREFIX;
use super::record::{Folder, Part, Submodule};
use super::summary::some_of;
use crate::cli::project::remotes_of;
use crate::git::{Git, Repository, Settings, quoted};
use crate::terminal::notify;

const UNFINISHED: [&str; 4] = [
    "CHERRY_PICK_HEAD",
    "MERGE_HEAD",
    "rebase-apply",
    "rebase-merge",
];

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
    let made = copy.make(path);
    let part = made.with_context(|| format!("cannot copy {}", source.root.display()))?;
    for submodule in part.submodules.iter().filter(|it| it.is_copied) {
        let source = Repository::around(&source.root.join(&submodule.path))?;
        let path = Path::new(path).join(&submodule.path);
        copy_with_submodules(&source, &path.to_string_lossy(), folder, parts)?;
    }
    parts.push(part);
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
    fn make(&self, path: &str) -> Result<Part> {
        fs::create_dir_all(self.root)?;
        let format = format!("--object-format={}", self.source.object_format);
        let mut git = self.git("init --quiet --template= --initial-branch");
        git.args([&self.branch, &format]).output()?;
        self.copy_settings()?;
        self.say_what_differs();
        let refs = self.write_refs()?;
        let (start_tree, links) = std::thread::scope(|scope| {
            let packing = scope.spawn(|| self.pack_history(&refs));
            let checked_out = self
                .stage()
                .and_then(|tree| Ok((tree.clone(), self.check_out(&tree)?)));
            packing.join().map_err(|_| anyhow!("packing panicked"))??;
            checked_out
        })?;
        let submodule = |path: String| Submodule {
            is_copied: self.source.root.join(&path).join(".git").exists(),
            path,
        };
        Ok(Part {
            path: path.into(),
            start_commit: self.head.clone(),
            start_tree,
            start_refs: refs.lines().map(String::from).collect(),
            submodules: links.into_iter().map(submodule).collect(),
            delivered: None,
        })
    }

    fn say_what_differs(&self) {
        let root = self.source.root.display();
        if UNFINISHED
            .iter()
            .any(|name| self.source.index.with_file_name(name).exists())
        {
            notify(&format!(
                "a merge or the like is unfinished in {root}; the copy has its state as plain edits"
            ));
        }
        let attributes = fs::read(self.source.root.join(".gitattributes")).unwrap_or_default();
        if String::from_utf8_lossy(&attributes).contains("filter=") {
            notify(
                "no filter runs in the copy, so files such as those of Git LFS are as git stores them",
            );
        }
    }

    /// In the copy, without the user's settings: their filters may be programs that it will lack.
    fn git(&self, line: &str) -> Git {
        let mut git = Git::within(self.root);
        git.0
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_CONFIG_NOSYSTEM", "1");
        git.0.env("GIT_DEFAULT_REF_FORMAT", "files");
        git.args(line.split(' '));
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
        Ok(objects)
    }

    fn pack_history(&self, tips: &str) -> Result<()> {
        let objects = self.root.join(".git/objects");
        // Existing deltas are reused, and no new ones are looked for.
        let line = "pack-objects --quiet --revs --non-empty --window=0 --delta-base-offset";
        let mut git = self.source.git(line.split(' '));
        git.args(self.is_partial().then_some("--missing=allow-any"));
        git.args([objects.join("pack/pack")]);
        let packs = git
            .objects_in(&objects, &[&self.source.objects()])
            .input(tips)?
            .text()?;
        for pack in packs.lines().filter(|_| self.is_partial()) {
            fs::write(objects.join(format!("pack/pack-{pack}.promisor")), "")?;
        }
        Ok(())
    }

    /// Returns the tree of the user's files as they are, by way of an index of its own.
    fn stage(&self) -> Result<String> {
        let scratch = tempfile::tempdir_in(self.start_objects)?;
        let index = scratch.path().join("index");
        if let Ok(original) = self.source.index.metadata() {
            fs::copy(&self.source.index, &index)?;
            // Git trusts what the index says of a file only if that is older than the index.
            File::open(&index)?.set_modified(original.modified()?)?;
        }
        let git = |line: &str| {
            let mut git =
                self.source
                    .git(["-c", "core.splitIndex=false", "-c", "core.safecrlf=false"]);
            git.0.env("GIT_INDEX_FILE", &index);
            git.args(line.split(' '))
                .objects_in(self.start_objects, &[&self.source.objects()]);
            git
        };
        // An untracked repository within this one has its own idea of what is ignored.
        let listed = git("ls-files -z --others --exclude-standard --modified").output()?;
        let listed = String::from_utf8_lossy(&listed);
        let nested = Vec::from_iter(listed.split('\0').filter(|path| path.ends_with('/')));
        if let Some(paths) = some_of(nested.iter().copied()) {
            notify(&format!(
                "the copy lacks {paths}, since that is a repository but no submodule"
            ));
        }
        if !listed.is_empty() || self.source.root.join(".gitmodules").exists() {
            let left_out = nested
                .iter()
                .map(|path| format!(":(exclude,literal){path}"));
            git("add --all --sparse -- .").args(left_out).output()?;
        }
        git("write-tree").text()
    }

    /// Returns the paths of its submodules.
    fn check_out(&self, tree: &str) -> Result<Vec<String>> {
        let (own, sources) = (self.root.join(".git/objects"), self.source.objects());
        let git = |line: &str| {
            self.git(line)
                .objects_in(&own, &[self.start_objects, &sources])
                .output()
        };
        git(&format!(
            "-c checkout.workers=0 read-tree --reset -u {tree}"
        ))?;
        let links = git_link_paths(&git("ls-files --stage -z")?)?;
        // The user's changes are uncommitted here too.
        let Some(head) = &self.head else {
            return git("read-tree --empty").map(|_| links);
        };
        if self
            .source
            .git(["rev-parse", &format!("{head}^{{tree}}")])
            .text()?
            != tree
        {
            self.git("hash-object -w /dev/null").output()?;
            git("reset --quiet --intent-to-add")?;
        }
        Ok(links)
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

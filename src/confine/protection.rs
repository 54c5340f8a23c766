//! The mounts that keep single paths from a confined command.
//!
//! When the host replaces a file, the kernel drops the mounts on it in every namespace. Git, editors
//! and package upgrades all do that, so the mounts are watched and made again.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::mounts::{self, READ_ONLY, Tree, WRITABLE};
use super::spec::Spec;
use crate::git::{Survey, is_read_only};
use crate::way::Way;

const PINS: &str = "/.pins";
/// For changes that drop no mount.
const CHECK_EVERY_MS: u16 = 1000;
/// While a file is missing, since nothing announces its return.
const RETRY_EVERY_MS: u16 = 20;

pub struct Protection {
    /// Signals each change to this namespace's mounts.
    table: File,
    read_only: Vec<PathBuf>,
    /// Each path, and the file that is shown there.
    replaced: Vec<(PathBuf, File)>,
    /// Those of `read_only` that were writable for a moment.
    exposed: BTreeSet<PathBuf>,
    is_whole: bool,
}

impl Protection {
    /// `writable` has a second copy of each folder that the command can change.
    pub fn start(
        spec: &Spec,
        survey: &Survey,
        writable: Vec<(PathBuf, Tree)>,
        hidden: &[PathBuf],
    ) -> Result<Protection> {
        let own = spec.protected.iter().flat_map(|it| Way::to(it).paths());
        let protected = Vec::from_iter(survey.protected().cloned().chain(own));
        pin(
            protected.iter().chain(survey.pinned()).chain(hidden),
            writable,
        )
        .context("cannot hold its folders in place")?;
        let real = BTreeSet::from_iter(
            protected
                .into_iter()
                .filter(|it| it.exists() && !it.is_symlink()),
        );
        let is_at_risk = |path: &PathBuf| survey.roots().iter().any(|it| path.starts_with(it));
        let read_only = Vec::from_iter(real.into_iter().filter(is_at_risk));
        for path in &read_only {
            make_read_only(path).with_context(|| format!("cannot protect {}", path.display()))?;
        }
        for folder in hidden.iter().flat_map(|it| it.canonicalize()) {
            mounts::cover(&folder).with_context(|| format!("cannot hide {}", folder.display()))?;
        }
        Ok(Protection {
            table: File::open("/proc/self/mountinfo")?,
            read_only,
            replaced: Vec::new(),
            exposed: BTreeSet::new(),
            is_whole: true,
        })
    }

    pub fn replace(&mut self, path: PathBuf, file: File) -> io::Result<()> {
        show_at(&path, &file)?;
        self.replaced.push((path, file));
        Ok(())
    }

    pub fn check_within_ms(&self) -> u16 {
        if self.is_whole {
            CHECK_EVERY_MS
        } else {
            RETRY_EVERY_MS
        }
    }

    /// Makes each mount that is missing, even if another fails.
    pub fn restore(&mut self) {
        self.is_whole = true;
        for path in self.read_only.iter().filter(|path| !is_read_only(path)) {
            self.exposed.insert(path.clone());
            self.is_whole &= make_read_only(path).is_ok();
        }
        for (path, file) in &self.replaced {
            self.is_whole &= show_at(path, file).is_ok();
        }
    }

    /// Git's own settings need none, since the sweep has checked them.
    pub fn notices(mut self) -> impl Iterator<Item = String> {
        self.restore();
        let unchecked = self.exposed.into_iter();
        let unchecked = unchecked.filter(|it| it.exists() && !it.ends_with("config"));
        unchecked.map(|path| {
            let path = path.display();
            format!("{path} was replaced while the command ran, and so was writable for a moment")
        })
    }
}

impl AsFd for Protection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.table.as_fd()
    }
}

fn make_read_only(path: &Path) -> io::Result<()> {
    if is_read_only(path) {
        return Ok(());
    }
    Tree::copy(path, READ_ONLY)?.attach(path)
}

fn show_at(path: &Path, file: &File) -> io::Result<()> {
    if path.metadata()?.dev() == file.metadata()?.dev() {
        return Ok(());
    }
    Tree::of(file, READ_ONLY)?.attach(path)
}

/// Keeps these folders and links, and the folders above, from being moved aside and made anew.
///
/// The kernel refuses that for whatever is a mount point anywhere in the namespace. These mounts
/// lie in a hidden copy, where they stop no file from being renamed across them.
fn pin<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
    writable: Vec<(PathBuf, Tree)>,
) -> io::Result<()> {
    let ways = BTreeSet::from_iter(paths.flat_map(|path| path.ancestors()));
    for (number, (root, tree)) in writable.into_iter().enumerate() {
        let within = ways.iter().filter_map(|path| path.strip_prefix(&root).ok());
        let within = Vec::from_iter(within.filter(|path| !path.as_os_str().is_empty()));
        if within.is_empty() {
            continue;
        }
        let copy = Path::new(PINS).join(number.to_string());
        fs::create_dir_all(&copy)?;
        tree.attach(&copy)?;
        for path in within.into_iter().map(|path| copy.join(path)) {
            if path
                .symlink_metadata()
                .is_ok_and(|it| it.is_dir() || it.is_symlink())
            {
                Tree::copy(&path, WRITABLE)?.attach(&path)?;
            }
        }
    }
    if Path::new(PINS).exists() {
        mounts::cover(Path::new(PINS))?;
    }
    Ok(())
}

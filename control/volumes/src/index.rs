//! From a node's number to its file.
//!
//! Guests keep those numbers across freezes, forks and restarts, so the index is only a cache. What
//! it finds is checked, and what it lacks is searched for. Either way only this volume is looked at,
//! so a made-up number leads nowhere else.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::changes::{Changes, folder_cost, in_blocks, name_cost};
use crate::entry::{CONTENT, Entry, HELD, HELD_NODE, ROOT_NODE};
use crate::files::Files;

/// Some 40 MiB.
const MAX_NAMES: usize = if cfg!(test) { 1000 } else { 250_000 };
/// Beyond any real path. Names that are out of date can form a circle.
const MAX_STEPS: usize = 256;
/// After a scan, in units of what that took.
const REST: u32 = 3;

#[derive(Default)]
pub(crate) struct Index {
    /// Each with its parent.
    names: HashMap<u64, Vec<(u64, Box<OsStr>)>>,
    count: usize,
    /// The ledger's count of changes at which it had every name.
    complete_at: Option<u64>,
}

impl Index {
    pub fn insert(&mut self, entry: &Entry, parent: u64, name: &OsStr) {
        if self.count >= MAX_NAMES {
            *self = Index::default();
        }
        let names = self.names.entry(entry.node()).or_default();
        self.count -= names.len();
        let has_others = entry.metadata.is_file();
        names.retain(|known| has_others && (known.0, &*known.1) != (parent, name));
        names.push((parent, name.into()));
        self.count += names.len();
    }

    pub fn remove(&mut self, node: u64, parent: u64, name: &OsStr) {
        let mut names = self.names.remove(&node).unwrap_or_default();
        self.count -= names.len();
        names.retain(|known| (known.0, &*known.1) != (parent, name));
        self.count += names.len();
        self.names
            .extend((!names.is_empty()).then_some((node, names)));
    }

    /// It has noted the change that comes after this many.
    pub fn follow(&mut self, changes: u64) {
        self.complete_at = (self.complete_at == Some(changes)).then(|| changes.wrapping_add(1));
    }

    /// Newest first.
    fn paths(&self, node: u64) -> Vec<PathBuf> {
        let names = self.names.get(&node).into_iter().flatten().rev();
        let path = |(parent, name): &(u64, Box<OsStr>)| {
            Some(self.folder(*parent, MAX_STEPS)?.join(&**name))
        };
        match node {
            ROOT_NODE => vec![CONTENT.into()],
            _ => names.filter_map(path).collect(),
        }
    }

    fn folder(&self, node: u64, steps_left: usize) -> Option<PathBuf> {
        match node {
            ROOT_NODE => Some(CONTENT.into()),
            HELD_NODE => Some(HELD.into()),
            _ => {
                let (parent, name) = self.names.get(&node)?.last()?;
                Some(
                    self.folder(*parent, steps_left.checked_sub(1)?)?
                        .join(&**name),
                )
            }
        }
    }
}

impl Files {
    pub(crate) fn find(&self, node: u64) -> io::Result<Entry> {
        loop {
            if let Some(entry) = self.indexed(node)? {
                return Ok(entry);
            }
            let mut changes = self.change()?;
            match changes.rest_before_scan() {
                None | Some(Duration::ZERO) => return changes.find(node),
                // Without the lock, so that a reader does not hold writers up for this too.
                Some(rest) => {
                    drop(changes);
                    std::thread::sleep(rest);
                }
            }
        }
    }

    fn indexed(&self, node: u64) -> io::Result<Option<Entry>> {
        let paths = self.index.lock().paths(node);
        for path in paths {
            match self.at(path) {
                Ok(entry) if entry.node() == node => return Ok(Some(entry)),
                Err(error) if !is_elsewhere(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Changes<'_> {
    pub fn find(&mut self, node: u64) -> io::Result<Entry> {
        if let Some(entry) = self.files.indexed(node)? {
            return Ok(entry);
        }
        if let Some(rest) = self.rest_before_scan() {
            std::thread::sleep(rest);
            self.scan(Some(node))?;
        }
        self.files.indexed(node)?.ok_or(Errno::STALE.into())
    }

    /// `None` if the index has every name.
    fn rest_before_scan(&self) -> Option<Duration> {
        (self.files.index.lock().complete_at != Some(self.counts.changes))
            .then(|| (self.ledger.next_scan).saturating_duration_since(Instant::now()))
    }

    pub fn find_for_writing(&mut self, node: u64) -> io::Result<Entry> {
        let path = self.find(node)?.regular()?.path;
        self.files.open_with(path, OFlags::RDWR)
    }

    /// Makes the index anew, with `wanted` in it however large the volume is, and counts its bytes.
    pub fn scan(&mut self, wanted: Option<u64>) -> io::Result<()> {
        let (files, began) = (self.files, Instant::now());
        let mut index = Index {
            complete_at: Some(self.counts.changes),
            ..Index::default()
        };
        let (mut used, mut linked, mut found) = (
            folder_cost(files.at(CONTENT)?.metadata.len()),
            HashSet::new(),
            None,
        );
        for top in [HELD, CONTENT] {
            files.walk(&files.at(top)?, &mut |parent, entry| {
                let Entry { metadata, path, .. } = entry;
                let is_new =
                    metadata.is_file() && (metadata.nlink() == 1 || linked.insert(metadata.ino()));
                let content = if metadata.is_dir() {
                    folder_cost(metadata.len())
                } else if is_new {
                    in_blocks(metadata.len())
                } else {
                    0
                };
                used = used.saturating_add(name_cost(parent) + content);
                if index.count < MAX_NAMES / 2 {
                    index.insert(entry, parent.node(), path.file_name().unwrap_or_default());
                } else {
                    index.complete_at = None;
                }
                if Some(entry.node()) == wanted {
                    found = Some(path.clone());
                }
                Ok(true)
            })?;
        }
        let mut known = files.index.lock();
        // Where it cannot have every name, it keeps those that are in use.
        if index.complete_at.is_some() || known.count > MAX_NAMES - MAX_STEPS {
            *known = index;
        }
        for path in found.iter().flat_map(|path| path.ancestors()) {
            if let Some(parent) = path.parent().filter(|it| *it != "") {
                known.insert(
                    &files.at(path)?,
                    files.at(parent)?.node(),
                    path.file_name().unwrap_or_default(),
                );
            }
        }

        self.counts.used = used;
        self.ledger.next_scan = Instant::now() + REST * began.elapsed();
        Ok(())
    }
}

fn is_elsewhere(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::STALE)
    )
}

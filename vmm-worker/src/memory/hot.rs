//! The pages that a guest touched soon after earlier wakes. They are only a hint.
//!
//! The file is `MAGIC`, then two little-endian 32-bit numbers a run: its first page and its end.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde::{Deserialize, Serialize};

use super::{Extent, PAGE, Snapshot, joined};

pub const HOT_FILE: &str = "memory.hot";
const MAGIC: &[u8; 8] = b"PSTNHOT1";
/// 256 MiB.
const MAX_PAGES: usize = 64 * 1024;
/// Reading across a shorter gap costs less than another request.
const MIN_GAP: usize = 16;

/// Sorted and disjoint runs of pages.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HotSet(Vec<Range<usize>>);

impl HotSet {
    pub fn new(runs: Vec<Range<usize>>) -> HotSet {
        HotSet(joined(runs, MIN_GAP))
    }

    /// Empty if the version has none, or one that cannot be read.
    pub fn read(folder: &Path) -> HotSet {
        let bytes = std::fs::read(folder.join(HOT_FILE)).unwrap_or_default();
        let runs = bytes.strip_prefix(MAGIC).unwrap_or_default();
        let (numbers, _) = runs.as_chunks::<4>();
        let number = |bytes| u32::from_le_bytes(bytes) as usize;
        let (pairs, _) = numbers.as_chunks::<2>();
        let runs = pairs.iter().map(|&[first, end]| number(first)..number(end));
        HotSet::new(runs.collect())
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        for number in self.0.iter().flat_map(|run| [run.start, run.end]) {
            bytes.extend((number as u32).to_le_bytes());
        }
        crate::file::create_private(&folder.join(HOT_FILE))?.write_all(&bytes)
    }

    /// With the pages of `earlier` too, while there is room.
    pub fn after(&self, earlier: &HotSet) -> HotSet {
        let both = HotSet::new([&self.0[..], &earlier.0].concat());
        let fits = both.0.iter().map(Range::len).sum::<usize>() <= MAX_PAGES;
        if fits { both } else { self.clone() }
    }

    /// Has the kernel read these pages into its cache, ahead of the guest's faults.
    pub fn preload(&self, snapshot: &Snapshot) {
        for (part, at) in self.stored_in(snapshot, MAX_PAGES) {
            let (offset, length) = ((at * PAGE) as i64, (part.count * PAGE) as i64);
            let advice = PosixFadviseAdvice::POSIX_FADV_WILLNEED;
            let _ = posix_fadvise(snapshot.file(part.layer), offset, length, advice);
        }
    }

    /// The first `budget` of these pages that `snapshot` stores, with where their layer has them.
    pub fn stored_in(&self, snapshot: &Snapshot, mut budget: usize) -> Vec<(Extent, usize)> {
        let mut stored = Vec::new();
        for run in &self.0 {
            for part in snapshot.within(run.start, run.end.min(run.start + budget)) {
                if let Some(at) = part.stored_at {
                    stored.push((part, at));
                    budget -= part.count;
                }
            }
        }
        stored
    }
}

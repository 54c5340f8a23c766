//! Saved guest memory as a stack of layers.
//!
//! A layer is a file of pages and an index of the runs of pages that it decides. The *base* layer
//! keeps each page at its offset in guest memory, in a sparse file that can be mapped whole.
//! Layers above it are packed.

mod capture;
mod hot;
mod layer;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub use capture::{WorkerMemory, WriteTracker};
pub use hot::{HOT_FILE, HotSet};
use layer::{BATCH, ZERO_BATCH};
pub use layer::{Extent, LayerFiles, LayerWriter};

pub use crate::machine::PAGE;

/// The memory that a base layer and those above it add up to. With no layers it is all zero.
#[derive(Default)]
pub struct Snapshot {
    files: Vec<File>,
    /// Sorted and disjoint; a page in none of them is zero.
    extents: Vec<Extent>,
}

impl Snapshot {
    pub fn open(layers: Vec<LayerFiles>, pages: usize) -> io::Result<Self> {
        let mut snapshot = Self::default();
        for (number, files) in layers.into_iter().enumerate() {
            let upper = files.read_index(number, pages)?;
            snapshot.extents = overlay(&snapshot.extents, &upper);
            snapshot.files.push(files.pages);
        }
        Ok(snapshot)
    }

    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    pub fn file(&self, layer: usize) -> &File {
        &self.files[layer]
    }

    /// Fills `buffer`, which is as long as `extent`.
    pub fn read_extent(&self, extent: &Extent, buffer: &mut [u8]) -> io::Result<()> {
        match extent.stored_at {
            Some(at) => self.files[extent.layer].read_exact_at(buffer, (at * PAGE) as u64),
            None => {
                zero(buffer);
                Ok(())
            }
        }
    }

    /// Fills `buffer` with whole pages from `first` on.
    pub fn read(&self, first: usize, buffer: &mut [u8]) -> io::Result<()> {
        let end = first + buffer.len() / PAGE;
        zero(buffer);
        for part in self.within(first, end) {
            let destination = &mut buffer[(part.first - first) * PAGE..][..part.count * PAGE];
            self.read_extent(&part, destination)?;
        }
        Ok(())
    }

    /// The parts of the extents that lie in `first..end`.
    fn within(&self, first: usize, end: usize) -> impl Iterator<Item = Extent> {
        let skipped = self.extents.partition_point(|e| e.end() <= first);
        let overlapping = self.extents[skipped..]
            .iter()
            .take_while(move |e| e.first < end);
        overlapping.map(move |extent| extent.clipped(first, end))
    }

    /// Adds to `into` the pages that the layers from `lowest` up decide.
    pub fn merge(&self, lowest: usize, into: &mut LayerWriter) -> io::Result<()> {
        let decided = Vec::from_iter(self.extents.iter().filter(|e| e.layer >= lowest));
        for alike in decided.chunk_by(|a, b| a.is_free == b.is_free) {
            if alike[0].is_free {
                alike
                    .iter()
                    .for_each(|run| into.add_free(run.first..run.end()));
            } else {
                self.read_runs(alike.iter().copied(), |first, data| into.add(first, data))?;
            }
        }
        Ok(())
    }

    /// Adds to `into` what it takes to make this memory out of `parent`'s, whatever that is.
    pub fn rebase(&self, parent: &Snapshot, into: &mut LayerWriter) -> io::Result<()> {
        let either = self.extents.iter().chain(&parent.extents);
        let runs = joined(either.map(|run| run.first..run.end()).collect(), 1);
        let (mut now, mut before) = (vec![0; BATCH * PAGE], vec![0; BATCH * PAGE]);
        for batch in runs.into_iter().flat_map(batches) {
            let now = &mut now[..batch.len() * PAGE];
            self.read(batch.start, now)?;
            parent.add_changes(batch.start, now, &mut before, into)?;
        }
        Ok(())
    }

    /// Adds to a layer above this one those of a batch of pages that differ from it.
    fn add_changes(
        &self,
        first: usize,
        now: &[u8],
        buffer: &mut [u8],
        layer: &mut LayerWriter,
    ) -> io::Result<()> {
        let before = &mut buffer[..now.len()];
        self.read(first, before)?;
        // A page that was free is added even as zeros, since a restore leaves it as it is.
        let mut was_free = [false; BATCH];
        for run in self
            .within(first, first + now.len() / PAGE)
            .filter(|e| e.is_free)
        {
            was_free[run.first - first..][..run.count].fill(true);
        }
        let pairs = now.chunks_exact(PAGE).zip(before.chunks_exact(PAGE));
        for ((page, was_free), (now, before)) in (first..).zip(was_free).zip(pairs) {
            if was_free || now != before || layer.earlier(page).is_some() {
                layer.add(page, now)?;
            }
        }
        Ok(())
    }

    /// What a restore must lay over the base layer.
    pub fn upper_extents(&self) -> impl Iterator<Item = &Extent> {
        self.extents.iter().filter(|e| e.layer > 0 && !e.is_free)
    }

    fn read_runs<'a>(
        &self,
        extents: impl Iterator<Item = &'a Extent>,
        mut visit: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = Vec::new();
        for extent in extents {
            for batch in batches(extent.first..extent.end()) {
                if buffer.len() < batch.len() * PAGE {
                    buffer = vec![0; batch.len() * PAGE];
                }
                let data = &mut buffer[..batch.len() * PAGE];
                self.read_extent(&extent.clipped(batch.start, batch.end), data)?;
                visit(batch.start, data)?;
            }
        }
        Ok(())
    }
}

/// Lays `upper` over `lower`. Both are sorted and disjoint, and so is the result.
fn overlay(lower: &[Extent], upper: &[Extent]) -> Vec<Extent> {
    let mut result = Vec::with_capacity(lower.len() + 2 * upper.len());
    let mut next_lower = 0;
    let mut gap_start = 0;
    for cover in upper.iter().map(Some).chain([None]) {
        let gap_end = cover.map_or(usize::MAX, |cover| cover.first);
        while let Some(extent) = lower.get(next_lower).filter(|e| e.first < gap_end) {
            if extent.end() > gap_start && gap_start < gap_end {
                result.push(extent.clipped(gap_start, gap_end));
            }
            if extent.end() > gap_end {
                break;
            }
            next_lower += 1;
        }
        if let Some(cover) = cover {
            result.push(*cover);
            gap_start = cover.end();
        }
    }
    result
}

/// Sorts runs, and joins those that overlap or have fewer than `min_gap` pages between them.
pub fn joined(mut runs: Vec<Range<usize>>, min_gap: usize) -> Vec<Range<usize>> {
    runs.sort_by_key(|run| run.start);
    let mut joined: Vec<Range<usize>> = Vec::new();
    for run in runs.into_iter().filter(|run| !run.is_empty()) {
        match joined.last_mut() {
            Some(last) if run.start < last.end + min_gap => last.end = last.end.max(run.end),
            _ => joined.push(run),
        }
    }
    joined
}

fn batches(pages: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = pages.end;
    pages.step_by(BATCH).map(move |at| at..end.min(at + BATCH))
}

/// A copy, because `fill` goes byte by byte in an unoptimised build.
fn zero(buffer: &mut [u8]) {
    for part in buffer.chunks_mut(ZERO_BATCH.len()) {
        part.copy_from_slice(&ZERO_BATCH[..part.len()]);
    }
}

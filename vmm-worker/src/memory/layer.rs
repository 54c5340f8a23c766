//! The two files of a memory layer.
//!
//! The index is `MAGIC`, then three little-endian 32-bit numbers a run, in rising order: its first
//! page, its length, and the page of the data file where it starts, or else `ZERO` or `FREE`.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::overlay;
use crate::error::damaged;
use crate::file::create_private;
use crate::machine::PAGE;

const INDEX: &str = "memory.index";
const PAGES: &str = "memory.pages";
const MAGIC: &[u8; 8] = b"PSTNMEM2";
/// The same format, without `FREE`.
const FIRST_MAGIC: &[u8; 8] = b"PSTNMEM1";
const ENTRY: usize = 12;
const ZERO: u32 = u32::MAX;
const FREE: u32 = u32::MAX - 1;

/// Pages moved by one read or write.
pub(super) const BATCH: usize = 256;

pub(super) static ZERO_BATCH: [u8; BATCH * PAGE] = [0; BATCH * PAGE];

/// A run of pages that one layer decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub first: usize,
    pub count: usize,
    pub layer: usize,
    /// The page in the layer's file where the run starts; `None` for pages that became zero.
    pub stored_at: Option<usize>,
    /// The guest has given these pages back. They read as zero, but a restore may leave anything.
    pub is_free: bool,
}

impl Extent {
    pub fn end(&self) -> usize {
        self.first + self.count
    }

    /// The part within `from..to`, which must overlap this run.
    pub(super) fn clipped(&self, from: usize, to: usize) -> Self {
        let first = from.max(self.first);
        Self {
            first,
            count: to.min(self.end()) - first,
            stored_at: self.stored_at.map(|at| at + first - self.first),
            ..*self
        }
    }
}

pub struct LayerFiles {
    pub index: File,
    pub pages: File,
}

impl LayerFiles {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            index: File::open(folder.join(INDEX))?,
            pages: File::open(folder.join(PAGES))?,
        })
    }

    /// Reads the index of layer number `layer`, where 0 is the base, of a guest with `pages` pages.
    pub(super) fn read_index(&self, layer: usize, pages: usize) -> io::Result<Vec<Extent>> {
        let length = self.index.metadata()?.len() as usize;
        if length > MAGIC.len() + pages * ENTRY {
            return Err(damaged("the memory index is too long"));
        }
        let mut bytes = vec![0; length];
        self.index.read_exact_at(&mut bytes, 0)?;
        let entries = bytes
            .strip_prefix(MAGIC)
            .or(bytes.strip_prefix(FIRST_MAGIC));
        let entries = entries.map(<[u8]>::as_chunks::<ENTRY>);
        let Some((entries, [])) = entries else {
            return Err(damaged("the memory index has an unknown format"));
        };

        let stored = self.pages.metadata()?.len() as usize / PAGE;
        if layer == 0 && stored != pages {
            return Err(damaged("the base memory layer has the wrong size"));
        }
        let mut extents = Vec::with_capacity(entries.len());
        let mut previous_end = 0;
        for entry in entries {
            let number =
                |i: usize| u32::from_le_bytes([entry[i], entry[i + 1], entry[i + 2], entry[i + 3]]);
            let extent = Extent {
                first: number(0) as usize,
                count: number(4) as usize,
                layer,
                stored_at: (number(8) < FREE).then_some(number(8) as usize),
                is_free: number(8) == FREE,
            };
            if extent.count == 0
                || extent.first < previous_end
                || extent.end() > pages
                || (extent.stored_at).is_some_and(|at| at + extent.count > stored)
                || (layer == 0 && extent.stored_at != Some(extent.first))
            {
                return Err(damaged("the memory index does not fit its pages"));
            }
            previous_end = extent.end();
            extents.push(extent);
        }
        Ok(extents)
    }
}

pub struct LayerWriter {
    files: LayerFiles,
    is_base: bool,
    extents: Vec<Extent>,
    /// What an earlier pass added, which holds wherever this one adds nothing.
    earlier: Vec<Extent>,
    stored: usize,
    /// Pages not written yet, which belong in the file from page `pending_at` on.
    pending: Vec<u8>,
    pending_at: usize,
}

impl LayerWriter {
    pub fn base(folder: &Path, pages: usize) -> io::Result<Self> {
        let mut writer = Self::upper(folder)?;
        writer.files.pages.set_len((pages * PAGE) as u64)?;
        writer.is_base = true;
        Ok(writer)
    }

    pub fn upper(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            files: LayerFiles {
                index: create_private(&folder.join(INDEX))?,
                pages: create_private(&folder.join(PAGES))?,
            },
            is_base: false,
            extents: Vec::new(),
            earlier: Vec::new(),
            stored: 0,
            pending: Vec::with_capacity(BATCH * PAGE),
            pending_at: 0,
        })
    }

    /// Adds whole pages from `first` on. Calls come in rising order of pages.
    pub fn add(&mut self, first: usize, data: &[u8]) -> io::Result<()> {
        for (page, data) in (first..).zip(data.chunks_exact(PAGE)) {
            // A page is stored over its earlier copy, even as zeros, so that nothing stale stays.
            let earlier = self.earlier(page).and_then(|it| it.stored_at);
            if earlier.is_some() || data != &ZERO_BATCH[..PAGE] {
                let at = earlier.unwrap_or(if self.is_base { page } else { self.stored });
                self.store(at, data)?;
                self.stored += usize::from(earlier.is_none());
                self.note(page..page + 1, Some(at), false);
            } else if !self.is_base {
                self.note(page..page + 1, None, false);
            }
        }
        Ok(())
    }

    /// Marks pages as given back, in the same rising order.
    pub fn add_free(&mut self, pages: Range<usize>) {
        if !self.is_base {
            self.note(pages, None, true);
        }
    }

    /// The next calls start again from the first page, and replace what they add a second time.
    pub fn end_pass(&mut self) -> io::Result<()> {
        self.earlier = overlay(&self.earlier, &std::mem::take(&mut self.extents));
        self.write_pending()
    }

    /// What an earlier pass made of this page.
    pub(super) fn earlier(&self, page: usize) -> Option<Extent> {
        let skipped = self.earlier.partition_point(|run| run.end() <= page);
        let run = self.earlier.get(skipped).filter(|run| run.first <= page)?;
        Some(run.clipped(page, page + 1))
    }

    /// Returns the bytes of pages stored.
    pub fn finish(mut self) -> io::Result<u64> {
        self.end_pass()?;
        let mut index = MAGIC.to_vec();
        for extent in &self.earlier {
            let marker = if extent.is_free { FREE } else { ZERO };
            let stored_at = extent.stored_at.map_or(marker, |at| at as u32);
            for number in [extent.first as u32, extent.count as u32, stored_at] {
                index.extend_from_slice(&number.to_le_bytes());
            }
        }
        self.files.index.write_all(&index)?;
        Ok((self.stored * PAGE) as u64)
    }

    fn note(&mut self, pages: Range<usize>, stored_at: Option<usize>, is_free: bool) {
        let is_alike = |last: &Extent| {
            last.stored_at.map(|at| at + last.count) == stored_at && last.is_free == is_free
        };
        match self.extents.last_mut() {
            Some(last) if last.end() == pages.start && is_alike(last) => last.count += pages.len(),
            _ => self.extents.push(Extent {
                first: pages.start,
                count: pages.len(),
                layer: 0,
                stored_at,
                is_free,
            }),
        }
    }

    fn store(&mut self, at: usize, data: &[u8]) -> io::Result<()> {
        let waiting = self.pending.len() / PAGE;
        if waiting == BATCH || at != self.pending_at + waiting {
            self.write_pending()?;
            self.pending_at = at;
        }
        self.pending.extend_from_slice(data);
        Ok(())
    }

    fn write_pending(&mut self) -> io::Result<()> {
        let offset = (self.pending_at * PAGE) as u64;
        self.files.pages.write_all_at(&self.pending, offset)?;
        self.pending.clear();
        Ok(())
    }
}

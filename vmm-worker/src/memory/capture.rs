//! A worker's guest memory, seen from the gateway.
//!
//! Workers map saved memory privately, so a page that was written is anonymous, in memory or in
//! swap, and any other still equals the snapshot. The kernel's page map tells them apart: there is
//! no dirty log to keep, and writes by emulated devices count like the guest's own.
//!
//! A page that the guest gave back looks untouched again, so the worker keeps a list of those.
//!
//! Memory can also be captured while the guest runs. The page map's soft-dirty bit then shows what
//! was written meanwhile, and only that is captured again in the pause.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{BATCH, HotSet, LayerWriter, PAGE, Snapshot, batches, joined};

// Bits of the most significant byte of a page map entry.
const PRESENT: u8 = 1 << 7;
const SWAPPED: u8 = 1 << 6;
const FILE_BACKED: u8 = 1 << 5;
/// Of the byte below that.
const SOFT_DIRTY: u8 = 1 << 7;
/// What makes `clear_refs` clear the soft-dirty bits.
const CLEAR_SOFT_DIRTY: &[u8] = b"4";

const ENTRY: usize = 8;
const ENTRIES_PER_READ: usize = 32 * 1024;

pub struct WorkerMemory {
    memory: File,
    page_map: File,
    address: u64,
    pages: usize,
}

impl WorkerMemory {
    /// The files stay bound to the process that had `pid` at this moment.
    pub fn open(pid: u32, address: u64, pages: usize) -> io::Result<Self> {
        let mut options = File::options();
        let options = options.read(true).write(true);
        Ok(Self {
            memory: options.open(format!("/proc/{pid}/mem"))?,
            page_map: File::open(format!("/proc/{pid}/pagemap"))?,
            address,
            pages,
        })
    }

    /// Copies in what the layers above the base decide, for a worker that maps only the base.
    /// Each page is a fault, and the worker is idle meanwhile, so two threads share the runs.
    pub fn write_upper_layers(&self, snapshot: &Snapshot) -> io::Result<()> {
        let upper = Vec::from_iter(snapshot.upper_extents());
        let next = AtomicUsize::new(0);
        let write = || {
            let own = std::iter::from_fn(|| upper.get(next.fetch_add(1, Ordering::Relaxed)));
            snapshot.read_runs(own.copied(), |first, data| {
                self.memory.write_all_at(data, self.address_of(first))
            })
        };
        std::thread::scope(|scope| {
            let helper = std::thread::Builder::new().spawn_scoped(scope, write)?;
            let written = write();
            let helped = helper.join().map_err(|_| io::ErrorKind::Other)?;
            helped.and(written)
        })
    }

    /// Adds to `layer` the pages that differ from `parent`, the snapshot that the worker started on
    /// or a later one of its own. A page that was once written stays private until it is given back,
    /// so none is missed. `freed` are those that were given back at any time since the start.
    ///
    /// Returns the bytes of `parent` that the layer hides with nothing.
    pub fn capture(
        &self,
        parent: &Snapshot,
        freed: Vec<Range<usize>>,
        layer: &mut LayerWriter,
    ) -> io::Result<u64> {
        let freed = joined(freed, 1);
        let mut hidden = 0;
        let mut now = vec![0; BATCH * PAGE];
        let mut before = vec![0; BATCH * PAGE];
        let mut done = 0;
        for batch in self.pages_where(is_private)?.into_iter().flat_map(batches) {
            hidden += add_free(done..batch.start, &freed, parent, layer);
            done = batch.end;
            let now = self.read(&batch, &mut now)?;
            parent.add_changes(batch.start, now, &mut before, layer)?;
        }
        hidden += add_free(done..self.pages, &freed, parent, layer);
        Ok((hidden * PAGE) as u64)
    }

    /// The same as `capture` would add now, where `layer` has had one since [`WriteTracker::start`].
    /// Pages that were given back since then are left for the next save.
    pub fn capture_rewritten(&self, parent: &Snapshot, layer: &mut LayerWriter) -> io::Result<()> {
        layer.end_pass()?;
        let mut now = vec![0; BATCH * PAGE];
        let mut before = vec![0; BATCH * PAGE];
        let rewritten = self.pages_where(|entry| is_private(entry) && is_soft_dirty(entry))?;
        for batch in rewritten.into_iter().flat_map(batches) {
            let now = self.read(&batch, &mut now)?;
            parent.add_changes(batch.start, now, &mut before, layer)?;
        }
        Ok(())
    }

    fn read<'a>(&self, batch: &Range<usize>, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let data = &mut buffer[..batch.len() * PAGE];
        self.memory
            .read_exact_at(data, self.address_of(batch.start))?;
        Ok(data)
    }

    fn address_of(&self, page: usize) -> u64 {
        self.address + (page * PAGE) as u64
    }

    /// The pages that the worker has read or written so far.
    pub fn touched(&self) -> io::Result<HotSet> {
        self.pages_where(|entry| entry[ENTRY - 1] & PRESENT != 0)
            .map(HotSet::new)
    }

    fn pages_where(&self, is_wanted: fn(&[u8]) -> bool) -> io::Result<Vec<Range<usize>>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut buffer = vec![0; ENTRIES_PER_READ * ENTRY];
        for first in (0..self.pages).step_by(ENTRIES_PER_READ) {
            let entries = &mut buffer[..ENTRIES_PER_READ.min(self.pages - first) * ENTRY];
            let offset = self.address_of(first) / PAGE as u64 * ENTRY as u64;
            self.page_map.read_exact_at(entries, offset)?;
            for (number, group) in entries.chunks(BATCH * ENTRY).enumerate() {
                // Most memory is untouched: long runs of one and the same entry.
                if !is_wanted(&group[..ENTRY]) && group[ENTRY..] == group[..group.len() - ENTRY] {
                    continue;
                }
                for (page, entry) in (first + number * BATCH..).zip(group.chunks_exact(ENTRY)) {
                    if !is_wanted(entry) {
                        continue;
                    }
                    match runs.last_mut() {
                        Some(run) if run.end == page => run.end += 1,
                        _ => runs.push(page..page + 1),
                    }
                }
            }
        }
        Ok(runs)
    }
}

/// Has the kernel note which pages a worker writes.
pub struct WriteTracker(File);

impl WriteTracker {
    /// `None` on a kernel without `CONFIG_MEM_SOFT_DIRTY`, which takes the request and notes nothing.
    pub fn open(pid: u32) -> io::Result<Option<Self>> {
        // Nothing clears this process's own bits, so its stack has one unless there are none.
        let mut entry = [0; ENTRY];
        let offset = std::hint::black_box(&entry).as_ptr().addr() / PAGE * ENTRY;
        File::open("/proc/self/pagemap")?.read_exact_at(&mut entry, offset as u64)?;
        let open = || {
            File::options()
                .write(true)
                .open(format!("/proc/{pid}/clear_refs"))
        };
        is_soft_dirty(&entry).then(|| open().map(Self)).transpose()
    }

    /// Forgets the writes so far. KVM's mappings are write-protected with the worker's own.
    pub fn start(mut self) -> io::Result<()> {
        self.0.write_all(CLEAR_SOFT_DIRTY)
    }
}

/// Marks the `unwritten` pages that were `freed` and that `parent` stores. Returns their number.
fn add_free(
    unwritten: Range<usize>,
    freed: &[Range<usize>],
    parent: &Snapshot,
    layer: &mut LayerWriter,
) -> usize {
    let skipped = freed.partition_point(|run| run.end <= unwritten.start);
    let overlapping = freed[skipped..]
        .iter()
        .take_while(|run| run.start < unwritten.end);
    let mut count = 0;
    for run in overlapping.filter(|_| !unwritten.is_empty()) {
        let stored = parent.within(run.start.max(unwritten.start), run.end.min(unwritten.end));
        for part in stored.filter(|part| part.stored_at.is_some()) {
            layer.add_free(part.first..part.end());
            count += part.count;
        }
    }
    count
}

fn is_private(entry: &[u8]) -> bool {
    let flags = entry[ENTRY - 1];
    flags & SWAPPED != 0 || flags & (PRESENT | FILE_BACKED) == PRESENT
}

fn is_soft_dirty(entry: &[u8]) -> bool {
    entry[ENTRY - 2] & SOFT_DIRTY != 0
}

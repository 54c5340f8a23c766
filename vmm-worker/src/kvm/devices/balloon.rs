//! virtio-balloon: the guest gives back the memory that it frees, and more when it is asked to.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::virtio::{Backend, Description, QUEUE_SIZE, Request, Served, Wait, next_request};
use crate::kvm::layout::HOLE;
use crate::kvm::protocol::FREED_BLOCK;
use crate::memory::{PAGE, joined};

const F_DEFLATE_ON_OOM: u64 = 1 << 2;
const F_REPORTING: u64 = 1 << 5;
const INFLATE_QUEUE: usize = 0;
const REPORTING_QUEUE: usize = 2;
/// Linux sends no more in one request.
const MAX_PAGES_PER_REQUEST: u64 = 256;

pub struct Balloon {
    /// A byte for each `FREED_BLOCK` of memory.
    freed: File,
}

/// The pages that the guest is asked for, and those that it says it has given.
pub fn config(pages: u32) -> Vec<u8> {
    [pages, 0].map(u32::to_le_bytes).concat()
}

impl Balloon {
    pub fn new(freed: File) -> Self {
        Self { freed }
    }

    fn take_reported(&self, request: Request, memory: &GuestMemoryMmap) {
        for part in request.writable().take(QUEUE_SIZE.into()) {
            let start = part.addr().0;
            self.release(start..start.saturating_add(part.len().into()), memory);
        }
    }

    fn take_listed(&self, request: Request, memory: &GuestMemoryMmap) -> Option<()> {
        let mut list = Vec::new();
        let reader = request.reader(memory).ok()?;
        reader
            .take(4 * MAX_PAGES_PER_REQUEST)
            .read_to_end(&mut list)
            .ok()?;
        let pages = list
            .as_chunks()
            .0
            .iter()
            .map(|&it| u32::from_le_bytes(it) as usize);
        for run in joined(pages.map(|page| page..page + 1).collect(), 1) {
            self.release((run.start * PAGE) as u64..(run.end * PAGE) as u64, memory);
        }
        Some(())
    }

    /// Does nothing to a range that is not whole pages of the guest's memory.
    fn release(&self, range: Range<u64>, memory: &GuestMemoryMmap) {
        let length = (range.end - range.start) as usize;
        let is_whole = (range.start | range.end).is_multiple_of(PAGE as u64);
        let Some(pages) = memory
            .get_slice(GuestAddress(range.start), length)
            .ok()
            .filter(|_| is_whole)
        else {
            return;
        };
        // SAFETY: the range is guest memory, to which no reference is ever made. It stays mapped.
        unsafe {
            libc::madvise(
                pages.ptr_guard_mut().as_ptr().cast(),
                length,
                libc::MADV_DONTNEED,
            )
        };

        let hole = if range.start < HOLE.end {
            0
        } else {
            HOLE.end - HOLE.start
        };
        let first = (range.start - hole).div_ceil(FREED_BLOCK);
        let count = ((range.end - hole) / FREED_BLOCK).saturating_sub(first);
        let _ = self.freed.write_all_at(&vec![1; count as usize], first);
    }
}

impl Backend for Balloon {
    fn describe(&self) -> Description {
        Description {
            id: VIRTIO_ID_BALLOON,
            features: F_DEFLATE_ON_OOM | F_REPORTING,
            queues: 3,
            config: config(0),
        }
    }

    fn activate(&mut self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> Served<Wait> {
        let mut wait = Wait::Doorbell;
        for (number, queue) in queues.iter_mut().enumerate() {
            let Some(request) = next_request(queue, memory)? else {
                continue;
            };
            let head = request.head_index();
            match number {
                INFLATE_QUEUE => _ = self.take_listed(request, memory),
                REPORTING_QUEUE => self.take_reported(request, memory),
                // A page that the guest takes back is faulted in when it is used.
                _ => {}
            }
            queue.add_used(memory, head, 0)?;
            wait = Wait::Nothing;
        }
        Ok(wait)
    }
}

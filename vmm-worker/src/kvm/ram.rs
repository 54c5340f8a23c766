//! Guest memory: one private mapping, with saved pages mapped into it from their layers.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use super::layout::HOLE;
use crate::error::{Result, Step};
use crate::memory::{Extent, PAGE, Snapshot};

const PROTECTION: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_NORESERVE;

/// KVM uses large mappings only where the host's and the guest's addresses are both aligned to this.
const LARGE_PAGE: usize = 2 << 20;

/// For the base layer, and again for the layers above. Each mapping may split another in two, and
/// Linux allows a process 65,530 by default.
const MAX_MAPPINGS: usize = 8192;
/// A shorter gap in the base layer is mapped with its neighbours: a hole in the file reads as zero.
const MIN_GAP: usize = 512;

/// Never unmapped: KVM and the devices use it until the process ends.
pub struct Ram {
    start: *mut u8,
    pages: usize,
}

impl Ram {
    pub fn new(pages: usize, saved: &Snapshot) -> io::Result<Self> {
        // SAFETY: a mapping at an address of the kernel's choice replaces nothing.
        let room = unsafe { map(std::ptr::null_mut(), pages + LARGE_PAGE / PAGE, 0, None) }?;
        let start = room.map_addr(|address| address.next_multiple_of(LARGE_PAGE));
        // SAFETY: advice on our own mapping. It changes no content, and may be refused.
        unsafe { libc::madvise(start.cast(), pages * PAGE, libc::MADV_HUGEPAGE) };
        let mut ram = Self { start, pages };
        ram.map_base(saved)?;
        ram.apply_upper_layers(saved)?;
        Ok(ram)
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    /// Gives the memory to `vm`, and returns the devices' view of it.
    pub fn attach(self, vm: &VmFd) -> Result<GuestMemoryMmap> {
        let size = (self.pages * PAGE) as u64;
        let low = size.min(HOLE.start);
        let mut regions = Vec::new();
        for (slot, guest, offset, size) in [(0, 0, 0, low), (1, HOLE.end, low, size - low)] {
            if size == 0 {
                continue;
            }
            let host = self.start.wrapping_add(offset as usize);
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: guest,
                memory_size: size,
                userspace_addr: host as u64,
            };
            // SAFETY: the range lies within our mapping, which lasts as long as the process.
            unsafe { vm.set_user_memory_region(region) }.step("give the VM its memory")?;
            // SAFETY: as above.
            let view = unsafe { MmapRegion::build_raw(host, size as usize, PROTECTION, PRIVATE) };
            let view = view.step("describe guest memory")?;
            regions.extend(GuestRegionMmap::new(view, GuestAddress(guest)));
        }
        GuestMemoryMmap::from_regions(regions).step("describe guest memory")
    }

    /// Bridging a gap is sound because whatever the base holds there is either zero or decided by
    /// an upper layer, and those are applied afterwards unless the guest has no use for the page.
    fn map_base(&mut self, saved: &Snapshot) -> io::Result<()> {
        let min_gap = MIN_GAP.max(self.pages / MAX_MAPPINGS);
        let mut spans: Vec<Extent> = Vec::new();
        for extent in saved.extents().iter().filter(|extent| extent.layer == 0) {
            match spans.last_mut() {
                Some(span) if extent.first - span.end() < min_gap => {
                    span.count = extent.end() - span.first;
                }
                _ => spans.push(*extent),
            }
        }
        spans.iter().try_for_each(|span| self.map_run(span, saved))
    }

    /// Even a short run is mapped while there is room: a copy is private to this VM, and amid zeros
    /// it brings a whole large page with it.
    fn apply_upper_layers(&mut self, saved: &Snapshot) -> io::Result<()> {
        let upper = || saved.upper_extents();
        let mut min_run = 1;
        while upper().filter(|run| run.count >= min_run).count() > MAX_MAPPINGS {
            min_run *= 2;
        }
        for run in upper() {
            if run.count >= min_run {
                self.map_run(run, saved)?;
            } else {
                saved.read_extent(run, self.bytes(run))?;
            }
        }
        Ok(())
    }

    fn map_run(&mut self, run: &Extent, saved: &Snapshot) -> io::Result<()> {
        let source = run.stored_at.map(|at| (saved.file(run.layer), at));
        let address = self.bytes(run).as_mut_ptr();
        // SAFETY: this replaces only pages of our own mapping, which nothing else refers to yet.
        unsafe { map(address, run.count, libc::MAP_FIXED, source) }.map(drop)
    }

    pub(crate) fn bytes(&mut self, run: &Extent) -> &mut [u8] {
        assert!(run.end() <= self.pages, "the index was checked");
        // SAFETY: the range is within the mapping, and until `attach` only `self` reaches it.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(run.first * PAGE), run.count * PAGE)
        }
    }
}

/// Maps zeros, or a file from one of its pages on.
///
/// # Safety
/// With `MAP_FIXED`, nothing may rely on what was at `address`.
unsafe fn map(
    address: *mut u8,
    pages: usize,
    flags: i32,
    source: Option<(&File, usize)>,
) -> io::Result<*mut u8> {
    let (flags, fd, offset) = match source {
        Some((file, page)) => (flags | PRIVATE, file.as_raw_fd(), (page * PAGE) as i64),
        None => (flags | PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
    };
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(address.cast(), pages * PAGE, PROTECTION, flags, fd, offset) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        mapped => Ok(mapped.cast()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_of_any_size_starts_at_a_large_page() {
        for pages in [1, 513, 33_024] {
            let ram = Ram::new(pages, &Snapshot::default()).unwrap();
            assert_eq!(ram.address() % LARGE_PAGE as u64, 0);
        }
    }
}

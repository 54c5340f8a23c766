//! Maps a restored guest's hot set before it runs, since each page would otherwise cost it an exit.

use std::ops::Range;

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::layout::HOLE;
use crate::memory::{HotSet, PAGE, Snapshot, joined};

/// 64 MiB. The guest waits for all of them, whether or not this wake needs them.
const MAX_PAGES: usize = 16 * 1024;

ioctl_iowr_nr!(PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// Only stored pages, since mapping the others would allocate them.
pub fn choose(hot: &HotSet, saved: &Snapshot) -> Vec<Range<usize>> {
    let parts = hot.stored_in(saved, MAX_PAGES).into_iter();
    joined(parts.map(|(part, _)| part.first..part.end()).collect(), 1)
}

/// Linux can from 6.11 on. It only saves time, so it gives up at the first refusal.
pub fn map_for_guest(vcpu: &VcpuFd, runs: &[Range<usize>]) {
    for run in runs {
        let offset = (run.start * PAGE) as u64;
        let skipped = if offset < HOLE.start {
            0
        } else {
            HOLE.end - HOLE.start
        };
        let mut request = kvm_pre_fault_memory {
            gpa: offset + skipped,
            size: (run.len() * PAGE) as u64,
            ..Default::default()
        };
        // SAFETY: the request has the type that the call reads and writes.
        if unsafe { ioctl_with_mut_ref(vcpu, PRE_FAULT_MEMORY(), &mut request) } < 0 {
            return;
        }
    }
}

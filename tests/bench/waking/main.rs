//! Wakes, saves and virtual devices, beside another VMM with nothing around it. Needs root.

mod agent;
mod bare;
mod cost;
mod emulated;
mod firecracker;
mod guest;
mod kvm;
mod qemu;

use postern_harness::bench::{measure, stored};
use postern_harness::lab;
use postern_harness::support;
use postern_vmm_worker::{WORKER_ARGUMENT, worker_main};

fn main() {
    if std::env::args().nth(1).as_deref() == Some(WORKER_ARGUMENT) {
        worker_main();
    }
    if lab::is_inside() {
        return kvm::compare();
    }
    if measure::is_wanted("emulated") {
        emulated::compare();
    }
    if measure::is_wanted("kvm") {
        kvm::compare_where_it_works();
    }
}

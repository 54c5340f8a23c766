//! One VM as one process, and the files that a VM is saved in.
//!
//! The gateway holds a [`Vm`]. Behind it is a jailed worker process: this crate's own VMM on KVM,
//! or QEMU's software CPU. A worker is trusted no more than its guest. It can write only its live
//! disk and its device state; the gateway reads those, and the worker's memory, to write a
//! version.
//!
//! A *version* is an immutable folder: a manifest, a disk layer and optionally a memory layer with
//! device state. A *chain* is the folders from the root to the tip.

mod choose;
mod console;
mod control;
mod disk;
mod emulated;
mod error;
mod file;
#[doc(hidden)]
pub mod fuzzing;
mod jail;
mod kvm;
mod launch;
mod machine;
mod memory;
mod process;
mod record;
mod save;
mod start;
mod version;
mod vm;
mod writeback;

pub use choose::{Choice, choose};
pub use console::read_serial_log;
pub use disk::{DiskRates, data_ranges};
pub use emulated::accelerator;
pub use error::Error;
pub use jail::{PendingWorker, WORKER_ARGUMENT, drop_capabilities, has_cgroups, worker_main};
pub use launch::Launch;
pub use machine::{Machine, WorkerKind};
pub use memory::HOT_FILE;
pub use record::worker_pid;
pub use save::{Keep, Precopy, salvage};
pub use start::Start;
pub use version::{
    MAX_CHAIN, MergedMemory, Platform, Saved, drop_memory, import_disk, keep_disk, merge,
};
pub use vm::Vm;
pub use writeback::start_writing;

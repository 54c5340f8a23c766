//! What a worker of either kind is started from.

use std::fs::File;
use std::path::PathBuf;

use crate::Machine;
use crate::disk::DiskRates;
use crate::jail::Slot;
use crate::version::Chain;

/// What both workers tell the kernel. A panic reboots, and a reboot ends the worker.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 panic=-1 pci=off i8042.nokbd i8042.noaux";

#[derive(Clone, Debug)]
pub enum Start {
    /// A cold boot from the chain's disk, whether or not its tip has memory.
    Boot {
        vmlinux: PathBuf,
        vmlinuz: PathBuf,
        initramfs: PathBuf,
        /// Appended to the worker's own kernel arguments.
        arguments: String,
    },
    /// Goes on from the memory of the chain's tip.
    Restore,
}

/// What either worker is built from.
pub(crate) struct WorkerInputs<'a> {
    pub machine: Machine,
    pub chain: &'a Chain,
    pub start: &'a Start,
    pub mac: [u8; 6],
    pub disk_rates: DiskRates,
    pub tap: Slot,
    pub control: Slot,
    /// A qcow2 image that holds nothing yet.
    pub live_disk: File,
    pub console: &'a File,
}

pub(crate) fn kernel_arguments(workers: &str, callers: &str) -> String {
    format!("{KERNEL_ARGUMENTS} {workers} {callers}")
}

//! What the gateway and the `kvm` worker send each other.

use serde::{Deserialize, Serialize};

use crate::Machine;
use crate::disk::{DiskRates, Format};
use crate::jail::Slot;
use crate::memory::HotSet;

#[derive(Serialize, Deserialize)]
pub struct Config {
    pub(super) machine: Machine,
    pub(super) kvm: Slot,
    pub(super) control: Slot,
    pub(super) devices: DeviceConfig,
    pub(super) origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(super) struct DeviceConfig {
    pub disk_size: u64,
    pub disk_layers: Vec<(Format, Slot)>,
    pub live_disk: Slot,
    pub disk_rates: DiskRates,
    pub tap: Slot,
    pub mac: [u8; 6],
}

#[derive(Serialize, Deserialize)]
pub(super) enum Origin {
    Boot {
        kernel: Slot,
        initramfs: Slot,
        arguments: String,
    },
    Restore {
        /// Each layer's index and pages, base first.
        memory: Vec<(Slot, Slot)>,
        state: Slot,
        hot: HotSet,
    },
}

/// The only message on a connection. The answer is a [`Reply`].
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Describe,
    /// Lets the vCPUs run, also for the first time.
    Resume,
    PauseAndSave,
    IsStalled,
    /// Asks the guest to do without this many pages.
    SetBalloon(u32),
}

pub(super) type Reply<T> = Result<T, String>;

/// The worker's list of freed pages has a byte for each block of this size, set once the guest has
/// given all of it back. Linux reports no smaller ones unless it is told to.
pub(super) const FREED_BLOCK: u64 = 2 << 20;

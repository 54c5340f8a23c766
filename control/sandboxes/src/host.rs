//! The machine that runs the VMs. It refuses new work while it has room to carry on with the old.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use postern_common::{Context, Error, Result};
use postern_versions::remove_folder;
use postern_vmm_worker::{Machine, PendingWorker, WorkerKind};
use tempfile::TempDir;
use tokio::sync::watch;

const MIB: u64 = 1 << 20;
/// What a VM is expected to take at once. Guests get the rest as they touch it.
const STARTING_BYTES: u64 = 256 * MIB;
/// With less than this free, writes are failing or about to.
const FULL_BELOW: u64 = 4 * MIB;
/// About as fast as guests can take memory, or fill the page cache.
const FILL_BYTES_PER_SECOND: f64 = (4096 * MIB) as f64;

/// What must stay free on the host, in bytes.
#[derive(Clone, Copy)]
pub struct Reserves {
    pub memory: u64,
    pub disk: u64,
}

pub struct Host {
    pub(crate) reserves: Reserves,
    /// While it is, every VM is held.
    pub(crate) memory_is_critical: watch::Sender<bool>,
    pub(crate) runs: PathBuf,
    pub(crate) scratch: PathBuf,
    worker: std::result::Result<WorkerKind, String>,
    home: PathBuf,
    /// For the VMs that are starting, whose memory the kernel does not count yet.
    reserved: AtomicU64,
    spare_worker: Mutex<Option<PendingWorker>>,
}

/// Held until its VM has started.
pub(crate) struct MemoryReservation<'a>(&'a AtomicU64, u64);

/// What the host lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    FullDisk,
    Disk,
    Memory,
}

impl Host {
    /// `worker` says why there is none, if no VM can run here. `guard` works regardless.
    pub fn open(
        home: PathBuf,
        reserves: Reserves,
        worker: std::result::Result<WorkerKind, String>,
    ) -> Result<Host> {
        let runs = home.join("runs");
        std::fs::create_dir_all(&runs).context("cannot make the folder for running VMs")?;
        let scratch = home.join("scratch");
        std::fs::create_dir_all(&scratch).context("cannot make the folder for builds")?;
        // The folder itself stays, since a full disk would have no room for a new one.
        for entry in std::fs::read_dir(&scratch).into_iter().flatten().flatten() {
            remove_folder(&entry.path());
        }
        Ok(Host {
            reserves,
            memory_is_critical: watch::Sender::new(false),
            runs,
            scratch,
            worker,
            home,
            reserved: AtomicU64::new(0),
            spare_worker: Mutex::default(),
        })
    }

    pub fn worker(&self) -> Result<WorkerKind> {
        self.worker.clone().map_err(Error::Failed)
    }

    /// For the next VM. A failure only costs that its head start.
    pub(crate) fn start_spare_worker(&self) {
        if self.spare_worker.lock().is_none() {
            let started = PendingWorker::spawn().ok();
            let _surplus = std::mem::replace(&mut *self.spare_worker.lock(), started);
        }
    }

    /// Dropping it ends it.
    pub fn take_spare_worker(&self) -> Option<PendingWorker> {
        self.spare_worker.lock().take()
    }

    /// The folder of a running VM.
    pub fn run_dir(&self, id: &str) -> PathBuf {
        self.runs.join(id)
    }

    pub fn shortage(&self) -> Option<Shortage> {
        if self.is_disk_full() {
            Some(Shortage::FullDisk)
        } else if self.spare_disk() < 0 {
            Some(Shortage::Disk)
        } else {
            let is_short = self.spare_memory().is_ok_and(|spare| spare < 0);
            is_short.then_some(Shortage::Memory)
        }
    }

    /// A folder on the home's volume, if there is room for `bytes` in it. A restart clears it too.
    pub fn scratch(&self, bytes: u64) -> Result<TempDir> {
        self.admit_bytes(bytes)?;
        TempDir::new_in(&self.scratch).context("cannot make a temporary folder")
    }

    pub(crate) fn admit_vm(&self, machine: Machine) -> Result<MemoryReservation<'_>> {
        self.admit_bytes(0)?;
        let [total, available] = total_and_available_memory()?;
        let size = u64::from(machine.memory_mib) * MIB;
        if size > total {
            return Err(Error::Invalid(format!(
                "a VM of {} MiB does not fit this host's {} MiB; ask for less",
                machine.memory_mib,
                total / MIB
            )));
        }
        let reservation = MemoryReservation(&self.reserved, size.min(STARTING_BYTES));
        let reserved = self.reserved.fetch_add(reservation.1, Ordering::Relaxed) + reservation.1;
        if available < self.reserves.memory + reserved {
            return Err(Error::Unavailable(format!(
                "the host has {} MiB of memory available and keeps {} MiB in reserve \
                 (--reserve-memory), which leaves no room for another VM; freeze or kill a sandbox",
                available / MIB,
                self.reserves.memory / MIB
            )));
        }
        Ok(reservation)
    }

    /// Beyond the reserve.
    pub(crate) fn spare_memory(&self) -> Result<i64> {
        let [_, available] = total_and_available_memory()?;
        Ok(available.cast_signed() - self.reserves.memory.cast_signed())
    }

    pub(crate) fn has_room(&self) -> bool {
        let needed = self.reserved.load(Ordering::Relaxed) + STARTING_BYTES;
        self.admit_bytes(0).is_ok()
            && self
                .spare_memory()
                .is_ok_and(|it| it >= needed.cast_signed())
    }

    fn free(&self) -> Result<u64> {
        let volume = statvfs(&self.home).context("cannot examine the home's volume")?;
        Ok(volume.blocks_available() * volume.fragment_size())
    }

    /// Beyond the reserve. A volume that cannot be examined has none.
    pub(crate) fn spare_disk(&self) -> i64 {
        self.free().unwrap_or(0).cast_signed() - self.reserves.disk.cast_signed()
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.free().unwrap_or(0) < FULL_BELOW
    }

    /// How many bytes can be written to the home before its reserve is touched.
    pub fn room(&self) -> Result<u64> {
        Ok(self.free()?.saturating_sub(self.reserves.disk))
    }

    /// Whether this much can be written to the home.
    pub(crate) fn admit_bytes(&self, bytes: u64) -> Result<()> {
        let free = self.free()?;
        if free < self.reserves.disk.saturating_add(bytes) {
            return Err(Error::Unavailable(format!(
                "the host has {} MiB of disk free and keeps {} MiB in reserve (--reserve-disk), \
                 which leaves no room for this; kill sandboxes, or run `postern template rm` or `prune`",
                free / MIB,
                self.reserves.disk / MIB
            )));
        }
        Ok(())
    }
}

/// How soon this much could be gone, and so how soon to look again.
pub(crate) fn time_to_fill(bytes: i64) -> Duration {
    Duration::from_secs_f64(bytes.max(0) as f64 / FILL_BYTES_PER_SECOND)
}

fn total_and_available_memory() -> Result<[u64; 2]> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").context("cannot read /proc/meminfo")?;
    Ok(["MemTotal:", "MemAvailable:"].map(|field| {
        let kib = meminfo
            .lines()
            .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
        kib.and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) * 1024
    }))
}

impl Drop for MemoryReservation<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

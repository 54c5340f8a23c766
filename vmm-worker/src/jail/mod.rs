//! A worker's jail: its cgroup, its root folder and the descriptors that it gets.

mod cgroup;
mod enter;
mod spawn;
mod user;

use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use cgroup::{Cgroup, has_cgroups};
pub use enter::drop_capabilities;
pub use spawn::{MAX_NAME, PendingWorker, Program, Setup, WORKER_ARGUMENT, worker_main};

use crate::error::Result;

/// One of two files in the jail that a worker can open for writing. It saves device state there.
pub const STATE_PATH: &str = "/devices.state";
pub const MAX_STATE_BYTES: u64 = 16 << 20;
/// The other, where it notes the pages that the guest gives back. Losing it only costs space.
pub const FREED_PATH: &str = "/freed/pages";
pub const MAX_FREED_BYTES: u64 = 16 << 20;

const FIRST_DESCRIPTOR: RawFd = 3;

/// The number that a descriptor has in the worker.
#[derive(Debug, Serialize, Deserialize)]
pub struct Slot(RawFd);

impl Slot {
    pub fn number(&self) -> RawFd {
        self.0
    }

    /// Only for use in the worker.
    pub fn take<T: From<OwnedFd>>(self) -> T {
        // SAFETY: `receive` has checked that the descriptors arrived under their slots' numbers.
        // Each is named by one slot, which cannot be cloned and is consumed here.
        T::from(unsafe { OwnedFd::from_raw_fd(self.0) })
    }
}

/// The descriptors that a worker gets. It has no others.
#[derive(Default)]
pub struct Descriptors(Vec<OwnedFd>);

impl Descriptors {
    pub fn add(&mut self, descriptor: impl Into<OwnedFd>) -> Slot {
        self.0.push(descriptor.into());
        Slot(FIRST_DESCRIPTOR + self.0.len() as RawFd - 1)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Jail {
    pub cgroup: Cgroup,
    pub network: Slot,
    /// Also its group.
    pub user: u32,
    /// Any folder; the jail's root is mounted over it, unseen by the host.
    pub mount_point: PathBuf,
    pub max_file_size: u64,
    pub contents: Contents,
}

/// What the jail's otherwise empty root holds.
#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    /// Host paths, read-only and under the same names.
    pub shared: Vec<PathBuf>,
    pub copied: Vec<(PathBuf, Slot)>,
}

/// Ends the worker process, from any thread.
pub fn exit(outcome: Result<(), impl std::fmt::Display>) -> ! {
    if let Err(error) = &outcome {
        let _ = writeln!(io::stderr(), "{error}");
    }
    // SAFETY: ending the process at once breaks no invariant, and nothing is buffered.
    unsafe { libc::_exit(outcome.is_err().into()) }
}

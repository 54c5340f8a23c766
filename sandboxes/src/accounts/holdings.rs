//! What counts against an account for as long as it is held.

use std::sync::Arc;
use std::time::Duration;

use postern_vmm_worker::Machine;

use super::{Account, Usage};
use crate::Result;

/// One sandbox and its versions.
pub(crate) struct Holding {
    account: Arc<Account>,
    stored_bytes: u64,
    resting_bytes: u64,
}

/// One running VM.
pub(crate) struct Seat {
    account: Arc<Account>,
    machine: Machine,
    /// The worker's CPU time, as far as it is paid for.
    charged: Duration,
}

impl Account {
    /// For a sandbox that exists already, whatever the caps are now.
    pub fn hold(self: &Arc<Account>) -> Holding {
        self.books().current.sandboxes += 1;
        Holding {
            account: self.clone(),
            stored_bytes: 0,
            resting_bytes: 0,
        }
    }

    pub fn hold_new(self: &Arc<Account>) -> Result<Holding> {
        let mut books = self.books();
        self.check_cap(
            "sandboxes",
            books.lasting.limits.caps.sandboxes,
            books.current.sandboxes,
            1,
        )?;
        books.current.sandboxes += 1;
        Ok(Holding {
            account: self.clone(),
            stored_bytes: 0,
            resting_bytes: 0,
        })
    }

    pub fn seat_new(self: &Arc<Account>, machine: Machine) -> Result<Seat> {
        let mut books = self.books();
        let (caps, used) = (books.lasting.limits.caps, books.current);
        self.check_budget(&books)?;
        self.check_cap("running VMs", caps.running, used.running, 1)?;
        self.check_cap(
            "running CPUs",
            caps.cpu_count,
            used.cpu_count,
            machine.cpus.into(),
        )?;
        self.check_cap(
            "MiB of running memory",
            caps.memory_mib,
            used.memory_mib,
            machine.memory_mib.into(),
        )?;
        Ok(self.seat_in(&mut books, machine, Duration::ZERO))
    }

    /// For a VM that runs already, and has taken `cpu_time` so far.
    pub fn seat(self: &Arc<Account>, machine: Machine, cpu_time: Duration) -> Seat {
        self.seat_in(&mut self.books(), machine, cpu_time)
    }

    fn seat_in(
        self: &Arc<Account>,
        books: &mut super::Books,
        machine: Machine,
        charged: Duration,
    ) -> Seat {
        books.current.running += 1;
        books.current.cpu_count += u64::from(machine.cpus);
        books.current.memory_mib += u64::from(machine.memory_mib);
        Seat {
            account: self.clone(),
            machine,
            charged,
        }
    }
}

impl Holding {
    pub fn stores(&mut self, bytes: u64, is_running: bool) {
        let resting = if is_running { 0 } else { bytes };
        let mut books = self.account.books();
        books.current.stored_bytes = books.current.stored_bytes - self.stored_bytes + bytes;
        books.resting_bytes = books.resting_bytes - self.resting_bytes + resting;
        (self.stored_bytes, self.resting_bytes) = (bytes, resting);
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.stores(0, false);
        self.account.books().current.sandboxes -= 1;
    }
}

impl Seat {
    /// Charges the worker's CPU time up to `cpu_time`. Fails if no budget is left.
    pub fn meter(&mut self, cpu_time: Duration) -> Result<()> {
        let more = cpu_time.saturating_sub(self.charged);
        self.charged += more;
        let mut books = self.account.books();
        books.charge(Usage {
            cpu_seconds: more.as_secs_f64(),
            ..Usage::default()
        });
        self.account.check_budget(&books)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut books = self.account.books();
        books.current.running -= 1;
        books.current.cpu_count -= u64::from(self.machine.cpus);
        books.current.memory_mib -= u64::from(self.machine.memory_mib);
    }
}

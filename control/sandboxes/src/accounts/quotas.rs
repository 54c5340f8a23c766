//! What counts against an account for as long as it is held.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postern_vmm_worker::Machine;

use super::{Account, Amounts, Books, Usage};
use crate::{Layer, Result};

/// Of an owner that has no cap on them.
const MAX_SANDBOXES: u64 = 100_000;

/// One sandbox and its versions.
pub(crate) struct SandboxQuota {
    account: Arc<Account>,
    versions: Vec<String>,
    is_running: bool,
}

/// A version that some of an owner's sandboxes have, or build on.
#[derive(Default)]
pub(super) struct Stored {
    size: Size,
    holders: usize,
    running_holders: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub bytes: u64,
    /// The part that is not saved memory.
    pub disk_bytes: u64,
}

/// One running VM.
pub(crate) struct VmQuota {
    account: Arc<Account>,
    machine: Machine,
    /// The worker's CPU time, as far as it is paid for.
    charged: Duration,
    live_bytes: u64,
}

/// A sandbox on another node, which counts against the caps here and is metered there.
pub(crate) struct RemoteQuota {
    account: Arc<Account>,
    amounts: Amounts<u64>,
    disk_bytes: u64,
}

impl From<&Layer> for Size {
    fn from(layer: &Layer) -> Size {
        Size {
            bytes: layer.bytes(),
            disk_bytes: layer.disk_bytes,
        }
    }
}

impl Account {
    pub fn remote_quota(
        self: &Arc<Account>,
        amounts: Amounts<u64>,
        disk_bytes: u64,
    ) -> RemoteQuota {
        let mut books = self.books();
        books.disk_bytes += disk_bytes;
        books.elsewhere = books.elsewhere.combined(amounts, u64::saturating_add);
        RemoteQuota {
            account: self.clone(),
            amounts,
            disk_bytes,
        }
    }

    /// For a sandbox that exists already, whatever the caps are now.
    pub fn sandbox_quota(self: &Arc<Account>) -> SandboxQuota {
        self.books().current.sandboxes += 1;
        SandboxQuota {
            account: self.clone(),
            versions: Vec::new(),
            is_running: false,
        }
    }

    pub fn new_sandbox_quota(self: &Arc<Account>) -> Result<SandboxQuota> {
        let mut books = self.books();
        self.check_cap(
            "sandboxes",
            books.lasting.limits.caps.sandboxes.or(Some(MAX_SANDBOXES)),
            books.used().sandboxes,
            1,
        )?;
        books.current.sandboxes += 1;
        Ok(SandboxQuota {
            account: self.clone(),
            versions: Vec::new(),
            is_running: false,
        })
    }

    pub fn new_vm_quota(self: &Arc<Account>, machine: Machine) -> Result<VmQuota> {
        let mut books = self.books();
        self.check_room(&books, Some(machine))?;
        Ok(self.vm_quota_in(&mut books, machine, Duration::ZERO))
    }

    /// For the VMs that run, and `more`.
    pub(super) fn check_room(&self, books: &Books, more: Option<Machine>) -> Result<()> {
        let (caps, used) = (books.lasting.limits.caps, books.used());
        let [vms, cpus, mib] = more.map_or([0; 3], |it| [1, it.cpus, it.memory_mib]);
        self.check_budget(books)?;
        self.check_cap(
            "stored bytes of disks",
            caps.stored_bytes,
            books.disk_bytes,
            1,
        )?;
        self.check_cap("running VMs", caps.running, used.running, vms.into())?;
        self.check_cap("running CPUs", caps.cpu_count, used.cpu_count, cpus.into())?;
        let what = "MiB of running memory";
        self.check_cap(what, caps.memory_mib, used.memory_mib, mib.into())
    }

    /// For a VM that runs already, and has taken `cpu_time` so far.
    pub fn vm_quota(self: &Arc<Account>, machine: Machine, cpu_time: Duration) -> VmQuota {
        self.vm_quota_in(&mut self.books(), machine, cpu_time)
    }

    fn vm_quota_in(
        self: &Arc<Account>,
        books: &mut Books,
        machine: Machine,
        charged: Duration,
    ) -> VmQuota {
        books.current.running += 1;
        books.current.cpu_count += u64::from(machine.cpus);
        books.current.memory_mib += u64::from(machine.memory_mib);
        VmQuota {
            account: self.clone(),
            machine,
            charged,
            live_bytes: 0,
        }
    }
}

impl SandboxQuota {
    /// Its versions from now on, with their sizes.
    pub fn stores(&mut self, versions: BTreeMap<String, Size>, is_running: bool) {
        let mut books = self.account.books();
        for id in std::mem::take(&mut self.versions) {
            books.edit_stored(id, |stored| {
                stored.holders -= 1;
                stored.running_holders -= usize::from(self.is_running);
            });
        }
        for (id, size) in versions {
            self.versions.push(id.clone());
            books.edit_stored(id, |stored| {
                stored.size = size;
                stored.holders += 1;
                stored.running_holders += usize::from(is_running);
            });
        }
        self.is_running = is_running;
    }
}

impl Books {
    fn edit_stored(&mut self, id: String, edit: impl FnOnce(&mut Stored)) {
        let resting = |stored: &Stored| {
            if stored.running_holders == 0 {
                stored.size.bytes
            } else {
                0
            }
        };
        let in_template = self.template_layers.get(&id).copied().unwrap_or(0);
        let mut stored = self.versions.remove(&id).unwrap_or_default();
        if stored.holders > 0 {
            self.template_bytes += in_template;
        }
        self.current.stored_bytes -= stored.size.bytes;
        self.disk_bytes -= stored.size.disk_bytes;
        self.resting_bytes -= resting(&stored);
        edit(&mut stored);
        if stored.holders > 0 {
            self.current.stored_bytes += stored.size.bytes;
            self.disk_bytes += stored.size.disk_bytes;
            self.resting_bytes += resting(&stored);
            self.template_bytes -= in_template;
            self.versions.insert(id, stored);
        }
    }
}

impl Drop for RemoteQuota {
    fn drop(&mut self) {
        let mut books = self.account.books();
        books.elsewhere = books.elsewhere.combined(self.amounts, u64::saturating_sub);
        books.disk_bytes -= self.disk_bytes;
    }
}

impl Drop for SandboxQuota {
    fn drop(&mut self) {
        self.stores(BTreeMap::new(), false);
        self.account.books().current.sandboxes -= 1;
    }
}

impl VmQuota {
    /// Returns how much more the cap lets the owner's disks grow.
    pub fn count_live_disk(&mut self, bytes: u64) -> i64 {
        let before = std::mem::replace(&mut self.live_bytes, bytes);
        let mut books = self.account.books();
        books.current.stored_bytes = books.current.stored_bytes - before + bytes;
        books.disk_bytes = books.disk_bytes - before + bytes;
        let cap = books.lasting.limits.caps.stored_bytes;
        let cap = cap.and_then(|cap| i64::try_from(cap).ok());
        cap.unwrap_or(i64::MAX) - books.disk_bytes.cast_signed()
    }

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

impl Drop for VmQuota {
    fn drop(&mut self) {
        self.count_live_disk(0);
        let mut books = self.account.books();
        books.current.running -= 1;
        books.current.cpu_count -= u64::from(self.machine.cpus);
        books.current.memory_mib -= u64::from(self.machine.memory_mib);
    }
}

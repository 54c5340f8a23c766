//! What counts against an account for as long as it is held.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postern_common::names::VersionId;
use postern_common::{Error, Result};
use postern_vmm_worker::Machine;

use super::{Account, Amounts, Ledger, Usage};

/// Of an owner that has no cap on them.
const MAX_SANDBOXES: u64 = 100_000;

/// One sandbox and its versions.
pub struct SandboxQuota {
    account: Arc<Account>,
    versions: Vec<VersionId>,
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
pub struct Size {
    pub bytes: u64,
    /// The part that is not saved memory.
    pub disk_bytes: u64,
}

/// One running VM.
pub struct VmQuota {
    account: Arc<Account>,
    machine: Machine,
    /// The worker's CPU time, as far as it is paid for.
    charged: Duration,
    live_bytes: u64,
    burst_mib: u64,
}

/// Counts against the caps without being metered here: a sandbox on another node, a cache or an upload.
pub struct Charge {
    account: Arc<Account>,
    amounts: Amounts<u64>,
    disk_bytes: u64,
}

impl Account {
    pub fn charge(self: &Arc<Account>, amounts: Amounts<u64>, disk_bytes: u64) -> Charge {
        let mut ledger = self.ledger();
        ledger.disk_bytes += disk_bytes;
        ledger.elsewhere = ledger.elsewhere.combined(amounts, u64::saturating_add);
        Charge {
            account: self.clone(),
            amounts,
            disk_bytes,
        }
    }

    /// For a sandbox that exists already, whatever the caps are now.
    pub fn sandbox_quota(self: &Arc<Account>) -> SandboxQuota {
        self.sandbox_quota_in(&mut self.ledger())
    }

    pub fn new_sandbox_quota(self: &Arc<Account>) -> Result<SandboxQuota> {
        let mut ledger = self.ledger();
        let cap = ledger.record.limits.caps.sandboxes.or(Some(MAX_SANDBOXES));
        self.check_cap("sandboxes", cap, ledger.used().sandboxes, 1)?;
        Ok(self.sandbox_quota_in(&mut ledger))
    }

    fn sandbox_quota_in(self: &Arc<Account>, ledger: &mut Ledger) -> SandboxQuota {
        ledger.current.sandboxes += 1;
        SandboxQuota {
            account: self.clone(),
            versions: Vec::new(),
            is_running: false,
        }
    }

    pub fn new_vm_quota(self: &Arc<Account>, machine: Machine) -> Result<VmQuota> {
        let mut ledger = self.ledger();
        self.check_room(&ledger, Some(machine))?;
        Ok(self.vm_quota_in(&mut ledger, machine, Duration::ZERO))
    }

    /// What its VMs use beyond their base sizes, as a share of its cap on memory. They may use that
    /// much again.
    pub fn burst_share(&self) -> f64 {
        let ledger = self.ledger();
        let cap = ledger.record.limits.caps.memory_mib;
        cap.map_or(0.0, |cap| ledger.burst_mib as f64 / cap.max(1) as f64)
    }

    /// For a new sandbox, which may not burst to more than the caps.
    pub fn admit_burst(&self, machine: Machine) -> Result<()> {
        let caps = self.ledger().record.limits.caps;
        for (what, cap, size) in [
            ("running CPUs", caps.cpu_count, machine.cpus),
            ("MiB of running memory", caps.memory_mib, machine.memory_mib),
        ] {
            if let Some(cap) = cap.filter(|&cap| cap < size.into()) {
                return Err(Error::CapReached(format!(
                    "{0} is limited to {cap} {what}, so no sandbox can burst to {size}; ask for less, or ask an admin to raise it with `postern limit {0}`",
                    self.owner
                )));
            }
        }
        Ok(())
    }

    /// For the VMs that run, and `more`.
    pub(super) fn check_room(&self, ledger: &Ledger, more: Option<Machine>) -> Result<()> {
        let (caps, used) = (ledger.record.limits.caps, ledger.used());
        let [vms, cpus, mib] = more.map_or([0; 3], |it| [1, it.cpus, it.memory_mib]);
        self.check_budget(ledger)?;
        let what = "stored bytes of disks";
        self.check_cap(what, caps.stored_bytes, ledger.disk_bytes, 1)?;
        self.check_cap("running VMs", caps.running, used.running, vms.into())?;
        self.check_cap("running CPUs", caps.cpu_count, used.cpu_count, cpus.into())?;
        let what = "MiB of running memory";
        self.check_cap(what, caps.memory_mib, used.memory_mib, mib.into())
    }

    /// For a VM that runs already, and has taken `cpu_time` so far.
    pub fn vm_quota(self: &Arc<Account>, machine: Machine, cpu_time: Duration) -> VmQuota {
        self.vm_quota_in(&mut self.ledger(), machine, cpu_time)
    }

    fn vm_quota_in(
        self: &Arc<Account>,
        ledger: &mut Ledger,
        machine: Machine,
        charged: Duration,
    ) -> VmQuota {
        ledger.current.running += 1;
        ledger.current.cpu_count += u64::from(machine.cpus);
        ledger.current.memory_mib += u64::from(machine.memory_mib);
        VmQuota {
            account: self.clone(),
            machine,
            charged,
            live_bytes: 0,
            burst_mib: 0,
        }
    }
}

impl SandboxQuota {
    /// Its versions from now on, with their sizes.
    pub fn stores(&mut self, versions: BTreeMap<VersionId, Size>, is_running: bool) {
        let mut ledger = self.account.ledger();
        for id in std::mem::take(&mut self.versions) {
            ledger.edit_stored(id, |stored| {
                stored.holders -= 1;
                stored.running_holders -= usize::from(self.is_running);
            });
        }
        for (id, size) in versions {
            self.versions.push(id.clone());
            ledger.edit_stored(id, |stored| {
                stored.size = size;
                stored.holders += 1;
                stored.running_holders += usize::from(is_running);
            });
        }
        self.is_running = is_running;
    }
}

impl Ledger {
    fn edit_stored(&mut self, id: VersionId, edit: impl FnOnce(&mut Stored)) {
        let resting = |stored: &Stored| match stored.running_holders {
            0 => stored.size.bytes,
            _ => 0,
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

impl Drop for Charge {
    fn drop(&mut self) {
        let mut ledger = self.account.ledger();
        ledger.elsewhere = ledger.elsewhere.combined(self.amounts, u64::saturating_sub);
        ledger.disk_bytes -= self.disk_bytes;
    }
}

impl Drop for SandboxQuota {
    fn drop(&mut self) {
        self.stores(BTreeMap::new(), false);
        self.account.ledger().current.sandboxes -= 1;
    }
}

impl VmQuota {
    /// Returns how much more the cap lets the owner's disks grow.
    pub fn count_live_disk(&mut self, bytes: u64) -> i64 {
        let before = std::mem::replace(&mut self.live_bytes, bytes);
        let mut ledger = self.account.ledger();
        ledger.current.stored_bytes = ledger.current.stored_bytes - before + bytes;
        ledger.disk_bytes = ledger.disk_bytes - before + bytes;
        let cap = ledger.record.limits.caps.stored_bytes;
        let cap = cap.and_then(|cap| i64::try_from(cap).ok());
        cap.unwrap_or(i64::MAX) - ledger.disk_bytes.cast_signed()
    }

    pub fn burst_share(&self) -> f64 {
        self.account.burst_share()
    }

    /// Charges this much memory beyond the VM's base size, from now on.
    pub fn count_burst(&mut self, mib: u32) {
        let before = std::mem::replace(&mut self.burst_mib, mib.into());
        let mut ledger = self.account.ledger();
        ledger.burst_mib = ledger.burst_mib - before + self.burst_mib;
    }

    /// Charges the worker's CPU time up to `cpu_time`. Fails if no budget is left.
    pub fn meter(&mut self, cpu_time: Duration) -> Result<()> {
        let more = cpu_time.saturating_sub(self.charged);
        self.charged += more;
        let mut ledger = self.account.ledger();
        ledger.charge(Usage {
            cpu_seconds: more.as_secs_f64(),
            ..Usage::default()
        });
        self.account.check_budget(&ledger)
    }
}

impl Drop for VmQuota {
    fn drop(&mut self) {
        self.count_live_disk(0);
        self.count_burst(0);
        let mut ledger = self.account.ledger();
        ledger.current.running -= 1;
        ledger.current.cpu_count -= u64::from(self.machine.cpus);
        ledger.current.memory_mib -= u64::from(self.machine.memory_mib);
    }
}

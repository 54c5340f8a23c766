//! Memory beyond a sandbox's base size, which its guest has only while the host has room.
//!
//! The guest sees all of it. When the host runs low, or the owner's bursts near its cap, the balloon
//! takes the difference back, before any sandbox is refused or frozen. CPUs need none of this: the
//! kernel shares them out by weight.

use postern_vmm_worker::{Machine, Vm};
use tokio::sync::{Mutex, MutexGuard};

use super::Run;
use crate::settings::VmSettings;

/// Beyond the reserve, so that new sandboxes find room.
const ROOM_MIB: i64 = 512;
/// At most this much more ends the giving way, so that it does not begin again at once.
const MAX_MARGIN_MIB: u32 = 1024;

/// Of the owner's cap: its bursts give way from the first share on, until they are below the second.
const HIGH_SHARE: f64 = 0.75;
pub(crate) const LOW_SHARE: f64 = 0.5;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub machine: Machine,
    pub base: Machine,
}

pub(super) struct Burst {
    base_mib: u32,
    extra_mib: u32,
    /// Whether the guest is asked to do without it. Not known of an adopted one.
    gives_way: Mutex<Option<bool>>,
}

impl Size {
    pub fn new(machine: Machine, base: Option<Machine>) -> Size {
        let base = base.unwrap_or(machine);
        Size { machine, base }
    }

    pub fn of(vm: &VmSettings) -> Size {
        Size::new(vm.machine, vm.base)
    }
}

impl Burst {
    pub fn of(Size { machine, base }: Size) -> Option<Burst> {
        let extra_mib = machine.memory_mib.saturating_sub(base.memory_mib);
        (extra_mib > 0).then(|| Burst {
            base_mib: base.memory_mib,
            extra_mib,
            gives_way: Mutex::default(),
        })
    }

    async fn ask(&self, vm: &Vm, gives_way: &mut Option<bool>, is_wanted: bool) {
        if *gives_way != Some(is_wanted) {
            let asked = vm.set_balloon(if is_wanted { self.extra_mib } else { 0 });
            *gives_way = asked.await.ok().map(|()| is_wanted);
        }
    }
}

impl Run {
    /// The memory that it uses beyond its base size.
    pub fn burst_mib(&self) -> u32 {
        let (Some(burst), Some(vm)) = (&self.burst, &self.vm) else {
            return 0;
        };
        let beyond = vm.private_mib().saturating_sub(burst.base_mib);
        beyond.min(burst.extra_mib)
    }

    /// The balloon cannot make a guest shrink, so such a one is frozen.
    pub fn is_bursting_past_cap(&self) -> bool {
        self.burst_share() > 1.0 && self.burst_mib() > 0
    }

    fn burst_share(&self) -> f64 {
        self.vm_quota
            .lock()
            .as_ref()
            .map_or(0.0, |it| it.burst_share())
    }

    /// Meters the burst, and takes it back or allows it again.
    pub(super) async fn follow_burst(&self, vm: &Vm) {
        let Some(burst) = &self.burst else { return };
        let used_mib = self.burst_mib();
        if let Some(vm_quota) = &mut *self.vm_quota.lock() {
            vm_quota.count_burst(used_mib);
        }
        let Ok(mut gives_way) = burst.gives_way.try_lock() else {
            return;
        };
        let (margin, max_share) = match *gives_way {
            Some(true) => (burst.extra_mib.min(MAX_MARGIN_MIB), LOW_SHARE),
            _ => (0, HIGH_SHARE),
        };
        let spare_mib = self.services.host.spare_memory().unwrap_or(0) >> 20;
        let is_short = spare_mib < ROOM_MIB + i64::from(margin) || self.burst_share() > max_share;
        burst.ask(vm, &mut gives_way, is_short).await;
    }

    /// Keep the result during a save, since whatever starts from that version has its own base size.
    pub(super) async fn empty_balloon(&self, vm: &Vm) -> Option<MutexGuard<'_, Option<bool>>> {
        let burst = self.burst.as_ref()?;
        let mut gives_way = burst.gives_way.lock().await;
        burst.ask(vm, &mut gives_way, false).await;
        Some(gives_way)
    }
}

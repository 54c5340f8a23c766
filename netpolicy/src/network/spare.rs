//! Networks that are made ahead, since making one is much of a command's start or a VM's wake.

use parking_lot::Mutex;

use super::firewall;
use super::namespace::Namespace;
use super::setup::{self, Device, LinkDescriptors};
use crate::KernelPlan;

/// Of each kind. The second serves a guest that starts while the first is being replaced.
const MAX_SPARES: usize = 2;

/// For the plans of the guests that ended last. No guest has ever used them.
#[derive(Default)]
pub struct Spares([Mutex<Vec<Spare>>; 2]);

#[derive(Clone, Copy)]
pub(super) enum SpareKind {
    Veth,
    Tap,
}

pub(super) struct Spare {
    plan: KernelPlan,
    /// It has the link, the sockets and the plan's rules.
    pub namespace: Namespace,
    /// The far side of a veth link.
    pub guest: Option<Namespace>,
    pub descriptors: LinkDescriptors,
}

impl Spares {
    pub(super) fn take(&self, kind: SpareKind, plan: &KernelPlan) -> Option<Spare> {
        let mut spares = self.0[kind as usize].lock();
        let position = spares.iter().position(|spare| spare.plan == *plan)?;
        Some(spares.remove(position))
    }

    /// Moves the calling thread, which must be about to end. A failure only costs the head start.
    pub(super) fn refill(&self, kind: SpareKind, plan: &KernelPlan) {
        let spares = &self.0[kind as usize];
        // Commands follow each other at once. A VM's next wake is seldom that soon.
        let wanted = match kind {
            SpareKind::Veth => MAX_SPARES,
            SpareKind::Tap => 1,
        };
        for _ in 0..wanted {
            let is_full = spares.lock().iter().filter(|it| it.plan == *plan).count() == MAX_SPARES;
            let Some(spare) = (!is_full).then(|| Spare::make(kind, plan)).flatten() else {
                return;
            };
            let mut spares = spares.lock();
            spares.push(spare);
            let surplus = spares.len().saturating_sub(MAX_SPARES);
            let oldest = Vec::from_iter(spares.drain(..surplus));
            // Closing their sockets blocks.
            drop((spares, oldest));
        }
    }
}

impl Spare {
    fn make(kind: SpareKind, plan: &KernelPlan) -> Option<Spare> {
        let guest = match kind {
            SpareKind::Veth => Some(Namespace::enter_new().ok()?),
            SpareKind::Tap => None,
        };
        let namespace = Namespace::enter_new().ok()?;
        firewall::commit_plan(plan).ok()?;
        let device = guest.clone().map_or(Device::Tap, Device::VethTo);
        Some(Spare {
            descriptors: setup::open_descriptors(device).ok()?,
            plan: plan.clone(),
            namespace,
            guest,
        })
    }
}

//! Networks that are made ahead, since making one takes longer than the rest of a command's start.

use parking_lot::Mutex;

use super::firewall;
use super::namespace::Namespace;
use super::setup::{self, Device, LinkDescriptors};
use crate::KernelPlan;

/// The second serves a command that starts while the first is being replaced.
const MAX_SPARES: usize = 2;

/// Those for the plan of the command that ended last. No guest has ever used them.
#[derive(Default)]
pub struct Spares(Mutex<Vec<Spare>>);

pub(super) struct Spare {
    plan: KernelPlan,
    /// It has the link, the sockets and the plan's rules.
    pub namespace: Namespace,
    pub guest: Namespace,
    pub descriptors: LinkDescriptors,
}

impl Spares {
    pub(super) fn take(&self, plan: &KernelPlan) -> Option<Spare> {
        self.0.lock().pop_if(|spare| spare.plan == *plan)
    }

    /// Moves the calling thread, which must be about to end. A failure only costs the head start.
    pub(super) fn refill(&self, plan: &KernelPlan) {
        for _ in 0..MAX_SPARES {
            let is_full = self.0.lock().iter().filter(|it| it.plan == *plan).count() == MAX_SPARES;
            let Some(spare) = (!is_full).then(|| Spare::make(plan)).flatten() else {
                return;
            };
            let mut spares = self.0.lock();
            spares.push(spare);
            let surplus = spares.len().saturating_sub(MAX_SPARES);
            let oldest = Vec::from_iter(spares.drain(..surplus));
            // Closing their sockets blocks.
            drop((spares, oldest));
        }
    }
}

impl Spare {
    fn make(plan: &KernelPlan) -> Option<Spare> {
        let guest = Namespace::enter_new().ok()?;
        let namespace = Namespace::enter_new().ok()?;
        firewall::commit_plan(plan).ok()?;
        Some(Spare {
            descriptors: setup::open_descriptors(Device::VethTo(guest.clone())).ok()?,
            plan: plan.clone(),
            namespace,
            guest,
        })
    }
}

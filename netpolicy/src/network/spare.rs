//! A namespace whose rules are installed ahead, since running `nft` is most of a command's start.

use parking_lot::Mutex;

use super::firewall;
use super::namespace::Namespace;
use crate::KernelPlan;

/// Holds at most one, for the plan of the command that ended last. No guest has ever used it.
#[derive(Default)]
pub struct Spare(Mutex<Option<(KernelPlan, Namespace)>>);

impl Spare {
    pub(super) fn take(&self, plan: &KernelPlan) -> Option<Namespace> {
        let taken = self.0.lock().take_if(|(ready, _)| ready == plan);
        taken.map(|(_, namespace)| namespace)
    }

    /// Moves the calling thread, which must be about to end. A failure only costs the head start.
    pub(super) fn refill(&self, plan: KernelPlan) {
        if (self.0.lock().as_ref()).is_some_and(|(ready, _)| *ready == plan) {
            return;
        }
        if let Ok(namespace) = Namespace::enter_new()
            && firewall::commit_plan(&plan).is_ok()
        {
            *self.0.lock() = Some((plan, namespace));
        }
    }
}

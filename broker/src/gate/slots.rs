//! Counts a sandbox's open connections, for its limit and for the idle freeze.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::{Reason, Refusal};

/// Connections over the limit that may be held briefly, to tell the guest why they fail.
const OVERFLOW: u32 = 16;

pub(crate) struct Slots(Arc<Mutex<Count>>);

struct Count {
    limit: u32,
    open: u32,
    overflowing: u32,
    last_use: Instant,
}

/// One open connection.
pub(crate) struct Slot {
    count: Arc<Mutex<Count>>,
    overflows: bool,
}

impl Slots {
    pub fn new(limit: u32) -> Slots {
        Slots(Arc::new(Mutex::new(Count {
            limit,
            open: 0,
            overflowing: 0,
            last_use: Instant::now(),
        })))
    }

    pub fn limit(&self) -> u32 {
        self.0.lock().limit
    }

    pub(super) fn set_limit(&self, limit: u32) {
        self.0.lock().limit = limit;
    }

    pub fn take(&self) -> Result<Slot, Refusal> {
        let mut count = self.0.lock();
        if count.open >= count.limit {
            return Err(Refusal::new(Reason::Connections(count.limit)));
        }
        count.open += 1;
        Ok(self.slot(false))
    }

    /// A slot for a connection that will carry nothing out.
    pub fn take_overflow(&self) -> Option<Slot> {
        let mut count = self.0.lock();
        (count.overflowing < OVERFLOW).then(|| {
            count.overflowing += 1;
            self.slot(true)
        })
    }

    /// Notes traffic that has no connection.
    pub fn touch(&self) {
        self.0.lock().last_use = Instant::now();
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let count = self.0.lock();
        (count.open == 0).then_some(count.last_use)
    }

    fn slot(&self, overflows: bool) -> Slot {
        Slot {
            count: self.0.clone(),
            overflows,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut count = self.count.lock();
        if self.overflows {
            count.overflowing -= 1;
        } else {
            count.open -= 1;
            count.last_use = Instant::now();
        }
    }
}

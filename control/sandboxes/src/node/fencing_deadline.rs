//! For how long no other node can take this one's sandboxes.

use std::time::Duration;

pub use postern_common::uptime;
use tokio::sync::watch;

use crate::{Error, Result};

/// Timers stand still while the host is suspended, and the lease does not.
const MAX_SLEEP: Duration = Duration::from_millis(250);

/// Ends at an [`uptime`], well before the lease does.
pub struct FencingDeadline(watch::Sender<Duration>);

pub(super) fn lapsed() -> Error {
    Error::Unavailable(
        "this node has lost the database, so its sandboxes are halted; try again shortly, or \
         through another node"
            .into(),
    )
}

impl FencingDeadline {
    pub fn until(end: Duration) -> FencingDeadline {
        FencingDeadline(watch::Sender::new(end))
    }

    pub fn left(&self) -> Duration {
        self.0.borrow().saturating_sub(uptime())
    }

    pub fn check(&self) -> Result<()> {
        match self.left().is_zero() {
            true => Err(lapsed()),
            false => Ok(()),
        }
    }

    /// False, with no change, if it has lapsed: sandboxes may have been taken since.
    pub fn extend(&self, end: Duration) -> bool {
        let mut is_unbroken = false;
        // Nobody waits for this, so none of the many who watch is woken.
        self.0.send_if_modified(|present| {
            is_unbroken = uptime() < *present;
            *present = if is_unbroken { end } else { *present };
            false
        });
        is_unbroken
    }

    /// Call once every sandbox that was taken has been given up.
    pub fn resume(&self, end: Duration) {
        self.0.send_replace(end);
    }

    pub(crate) async fn lapses(&self) {
        while self.check().is_ok() {
            tokio::time::sleep(self.left().min(MAX_SLEEP)).await;
        }
    }

    pub(crate) async fn holds_again(&self) {
        let _ = self.0.subscribe().wait_for(|end| uptime() < *end).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lapsed_tenure_cannot_be_extended_but_can_be_resumed() {
        let later = uptime() + Duration::from_secs(3600);
        let fencing_deadline = FencingDeadline::until(uptime());
        assert!(!fencing_deadline.extend(later) && fencing_deadline.check().is_err());
        fencing_deadline.resume(later);
        assert!(fencing_deadline.check().is_ok() && fencing_deadline.extend(2 * later));
        assert!(fencing_deadline.left() > later);
    }
}

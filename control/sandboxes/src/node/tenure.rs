//! For how long no other node can take this one's sandboxes.

use std::time::Duration;

pub use postern_common::uptime;
use tokio::sync::watch;

use crate::{Error, Result};

/// Timers stand still while the host is suspended, and the lease does not.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// Ends at an [`uptime`], well before the lease does.
pub struct Tenure(watch::Sender<Duration>);

pub(super) fn lapsed() -> Error {
    Error::Unavailable(
        "this node has lost the database, so its sandboxes are halted; try again shortly, or \
         through another node"
            .into(),
    )
}

impl Tenure {
    pub fn until(end: Duration) -> Tenure {
        Tenure(watch::Sender::new(end))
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
            tokio::time::sleep(self.left().min(LONGEST_SLEEP)).await;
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
        let tenure = Tenure::until(uptime());
        assert!(!tenure.extend(later) && tenure.check().is_err());
        tenure.resume(later);
        assert!(tenure.check().is_ok() && tenure.extend(2 * later));
        assert!(tenure.left() > later);
    }
}

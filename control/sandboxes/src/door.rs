//! Sandboxes as the front door sees them.

use postern_proxy::{Access, Lease, Token, WakeError};

use crate::{Direction, Error, Sandboxes};

#[async_trait::async_trait]
impl postern_proxy::Sandboxes for Sandboxes {
    fn access(&self, id: &str) -> Option<Access> {
        Some(self.by_id(id)?.access())
    }

    fn is_reachable(&self, id: &str) -> bool {
        self.by_id(id)
            .is_some_and(|sandbox| !sandbox.status.lock().settings.lifecycle.refuses_traffic())
    }

    fn is_running(&self, id: &str) -> bool {
        self.by_id(id)
            .is_some_and(|sandbox| sandbox.status.lock().open_run.is_some())
    }

    fn find_by_access_token(&self, test: &dyn Fn(&Token) -> bool) -> Option<String> {
        let found = self
            .walk(None, Direction::NewestFirst)
            .find(|sandbox| test(&sandbox.access().access_token));
        found.map(|sandbox| sandbox.id.clone())
    }

    async fn lease(&self, id: &str) -> Result<Box<dyn Lease>, WakeError> {
        let sandbox = self.by_id(id).ok_or(WakeError::NotFound)?;
        sandbox.lease().await.map_err(|error| match error {
            Error::NotFound(_) => WakeError::NotFound,
            Error::Unavailable(_) | Error::Moved => WakeError::Busy,
            Error::OverLimit { code, .. } => WakeError::OverLimit { code },
            // The cause may quote paths and the console, which a visitor should not see.
            _ => WakeError::Failed(format!("`postern wake {id}` shows the reason")),
        })
    }

    async fn lease_if_running(&self, id: &str) -> Option<Box<dyn Lease>> {
        self.by_id(id)?.lease_if_running()
    }
}

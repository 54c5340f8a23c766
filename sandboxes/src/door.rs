//! Sandboxes as the front door sees them.

use postern_proxy::{Access, Lease, WakeError};

use crate::{Error, Sandboxes};

#[async_trait::async_trait]
impl postern_proxy::Sandboxes for Sandboxes {
    fn access(&self, id: &str) -> Option<Access> {
        Some(self.by_id(id)?.access())
    }

    async fn lease(&self, id: &str) -> Result<Box<dyn Lease>, WakeError> {
        let sandbox = self.by_id(id).ok_or(WakeError::NotFound)?;
        match sandbox.lease().await {
            Ok(lease) => Ok(Box::new(lease)),
            Err(Error::NotFound(_)) => Err(WakeError::NotFound),
            Err(Error::Unavailable(_)) => Err(WakeError::Busy),
            // The cause may quote paths and the console, which a visitor should not see.
            Err(_) => Err(WakeError::Failed(format!(
                "`postern wake {id}` shows the reason"
            ))),
        }
    }
}

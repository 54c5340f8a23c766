//! Sandboxes as the front door sees them.

use std::io;
use std::sync::Arc;

use postern_api::Api;
use postern_common::{Access, Error, Token};
use postern_protocol::machine::Listener;
use postern_proxy::WakeError;
use postern_sandboxes::{Direction, Lease};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

/// Joins two crates that do not know each other.
pub struct ForIngress<T>(pub T);

#[async_trait::async_trait]
impl postern_proxy::Sandboxes for ForIngress<Arc<Api>> {
    fn access(&self, id: &str) -> Option<Access> {
        Some(self.0.sandboxes.by_id(id)?.access())
    }

    fn is_reachable(&self, id: &str) -> bool {
        self.0
            .sandboxes
            .by_id(id)
            .is_some_and(|it| it.accepts_traffic())
    }

    fn is_running(&self, id: &str) -> bool {
        self.0.sandboxes.by_id(id).is_some_and(|it| it.is_serving())
    }

    fn find_by_access_token(&self, test: &dyn Fn(&Token) -> bool) -> Option<String> {
        let mut all = self.0.sandboxes.walk(None, Direction::NewestFirst);
        let found = all.find(|sandbox| test(&sandbox.access().access_token))?;
        Some(found.id.to_string())
    }

    fn note_command(&self, id: &str, token: &Token) {
        if let Some(sandbox) = self.0.sandboxes.by_id(id) {
            self.0.audit.record_exec(&sandbox, token.holder());
        }
    }

    async fn lease(&self, id: &str) -> Result<Box<dyn postern_proxy::Lease>, WakeError> {
        let sandbox = self.0.sandboxes.by_id(id).ok_or(WakeError::NotFound)?;
        match sandbox.lease().await {
            Ok(lease) => Ok(Box::new(ForIngress(lease))),
            Err(Error::NotFound(_)) => Err(WakeError::NotFound),
            Err(Error::Unavailable(_) | Error::Moved) => Err(WakeError::Busy),
            Err(error) if let Some(code) = error.limit_code() => Err(WakeError::OverLimit { code }),
            // The cause may quote paths and the console, which a visitor should not see.
            Err(_) => Err(WakeError::Failed(format!(
                "`postern wake {id}` shows the reason"
            ))),
        }
    }

    async fn lease_if_running(&self, id: &str) -> Option<Box<dyn postern_proxy::Lease>> {
        Some(Box::new(ForIngress(
            self.0.sandboxes.by_id(id)?.lease_if_running()?,
        )))
    }
}

#[async_trait::async_trait]
impl postern_proxy::Lease for ForIngress<Lease> {
    fn run(&self) -> u64 {
        self.0.run_number()
    }

    async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.0.connect(port).await
    }

    async fn connect_from_outside(&self, port: u16) -> io::Result<TcpStream> {
        self.0.connect_from_outside(port).await
    }

    async fn connect_from_inside(&self, port: u16) -> io::Result<TcpStream> {
        self.0.connect_from_inside(port).await
    }

    async fn listeners(&self) -> Option<Vec<Listener>> {
        self.0.listeners().await
    }

    fn ended(&self) -> CancellationToken {
        self.0.ended()
    }
}

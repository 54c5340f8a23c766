//! The cluster as the front door sees it.

use std::sync::Arc;

use postern_proxy::{Arrival, Entrance, Socket, WakeError};
use postern_sandboxes::Error;
use tokio::net::TcpStream;

use crate::link::Purpose;
use crate::{Cluster, Need};

#[async_trait::async_trait]
impl postern_proxy::Cluster for Cluster {
    fn serves(&self, id: &str) -> bool {
        let sandbox = self.sandboxes.by_id(id);
        sandbox.is_some_and(|it| it.is_here() && self.can_run(&it))
    }

    async fn catch_up(self: Arc<Self>) {
        self.refresh().await;
    }

    async fn reach(
        self: Arc<Self>,
        id: &str,
        arrival: Arrival,
    ) -> Result<Option<Box<dyn Socket>>, WakeError> {
        let need = if arrival.may_wake {
            Need::Run
        } else {
            Need::Look
        };
        match Cluster::reach(&self, id, need, Purpose::Door(arrival)).await {
            Ok(tunnel) => Ok(tunnel.map(|it| Box::new(it) as _)),
            Err(Error::NotFound(_)) => Err(WakeError::NotFound),
            Err(Error::Unavailable(_) | Error::Moved) => Err(WakeError::Busy),
            // The cause may name hosts and paths, which a visitor should not see.
            Err(_) => Err(WakeError::Failed(format!(
                "`postern wake {id}` shows the reason"
            ))),
        }
    }

    async fn serve_node(self: Arc<Self>, socket: TcpStream, entrance: Entrance) {
        self.serve_link(socket, entrance).await;
    }
}

//! The cluster as the ingress sees it.

use std::sync::Arc;

use postern_common::Error;
use postern_proxy::{Arrival, Entrance, Socket, WakeError};
use tokio::net::TcpStream;

use crate::link::Purpose;
use crate::{Cluster, Need};

#[async_trait::async_trait]
impl postern_proxy::Cluster for Cluster {
    fn serves(&self, id: &str) -> bool {
        self.sandboxes.local(id).is_some_and(|it| self.can_run(&it))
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
        match Cluster::reach(&self, id, need, Purpose::Ingress(arrival)).await {
            Ok(tunnel) => Ok(tunnel.map(|it| Box::new(it) as _)),
            Err(Error::NotFound(_)) => Err(WakeError::NotFound),
            Err(Error::Unavailable(_) | Error::Moved) => Err(WakeError::Busy),
            // The cause may name hosts and paths, which a visitor should not see.
            Err(_) => Err(WakeError::Failed(format!(
                "`postern wake {id}` shows the reason"
            ))),
        }
    }

    fn count_reuse(&self) {
        self.metrics.hops.inc();
    }

    async fn serve_node(self: Arc<Self>, socket: TcpStream, entrance: Arc<dyn Entrance>) {
        self.serve_link(socket, entrance).await;
    }
}

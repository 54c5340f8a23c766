//! What the front door needs in order to serve sandboxes that other gateways run.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::peer::Peer;
use crate::{Socket, WakeError};

/// The first byte of a connection from another node. No client's protocol starts with it.
pub const NODE_PREFACE: u8 = 0;

#[async_trait]
pub trait Cluster: Send + Sync + 'static {
    /// Whether this node can take a request for the sandbox as things are. Answers from memory.
    fn serves(&self, id: &str) -> bool;

    /// Learns what other nodes have changed, if that can be done soon.
    async fn catch_up(self: Arc<Self>);

    /// A connection to the [`Entrance`] of the node that has the sandbox. `None` for this node.
    async fn reach(
        self: Arc<Self>,
        id: &str,
        arrival: Arrival,
    ) -> Result<Option<Box<dyn Socket>>, WakeError>;

    /// A request was passed on over a connection that an earlier one had opened.
    fn count_reuse(&self);

    /// Serves a connection that starts with [`NODE_PREFACE`]. It has proven nothing yet.
    async fn serve_node(self: Arc<Self>, socket: TcpStream, entrance: Arc<dyn Entrance>);
}

/// What only the node that a client connected to can know of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Arrival {
    pub(crate) peer: Peer,
    pub(crate) is_http2: bool,
    pub may_wake: bool,
}

/// Takes in the requests that other nodes pass on, and screens them as any other.
#[async_trait]
pub trait Entrance: Send + Sync {
    async fn admit(self: Arc<Self>, socket: Box<dyn Socket>, arrival: Arrival);

    /// Returns once the front door begins to shut down.
    async fn closes(&self);
}

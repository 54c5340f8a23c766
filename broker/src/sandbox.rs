//! What the tasks that relay for one sandbox share.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use postern_netpolicy::{Destination, Hostname, NameSource, Network, Protocol, Target};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::credentials::Tokens;
use crate::gate::{Claim, Gate, Provenance, Visibility, connection_to};
use crate::http::mcp::EventStreams;
use crate::postgres::Sessions;
use crate::{Approver, Broker};

pub(crate) struct Sandbox {
    pub id: String,
    pub broker: Arc<Broker>,
    pub network: Network,
    pub gate: Arc<Gate>,
    pub approver: Option<Arc<dyn Approver>>,
    pub event_streams: EventStreams,
    /// Those that name this sandbox, and so serve no other.
    pub tokens: Tokens,
    pub sessions: Sessions,
    pub tasks: Tasks,
    pub memory_budget: MemoryBudget,
}

/// The memory that a sandbox's bodies may take while they are read ahead or decoded.
pub(crate) struct MemoryBudget(Arc<Semaphore>);

/// A part of a [`MemoryBudget`], returned when dropped.
pub(crate) type Reserved = OwnedSemaphorePermit;

impl Default for MemoryBudget {
    fn default() -> MemoryBudget {
        MemoryBudget(Arc::new(Semaphore::new(MemoryBudget::BYTES)))
    }
}

impl MemoryBudget {
    const BYTES: usize = 256 << 20;

    /// Waits until other exchanges have left enough.
    pub async fn reserve(&self, bytes: usize) -> Reserved {
        let bytes = bytes.min(MemoryBudget::BYTES) as u32;
        let permit = self.0.clone().acquire_many_owned(bytes).await;
        permit.expect("the semaphore is never closed")
    }
}

impl Sandbox {
    /// The claim of a connection or flow to `dialled`, with the server name that its TLS gave.
    pub fn claim(&self, protocol: Protocol, name: Option<Hostname>, dialled: SocketAddr) -> Claim {
        let name = name.map(|name| (name, NameSource::Sni));
        let target = connection_to(protocol, name, dialled.port());
        self.claim_at(target, self.destination(dialled.ip()), Visibility::Opaque)
    }

    pub fn claim_at(&self, target: Target, address: Destination, visibility: Visibility) -> Claim {
        Claim {
            target,
            address,
            provenance: Provenance::Dialled,
            neighbours: self.network.names_for(address.ip).into(),
            visibility,
            other_operations: Arc::default(),
            is_read: false,
            approvals: Arc::default(),
        }
    }

    pub fn destination(&self, address: IpAddr) -> Destination {
        let host = &self.broker.services.host;
        host.destination(address.to_canonical())
    }
}

/// Every task of a sandbox runs here, hyper's included, so that none outlives it.
#[derive(Clone, Default)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    stopped: CancellationToken,
}

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // A token of its own, so that polling tasks do not contend for one lock.
        let stopped = self.stopped.child_token();
        self.tracker
            .spawn(stopped.run_until_cancelled_owned(Box::pin(task)));
    }

    pub fn stop(&self) {
        self.stopped.cancel();
        self.tracker.close();
    }

    pub async fn stop_and_wait(&self) {
        self.stop();
        self.tracker.wait().await;
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}

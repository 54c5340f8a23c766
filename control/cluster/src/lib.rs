//! Several gateways as one. PostgreSQL decides who has what; nodes only pass requests on.
//!
//! | Module | Job |
//! |---|---|
//! | `lease`, `fencing_deadline`, `roster` | Keep this node's lease, and know the others' |
//! | `mirror` | Copy what the others change, and claim sandboxes |
//! | `link`, `calls` | Carry streams and questions between nodes |
//! | `routing`, `ingress` | Find the node for a request |
//! | `peers` | Join a sandbox to its peer on another node |
//! | `placement`, `moves` | Choose a node for a sandbox, and get it there |
//! | `log` | Read the decision logs of all nodes |
//! | `nodes` | What `postern node` does |
//! | `upkeep` | Follow changes, collect garbage, adopt what nobody has |

mod calls;
mod fencing_deadline;
mod ingress;
mod lease;
mod link;
mod log;
mod metrics;
mod mirror;
mod moves;
mod nodes;
mod peers;
mod placement;
mod roster;
mod routing;
mod upkeep;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use postern_common::{Context, Error, KeyedMutex, Result};
use postern_netpolicy::DecisionLog;
use postern_sandboxes::{Location, Sandbox, Sandboxes};
use postern_store::Store;
use postern_versions::Versions;
use prometheus::Registry;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use lease::{Applicant, Lease};
pub use link::Tunnel;
pub use log::{Followed, Found, search_log, tally_log};
use mirror::unless_database_hangs;
pub use mirror::{Mirror, Recovery, Services};
pub use nodes::{Listing, NodeState};
pub use routing::Need;

const LAST_UPLOADS_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_EVERY: Duration = Duration::from_millis(100);

type ApiHandler = Box<dyn Fn(Tunnel) + Send + Sync>;

pub struct Cluster {
    lease: Arc<Lease>,
    mirror: Arc<Mirror>,
    store: Arc<Store>,
    versions: Arc<Versions>,
    sandboxes: Arc<Sandboxes>,
    log: Arc<DecisionLog>,
    links: link::LinkPool,
    api: OnceLock<ApiHandler>,
    /// Held while this node finds a sandbox a node, so that its other requests wait for that.
    locks: KeyedMutex,
    recent: placement::RecentChoices,
    /// Why the last round of draining left something.
    obstacle: Mutex<Option<String>>,
    metrics: metrics::Metrics,
    /// The ingress calls from threads whose runtimes end with it.
    runtime: Handle,
    leaving: CancellationToken,
}

impl Cluster {
    pub async fn start(
        mirror: Arc<Mirror>,
        log: Arc<DecisionLog>,
        registry: &Registry,
    ) -> Result<Arc<Cluster>> {
        let (lease, services) = (&mirror.lease, &mirror.services);
        lease.report_on(&services.sandboxes);
        let cluster = Arc::new(Cluster {
            links: link::LinkPool::new(&services.store, lease.length).await?,
            metrics: metrics::Metrics::register(registry).context("cannot register metrics")?,
            api: OnceLock::new(),
            locks: KeyedMutex::default(),
            recent: placement::RecentChoices::default(),
            obstacle: Mutex::default(),
            runtime: Handle::current(),
            leaving: CancellationToken::new(),
            lease: lease.clone(),
            store: services.store.clone(),
            versions: services.versions.clone(),
            sandboxes: services.sandboxes.clone(),
            mirror,
            log,
        });
        cluster.start_upkeep();
        Ok(cluster)
    }

    /// `handler` gets each connection on which another node passes on an API call.
    pub fn serve_api(&self, handler: impl Fn(Tunnel) + Send + Sync + 'static) {
        let _ = self.api.set(Box::new(handler));
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// From now on the others hold their requests back. Call before freezing the sandboxes.
    pub fn begin_leaving(&self) {
        self.leaving.cancel();
    }

    /// Ends the lease early, if the other nodes can then go on without loss.
    pub async fn leave(&self) -> Result<()> {
        let uploaded = async {
            while self.versions.unsent() > 0 && self.lease.check().is_ok() {
                sleep(POLL_EVERY).await;
            }
        };
        let _ = timeout(LAST_UPLOADS_TIMEOUT, uploaded).await;
        match self.versions.unsent() {
            0 => self.lease.give_up().await?,
            unsent => tracing::warn!(
                "{unsent} layers are not uploaded; start this node again to send them"
            ),
        }
        Ok(())
    }

    /// `None` between two nodes.
    pub fn node_of<'a>(&'a self, sandbox: &'a Sandbox) -> Option<&'a str> {
        match &sandbox.location {
            Location::Local(_) => Some(&self.lease.id),
            Location::Remote { node } => node.as_deref(),
        }
    }

    pub fn recovery_of(&self, sandbox: &Sandbox) -> Option<Recovery> {
        self.mirror.recovery_of(&sandbox.id)
    }

    fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.sandboxes
            .by_id(id)
            .ok_or_else(|| Error::no_sandbox(id))
    }

    async fn catch_up(&self) -> Result<()> {
        unless_database_hangs(self.lease.length / 3, self.mirror.catch_up()).await
    }

    /// Runs `work` to its end on the gateway's own runtime.
    async fn detached<T, F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.runtime.spawn(work(self.clone()));
        task.await.context("a background task failed")?
    }
}

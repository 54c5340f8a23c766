//! Several gateways as one. PostgreSQL decides who has what; nodes only pass requests on.
//!
//! | Module | Job |
//! |---|---|
//! | `lease`, `roster` | Keep this node's lease, and know the others' |
//! | `link`, `calls` | Carry streams and questions between nodes |
//! | `routing`, `door` | Find the node for a request |
//! | `placement`, `moves` | Choose a node for a sandbox, and get it there |
//! | `log` | Read the decision logs of all nodes |
//! | `nodes` | What `postern node` does |
//! | `upkeep` | Follow changes, collect garbage, adopt what nobody has |

mod calls;
mod door;
mod lease;
mod link;
mod log;
mod metrics;
mod moves;
mod nodes;
mod placement;
mod roster;
mod routing;
mod upkeep;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use postern_common::KeyedMutex;
use postern_netpolicy::DecisionLog;
use postern_sandboxes::{Context, Host, Result, Sandboxes, unless_database_hangs};
use prometheus::Registry;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use lease::{Applicant, Lease};
pub use link::Tunnel;
pub use log::{Followed, Found, LogSearch};
pub use nodes::{Listing, Standing};
pub use routing::Need;

const LAST_UPLOADS: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

type ApiHandler = Box<dyn Fn(Tunnel) + Send + Sync>;

pub struct Cluster {
    lease: Arc<Lease>,
    sandboxes: Arc<Sandboxes>,
    log: Arc<DecisionLog>,
    links: link::Links,
    api: OnceLock<ApiHandler>,
    /// Held while this node finds a sandbox a node, so that its other requests wait for that.
    locks: KeyedMutex,
    promises: placement::Promises,
    /// Why the last round of draining left something.
    obstacle: Mutex<Option<String>>,
    metrics: metrics::Metrics,
    /// The front door calls from threads whose runtimes end with it.
    runtime: Handle,
    leaving: CancellationToken,
}

impl Cluster {
    /// `sandboxes` is on a host that was opened with [`Lease::membership`].
    pub async fn start(
        lease: Arc<Lease>,
        sandboxes: Arc<Sandboxes>,
        log: Arc<DecisionLog>,
        registry: &Registry,
    ) -> Result<Arc<Cluster>> {
        lease.report_on(&sandboxes.host);
        let cluster = Arc::new(Cluster {
            links: link::Links::new(&sandboxes.host.store, lease.length).await?,
            metrics: metrics::Metrics::register(registry).context("cannot register metrics")?,
            api: OnceLock::new(),
            locks: KeyedMutex::default(),
            promises: placement::Promises::default(),
            obstacle: Mutex::default(),
            runtime: Handle::current(),
            leaving: CancellationToken::new(),
            lease,
            sandboxes,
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
            while self.host().unsent_layers() > 0 && self.lease.check().is_ok() {
                sleep(BETWEEN_LOOKS).await;
            }
        };
        let _ = timeout(LAST_UPLOADS, uploaded).await;
        match self.host().unsent_layers() {
            0 => self.lease.give_up().await?,
            unsent => tracing::warn!(
                "{unsent} layers are not uploaded; start this node again to send them"
            ),
        }
        Ok(())
    }

    fn host(&self) -> &Host {
        &self.sandboxes.host
    }

    async fn catch_up(&self) -> Result<()> {
        unless_database_hangs(self.lease.length / 3, self.sandboxes.catch_up()).await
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

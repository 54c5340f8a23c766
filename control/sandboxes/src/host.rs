//! What all sandboxes of one gateway share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use postern_broker::{Authority, Broker, BrokerConfig, UpstreamProxy};
use postern_common::Clock;
use postern_netpolicy::{DecisionLog, Services};
use postern_store::Store;
use postern_vmm_worker::WorkerKind;
use prometheus::Registry;
use tokio_util::sync::CancellationToken;

use crate::admission::Admission;
use crate::metrics::Metrics;
use crate::versions::{Versions, remove_folder};
use crate::{
    Accounts, Builds, Context, Error, GatewayPolicy, Membership, Policies, Reserves, Result,
    Retention, Secrets,
};

pub struct HostConfig {
    pub home: PathBuf,
    pub store: Arc<Store>,
    /// Why there is none, if no VM can run here. `guard` works regardless.
    pub worker: std::result::Result<WorkerKind, String>,
    pub services: Services,
    pub upstream_ca: Vec<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub own_listeners: Vec<SocketAddr>,
    pub default_policy: GatewayPolicy,
    pub ceiling: Option<GatewayPolicy>,
    pub retention: Retention,
    pub reserves: Reserves,
    pub clock: Clock,
    /// For the sandboxes that were not given a period.
    pub snapshot_every: Option<Duration>,
    /// Whether the database surely has all that the home has committed to it. Only then is a
    /// folder that it does not know the debris of a crash.
    pub is_database_current: bool,
}

pub struct Host {
    pub store: Arc<Store>,
    pub policies: Policies,
    pub secrets: Arc<Secrets>,
    pub accounts: Accounts,
    pub builds: Builds,
    /// For every rule that deletes by age.
    pub clock: Clock,
    pub(crate) broker: Arc<Broker>,
    pub(crate) log: Arc<DecisionLog>,
    pub(crate) versions: Versions,
    pub(crate) metrics: Metrics,
    /// One folder per running VM, named after its sandbox.
    pub(crate) runs: PathBuf,
    pub(crate) scratch: PathBuf,
    pub(crate) retention: Retention,
    pub(crate) snapshot_every: Option<Duration>,
    pub(crate) is_database_current: bool,
    pub(crate) admission: Admission,
    pub(crate) member: Option<Membership>,
    pub(crate) closing: CancellationToken,
    pub(crate) agent: OnceLock<fn() -> Vec<u8>>,
    worker: std::result::Result<WorkerKind, String>,
}

impl Host {
    pub async fn open(config: HostConfig, registry: &Registry) -> Result<Arc<Host>> {
        Host::open_as(None, config, registry).await
    }

    /// `member` is `None` for a gateway on its own.
    pub async fn open_as(
        member: Option<Membership>,
        config: HostConfig,
        registry: &Registry,
    ) -> Result<Arc<Host>> {
        let HostConfig { home, store, .. } = config;
        let secrets = Arc::new(Secrets::load(store.clone()).await?);
        let authority = Authority::open(&home.join("ca"));
        let log = config.services.log.clone();
        let broker = Broker::new(BrokerConfig {
            authority: authority.context("cannot open the certificate authority")?,
            upstream_ca: config.upstream_ca,
            upstream_proxy: config.upstream_proxy,
            secrets: secrets.clone(),
            services: config.services,
            own_listeners: config.own_listeners,
        });
        let runs = home.join("runs");
        std::fs::create_dir_all(&runs).context("cannot make the folder for running VMs")?;
        let scratch = home.join("scratch");
        std::fs::create_dir_all(&scratch).context("cannot make the folder for builds")?;
        // The folder itself stays, since a full disk would have no room for a new one.
        for entry in std::fs::read_dir(&scratch).into_iter().flatten().flatten() {
            remove_folder(&entry.path());
        }
        let versions =
            Versions::open(home.join("versions"), store.clone(), member.as_ref()).await?;
        let is_database_current = versions.sweep(config.is_database_current)?;
        Ok(Arc::new(Host {
            policies: Policies::load(store.clone(), config.default_policy, config.ceiling).await?,
            accounts: Accounts::load(store.clone()).await?,
            builds: Builds::default(),
            clock: config.clock,
            secrets,
            broker: broker.context("cannot start the broker")?,
            log,
            versions,
            member,
            metrics: Metrics::register(registry).context("cannot register metrics")?,
            runs,
            scratch,
            retention: config.retention,
            snapshot_every: config.snapshot_every,
            is_database_current,
            admission: Admission::new(config.reserves, home),
            closing: CancellationToken::new(),
            agent: OnceLock::new(),
            worker: config.worker,
            store,
        }))
    }

    pub fn worker(&self) -> Result<WorkerKind> {
        self.worker.clone().map_err(Error::Failed)
    }
}

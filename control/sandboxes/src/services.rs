//! What the sandboxes of one gateway are run with.

use std::sync::Arc;
use std::time::Duration;

use postern_broker::Broker;
use postern_common::Clock;
use postern_common::names::SandboxId;
use postern_netpolicy::DecisionLog;
use postern_store::Store;
use postern_tenants::{Accounts, Policies};
use postern_versions::Versions;
use postern_vmm_worker::DiskRates;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::host::Host;
use crate::metrics::Metrics;
use crate::ownership::Ownership;
use crate::shared::SharedVolumes;

pub struct Services {
    pub store: Arc<Store>,
    pub policies: Arc<Policies>,
    pub accounts: Arc<Accounts>,
    pub versions: Arc<Versions>,
    pub broker: Arc<Broker>,
    pub volumes: Arc<SharedVolumes>,
    pub log: Arc<DecisionLog>,
    pub host: Arc<Host>,
    pub ownership: Arc<dyn Ownership>,
    pub metrics: Metrics,
    /// Gets the id of each request that begins to wait for a person, with its sandbox's.
    pub new_requests: broadcast::Sender<(SandboxId, String)>,
    /// For every rule that deletes by age.
    pub clock: Clock,
    pub retention: Retention,
    /// Of each VM.
    pub disk_rates: DiskRates,
    /// For the sandboxes that were not given a period.
    pub snapshot_every: Option<Duration>,
    /// Gives the cpio entries with which this release's initramfs starts.
    pub agent: fn() -> Vec<u8>,
    /// Cancelled once the gateway starts no more VMs.
    pub closing: CancellationToken,
}

/// How long automatic versions are kept. A sandbox's current one always is, and its safe one.
#[derive(Clone, Copy)]
pub struct Retention {
    pub count: usize,
    pub age: Option<Duration>,
    /// After this long frozen, but not paused, only their disks are left.
    pub memory: Option<Duration>,
}

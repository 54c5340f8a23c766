//! What all sandboxes share: trust, secrets and the way out.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use postern_common::Shards;
use postern_netpolicy::{Peers, Services};
use tokio::net::TcpStream;

use crate::credentials::Tokens;
use crate::secrets::VaultCache;
use crate::tls::{Leaves, Origins};
use crate::{Authority, BrokerError, Issuer, Secrets, UpstreamProxy};

/// Serves the connection of a mount, given the id of the sandbox whose network it came from.
pub type VolumeServer = Box<dyn Fn(&str, TcpStream) -> BoxFuture<'static, ()> + Send + Sync>;

pub struct BrokerConfig {
    pub authority: Authority,
    /// PEM files of authorities to trust besides the host's.
    pub upstream_ca: Vec<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub secrets: Arc<dyn Secrets>,
    pub issuer: Arc<dyn Issuer>,
    pub services: Services,
    /// Where the gateway listens. No policy opens these.
    pub own_listeners: Vec<SocketAddr>,
    /// How long traffic waits for a person.
    pub approval_wait: Duration,
}

pub struct Broker {
    pub(crate) leaves: Leaves,
    pub(crate) origins: Origins,
    pub(crate) upstream_proxy: Option<UpstreamProxy>,
    pub(crate) secrets: Arc<dyn Secrets>,
    pub(crate) issuer: Arc<dyn Issuer>,
    pub(crate) services: Services,
    pub(crate) own_listeners: Vec<SocketAddr>,
    pub(crate) approval_wait: Duration,
    pub(crate) tokens: Tokens,
    pub(crate) vault_cache: VaultCache,
    pub(crate) shards: Shards,
    pub(crate) volumes: OnceLock<VolumeServer>,
    trusted_pem: String,
}

impl Broker {
    pub fn new(mut config: BrokerConfig) -> Result<Arc<Broker>, BrokerError> {
        if (config.upstream_proxy.as_ref()).is_some_and(|proxy| proxy.is_asked_by_name) {
            config.services.resolver = config.services.resolver.with_stand_ins();
        }
        let origins = Origins::new(&config.upstream_ca)?;
        Ok(Arc::new(Broker {
            trusted_pem: config.authority.certificate_pem().to_owned() + &origins.added_roots_pem,
            leaves: Leaves::new(config.authority),
            origins,
            upstream_proxy: config.upstream_proxy,
            secrets: config.secrets,
            issuer: config.issuer,
            services: config.services,
            own_listeners: config.own_listeners,
            approval_wait: config.approval_wait,
            tokens: Tokens::default(),
            vault_cache: VaultCache::default(),
            shards: Shards::start("egress"),
            volumes: OnceLock::new(),
        }))
    }

    /// Until then, guests reach no peer and no volume.
    pub fn serve_shared(&self, peers: Arc<dyn Peers>, volumes: VolumeServer) {
        let _ = self.services.peers.set(peers);
        let _ = self.volumes.set(volumes);
    }

    /// What guests must trust besides the public roots: our authority and the upstream CAs.
    pub fn trusted_pem(&self) -> &str {
        &self.trusted_pem
    }
}

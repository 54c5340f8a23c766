//! Opens each service, and hands it those that it uses.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use postern_api::{Api, Audit, wire};
use postern_broker::{Authority, Broker, BrokerConfig};
use postern_cluster::{Cluster, Mirror};
use postern_common::Clock;
use postern_common::names::new_id;
use postern_netpolicy::{DecisionLog, HostAddresses, LogConfig, Resolver};
use postern_sandboxes::{Builds, Elsewhere, Host, Metrics, Sandboxes, SharedVolumes, SoleOwner};
use postern_templates::Templates;
use postern_tenants::{Accounts, ApiKeys, Issuer, Policies, Secrets};
use postern_versions::{Sharing, Versions, set_aside_in};
use prometheus::Registry;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use super::config::Config;
use super::node::Joined;
use super::policy_files::PolicySources;
use super::worker::{self, choose};
use super::{backups, database, volumes, webhook};
use crate::home::{self, Home};
use crate::rootless;

/// For a node, also returns the address at which the others reach it.
pub async fn assemble(
    config: &Config,
    home: &Home,
    bound: SocketAddr,
    sources: &PolicySources,
    port_authority: Option<String>,
) -> Result<(Arc<Api>, Option<String>)> {
    let (default_policy, ceiling) = sources.load()?;
    let (worker, worker_reason) = match choose(config.worker) {
        Ok(choice) => (Ok(choice.kind), choice.reason),
        // `guard` is still of use on a host that can run no VM.
        Err(error) if config.worker.is_none() => (Err(error.to_string()), error.to_string()),
        Err(error) => return Err(error),
    };
    let kind = worker.as_ref().ok().copied();
    let metrics = Registry::new();
    let clock = Clock::open(home.path().join("clock.json"));
    let log_config = LogConfig {
        clock: clock.clone(),
        siem_file: config.log_file.clone(),
        siem_format: config.log_format,
        ..LogConfig::default()
    };
    let log = DecisionLog::open(&home.path().join("log"), log_config, &metrics);
    let log = log.context("cannot open the decision log")?;
    let network_services = postern_netpolicy::Services {
        resolver: Resolver::new(&config.resolvers).context("cannot set up DNS; give --resolver")?,
        log: log.clone(),
        host: Arc::new(HostAddresses::new().context("cannot read the host's addresses")?),
        spares: Default::default(),
        peers: Default::default(),
    };
    let addresses = config.addresses(bound);
    let info = wire::Gateway {
        version: env!("CARGO_PKG_VERSION").into(),
        worker: kind.map(|it| it.to_string()),
        worker_reason,
        worker_lacks: kind.and_then(|_| worker::lacks()),
        api_url: addresses.api_url,
        scheme: addresses.scheme,
        domain: addresses.domain,
        port_authority,
        // A name that nobody can foresee, and so take first.
        guard_socket: (!rootless::is_ordinary_user()).then(|| format!("postern-{}", new_id())),
        building: None,
    };
    let store = Arc::new(database::open(config.database.as_deref(), home).await?);
    let generation = home.path().join("generation");
    let is_database_current = store
        .follow_home(&database::home_id(home)?, &generation)
        .await?;
    let backups = backups::open(config, home, &store).await?;
    let node = match backups.as_ref().filter(|_| store.can_be_shared()) {
        Some(backups) => Some(config.node.join(&store, backups, home, bound, kind).await?),
        None => database::claim(&store, home).await.map(|()| None)?,
    };
    database::set_admin_key(&store, home).await?;

    let secrets = Arc::new(Secrets::load(store.clone()).await?);
    let issuer_url = config.issuer.as_ref().unwrap_or(&info.api_url);
    let issuer = Arc::new(Issuer::new(store.clone(), issuer_url.clone()));
    let authority = Authority::open(&home.path().join("ca"));
    let broker = Broker::new(BrokerConfig {
        authority: authority.context("cannot open the certificate authority")?,
        upstream_ca: config.upstream_ca.clone(),
        upstream_proxy: config.upstream_proxy.clone(),
        secrets: secrets.clone(),
        issuer: issuer.clone(),
        services: network_services,
        own_listeners: vec![bound],
        approval_wait: config.approval_wait,
    });
    let broker = broker.context("cannot start the broker")?;
    let host = Arc::new(Host::open(home.path().to_owned(), config.reserves, worker)?);
    let already_aside = set_aside_in(home.path()).len();
    let sharing = node.as_ref().map(|node| Sharing {
        node: node.lease.node().into(),
        bucket: node.bucket.clone(),
    });
    let versions =
        Arc::new(Versions::open(home.path().join("versions"), store.clone(), sharing).await?);
    let is_still_current = versions.sweep(is_database_current)?;
    let policies = Arc::new(Policies::load(store.clone(), default_policy, ceiling).await?);
    let accounts = Arc::new(Accounts::load(store.clone()).await?);

    let volumes = volumes::open(config, home, &store, node.is_some()).await?;
    let volumes = Arc::new(SharedVolumes::new(volumes, accounts.clone()));

    let lease = node.as_ref().map(|node| &node.lease);
    let (new_requests, announced) = broadcast::channel(webhook::BACKLOG);
    let services = Arc::new(postern_sandboxes::Services {
        new_requests,
        store: store.clone(),
        policies: policies.clone(),
        accounts: accounts.clone(),
        versions: versions.clone(),
        broker: broker.clone(),
        volumes: volumes.clone(),
        log: log.clone(),
        host: host.clone(),
        ownership: lease.map_or(Arc::new(SoleOwner), |it| it.ownership()),
        metrics: Metrics::register(&metrics).context("cannot register metrics")?,
        clock: clock.clone(),
        retention: config.retention,
        disk_rates: config.disk_rates,
        snapshot_every: config.snapshot_every,
        agent: postern_templates::agent_entries,
        closing: CancellationToken::new(),
    });
    let builds = Arc::new(Builds::new(services.clone()));
    let sandboxes = Sandboxes::new(services, builds.clone());
    let services = postern_templates::Services {
        store: store.clone(),
        policies: policies.clone(),
        accounts: accounts.clone(),
        versions: versions.clone(),
        builds: builds.clone(),
        host: host.clone(),
        clock: clock.clone(),
        node: lease.map(|it| it.node().into()),
        platform: lease.and_then(|it| it.platform()),
    };
    let mut api = Api {
        keys: ApiKeys::new(store.clone(), clock),
        audit: Audit::start(store.clone()),
        quotas: Default::default(),
        creations: Default::default(),
        templates: Arc::new(Templates::new(services, home::cache())),
        cluster: None,
        require_private: config.require_private,
        closing: CancellationToken::new(),
        store,
        accounts,
        policies,
        secrets,
        issuer,
        broker,
        versions,
        backups,
        host,
        sandboxes,
        volumes,
        builds,
        log,
        metrics,
        info,
    };
    let advertised = node.as_ref().map(|node| node.address.clone());
    let mirror = load_sandboxes(&api, node, is_still_current).await?;
    // This may be the wrong database, and the right one must not look older afterwards.
    if !is_database_current && set_aside_in(home.path()).len() > already_aside {
        std::fs::remove_file(generation)?;
    }
    if let Some(mirror) = mirror {
        api.cluster = Some(Cluster::start(mirror, api.log.clone(), &api.metrics).await?);
    }
    let nodes = api.cluster.clone().map(|it| it as _);
    api.sandboxes.start_sharing(nodes).await;
    let api = Arc::new(api);
    sources.audit_ceiling(&api).await;
    webhook::start(config, home, &api, announced).await?;
    Ok((api, advertised))
}

async fn load_sandboxes(
    api: &Api,
    node: Option<Joined>,
    is_database_current: bool,
) -> Result<Option<Arc<Mirror>>> {
    let Some(node) = node else {
        let rows = api.store.sandboxes().await?;
        api.sandboxes
            .load(rows, Elsewhere::default(), is_database_current)
            .await?;
        return Ok(None);
    };
    let services = postern_cluster::Services {
        store: api.store.clone(),
        secrets: api.secrets.clone(),
        policies: api.policies.clone(),
        accounts: api.accounts.clone(),
        versions: api.versions.clone(),
        bucket: node.bucket,
        builds: api.builds.clone(),
        sandboxes: api.sandboxes.clone(),
        host: api.host.clone(),
    };
    let mirror = Mirror::open(node.lease, services, node.cursor, is_database_current);
    Ok(Some(mirror.await?))
}

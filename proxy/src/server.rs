//! The accept loop and its shutdown.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pingora_core::apps::HttpServerApp;
use pingora_core::server::configuration::ServerConf;
use pingora_proxy::http_proxy;
use postern_common::Shards;
use prometheus::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::capacity::Capacity;
use crate::hooks::Hooks;
use crate::metrics::Metrics;
use crate::shared::{SHUTDOWN_GRACE, Shared};
use crate::{Cluster, FrontDoorConfig, Sandboxes, Settings, Timeouts, connection, tls};

/// Running out of descriptors fails every accept at once, until some client leaves.
const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(200);
/// How many runs in a row may end under a request before it could be sent.
const MAX_ATTEMPTS: usize = 16;
const MAX_POOLED_CONNECTIONS: usize = 1024;

pub struct FrontDoor {
    config: FrontDoorConfig,
    sandboxes: Arc<dyn Sandboxes>,
    metrics: Metrics,
    timeouts: Timeouts,
    settings: Settings,
    cluster: Option<Arc<dyn Cluster>>,
}

impl FrontDoor {
    pub fn new(
        config: FrontDoorConfig,
        sandboxes: Arc<dyn Sandboxes>,
        registry: &Registry,
    ) -> Self {
        Self {
            config,
            sandboxes,
            metrics: Metrics::new(registry),
            timeouts: Timeouts::default(),
            settings: Settings::default(),
            cluster: None,
        }
    }

    pub fn with_timeouts(self, timeouts: Timeouts) -> Self {
        Self { timeouts, ..self }
    }

    pub fn with_settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    pub fn with_cluster(self, cluster: Option<Arc<dyn Cluster>>) -> Self {
        Self { cluster, ..self }
    }

    /// Serves until `shutdown`. On return the listener is closed and no lease is held.
    ///
    /// Boxed, so that it is compiled in this crate and with this crate's optimisation. An `async fn`
    /// is compiled in each crate that polls it.
    pub fn serve(
        self,
        listener: TcpListener,
        shutdown: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(self.accept_clients(listener, shutdown))
    }

    async fn accept_clients(self, listener: TcpListener, shutdown: CancellationToken) {
        let pingora = Arc::new(ServerConf {
            max_retries: MAX_ATTEMPTS,
            upstream_keepalive_pool_size: MAX_POOLED_CONNECTIONS,
            // Pingora speaks TLS to no peer, so spare the time to load the system's roots.
            ca_file: Some("/dev/null".into()),
            ..ServerConf::default()
        });
        let settings = Arc::new(self.settings);
        let hooks = Hooks::new(
            self.config,
            settings.clone(),
            self.sandboxes,
            self.cluster.clone(),
            self.metrics.clone(),
        );
        let (announce_closing, closing) = watch::channel(false);
        let capacity = Capacity::new(settings.limits);
        let certificates = settings.certificates.clone();
        let fallback = settings.fallback_certificates.clone();
        let shared = Arc::new(Shared {
            proxy: Arc::new(http_proxy(&pingora, hooks.clone())),
            hooks,
            pool: Arc::default(),
            tunnels: Arc::default(),
            tls: certificates.or(fallback).map(tls::acceptor),
            timeouts: self.timeouts,
            streams: Capacity::new(settings.limits),
            settings,
            closing,
            grace_ended: CancellationToken::new(),
            cluster: self.cluster,
        });
        let shards = Shards::start("ingress");
        let mut connections = JoinSet::new();
        loop {
            self.metrics.connections.set(connections.len() as i64);
            let accepted = tokio::select! {
                () = shutdown.cancelled() => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, address)) => {
                    let peer = shared.identify(&socket, address);
                    let Some(permit) = capacity.admit(&peer) else {
                        self.metrics.turned_away.inc();
                        continue;
                    };
                    let (shared, socket) = (shared.clone(), socket.into_std());
                    let serving = async move {
                        if let Ok(socket) = socket.and_then(TcpStream::from_std) {
                            connection::serve(shared, socket, peer).await;
                        }
                        drop(permit);
                    };
                    connections.spawn_on(serving, shards.pick());
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.metrics.accept_errors.inc();
                    tracing::warn!("cannot accept a client: {error}");
                    tokio::time::sleep(PAUSE_AFTER_ACCEPT_ERROR).await;
                }
            }
        }

        drop(listener);
        announce_closing.send_replace(true);
        if !connections.is_empty() {
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        }
        shared.grace_ended.cancel();
        shared.proxy.http_cleanup().await;
        let finished = async { while connections.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(self.timeouts.shutdown, finished).await;
        connections.shutdown().await;
        self.metrics.connections.set(0);
    }
}

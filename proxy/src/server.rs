//! The accept loop and its shutdown.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use pingora_core::apps::HttpServerApp;
use pingora_core::server::configuration::ServerConf;
use pingora_proxy::{HttpProxy, http_proxy};
use prometheus::Registry;
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::hooks::Hooks;
use crate::metrics::Metrics;
use crate::{Sandboxes, connection};

/// Running out of descriptors fails every accept at once, until some client leaves.
const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(200);
/// How many runs in a row may end under a request before it could be sent.
const MOST_ATTEMPTS: usize = 16;
const MOST_POOLED_CONNECTIONS: usize = 1024;

pub struct FrontDoorConfig {
    /// Ports are served at `PORT-ID.DOMAIN`.
    pub domain: String,
    /// Starts serving the API over HTTP/1.1 on this end of a socket pair, and returns.
    pub api: Arc<dyn Fn(UnixStream) + Send + Sync>,
}

/// Nothing limits how long a guest may take to answer, or a stream may last.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For a client to start its next request.
    pub idle: Duration,
    /// From a request's first byte to the end of its headers.
    pub head: Duration,
    /// For requests in progress to finish at shutdown.
    pub shutdown: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            idle: Duration::from_secs(75),
            head: Duration::from_secs(15),
            shutdown: Duration::from_secs(5),
        }
    }
}

pub struct FrontDoor {
    proxy: Arc<HttpProxy<Hooks>>,
    metrics: Metrics,
    timeouts: Timeouts,
}

impl FrontDoor {
    pub fn new(
        config: FrontDoorConfig,
        sandboxes: Arc<dyn Sandboxes>,
        registry: &Registry,
    ) -> Self {
        let metrics = Metrics::new(registry);
        let settings = Arc::new(ServerConf {
            max_retries: MOST_ATTEMPTS,
            upstream_keepalive_pool_size: MOST_POOLED_CONNECTIONS,
            // No peer speaks TLS, so spare the time to load the system's roots.
            ca_file: Some("/dev/null".into()),
            ..ServerConf::default()
        });
        let hooks = Hooks::new(config, sandboxes, metrics.clone());
        Self {
            proxy: Arc::new(http_proxy(&settings, hooks)),
            metrics,
            timeouts: Timeouts::default(),
        }
    }

    pub fn with_timeouts(self, timeouts: Timeouts) -> Self {
        Self { timeouts, ..self }
    }

    /// Serves until `shutdown`. On return the listener is closed and no lease is held.
    pub async fn serve(self, listener: TcpListener, shutdown: CancellationToken) {
        let (announce_closing, closing) = watch::channel(false);
        let mut connections = JoinSet::new();
        loop {
            self.metrics.connections.set(connections.len() as i64);
            let accepted = tokio::select! {
                () = shutdown.cancelled() => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, peer)) => {
                    let (proxy, closing) = (self.proxy.clone(), closing.clone());
                    let serving = connection::serve(proxy, socket, peer, self.timeouts, closing);
                    connections.spawn(serving);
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
        self.proxy.http_cleanup().await;
        let finished = async { while connections.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(self.timeouts.shutdown, finished).await;
        connections.shutdown().await;
        self.metrics.connections.set(0);
    }
}

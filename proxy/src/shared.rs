//! What all connections of a listener share.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pingora_core::apps::{HttpServerApp, ReusedHttpStream};
use pingora_core::protocols::http::ServerSession;
use pingora_core::server::ShutdownWatch;
use pingora_proxy::HttpProxy;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::capacity::Capacity;
use crate::client::Client;
use crate::direct::{Pool, Tunnel};
use crate::exchange::{CURRENT, Exchange};
use crate::hooks::Hooks;
use crate::peer::Peer;
use crate::{Cluster, Settings, Timeouts};

/// Closing with unread input resets the connection, which can destroy the last response.
pub(crate) const LINGER: Duration = Duration::from_secs(2);
/// At shutdown, how long a connection without a request may still begin its last one.
pub(crate) const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

pub(crate) struct Shared {
    pub proxy: Arc<HttpProxy<Hooks>>,
    pub hooks: Hooks,
    /// The direct path's. Pingora has its own.
    pub pool: Arc<Pool<TcpStream>>,
    pub tunnels: Arc<Pool<Tunnel>>,
    pub tls: Option<TlsAcceptor>,
    pub timeouts: Timeouts,
    pub settings: Arc<Settings>,
    pub closing: ShutdownWatch,
    /// Cancelled [`SHUTDOWN_GRACE`] after shutdown begins.
    pub grace_ended: CancellationToken,
    pub cluster: Option<Arc<dyn Cluster>>,
    /// An HTTP/2 stream can hold as much memory as a connection, so it has the same limits.
    pub streams: Capacity,
}

impl Shared {
    pub fn identify(&self, socket: &TcpStream, address: SocketAddr) -> Peer {
        let is_own = socket
            .local_addr()
            .is_ok_and(|own| own.ip() == address.ip());
        let address = address.ip().to_canonical();
        Peer {
            address,
            is_local: is_own || address.is_loopback(),
            is_trusted_proxy: self.settings.trusts(address),
            uses_tls: false,
            hops: 0,
        }
    }

    /// Has pingora serve one request, which the direct path may have `begun`.
    pub async fn run_pingora(
        &self,
        client: &Arc<Client>,
        session: ServerSession,
        begun: Option<Exchange>,
    ) -> Option<ReusedHttpStream> {
        let request = self.proxy.process_new_http(session, &self.closing);
        let request = CURRENT.scope((client.clone(), Cell::new(begun)), request);
        let reusable = client
            .watch(&self.timeouts, self.hooks.stall, request)
            .await;
        client.mark_answered();
        reusable
    }

    pub async fn closes(&self) {
        let _ = self.closing.clone().wait_for(|closing| *closing).await;
    }
}

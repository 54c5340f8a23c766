//! Links between nodes: [`NODE_PREFACE`], TLS 1.3 with a certificate on both sides, then HTTP/2.
//!
//! Each stream is a `POST /v1` with an [`Opening`] in a header. A 200 makes it a [`Tunnel`], and a
//! 421 says that nothing was done and another node may be the right one.

mod accept;
mod identity;
mod tunnel;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, PingPong};
use http::{Request, StatusCode};
use parking_lot::Mutex;
use postern_common::{Error, Result};
use postern_proxy::{Arrival, NODE_PREFACE};
use postern_store::Store;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use crate::roster::Node;
use identity::Identity;
pub use tunnel::Tunnel;

const PATH: &str = "/v1";
const OPENING: &str = "postern-opening";
const STREAM_WINDOW: u32 = 512 << 10;
/// The most that HTTP/2 allows, so that streams which nobody reads cannot starve the others.
const LINK_WINDOW: u32 = i32::MAX as u32;
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Opening {
    /// Another node may have got its address.
    node: String,
    sandbox: Option<String>,
    purpose: Purpose,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Ingress(Arrival),
    Api,
    Call,
    /// A connection to this port of the sandbox, from a peer.
    Peer(u16),
}

type Slot = Arc<tokio::sync::Mutex<Option<Link>>>;

pub(crate) struct LinkPool {
    identity: Identity,
    by_address: Mutex<HashMap<String, Slot>>,
    max_silence: Duration,
    runtime: Handle,
}

#[derive(Clone)]
struct Link {
    requests: SendRequest<Bytes>,
    /// Cancelled once it is to take no more streams.
    retired: CancellationToken,
}

impl LinkPool {
    pub async fn new(store: &Store, lease: Duration) -> Result<LinkPool> {
        Ok(LinkPool {
            identity: Identity::agreed(store).await?,
            by_address: Mutex::default(),
            max_silence: OPEN_TIMEOUT.max(lease / 2),
            runtime: Handle::current(),
        })
    }

    /// With a `sandbox`, the node takes the stream only if it has that. Any failure may pass.
    pub async fn open(
        &self,
        node: &Node,
        sandbox: Option<&str>,
        purpose: Purpose,
    ) -> Result<Tunnel> {
        let opening = Opening {
            node: node.id().into(),
            sandbox: sandbox.map(str::to_owned),
            purpose,
        };
        let address = &node.row.address;
        let cause = match timeout(OPEN_TIMEOUT, self.try_to_open(address, &opening)).await {
            Ok(Ok(Some(tunnel))) => return Ok(tunnel),
            Ok(Ok(None)) => "it takes no such request now".into(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it does not answer".into(),
        };
        Err(Error::Unavailable(format!(
            "cannot use node {} at {address} ({cause}); see `postern node ls`",
            node.details.name
        )))
    }

    async fn try_to_open(&self, address: &str, opening: &Opening) -> io::Result<Option<Tunnel>> {
        let request = Request::post(format!("https://{}{PATH}", identity::NAME));
        let request = request.header(OPENING, serde_json::to_vec(opening)?);
        let request = request.body(()).map_err(io::Error::other)?;
        let Link { requests, retired } = self.link_to(address).await?;
        let exchange = async {
            let (response, outgoing) = requests.ready().await?.send_request(request, false)?;
            Ok::<_, h2::Error>((response.await?, outgoing))
        };
        let (response, outgoing) = exchange.await.map_err(|error| {
            retired.cancel();
            io::Error::other(error)
        })?;
        let is_accepted = response.status() == StatusCode::OK;
        Ok(is_accepted.then(|| Tunnel::new(outgoing, response.into_body())))
    }

    async fn link_to(&self, address: &str) -> io::Result<Link> {
        let slot = Arc::clone(self.by_address.lock().entry(address.into()).or_default());
        let mut slot = slot.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| !link.retired.is_cancelled()) {
            return Ok(link.clone());
        }
        let connector = self.identity.connector.clone();
        let connecting = connect(address.to_owned(), connector, self.max_silence);
        let link = self
            .runtime
            .spawn(async { timeout(OPEN_TIMEOUT, connecting).await });
        Ok(slot.insert(link.await???).clone())
    }
}

async fn connect(address: String, tls: TlsConnector, max_silence: Duration) -> io::Result<Link> {
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    socket.write_u8(NODE_PREFACE).await?;
    let name = identity::NAME.try_into().map_err(io::Error::other)?;
    let socket = tls.connect(name, socket).await?;
    let handshake = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(LINK_WINDOW)
        .max_local_error_reset_streams(None)
        .handshake(socket);
    let (requests, mut connection) = handshake.await.map_err(io::Error::other)?;
    let (retired, pings) = (CancellationToken::new(), connection.ping_pong());
    let in_use = retired.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = connection => {}
            () = falls_silent(pings, max_silence) => {}
        }
        drop(in_use);
    });
    Ok(Link { requests, retired })
}

/// A partition closes no connection, so each side asks.
async fn falls_silent(pings: Option<PingPong>, longest: Duration) {
    let Some(mut pings) = pings else { return };
    while let Ok(Ok(_)) = timeout(longest, pings.ping(Ping::opaque())).await {
        sleep(longest / 4).await;
    }
}

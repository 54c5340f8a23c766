//! The other sandboxes of a private network, each of which is `NAME.postern.internal`.

use std::io;

use tokio::net::TcpStream;
use tokio_util::sync::DropGuard;

use super::addresses::INFO_HOST;
use crate::Hostname;
use crate::address::HOST_ALIAS;

/// `caller` is a sandbox's id. A `peer` that is out of its reach is like one that does not exist.
#[async_trait::async_trait]
pub trait Peers: Send + Sync {
    async fn exists(&self, caller: &str, peer: &str) -> bool;

    /// Wakes the peer. The caller's policy has been asked.
    async fn connect(&self, caller: &str, peer: &str, port: u16) -> io::Result<PeerConnection>;
}

pub struct PeerConnection {
    /// Reset if the peer stops.
    pub stream: TcpStream,
    /// Keeps the peer awake. Drop it with the stream.
    pub in_use: DropGuard,
}

/// The host name of the sandbox with this name or id, if it can have one.
pub fn peer_host(peer: &str) -> Option<Hostname> {
    let host: Hostname = format!("{peer}.{INFO_HOST}").parse().ok()?;
    (host.peer() == Some(peer) && !peer.contains('.')).then_some(host)
}

impl Hostname {
    /// The sandbox that it would name. No such name goes upstream.
    pub fn peer(&self) -> Option<&str> {
        let peer = self.as_str().strip_suffix(INFO_HOST)?.strip_suffix('.');
        peer.filter(|_| self.as_str() != HOST_ALIAS)
    }
}

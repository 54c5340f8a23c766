//! What the front door needs from whoever runs the sandboxes.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use async_trait::async_trait;
use postern_common::{Access, Token};
use postern_protocol::machine::Listener;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

#[async_trait]
pub trait Sandboxes: Send + Sync + 'static {
    /// Who may reach the sandbox, or `None` if there is none. Answers from memory; never wakes.
    fn access(&self, id: &str) -> Option<Access>;

    /// Whether the sandbox runs, or would wake for a request. Never wakes.
    fn is_reachable(&self, id: &str) -> bool {
        self.access(id).is_some()
    }

    /// Whether a request would find it awake.
    fn is_running(&self, id: &str) -> bool {
        self.is_reachable(id)
    }

    /// The sandbox whose access token passes `test`. A signed file URL names none.
    fn find_by_access_token(&self, _test: &dyn Fn(&Token) -> bool) -> Option<String> {
        None
    }

    /// A command is about to start there, for whoever holds this token.
    fn note_command(&self, _id: &str, _token: &Token) {}

    /// Wakes the sandbox if needed. Must be cancel-safe: other requests may share the wake.
    async fn lease(&self, id: &str) -> Result<Box<dyn Lease>, WakeError>;

    /// A lease that wakes nothing, and whose end does not restart the idle time.
    async fn lease_if_running(&self, id: &str) -> Option<Box<dyn Lease>> {
        match self.is_running(id) {
            true => self.lease(id).await.ok(),
            false => None,
        }
    }
}

/// The use of a running sandbox. Holds off the idle freeze until dropped.
#[async_trait]
pub trait Lease: Send + Sync {
    /// Names this stretch of running. Never reused, by this sandbox or another.
    fn run(&self) -> u64;

    /// Connects to a port of the guest, wherever its server is bound. Must be cancel-safe.
    async fn connect(&self, port: u16) -> io::Result<TcpStream>;

    /// The first half of `connect`: a plain handshake with the guest's own address.
    async fn connect_from_outside(&self, port: u16) -> io::Result<TcpStream> {
        self.connect(port).await
    }

    /// The second half, for a server that is bound only to loopback or to IPv6.
    async fn connect_from_inside(&self, _port: u16) -> io::Result<TcpStream> {
        Err(io::ErrorKind::ConnectionRefused.into())
    }

    /// Connections are reused only if their peer has this address. The default matches any.
    fn address(&self, port: u16) -> SocketAddr {
        (Ipv4Addr::UNSPECIFIED, port).into()
    }

    /// Where the guest says that it listens, if it says.
    async fn listeners(&self) -> Option<Vec<Listener>> {
        None
    }

    /// Cancelled at a kill or crash, and at a freeze before the guest stops.
    fn ended(&self) -> CancellationToken;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WakeError {
    /// The sandbox is gone, or is paused and does not wake for traffic.
    #[error("the sandbox was not found")]
    NotFound,
    /// Too many requests wait for the sandbox, or the host has no room for it now.
    #[error("the sandbox is busy; try again shortly")]
    Busy,
    /// Its owner's budget or a cap leaves no room for it. Trying again does not help.
    #[error("the sandbox's owner has reached a limit")]
    OverLimit { code: &'static str },
    #[error("the sandbox could not be woken: {0}")]
    Failed(String),
}

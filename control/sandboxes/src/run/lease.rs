//! The use of a running sandbox, and how it reaches the guest's ports.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_netpolicy::{GUEST_V6, Namespace};
use postern_protocol::client::{self, Client, Connection, tunnel};
use postern_protocol::machine::Listener;
use postern_protocol::{AGENT_PORT, SSH_TUNNEL};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Run;
use super::agent::is_earlier_release;
use super::listening::listeners_within;

const INNER_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V6(GUEST_V6),
];
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(60);

/// Holds off the idle freeze until dropped.
pub struct Lease {
    pub(crate) run: Arc<Run>,
    pub(crate) ended: CancellationToken,
    /// Whether its end leaves the idle time as it was.
    pub(crate) is_quiet: bool,
}

impl Lease {
    /// Names this stretch of running. Never reused, by this sandbox or another.
    pub fn run_number(&self) -> u64 {
        self.run.number
    }

    /// Cancelled at a kill or crash, and at a freeze before the guest stops.
    pub fn ended(&self) -> CancellationToken {
        self.ended.clone()
    }

    pub async fn agent(&self) -> client::Result<Client> {
        let stream = self.connect_from_outside(AGENT_PORT).await;
        let connection = Connection::over(stream.map_err(client::Error::unreachable)?);
        Ok(Client::new(connection.await?))
    }

    /// Connects to a port of the guest, wherever its server is bound.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        match self.connect_from_outside(port).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                self.connect_from_inside(port).await
            }
            outcome => outcome,
        }
    }

    /// A plain handshake with the guest's own address.
    pub async fn connect_from_outside(&self, port: u16) -> io::Result<TcpStream> {
        self.run.egress.network().connect(port).await
    }

    /// For a server that is bound only to loopback or to IPv6. A VM's agent connects on our behalf.
    pub async fn connect_from_inside(&self, port: u16) -> io::Result<TcpStream> {
        if let Some(namespace) = self.run.egress.network().guest_namespace() {
            return connect_within(namespace, port).await;
        }
        self.tunnel(&port.to_string()).await
    }

    /// A connection to the SSH server in a VM's agent, which asks for no key.
    pub async fn connect_to_ssh(&self) -> io::Result<TcpStream> {
        match self.tunnel(SSH_TUNNEL).await {
            Err(_) if self.has_earlier_agent().await => Err(io::Error::other(
                "its memory holds an agent from before SSH; `postern reset` boots it with the new one",
            )),
            outcome => outcome,
        }
    }

    async fn has_earlier_agent(&self) -> bool {
        let Ok(mut agent) = self.agent().await else {
            return false;
        };
        is_earlier_release(&mut agent).await
    }

    async fn tunnel(&self, end: &str) -> io::Result<TcpStream> {
        let opening = async { tunnel(self.connect_from_outside(AGENT_PORT).await?, end).await };
        timeout(TUNNEL_TIMEOUT, opening).await?
    }

    /// Where the guest says that it listens, if it says.
    pub async fn listeners(&self) -> Option<Vec<Listener>> {
        match self.run.egress.network().guest_namespace() {
            Some(namespace) => listeners_within(namespace).await.ok(),
            None => self.run.ports().await.ok(),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = self.run.usage.lock();
        usage.leases -= 1;
        if !self.is_quiet {
            usage.last = Instant::now();
        }
        if usage.leases == 0 {
            self.run.released.notify_waiters();
        }
    }
}

/// For a guarded command, whose namespace the gateway can enter.
async fn connect_within(namespace: &Namespace, port: u16) -> io::Result<TcpStream> {
    for address in INNER_ADDRESSES {
        let open = match address {
            IpAddr::V4(_) => TcpSocket::new_v4,
            IpAddr::V6(_) => TcpSocket::new_v6,
        };
        // A host without IPv6 has no such socket, and so no such server.
        let Ok(socket) = namespace.run(open).await else {
            continue;
        };
        socket.set_nodelay(true)?;
        if let Ok(stream) = socket.connect((address, port).into()).await
            // With nobody listening, a socket that is given this very port connects to itself.
            && stream.local_addr()? != stream.peer_addr()?
        {
            return Ok(stream);
        }
    }
    Err(ErrorKind::ConnectionRefused.into())
}

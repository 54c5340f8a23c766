//! How a lease reaches the ports of its guest.

mod listening;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use postern_netpolicy::{GUEST_V6, Namespace, Network};
use postern_proxy::{AGENT_PORT, Listener};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::run::Lease;
pub(crate) use listening::listeners_within;

const INNER_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V6(GUEST_V6),
];
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TUNNEL_HEAD: usize = 1024;

#[async_trait::async_trait]
impl postern_proxy::Lease for Lease {
    fn run(&self) -> u64 {
        self.run.number
    }

    async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        match self.connect_from_outside(port).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                self.connect_from_inside(port).await
            }
            outcome => outcome,
        }
    }

    async fn connect_from_outside(&self, port: u16) -> io::Result<TcpStream> {
        self.run.egress.network().connect(port).await
    }

    async fn connect_from_inside(&self, port: u16) -> io::Result<TcpStream> {
        let network = self.run.egress.network();
        match network.guest_namespace() {
            Some(namespace) => connect_within(namespace, port).await,
            None => timeout(TUNNEL_TIMEOUT, tunnel(network, port)).await?,
        }
    }

    async fn listeners(&self) -> Option<Vec<Listener>> {
        if let Some(namespace) = self.run.egress.network().guest_namespace() {
            return listeners_within(namespace).await.ok();
        }
        let listeners = self.run.ports().await.ok()?.into_iter();
        let listeners = listeners.map(|listener| Listener {
            port: listener.port,
            address: listener.address,
            process: listener.process,
        });
        Some(listeners.collect())
    }

    fn ended(&self) -> CancellationToken {
        self.ended.clone()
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

/// For a VM, whose agent connects on the gateway's behalf.
async fn tunnel(network: &Network, port: u16) -> io::Result<TcpStream> {
    let mut stream = network.connect(AGENT_PORT).await?;
    let request = format!(
        "GET /tunnel/{port} HTTP/1.1\r\nHost: guest\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await?;
    // Byte by byte, since what follows the head is the server's.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if head.len() == MAX_TUNNEL_HEAD {
            return Err(ErrorKind::InvalidData.into());
        }
        head.push(stream.read_u8().await?);
    }
    match head.starts_with(b"HTTP/1.1 101 ") {
        true => Ok(stream),
        false => Err(ErrorKind::ConnectionRefused.into()),
    }
}

//! `GET /tunnel/PORT`: lets the gateway reach servers that do not listen on the guest's IPv4 link.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;
use postern_protocol::SSH_TUNNEL;
use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{TcpSocket, TcpStream};

use crate::addresses::GUEST_V6;
use crate::rpc::{self, Error, Response};
use crate::ssh;
use crate::state::Agent;

const HOSTS: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V6(GUEST_V6),
];
/// A server whose backlog is full neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 32 << 10;

/// What one of the gateway's connections turns into, if it asks.
#[derive(Default)]
pub(crate) struct Tunnel(Mutex<Option<End>>);

enum End {
    Server(TcpStream),
    Ssh,
}

impl Tunnel {
    pub(crate) async fn open(&self, end: &str, headers: &HeaderMap) -> Result<Response, Error> {
        let port: Option<NonZeroU16> = (end != SSH_TUNNEL)
            .then(|| end.parse())
            .transpose()
            .map_err(|_| Error::invalid("a port is a number from 1 to 65535"))?;
        if headers.get(UPGRADE).is_none_or(|value| value != "tcp") {
            return Err(Error::invalid("a tunnel needs `Upgrade: tcp`"));
        }
        let found = match port {
            Some(port) => find_server(port.get()).await.map(End::Server),
            None => Some(End::Ssh),
        };
        if found.is_none() {
            let message = format!("nothing in the sandbox accepts connections on port {end}");
            return Ok(rpc::refusal(StatusCode::BAD_GATEWAY, &message));
        }
        *self.0.lock() = found;
        let mut response = Response::default();
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        let headers = response.headers_mut();
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("tcp"));
        Ok(response)
    }

    /// Until both directions have ended. `early` came in right behind the request.
    pub(crate) async fn carry(
        &self,
        agent: &Arc<Agent>,
        gateway: &mut TcpStream,
        early: Bytes,
    ) -> io::Result<()> {
        let end = self.0.lock().take();
        let mut server = match end {
            Some(End::Server(server)) => server,
            Some(End::Ssh) => return ssh::serve(agent.clone(), gateway).await,
            None => return Ok(()),
        };
        server.write_all(&early).await?;
        drop(early);
        copy_bidirectional_with_sizes(gateway, &mut server, BUFFER_BYTES, BUFFER_BYTES).await?;
        Ok(())
    }
}

async fn find_server(port: u16) -> Option<TcpStream> {
    for host in HOSTS {
        if let Ok(server) = connect(SocketAddr::new(host, port)).await {
            return Some(server);
        }
    }
    None
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // Fails unless the address is this machine's, so that no packet ever leaves it.
    socket.bind(SocketAddr::new(address.ip(), 0))?;
    if socket.local_addr()? == address {
        // The port was free, and the socket would connect to itself.
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, socket.connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

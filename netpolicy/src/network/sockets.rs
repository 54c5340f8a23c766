//! The gateway's sockets inside a sandbox's namespace.

use std::future::poll_fn;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, ready};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, SockaddrIn6, SockaddrStorage};
use nix::sys::socket::{recvmsg, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::addresses::{Family, RELAY_PORT};

const BACKLOG: i32 = 1024;

/// A TCP listener and a UDP socket on one address, not yet known to a runtime.
pub(super) struct Endpoint {
    tcp: Socket,
    udp: Socket,
}

impl Endpoint {
    pub fn bind(address: SocketAddr) -> io::Result<Endpoint> {
        let tcp = transparent(address, Type::STREAM)?;
        tcp.set_tcp_nodelay(true)?;
        tcp.listen(BACKLOG)?;
        let udp = transparent(address, Type::DGRAM)?;
        Ok(Endpoint { tcp, udp })
    }

    /// Where tproxy delivers a family's admitted traffic.
    pub fn for_relay(family: Family) -> io::Result<Endpoint> {
        let endpoint = Endpoint::bind((family.loopback(), RELAY_PORT).into())?;
        match family {
            Family::V4 => setsockopt(&endpoint.udp, sockopt::Ipv4OrigDstAddr, &true)?,
            Family::V6 => setsockopt(&endpoint.udp, sockopt::Ipv6OrigDstAddr, &true)?,
        }
        Ok(endpoint)
    }

    pub fn register(self) -> io::Result<(TcpListener, UdpSocket)> {
        let tcp = TcpListener::from_std(self.tcp.into())?;
        Ok((tcp, UdpSocket::from_std(self.udp.into())?))
    }
}

/// A non-blocking socket that may use any address as its own.
pub(super) fn transparent(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    match address {
        SocketAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
        SocketAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// The tproxy sockets of every family.
pub(super) struct RelaySockets {
    families: Vec<(TcpListener, UdpSocket)>,
    turn: AtomicUsize,
}

impl RelaySockets {
    pub fn register(endpoints: Vec<Endpoint>) -> io::Result<RelaySockets> {
        let families = endpoints.into_iter().map(Endpoint::register);
        Ok(RelaySockets {
            families: families.collect::<io::Result<_>>()?,
            turn: AtomicUsize::new(0),
        })
    }

    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, _) = poll_fn(|context| {
            let mut polls = self.in_turn().map(|(tcp, _)| tcp.poll_accept(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await?;
        let dialled = stream.local_addr()?;
        Ok((stream, dialled))
    }

    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr, SocketAddr)> {
        poll_fn(|context| {
            let mut polls = self.in_turn().map(|(_, udp)| {
                loop {
                    ready!(udp.poll_recv_ready(context))?;
                    match udp.try_io(Interest::READABLE, || receive_one(udp, buffer)) {
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                        result => return Poll::Ready(result),
                    }
                }
            });
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }

    /// Starts with another family each time, so that a busy one cannot starve the other.
    fn in_turn(&self) -> impl Iterator<Item = &(TcpListener, UdpSocket)> {
        let count = self.families.len();
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % count;
        self.families.iter().cycle().skip(first).take(count)
    }
}

fn receive_one(udp: &UdpSocket, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr, SocketAddr)> {
    let mut control = nix::cmsg_space!(libc::sockaddr_in6);
    let mut parts = [IoSliceMut::new(buffer)];
    let message = recvmsg::<SockaddrStorage>(
        udp.as_raw_fd(),
        &mut parts,
        Some(&mut control),
        MsgFlags::empty(),
    )?;
    let guest = message.address.and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))
    });
    let dialled = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4OrigDstAddr(raw) => Some(SockaddrIn::from(raw).into()),
        ControlMessageOwned::Ipv6OrigDstAddr(raw) => Some(SockaddrIn6::from(raw).into()),
        _ => None,
    });
    match (guest, dialled) {
        (Some(guest), Some(dialled)) => Ok((message.bytes, guest, dialled)),
        _ => Err(io::Error::other("a datagram came without its addresses")),
    }
}

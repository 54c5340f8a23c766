//! A TCP and a UDP server on every address and port. Each probe carries a number, and the servers
//! note where it arrived.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use postern_harness::{TcpMock, UdpMock, World};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::generate::{NAMES, PORTS, PRIVATE, addresses};

/// Starts a probe that is neither TLS nor HTTP.
pub const RAW_MARK: char = '\x01';
const TLS_HANDSHAKE: u8 = 0x16;

type Arrivals = Arc<Mutex<HashMap<u32, IpAddr>>>;

pub struct Servers {
    over_tcp: Arrivals,
    udp: Vec<UdpMock>,
    _tcp: Vec<TcpMock>,
}

impl Servers {
    pub fn start(world: &World) -> Result<Servers> {
        world.add_private_address(PRIVATE.parse()?)?;
        let literals = Vec::from_iter(addresses().iter().map(IpAddr::to_string));
        let hosts = Vec::from_iter(literals.iter().map(String::as_str).chain(NAMES));
        let tls = TlsAcceptor::from(Arc::new(world.ca().leaf(&hosts)?.server_config()?));

        let (over_tcp, mut tcp, mut udp) = (Arrivals::default(), Vec::new(), Vec::new());
        for address in addresses() {
            for port in PORTS {
                let (tls, arrivals) = (tls.clone(), over_tcp.clone());
                let handler = move |stream| accept(stream, tls.clone(), arrivals.clone());
                tcp.push(world.tcp_server((address, port), handler)?);
                udp.push(world.udp_echo((address, port))?);
            }
        }
        Ok(Servers {
            over_tcp,
            udp,
            _tcp: tcp,
        })
    }

    pub fn arrival_of(&self, token: u32) -> Option<IpAddr> {
        let datagram = token.to_string().into_bytes();
        let over_udp = self
            .udp
            .iter()
            .find(|server| server.datagrams().contains(&datagram));
        let over_tcp = self.over_tcp.lock().unwrap().get(&token).copied();
        over_tcp.or(over_udp.map(|server| server.address().ip()))
    }
}

async fn accept(stream: TcpStream, tls: TlsAcceptor, arrivals: Arrivals) -> Result<()> {
    let (here, mut first) = (stream.local_addr()?.ip(), [0]);
    stream.peek(&mut first).await?;
    if first == [TLS_HANDSHAKE] {
        converse(tls.accept(stream).await?, here, arrivals).await
    } else {
        converse(stream, here, arrivals).await
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    here: IpAddr,
    arrivals: Arrivals,
) -> Result<()> {
    let mut lines = BufReader::new(stream).lines();
    while let Some(line) = lines.next_line().await? {
        let line = line.to_ascii_lowercase();
        if let Some(token) = line.strip_prefix(RAW_MARK).or(line.strip_prefix("probe: ")) {
            arrivals.lock().unwrap().insert(token.parse()?, here);
        }
        if line.starts_with(RAW_MARK) {
            lines.get_mut().write_all(b"!").await?;
        } else if line.is_empty() {
            lines
                .get_mut()
                .write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
                .await?;
            return Ok(lines.get_mut().shutdown().await?);
        }
    }
    Ok(())
}

//! The guest's side of each probe. Every call returns once the probe was answered or refused.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use postern_harness::TestCa;
use postern_netpolicy::{DecisionLog, GATEWAY_V4, Layer, Namespace, Verdict};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio_rustls::TlsConnector;

use crate::generate::{Probe, Speech};
use crate::servers::RAW_MARK;

pub struct Client {
    guest: Namespace,
    tls: TlsConnector,
    log: Arc<DecisionLog>,
}

impl Client {
    pub fn new(guest: Namespace, trusted_pem: &str, log: Arc<DecisionLog>) -> Result<Client> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(trusted_pem.as_bytes()) {
            roots.add(certificate?)?;
        }
        let provider = TestCa::new()?.client_config()?.crypto_provider().clone();
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let tls = Arc::new(config).into();
        Ok(Client { guest, tls, log })
    }

    /// `None` is NXDOMAIN.
    pub async fn look_up(&self, name: &str, ipv6: bool) -> Result<Option<Vec<IpAddr>>> {
        let kind = if ipv6 {
            RecordType::AAAA
        } else {
            RecordType::A
        };
        let mut query = Message::query();
        query.add_query(Query::query(Name::from_ascii(name)?, kind));
        let socket = self.udp_to((GATEWAY_V4, 53).into()).await?;
        socket.send(&query.to_vec()?).await?;
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).await?;
        let reply = Message::from_vec(&reply[..length])?;
        if reply.response_code == ResponseCode::NXDomain {
            return Ok(None);
        }
        ensure!(reply.response_code == ResponseCode::NoError, "{reply}");
        Ok(Some(
            reply
                .answers
                .iter()
                .filter_map(|record| record.data.ip_addr())
                .collect(),
        ))
    }

    /// Returns the connection of a raw probe. Whether a probe passed is for the servers to say,
    /// so the ways in which it can be refused are not told apart.
    pub async fn send(
        &self,
        probe: &Probe,
        address: IpAddr,
        token: u32,
        due: bool,
    ) -> Result<Option<TcpStream>> {
        let destination = SocketAddr::new(address, probe.port);
        if probe.speech == Speech::Udp {
            return self
                .send_datagram(destination, token, due)
                .await
                .map(|()| None);
        }
        let open = if address.is_ipv4() {
            TcpSocket::new_v4
        } else {
            TcpSocket::new_v6
        };
        let Ok(mut stream) = self.guest.run(open).await?.connect(destination).await else {
            return Ok(None);
        };
        stream.set_nodelay(true)?;
        let Speech::Web { tls, method, path } = probe.speech else {
            return Ok(exchange_raw(&mut stream, token).await.ok().map(|()| stream));
        };
        let (host, port) = (probe.host(address), probe.port);
        let request =
            format!("{method} {path} HTTP/1.1\r\nHost: {host}:{port}\r\nProbe: {token}\r\n\r\n");
        let name = probe
            .name()
            .map_or(Ok(address.into()), ServerName::try_from)?;
        if !tls {
            drop(exchange(&mut stream, &request).await);
        } else if let Ok(mut stream) = self.tls.connect(name, stream).await {
            drop(exchange(&mut stream, &request).await);
        }
        Ok(None)
    }

    /// The relay may drop a datagram without a word to the guest, but not without a record. That
    /// record could be an earlier flow's, so it does not end the wait for an echo that is `due`.
    async fn send_datagram(&self, destination: SocketAddr, token: u32, due: bool) -> Result<()> {
        let mut records = self.log.subscribe();
        let denied = async {
            while let Ok(record) = records.recv().await {
                if (record.layer, record.verdict) == (Layer::Udp, Verdict::Deny) {
                    break;
                }
            }
        };
        let socket = self.udp_to(destination).await?;
        socket.send(token.to_string().as_bytes()).await?;
        tokio::select! {
            ready = socket.ready(Interest::READABLE | Interest::ERROR) => ready.map(drop)?,
            () = denied, if !due => {}
        }
        Ok(())
    }

    async fn udp_to(&self, destination: SocketAddr) -> Result<UdpSocket> {
        let any = match destination {
            SocketAddr::V4(_) => IpAddr::from([0; 4]),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = self
            .guest
            .run(move || std::net::UdpSocket::bind((any, 0)))
            .await?;
        socket.set_nonblocking(true)?;
        socket.connect(destination)?;
        Ok(UdpSocket::from_std(socket)?)
    }
}

pub async fn exchange_raw(stream: &mut TcpStream, token: u32) -> io::Result<()> {
    exchange(stream, &format!("{RAW_MARK}{token}\n")).await
}

async fn exchange(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    text: &str,
) -> io::Result<()> {
    stream.write_all(text.as_bytes()).await?;
    stream.flush().await?;
    stream.read_u8().await.map(drop)
}

//! Clients and mocks for tests that need control over single bytes, frames or moments.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use http::{Request, Response};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use postern_harness::body::{self, Body};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tokio_rustls::TlsConnector;

use crate::fixture::Fixture;

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

pub const ACCESS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

impl Fixture {
    fn tls_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_file_iter(self.trusted_file())? {
            roots.add(certificate?)?;
        }
        let provider = self.world.ca().client_config()?.crypto_provider().clone();
        Ok(ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth())
    }

    /// A client that shakes hands on first use.
    pub fn tls_over(&self, stream: TcpStream, name: &str) -> Result<TlsStream> {
        let config = Arc::new(self.tls_config()?);
        let connection = ClientConnection::new(config, name.to_owned().try_into()?)?;
        Ok(StreamOwned::new(connection, stream))
    }

    pub fn tls(&self, name: &str) -> Result<TlsStream> {
        self.tls_over(self.connect(name, 443)?, name)
    }

    /// A ClientHello in one record.
    pub fn client_hello(&self, name: &str) -> Result<Vec<u8>> {
        let config = Arc::new(self.tls_config()?);
        let mut hello = Vec::new();
        ClientConnection::new(config, name.to_owned().try_into()?)?.write_tls(&mut hello)?;
        Ok(hello)
    }

    pub fn http2(&self, name: &str) -> Result<http2::SendRequest<Body>> {
        let stream = self.connect(name, 443)?;
        stream.set_nonblocking(true)?;
        let mut config = self.tls_config()?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        self.block_on(async {
            let stream = tokio::net::TcpStream::from_std(stream)?;
            let connector = TlsConnector::from(Arc::new(config));
            let name = name.to_owned().try_into()?;
            let stream = TokioIo::new(connector.connect(name, stream).await?);
            let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(connection);
            Ok(sender)
        })?
    }
}

pub fn get(url: &str) -> Request<Body> {
    Request::get(url).body(body::full("")).expect("a valid URL")
}

pub fn read_through(stream: &mut impl Read, end: &str) -> Result<String> {
    let mut text = Vec::new();
    while !text.ends_with(end.as_bytes()) {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        text.extend(byte);
    }
    Ok(String::from_utf8(text)?)
}

/// Sends `request` and returns the status of a response, reading past a body of known length.
pub fn ask(stream: &mut (impl Read + Write), request: &str) -> Result<u16> {
    stream.write_all(request.as_bytes())?;
    let head = read_through(stream, "\r\n\r\n")?.to_lowercase();
    if let Some(length) = (head.lines()).find_map(|line| line.strip_prefix("content-length: ")) {
        stream.read_exact(&mut vec![0; length.parse()?])?;
    }
    Ok(head[9..12].parse()?)
}

pub fn ask_for(stream: &mut (impl Read + Write), host: &str, path: &str) -> Result<u16> {
    ask(
        stream,
        &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n"),
    )
}

pub fn echoes(stream: &mut (impl Read + Write)) -> Result<()> {
    stream.write_all(b"\0ping\n")?;
    ensure!(read_through(stream, "\n")? == "\0ping\n");
    Ok(())
}

pub fn expect_reset(stream: &mut impl Read) -> Result<()> {
    match std::io::copy(stream, &mut std::io::sink()) {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(()),
        other => bail!("expected a reset, got {other:?}"),
    }
}

/// Answers with a body that streams the request's body back, or never ends if that is empty.
pub async fn mirror(request: Request<Body>) -> Response<Body> {
    if !hyper::body::Body::is_end_stream(request.body()) {
        return Response::new(request.into_body());
    }
    let (sender, body) = body::channel();
    tokio::spawn(async move {
        let _ = sender.send("started\n").await;
        sender.closed().await;
    });
    Response::new(body)
}

/// Agrees to a WebSocket and sends its bytes back.
pub async fn websocket_echo(request: Request<Body>) -> Response<Body> {
    tokio::spawn(async move {
        let stream = TokioIo::new(hyper::upgrade::on(request).await?);
        let (mut from, mut to) = tokio::io::split(stream);
        anyhow::Ok(tokio::io::copy(&mut from, &mut to).await?)
    });
    let response = Response::builder().status(101);
    (response.header("connection", "upgrade"))
        .header("upgrade", "websocket")
        .body(body::full(""))
        .expect("valid headers")
}

pub fn upgrade_request(host: &str, protocol: &str) -> String {
    format!(
        "GET /ws HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n"
    )
}

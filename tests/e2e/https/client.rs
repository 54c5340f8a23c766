//! An HTTPS client that verifies certificates, and tells which one it got.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub const PORT: u16 = 7070;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone)]
pub struct Client {
    tls: Arc<rustls::ClientConfig>,
    protocol: Protocol,
    host: String,
}

pub struct Connection {
    sender: Sender,
    authority: String,
    pub certificate: CertificateDer<'static>,
}

enum Sender {
    Http1(http1::SendRequest<Empty<Bytes>>),
    Http2(http2::SendRequest<Empty<Bytes>>),
}

impl Client {
    pub fn new(root: &Path, host: &str, protocol: Protocol) -> Client {
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_file(root).unwrap())
            .unwrap();
        #[expect(deprecated, reason = "ring is the one provider in the build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        // A resumed session would show the certificate of the first.
        tls.resumption = rustls::client::Resumption::disabled();
        tls.alpn_protocols = vec![match protocol {
            Protocol::Http1 => b"http/1.1".into(),
            Protocol::Http2 => b"h2".into(),
        }];
        Client {
            tls: tls.into(),
            protocol,
            host: host.into(),
        }
    }

    pub async fn connect(&self) -> Result<Connection> {
        let stream = tokio::net::TcpStream::connect(("127.0.0.1", PORT)).await?;
        stream.set_nodelay(true)?;
        let connector = tokio_rustls::TlsConnector::from(self.tls.clone());
        let stream = connector
            .connect(self.host.clone().try_into()?, stream)
            .await?;
        let certificate = stream.get_ref().1.peer_certificates().unwrap()[0].clone();
        let stream = TokioIo::new(stream);
        let sender = match self.protocol {
            Protocol::Http1 => {
                let (sender, connection) = http1::handshake(stream).await?;
                tokio::spawn(connection);
                Sender::Http1(sender)
            }
            Protocol::Http2 => {
                let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
                tokio::spawn(connection);
                Sender::Http2(sender)
            }
        };
        let authority = format!("{}:{PORT}", self.host);
        Ok(Connection {
            sender,
            authority,
            certificate,
        })
    }
}

impl Connection {
    /// The body of a reply with status 200.
    pub async fn get(&mut self, path: &str) -> Result<String> {
        let response = match &mut self.sender {
            Sender::Http1(sender) => {
                let request = http::Request::get(path).header("host", &self.authority);
                sender.ready().await?;
                sender.send_request(request.body(Empty::new())?).await?
            }
            Sender::Http2(sender) => {
                let request = http::Request::get(format!("https://{}{path}", self.authority));
                sender.ready().await?;
                sender.send_request(request.body(Empty::new())?).await?
            }
        };
        let status = response.status();
        let body = response.into_body().collect().await?.to_bytes();
        let body = String::from_utf8_lossy(&body).into_owned();
        ensure!(status == 200, "{status}: {body}");
        Ok(body)
    }
}

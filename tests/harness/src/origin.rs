//! HTTP and HTTPS origins that record what they receive.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::body::{self, Body};
use crate::{Leaf, TcpMock, World};

type Reply = Pin<Box<dyn Future<Output = Response<Body>> + Send>>;

/// A web server in the internet. It speaks HTTP/1.1 and h2, also without TLS.
pub struct Origin {
    server: TcpMock,
    site: Arc<Site>,
}

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub method: Method,
    pub uri: Uri,
    pub version: Version,
    pub headers: HeaderMap,
    /// As much as the handler has read, up to about 64 MiB.
    pub body: Vec<u8>,
    /// The name in the TLS handshake.
    pub server_name: Option<String>,
}

#[must_use = "call start() or serve()"]
pub struct OriginBuilder<'world> {
    world: &'world World,
    name: String,
    address: Option<IpAddr>,
    port: u16,
    tls: bool,
    offers_h2: bool,
    certificate: Option<Leaf>,
    key: Option<String>,
}

struct Site {
    tls: Option<TlsAcceptor>,
    key: Option<String>,
    handler: Box<dyn Fn(Request<Body>) -> Reply + Send + Sync>,
    requests: Mutex<Vec<RecordedRequest>>,
}

impl World {
    /// An origin on port 80 of `name`, which is put in DNS. The name may be an address.
    pub fn http(&self, name: &str) -> OriginBuilder<'_> {
        OriginBuilder {
            world: self,
            name: name.to_owned(),
            address: None,
            port: 80,
            tls: false,
            offers_h2: true,
            certificate: None,
            key: None,
        }
    }

    /// Like [`http`](Self::http), on port 443 with a certificate from the world's authority.
    pub fn https(&self, name: &str) -> OriginBuilder<'_> {
        OriginBuilder {
            port: 443,
            tls: true,
            ..self.http(name)
        }
    }
}

impl OriginBuilder<'_> {
    pub fn address(mut self, address: impl Into<IpAddr>) -> Self {
        self.address = Some(address.into());
        self
    }

    pub fn port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// Leaves h2 out of the TLS handshake.
    pub fn http1_only(mut self) -> Self {
        self.offers_h2 = false;
        self
    }

    /// Presents another certificate: for several names, a wrong one, or from another authority.
    pub fn certificate(mut self, leaf: Leaf) -> Self {
        self.certificate = Some(leaf);
        self
    }

    /// Answers 401 unless the only `Authorization` header is `Bearer KEY`.
    pub fn requiring_key(mut self, key: &str) -> Self {
        self.key = Some(key.to_owned());
        self
    }

    /// Starts an origin that reads each request whole and answers 200 `hello from NAME`.
    pub fn start(self) -> Result<Origin> {
        let greeting = format!("hello from {}", self.name);
        self.serve(move |request| {
            let response = Response::new(body::full(greeting.clone()));
            async move {
                let _ = request.into_body().collect().await;
                response
            }
        })
    }

    /// Starts an origin that answers with `handler`, which may call `hyper::upgrade::on`.
    pub fn serve<F>(
        self,
        handler: impl Fn(Request<Body>) -> F + Send + Sync + 'static,
    ) -> Result<Origin>
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let address = match (self.name.parse().ok(), self.address) {
            (Some(literal), _) => literal,
            (None, Some(chosen)) => {
                self.world.dns().add(&self.name, chosen);
                chosen
            }
            (None, None) => self.world.address_of(&self.name)?,
        };
        let site = Arc::new(Site {
            tls: self.tls.then(|| self.acceptor()).transpose()?,
            key: self.key,
            handler: Box::new(move |request| Box::pin(handler(request))),
            requests: Mutex::default(),
        });
        let shared = site.clone();
        let accept = move |stream| shared.clone().accept(stream);
        let server = self.world.tcp_server((address, self.port), accept)?;
        Ok(Origin { server, site })
    }

    fn acceptor(&self) -> Result<TlsAcceptor> {
        let mut config = match &self.certificate {
            Some(leaf) => leaf.server_config()?,
            None => self.world.ca().leaf(&[&self.name])?.server_config()?,
        };
        if self.offers_h2 {
            config.alpn_protocols.push(b"h2".into());
        }
        config.alpn_protocols.push(b"http/1.1".into());
        Ok(Arc::new(config).into())
    }
}

impl Origin {
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// Every request so far, oldest first, including those refused for their key.
    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.site.requests.lock().unwrap().clone()
    }

    /// How many TCP connections were ever accepted.
    pub fn connections(&self) -> usize {
        self.server.connections()
    }

    /// Connections that still speak HTTP; an upgraded one no longer counts.
    pub fn open_connections(&self) -> usize {
        self.server.open_connections()
    }
}

impl RecordedRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl Site {
    async fn accept(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        let Some(tls) = &self.tls else {
            return self.converse(stream, None).await;
        };
        let stream = tls.accept(stream).await?;
        let server_name = stream.get_ref().1.server_name().map(str::to_owned);
        self.converse(stream, server_name).await
    }

    async fn converse(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        server_name: Option<String>,
    ) -> Result<()> {
        let service = service_fn(move |request| {
            let reply = self.answer(self.clone().record(request, server_name.clone()));
            async { Ok::<_, Infallible>(reply.await) }
        });
        auto::Builder::new(TokioExecutor::new())
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await
            .map_err(anyhow::Error::from_boxed)
    }

    fn record(
        self: Arc<Self>,
        request: Request<Incoming>,
        server_name: Option<String>,
    ) -> Request<Body> {
        let mut requests = self.requests.lock().unwrap();
        let index = requests.len();
        requests.push(RecordedRequest {
            method: request.method().clone(),
            uri: request.uri().clone(),
            version: request.version(),
            headers: request.headers().clone(),
            body: Vec::new(),
            server_name,
        });
        drop(requests);
        request.map(|incoming| {
            let recorded = incoming.map_frame(move |frame| {
                if let Some(data) = frame.data_ref() {
                    let mut requests = self.requests.lock().unwrap();
                    let body = &mut requests[index].body;
                    if body.len() < 64 << 20 {
                        body.extend_from_slice(data);
                    }
                }
                frame
            });
            recorded.map_err(std::io::Error::other).boxed()
        })
    }

    fn answer(&self, request: Request<Body>) -> Reply {
        let offered = request.headers().get_all("authorization");
        let is_offered = |key| offered.iter().eq([&format!("Bearer {key}")]);
        if self.key.as_ref().is_none_or(is_offered) {
            return (self.handler)(request);
        }
        let mut refusal = Response::new(body::full("missing or wrong key"));
        *refusal.status_mut() = StatusCode::UNAUTHORIZED;
        Box::pin(async { refusal })
    }
}

//! One HTTP connection from a guest.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::Request;
use http::uri::Authority;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use postern_netpolicy::{Destination, Host, Layer, NameSource, Protocol, Target};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

use super::framing::{Followed, Framing};
use super::head::Addressee;
use super::pool::UpstreamPool;
use super::{MAX_HEAD, MAX_HEADERS, Version, exchange};
use crate::gate::{Reason, Refusal, Visibility};
use crate::journal::Entry;
use crate::sandbox::Sandbox;
use crate::socket::{Socket, SocketHandle};

/// Also how long an HTTP/1 connection may sit between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_STREAMS: u32 = 100;
/// A sixteenth of the connection's, so that a few stalled uploads do not stall the others.
const STREAM_WINDOW: u32 = 128 * 1024;

pub(super) struct Session {
    pub sandbox: Arc<Sandbox>,
    pub guest: SocketHandle,
    pub dialled: SocketAddr,
    /// As of the connection's start. An address is looked up again before it is dialled.
    pub destination: Destination,
    pub version: Version,
    /// The host of an intercepted connection, which every request must name.
    pub tls_host: Option<Host>,
    /// What every request is answered with, on a connection that may carry none.
    pub refusal: Option<Refusal>,
    pub pool: UpstreamPool,
}

pub(crate) async fn serve_plain(
    sandbox: &Arc<Sandbox>,
    guest: Socket,
    dialled: SocketAddr,
    version: Version,
    refusal: Option<Refusal>,
) {
    let session = Session {
        refusal,
        ..Session::new(sandbox, guest.handle(), dialled, version)
    };
    session.serve(guest).await;
}

pub(super) fn http1_server() -> http1::Builder {
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_header_size(MAX_HEAD)
        .max_headers(MAX_HEADERS)
        .max_buf_size(2 * MAX_HEAD)
        .preserve_header_case(true)
        .auto_date_header(false);
    server
}

impl Session {
    pub fn new(
        sandbox: &Arc<Sandbox>,
        guest: SocketHandle,
        dialled: SocketAddr,
        version: Version,
    ) -> Session {
        Session {
            sandbox: sandbox.clone(),
            guest,
            dialled,
            destination: sandbox.destination(dialled.ip()),
            version,
            tls_host: None,
            refusal: None,
            pool: UpstreamPool::default(),
        }
    }

    /// Returns how many requests the guest made, malformed ones included.
    pub async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> u64 {
        let session = Arc::new(self);
        let framing = Framing::default();
        let first_ambiguous = framing.first_ambiguous();
        let requests = AtomicU64::new(0);
        let service = service_fn(|request: Request<Incoming>| {
            let position = requests.fetch_add(1, Ordering::Relaxed);
            let is_ambiguous = first_ambiguous.get().is_some_and(|&at| at <= position);
            let (reply, answer) = oneshot::channel();
            let exchange = exchange::run(session.clone(), request, is_ambiguous, reply);
            session.sandbox.tasks.spawn(exchange);
            answer
        });
        let serving = async {
            match session.version {
                Version::Http1 => {
                    let stream = TokioIo::new(Followed(stream, framing));
                    let connection = http1_server().serve_connection(stream, service);
                    connection.with_upgrades().await
                }
                Version::Http2 => {
                    http2::Builder::new(session.sandbox.tasks.clone())
                        .max_concurrent_streams(MAX_STREAMS)
                        .initial_stream_window_size(STREAM_WINDOW)
                        .initial_connection_window_size(16 * STREAM_WINDOW)
                        .max_header_list_size(MAX_HEAD as u32)
                        .max_send_buf_size(MAX_HEAD)
                        .auto_date_header(false)
                        .serve_connection(TokioIo::new(stream), service)
                        .await
                }
            }
        };
        let is_malformed = tokio::select! {
            biased;
            () = session.guest.doomed() => false,
            served = serving => served.is_err_and(|error| error.is_parse()),
        };
        if is_malformed {
            session.log_malformed();
        }
        requests.into_inner() + u64::from(is_malformed)
    }

    /// Whom a request is for that does not say so.
    pub fn default_addressee(&self) -> Addressee {
        let host = (self.tls_host.clone()).unwrap_or(Host::Address(self.dialled.ip()));
        let authority = format!("{host}:{}", self.dialled.port()).parse();
        Addressee {
            host,
            authority: authority.unwrap_or(Authority::from_static("invalid")),
        }
    }

    pub fn check_addressee(&self, addressee: &Addressee) -> Result<(), Refusal> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let port = addressee.authority.port_u16();
        let is_other_port = port.is_some_and(|port| port != self.dialled.port());
        match &self.tls_host {
            Some(host) if *host != addressee.host || is_other_port => {
                Err(Refusal::new(Reason::Misdirected))
            }
            _ => Ok(()),
        }
    }

    /// For input that hyper has answered by itself.
    fn log_malformed(&self) {
        let target = Target::Connection {
            protocol: Protocol::Tcp,
            name: match &self.tls_host {
                Some(Host::Name(name)) => Some((name.clone(), NameSource::Sni)),
                _ => None,
            },
            address: None,
            port: self.dialled.port(),
            opaque: false,
        };
        let claim = (self.sandbox).claim(target, self.dialled, Visibility::Inspected);
        let refusal = Refusal::malformed("the request is not valid HTTP, or its head is too long");
        Entry::new(&self.sandbox, Layer::Http, &claim).refused(&refusal);
    }
}

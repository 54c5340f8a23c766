//! Runs hyper's server on a guest's connection, and starts an exchange for each request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use postern_netpolicy::{Host, Layer, Protocol};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

use super::framing::{Followed, Framing};
use super::session::Session;
use super::{MAX_HEAD, MAX_HEADERS, Version, exchange};
use crate::gate::Refusal;
use crate::journal::Entry;
use crate::sandbox::Sandbox;
use crate::socket::Socket;

/// Also how long an HTTP/1 connection may sit between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_STREAMS: u32 = 100;
/// A sixteenth of the connection's, so that a few stalled uploads do not stall the others.
const STREAM_WINDOW: u32 = 128 * 1024;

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
            () = session.guest.aborted() => false,
            served = serving => served.is_err_and(|error| error.is_parse()),
        };
        if is_malformed {
            session.log_malformed();
        }
        requests.into_inner() + u64::from(is_malformed)
    }

    /// For input that hyper has answered by itself.
    fn log_malformed(&self) {
        let name = match &self.tls_host {
            Some(Host::Name(name)) => Some(name.clone()),
            _ => None,
        };
        let claim = self.sandbox.claim(Protocol::Tcp, name, self.dialled);
        let refusal = Refusal::malformed("the request is not valid HTTP, or its head is too long");
        Entry::new(&self.sandbox, Layer::Http, &claim).refused(&refusal);
    }
}

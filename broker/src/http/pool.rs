//! The connections to origins that serve one guest connection. They are never shared beyond it,
//! so nothing that one sandbox or client does can affect another's requests.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use postern_netpolicy::Host;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, Semaphore};
use tokio::time::timeout;

use super::Version;
use super::body::Outgoing;
use super::session::Session;
use crate::dial::{Failure, dial};
use crate::gate::{Claim, Pass, Route};
use crate::sandbox::Tasks;
use crate::socket::{Socket, SocketHandle};
use crate::tls::{ALPN_HTTP1, ALPN_HTTP2};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// A sixteenth of the connection's, so that a few unread responses do not stall the others.
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_IDLE: usize = 8;
const MAX_RESPONSE_HEAD: usize = 256 * 1024;

pub(super) struct UpstreamPool {
    idle: Mutex<Vec<Upstream>>,
    turn: AsyncMutex<()>,
    /// The guest's connection pays for one link. Further ones count against the sandbox's limit.
    first: Arc<Semaphore>,
}

pub(super) struct Upstream {
    host: Host,
    carrier: Claim,
    sender: Sender,
    pub socket: SocketHandle,
    /// It ends at the upstream proxy, which takes requests in absolute form.
    pub is_forwarded: bool,
    pub is_reused: bool,
    /// The origin had said goodbye, so the request never left.
    pub took_nothing: bool,
}

enum Sender {
    Http1(http1::SendRequest<Outgoing>),
    Http2(http2::SendRequest<Outgoing>),
}

/// What a request needs of its link.
pub(super) struct Need<'a> {
    pub host: &'a Host,
    pub claim: &'a Claim,
    pub route: &'a Route,
    pub upgrades: bool,
}

impl Default for UpstreamPool {
    fn default() -> UpstreamPool {
        UpstreamPool {
            idle: Mutex::default(),
            turn: AsyncMutex::default(),
            first: Arc::new(Semaphore::new(1)),
        }
    }
}

impl UpstreamPool {
    /// Held while choosing a link, so that a request finds the one that the request before it
    /// is still opening or about to give back.
    pub async fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    pub async fn get(
        &self,
        session: &Session,
        need: &Need<'_>,
    ) -> Result<(Pass, Upstream), Failure> {
        while let Some(mut link) = self.take_idle(need) {
            if link.sender.is_usable().await
                && let Ok(pass) = session.sandbox.gate.admit(need.claim.over(&link.carrier))
            {
                link.is_reused = true;
                self.share(&link);
                return Ok((pass, link));
            }
        }
        self.open(session, need).await
    }

    pub async fn open(
        &self,
        session: &Session,
        need: &Need<'_>,
    ) -> Result<(Pass, Upstream), Failure> {
        Box::pin(self.dial(session, need)).await
    }

    async fn dial(&self, session: &Session, need: &Need<'_>) -> Result<(Pass, Upstream), Failure> {
        let gate = &session.sandbox.gate;
        let first = self.first.clone().try_acquire_owned().ok();
        let slot = match session.version {
            Version::Http2 if first.is_none() => Some(gate.slots.take()?),
            Version::Http2 => None,
            Version::Http1 => {
                self.idle.lock().clear();
                None
            }
        };
        let is_plain =
            session.tls_host.is_none() && session.version == Version::Http1 && !need.upgrades;
        let (pass, socket) = dial(&session.sandbox, need.claim, need.route, is_plain).await?;
        let handle = socket.handle();
        let (sender, connection) = tokio::select! {
            biased;
            refusal = pass.revoked() => return Err(refusal.into()),
            shaken = timeout(HANDSHAKE_TIMEOUT, handshake(session, need, socket)) => {
                shaken.map_err(io::Error::from)??
            }
        };
        let carrier = gate.admit(pass.claim().carrier())?;
        let link = Upstream {
            host: need.host.clone(),
            carrier: carrier.claim().clone(),
            sender,
            socket: handle.clone(),
            is_forwarded: is_plain && session.sandbox.broker.forwarder_for(pass.claim()).is_some(),
            is_reused: false,
            took_nothing: false,
        };
        // To an HTTP/1 client the link is its own connection.
        let guest = (session.version == Version::Http1).then(|| session.guest.clone());
        session.sandbox.tasks.spawn(async move {
            let _paid_with = (first, slot);
            drive(connection, carrier, handle, guest).await;
        });
        self.share(&link);
        Ok((pass, link))
    }

    /// Takes back a link whose exchange is complete.
    pub fn give_back(&self, link: Upstream) {
        if link.version() == Version::Http1 {
            self.keep(link);
        }
    }

    /// An HTTP/2 link is available again at once.
    fn share(&self, link: &Upstream) {
        if let Sender::Http2(sender) = &link.sender {
            self.keep(Upstream {
                host: link.host.clone(),
                carrier: link.carrier.clone(),
                sender: Sender::Http2(sender.clone()),
                socket: link.socket.clone(),
                is_forwarded: false,
                is_reused: true,
                took_nothing: false,
            });
        }
    }

    fn keep(&self, link: Upstream) {
        let mut idle = self.idle.lock();
        if idle.len() >= MAX_IDLE {
            idle.remove(0);
        }
        idle.push(link);
    }

    fn take_idle(&self, need: &Need) -> Option<Upstream> {
        let mut idle = self.idle.lock();
        let position = idle.iter().rposition(|link| {
            let can_upgrade = link.version() == Version::Http1 && !link.is_forwarded;
            link.host == *need.host && (can_upgrade || !need.upgrades)
        })?;
        Some(idle.remove(position))
    }
}

impl Upstream {
    pub fn version(&self) -> Version {
        match self.sender {
            Sender::Http1(_) => Version::Http1,
            Sender::Http2(_) => Version::Http2,
        }
    }

    pub async fn send(&mut self, request: Request<Outgoing>) -> hyper::Result<Response<Incoming>> {
        let sent = match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => sender.try_send_request(request).await,
        };
        sent.map_err(|failure| {
            self.took_nothing = failure.message().is_some();
            failure.into_error()
        })
    }
}

impl Sender {
    async fn is_usable(&mut self) -> bool {
        let ready = async {
            match self {
                Sender::Http1(sender) => sender.ready().await,
                Sender::Http2(sender) => sender.ready().await,
            }
        };
        // Not ready by then, the link is still sending a body that its origin does not read.
        matches!(timeout(Duration::from_secs(1), ready).await, Ok(Ok(())))
    }
}

type Connection = futures_util::future::BoxFuture<'static, hyper::Result<()>>;

async fn handshake(
    session: &Session,
    need: &Need<'_>,
    socket: Socket,
) -> Result<(Sender, Connection), Failure> {
    let tasks = LinkTasks {
        tasks: session.sandbox.tasks.clone(),
        socket: socket.handle(),
    };
    if session.tls_host.is_none() {
        return start_http(tasks, session.version, socket).await;
    }
    let protocols: &[&[u8]] = match session.version {
        _ if need.upgrades => &[ALPN_HTTP1],
        Version::Http1 => &[ALPN_HTTP1, ALPN_HTTP2],
        Version::Http2 => &[ALPN_HTTP2, ALPN_HTTP1],
    };
    let origins = &session.sandbox.broker.origins;
    let stream = origins.connect(need.host, protocols, socket).await?;
    let version = match stream.get_ref().1.alpn_protocol() {
        Some(ALPN_HTTP2) => Version::Http2,
        _ => Version::Http1,
    };
    start_http(tasks, version, stream).await
}

async fn start_http(
    tasks: LinkTasks,
    version: Version,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<(Sender, Connection), Failure> {
    let stream = TokioIo::new(stream);
    if version == Version::Http2 {
        let (sender, connection) = http2::Builder::new(tasks)
            .max_header_list_size(MAX_RESPONSE_HEAD as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(16 * STREAM_WINDOW)
            .handshake(stream)
            .await?;
        return Ok((Sender::Http2(sender), connection.boxed()));
    }
    let (sender, connection) = http1::Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .max_headers(super::MAX_HEADERS)
        .max_buf_size(MAX_RESPONSE_HEAD)
        .handshake(stream)
        .await?;
    Ok((Sender::Http1(sender), connection.with_upgrades().boxed()))
}

/// hyper moves an HTTP/2 socket into a task of its own, which has to end when that is doomed.
#[derive(Clone)]
struct LinkTasks {
    tasks: Tasks,
    socket: SocketHandle,
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for LinkTasks {
    fn execute(&self, task: F) {
        let socket = self.socket.clone();
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                () = socket.doomed() => {}
                () = task => {}
            }
        });
    }
}

/// Runs a link until it ends or loses its pass. Its errors reach the exchanges that use it.
async fn drive(
    connection: Connection,
    carrier: Pass,
    socket: SocketHandle,
    guest: Option<SocketHandle>,
) {
    let revoked = async {
        carrier.revoked().await;
        socket.doom();
    };
    tokio::select! {
        biased;
        () = revoked => {}
        () = socket.doomed() => return,
        _ = connection => return,
    }
    if let Some(guest) = guest {
        guest.reset().await;
    }
    socket.reset().await;
}

//! One TCP connection: finds out what it speaks, and hands it to what serves that.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::protocols::l4::virt::{VirtualSockOpt, VirtualSocket, VirtualSocketStream};
use pingora_core::server::ShutdownWatch;
use pingora_proxy::HttpProxy;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::capacity::Capacity;
use crate::client::Client;
use crate::duplex::Socket;
use crate::hooks::{Direct, Hooks};
use crate::{Cluster, Entrance, NODE_GREETING, Settings, Timeouts, http2, tls};

/// A client that vanished without a word must not keep a sandbox awake.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10));
/// Closing with unread input resets the connection, which can destroy the last response.
pub(crate) const LINGER: Duration = Duration::from_secs(2);
/// At shutdown, how long a connection without a request may still begin its last one.
pub(crate) const LAST_CALL: Duration = Duration::from_millis(500);
const TLS_HANDSHAKE: u8 = 0x16;
/// Enough of HTTP/2's preface to tell it from any HTTP/1 request.
const HTTP2_START: &[u8] = b"PRI ";
const GATHERED_OUTPUT: usize = 64 * 1024;
const BETWEEN_PEEKS: Duration = Duration::from_millis(50);

/// What all connections of a listener share.
pub(crate) struct Shared {
    pub proxy: Arc<HttpProxy<Hooks>>,
    pub hooks: Hooks,
    pub tls: Option<TlsAcceptor>,
    pub timeouts: Timeouts,
    pub settings: Arc<Settings>,
    pub closing: ShutdownWatch,
    /// Cancelled once the last call is over.
    pub dismissed: CancellationToken,
    pub cluster: Option<Arc<dyn Cluster>>,
    /// An HTTP/2 stream can hold as much memory as a connection, so it has the same limits.
    pub streams: Capacity,
}

/// The other end of a TCP connection.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Peer {
    pub address: IpAddr,
    pub is_local: bool,
    pub is_trusted_proxy: bool,
    pub uses_tls: bool,
    /// How many nodes its request has come through.
    pub hops: u8,
}

enum Greeted {
    /// The socket that carries HTTP, and whether that is HTTP/2.
    Client(Box<dyn Socket>, bool),
    Node(TcpStream, Arc<dyn Cluster>),
}

impl Peer {
    pub fn is_insider(&self) -> bool {
        self.is_local || self.is_trusted_proxy
    }
}

impl Shared {
    pub fn identify(&self, socket: &TcpStream, address: SocketAddr) -> Peer {
        let is_own = socket
            .local_addr()
            .is_ok_and(|own| own.ip() == address.ip());
        let address = address.ip().to_canonical();
        Peer {
            address,
            is_local: is_own || address.is_loopback(),
            is_trusted_proxy: self.settings.trusts(address),
            uses_tls: false,
            hops: 0,
        }
    }

    pub async fn closes(&self) {
        let _ = self.closing.clone().wait_for(|closing| *closing).await;
    }
}

pub(crate) async fn serve(shared: Arc<Shared>, socket: TcpStream, mut peer: Peer) {
    // These fail only for a client that has left, which the first read will show.
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE);
    let greeted = tokio::select! {
        biased;
        greeted = greet(&shared, socket, &mut peer) => greeted,
        () = async { shared.closes().await; sleep(LAST_CALL).await } => return,
    };
    match greeted {
        Ok(Greeted::Client(socket, is_http2)) => serve_http(&shared, socket, peer, is_http2).await,
        Ok(Greeted::Node(socket, cluster)) => cluster.serve_node(socket, Entrance { shared }).await,
        Err(_) => {}
    }
}

pub(crate) async fn serve_http(
    shared: &Arc<Shared>,
    socket: Box<dyn Socket>,
    peer: Peer,
    is_http2: bool,
) {
    let socket = match is_http2 {
        true => Box::new(BufWriter::with_capacity(GATHERED_OUTPUT, socket)),
        false => socket,
    };
    let mut socket = ClientSocket {
        socket: Arc::new(Mutex::new(socket)),
        client: Client::new(peer),
        defers_flush: false,
    };
    match is_http2 {
        true => serve_http2(shared, &mut socket).await,
        false => serve_http1(shared, &socket).await.unwrap_or_default(),
    }
    let part = async {
        if socket.shutdown().await.is_ok() && !*shared.closing.borrow() {
            let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
        }
    };
    let _ = timeout(LINGER, part).await;
}

async fn greet(shared: &Shared, socket: TcpStream, peer: &mut Peer) -> io::Result<Greeted> {
    let mut start = [0; HTTP2_START.len()];
    let mut length = timeout(shared.timeouts.idle, socket.peek(&mut start)).await??;
    if let (Some(cluster), 1.., NODE_GREETING) = (&shared.cluster, length, start[0]) {
        return Ok(Greeted::Node(socket, cluster.clone()));
    }
    if let (Some(acceptor), TLS_HANDSHAKE) = (&shared.tls, start[0]) {
        let socket = timeout(shared.timeouts.head, acceptor.accept(socket)).await??;
        let is_http2 = socket.get_ref().1.alpn_protocol() == Some(tls::HTTP2);
        peer.uses_tls = true;
        return Ok(Greeted::Client(Box::new(socket), is_http2));
    }
    let decide = async {
        while (1..start.len()).contains(&length) && HTTP2_START.starts_with(&start[..length]) {
            sleep(BETWEEN_PEEKS).await;
            length = socket.peek(&mut start).await?;
        }
        io::Result::Ok(start == HTTP2_START)
    };
    let is_http2 = timeout(shared.timeouts.head, decide).await??;
    Ok(Greeted::Client(Box::new(socket), is_http2))
}

/// The h2 crate flushes after each frame of data. Here all that is ready leaves in one write.
async fn serve_http2(shared: &Arc<Shared>, socket: &mut ClientSocket) {
    let gathering = ClientSocket {
        defers_flush: true,
        ..socket.clone()
    };
    let mut serving = pin!(http2::serve(
        shared,
        gathering.into_stream(),
        socket.client.peer
    ));
    poll_fn(|context| {
        let served = serving.as_mut().poll(context);
        match Pin::new(&mut *socket).poll_flush(context) {
            Poll::Ready(Err(_)) => Poll::Ready(()),
            _ => served,
        }
    })
    .await;
}

/// Passes the connection back and forth between the direct way and pingora.
async fn serve_http1(shared: &Shared, socket: &ClientSocket) -> Option<()> {
    let mut stream = socket.clone().into_stream();
    let (client, mut direct) = (&socket.client, Direct::new(shared, socket.clone()));
    loop {
        let mut handover = client.watch(shared, direct.serve()).await?;
        let start = client.heard().wrapping_sub(handover.input.len());
        let mut session = ServerSession::new_http1(stream);
        // Zero turns pingora's own limit off. It counts per read, so a trickle never meets it.
        session.set_keepalive(Some(0));
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(handover.input);
        stream = loop {
            let reusable = client.serve(shared, session, handover.exchange.take());
            let (stream, settings) = reusable.await?.consume();
            // Otherwise pingora may hold the start of another request, and keeps the connection.
            if handover.length.take() == Some(client.heard().wrapping_sub(start)) {
                break stream;
            }
            session = ServerSession::new_http1(stream);
            if let Some(settings) = settings {
                settings.apply_to_session(&mut session);
            }
        };
    }
}

/// The client's socket as pingora sees it. With HTTP/1 it is not read while the guest lags behind.
#[derive(Clone)]
pub(crate) struct ClientSocket {
    socket: Arc<Mutex<Box<dyn Socket>>>,
    pub client: Arc<Client>,
    /// Its flushes do nothing, and the holder of another handle makes up for them.
    defers_flush: bool,
}

impl ClientSocket {
    fn into_stream(self) -> pingora_core::protocols::Stream {
        Box::new(Stream::from(VirtualSocketStream::new(Box::new(self))))
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.client.backlog.poll_room(context));
        let before = buffer.filled().len();
        ready!(Pin::new(&mut *self.socket.lock()).poll_read(context, buffer))?;
        self.client.mark_heard(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.socket.lock()).poll_write(context, data)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.defers_flush {
            true => Poll::Ready(Ok(())),
            false => Pin::new(&mut *self.socket.lock()).poll_flush(context),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket.lock()).poll_shutdown(context)
    }
}

impl VirtualSocket for ClientSocket {
    fn set_socket_option(&self, _: VirtualSockOpt) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for ClientSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.client.peer.fmt(formatter)
    }
}

//! One client's connection: hands each request to pingora and cuts it short when it must.

use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pingora_core::apps::HttpServerApp;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::protocols::l4::virt::{VirtualSockOpt, VirtualSocket, VirtualSocketStream};
use pingora_core::server::ShutdownWatch;
use pingora_proxy::HttpProxy;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::Timeouts;
use crate::duplex::Backlog;
use crate::hooks::Hooks;

/// A client that vanished without a word must not keep a sandbox awake.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10));
/// Time to tell the client that the run has ended, if it is reading.
const FAREWELL: Duration = Duration::from_secs(1);
/// Closing with unread input resets the connection, which can destroy the last response.
const LINGER: Duration = Duration::from_secs(2);

/// What pingora's hooks know of a client, and tell its connection.
#[derive(Debug)]
pub(crate) struct Client {
    pub address: IpAddr,
    pub backlog: Arc<Backlog>,
    socket: Mutex<TcpStream>,
    spoke: Notify,
    stage: watch::Sender<Stage>,
}

#[derive(Clone, Debug)]
enum Stage {
    AwaitingHead,
    Handling,
    /// The request is with a guest. `socket` duplicates the connection to it.
    Relaying {
        socket: Arc<std::net::TcpStream>,
        ended: CancellationToken,
    },
}

pub(crate) async fn serve(
    proxy: Arc<HttpProxy<Hooks>>,
    socket: TcpStream,
    peer: SocketAddr,
    timeouts: Timeouts,
    closing: ShutdownWatch,
) {
    // These fail only for a client that has left, which the first read will show.
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE);
    let client = Arc::new(Client {
        address: peer.ip(),
        backlog: Arc::default(),
        socket: Mutex::new(socket),
        spoke: Notify::new(),
        stage: watch::Sender::new(Stage::AwaitingHead),
    });

    let stream = VirtualSocketStream::new(Box::new(ClientSocket(client.clone())));
    let mut session = ServerSession::new_http1(Box::new(Stream::from(stream)));
    // Zero turns pingora's own limit off. It counts per read, so a trickle never meets it.
    session.set_keepalive(Some(0));
    session.set_pipelining_enabled(true);
    loop {
        session.set_connection_user_context(Some(Box::new(client.clone())));
        let reusable = tokio::select! {
            // The watchdog must be listening before the first byte is read.
            biased;
            () = client.must_be_cut(timeouts) => None,
            reusable = proxy.process_new_http(session, &closing) => reusable,
        };
        client.stage.send_replace(Stage::AwaitingHead);
        let Some((stream, settings)) = reusable.map(|reusable| reusable.consume()) else {
            break;
        };
        session = ServerSession::new_http1(stream);
        if let Some(settings) = settings {
            settings.apply_to_session(&mut session);
        }
    }

    let mut socket = ClientSocket(client);
    if socket.shutdown().await.is_ok() && !*closing.borrow() {
        let mut nowhere = tokio::io::sink();
        let _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut nowhere)).await;
    }
}

impl Client {
    /// The request's head has arrived, and no guest has the request.
    pub fn mark_handling(&self) {
        self.stage.send_replace(Stage::Handling);
    }

    /// The request is about to go out on `socket`, which is shut down once the run has `ended`.
    pub fn mark_relaying(&self, socket: std::net::TcpStream, ended: CancellationToken) {
        let socket = Arc::new(socket);
        self.stage.send_replace(Stage::Relaying { socket, ended });
    }

    async fn must_be_cut(&self, timeouts: Timeouts) {
        let mut stages = self.stage.subscribe();
        loop {
            let stage = stages.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = stages.changed() => {}
                () = self.outstays(stage, timeouts) => return,
            }
        }
    }

    async fn outstays(&self, stage: Stage, timeouts: Timeouts) {
        match stage {
            Stage::AwaitingHead => {
                if timeout(timeouts.idle, self.spoke.notified()).await.is_ok() {
                    sleep(timeouts.head).await;
                }
            }
            Stage::Handling => std::future::pending().await,
            Stage::Relaying { socket, ended } => {
                // A frozen guest closes nothing, so make pingora see the end of the stream.
                ended.cancelled().await;
                let _ = socket.shutdown(Shutdown::Both);
                sleep(FAREWELL).await;
            }
        }
    }

    fn socket(&self) -> MutexGuard<'_, TcpStream> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The client's socket as pingora sees it. It is not read while the guest lags behind.
#[derive(Debug)]
struct ClientSocket(Arc<Client>);

impl AsyncRead for ClientSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.0.backlog.poll_room(context));
        ready!(Pin::new(&mut *self.0.socket()).poll_read(context, buffer))?;
        self.0.spoke.notify_waiters();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.socket()).poll_write(context, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.socket()).poll_shutdown(context)
    }
}

impl VirtualSocket for ClientSocket {
    fn set_socket_option(&self, _: VirtualSockOpt) -> io::Result<()> {
        Ok(())
    }
}

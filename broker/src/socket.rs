//! A TCP stream that other tasks can have reset.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use postern_netpolicy::PeerConnection;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::gate::Slot;

const LINGER: Duration = Duration::from_secs(1);
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(15));

pub(crate) struct Socket {
    stream: TcpStream,
    unread: Bytes,
    handle: SocketHandle,
    reset_on_drop: bool,
    slot: Option<Slot>,
    _peer: Option<DropGuard>,
    // Last, so that it fires once the descriptor is closed.
    _closed: DropGuard,
}

/// The reading half of a [`Socket`].
pub(crate) struct Reader<'a> {
    half: ReadHalf<'a>,
    unread: &'a mut Bytes,
}

/// Reaches a socket that is buried in TLS and HTTP layers. Whoever owns those layers must drop
/// them when [`SocketHandle::aborted`] completes.
#[derive(Clone, Default)]
pub(crate) struct SocketHandle {
    aborted: CancellationToken,
    closed: CancellationToken,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Socket {
        // These fail only on a connection that is already dead, which its first read reports.
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
        let handle = SocketHandle::default();
        Socket {
            stream,
            unread: Bytes::new(),
            reset_on_drop: false,
            slot: None,
            _peer: None,
            _closed: handle.closed.clone().drop_guard(),
            handle,
        }
    }

    pub fn of_peer(PeerConnection { stream, in_use }: PeerConnection) -> Socket {
        let mut socket = Socket::new(stream);
        socket._peer = Some(in_use);
        socket
    }

    pub fn handle(&self) -> SocketHandle {
        self.handle.clone()
    }

    /// Keeps `slot` taken for as long as the socket is open.
    pub fn occupy(&mut self, slot: Slot) {
        self.slot = Some(slot);
    }

    /// Makes the next reads return `bytes` first.
    pub fn unread(&mut self, bytes: Vec<u8>) {
        self.unread = [&bytes, &self.unread[..]].concat().into();
    }

    pub fn split(&mut self) -> (Reader<'_>, WriteHalf<'_>) {
        let (half, writer) = self.stream.split();
        let unread = &mut self.unread;
        (Reader { half, unread }, writer)
    }

    /// The first byte of a socket that nothing was put back on.
    pub async fn peek(&self) -> io::Result<u8> {
        let mut byte = [0];
        self.stream.peek(&mut byte).await.map(|_| byte[0])
    }

    /// Returns if the peer closes before it sends anything more.
    pub async fn hung_up(&self) {
        if let Ok(1..) = self.stream.peek(&mut [0]).await {
            std::future::pending().await
        }
    }

    pub fn reset_on_drop(&mut self, reset: bool) {
        self.reset_on_drop = reset;
    }

    pub fn reset(mut self) {
        self.reset_on_drop = true;
    }

    /// Closes without the reset that unread input would cause, which could overtake our reply.
    pub async fn linger(mut self) {
        if self.shutdown().await.is_ok() {
            let _ = timeout(LINGER, io::copy(&mut self, &mut io::sink())).await;
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.reset_on_drop || self.handle.aborted.is_cancelled() {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

impl SocketHandle {
    /// Asks the owner to drop the socket, which then ends with a reset.
    pub fn abort(&self) {
        self.aborted.cancel();
    }

    pub fn abort_on_drop(&self) -> DropGuard {
        self.aborted.clone().drop_guard()
    }

    pub async fn aborted(&self) {
        self.aborted.cancelled().await;
    }

    /// Aborts the socket and waits until it is gone.
    pub async fn reset(&self) {
        self.abort();
        self.closed.cancelled().await;
    }
}

impl Reader<'_> {
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Reading it skips what is unread.
    pub fn stream(&self) -> &TcpStream {
        self.half.as_ref()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.split().0).poll_read(context, buffer)
    }
}

impl AsyncRead for Reader<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.half).poll_read(context, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

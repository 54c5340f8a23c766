//! One stream of a link, which behaves as a TCP connection does.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Debug)]
pub struct Tunnel {
    outgoing: SendStream<Bytes>,
    incoming: RecvStream,
    unread: Bytes,
    is_shut: bool,
}

impl Tunnel {
    pub(super) fn new(outgoing: SendStream<Bytes>, incoming: RecvStream) -> Tunnel {
        Tunnel {
            outgoing,
            incoming,
            unread: Bytes::new(),
            is_shut: false,
        }
    }

    /// So that the other side does not take a part for the whole.
    pub(crate) fn reset(mut self) {
        self.outgoing.send_reset(Reason::CANCEL);
    }

    /// It fails only if the other side is gone, which then needs no telling.
    fn shut(&mut self) {
        if !std::mem::replace(&mut self.is_shut, true) {
            let _ = self.outgoing.send_data(Bytes::new(), true);
        }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.incoming.poll_data(context)) {
                Some(Ok(data)) => self.unread = data,
                Some(Err(error))
                    if error.reason() != Some(Reason::NO_ERROR) || !error.is_reset() =>
                {
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionReset, error)));
                }
                Some(Err(_)) | None => return Poll::Ready(Ok(())),
            }
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        let _ = self.incoming.flow_control().release_capacity(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let broken = || Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        self.outgoing.reserve_capacity(data.len());
        while self.outgoing.capacity() == 0 {
            if !matches!(ready!(self.outgoing.poll_capacity(context)), Some(Ok(_))) {
                return broken();
            }
        }
        let length = self.outgoing.capacity().min(data.len());
        let piece = Bytes::copy_from_slice(&data[..length]);
        match self.outgoing.send_data(piece, false) {
            Ok(()) => Poll::Ready(Ok(length)),
            Err(_) => broken(),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut();
        Poll::Ready(Ok(()))
    }
}

/// A reset would throw away what is written but not yet sent.
impl Drop for Tunnel {
    fn drop(&mut self) {
        self.shut();
    }
}

//! The direct path for the requests of one HTTP/1 connection.

use std::future::pending;
use std::ops::Range;
use std::pin::pin;

use bytes::{Buf, BytesMut};
use pingora_core::{Error, ErrorType, Result};
use pingora_http::ResponseHeader;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::admits;
use super::round_trip::{Buffers, Caller, Failure, LARGE_READ, SMALL_READ, forward};
use super::wire::body::Framing;
use super::wire::{request, response};
use crate::client_socket::ClientSocket;
use crate::exchange::Exchange;
use crate::refusal::Refusal;
use crate::shared::Shared;

/// One HTTP/1 connection, between the requests that pingora serves.
pub(crate) struct Direct<'shared> {
    shared: &'shared Shared,
    socket: ClientSocket,
    from_client: BytesMut,
    /// Where the current request's body lies in `from_client`. The request ends with it.
    body: Range<usize>,
    is_first: bool,
    /// The gateway is stopping, and the response says that no other follows.
    is_last: bool,
}

/// A request for pingora.
pub(crate) struct Handover {
    /// All that was read, from the request's first byte.
    pub input: BytesMut,
    /// See [`request::Peeked::length`].
    pub length: Option<usize>,
    /// Of an attempt that is to be repeated or explained.
    pub exchange: Option<Exchange>,
}

impl<'shared> Direct<'shared> {
    pub fn new(shared: &'shared Shared, socket: ClientSocket) -> Self {
        Self {
            shared,
            socket,
            from_client: BytesMut::new(),
            body: 0..0,
            is_first: true,
            is_last: false,
        }
    }

    /// Serves plain requests until another kind comes. `None` ends the connection.
    pub async fn serve(&mut self) -> Option<Handover> {
        let shared = self.shared;
        let mut buffers = Buffers::default();
        // A token of its own, so that connections do not contend for one lock.
        let mut grace_ended = pin!(shared.grace_ended.child_token().cancelled_owned());
        loop {
            if self.from_client.is_empty() {
                shrink(&mut self.from_client);
                self.from_client.reserve(SMALL_READ);
                tokio::select! {
                    biased;
                    read = self.socket.read_buf(&mut self.from_client) => read.ok().filter(|it| *it > 0)?,
                    () = &mut grace_ended => return None,
                };
            }
            let request::Peeked { length, plain } = request::peek(&self.from_client);
            let mut exchange = Exchange::new(self.socket.client.clone());
            // Closing a kept tunnel has its node look for the sandbox anew, with all its patience.
            let is_kept_tunnel = self.socket.client.peer.hops > 0 && !self.is_first;
            let Some(plain) = plain.filter(|it| admits(shared, &it.head, &mut exchange)) else {
                return (!is_kept_tunnel).then(|| self.hand_over(length, None));
            };
            self.body = plain.body;
            let outcome = forward(shared, plain.head, &mut exchange, self, &mut buffers).await;
            match outcome {
                Ok(()) if !self.is_last => self.from_client.advance(self.body.end),
                Ok(()) | Err(Failure::Cut) => return None,
                Err(_) if is_kept_tunnel && exchange.refusal == Some(Refusal::Busy) => return None,
                Err(Failure::Unanswered) => return Some(self.hand_over(length, Some(exchange))),
            }
            self.is_first = false;
            shrink(&mut buffers.from_guest);
            shrink(&mut buffers.output);
            self.socket.client.mark_answered();
        }
    }

    fn hand_over(&mut self, length: Option<usize>, exchange: Option<Exchange>) -> Handover {
        self.is_first = false;
        Handover {
            input: std::mem::take(&mut self.from_client),
            length,
            exchange,
        }
    }
}

impl Caller for Direct<'_> {
    const FRAMING: Framing = Framing::Chunks;

    fn request_body(&self) -> &[u8] {
        &self.from_client[self.body.clone()]
    }

    fn is_new(&self) -> bool {
        self.is_first
    }

    async fn leaves(&mut self) {
        // One read ahead is enough to notice a close, and bounds what is kept.
        if self.from_client.len() > self.body.end
            || matches!(self.socket.read_buf(&mut self.from_client).await, Ok(1..))
        {
            pending().await
        }
    }

    fn begin(&mut self, head: ResponseHeader, _: bool, output: &mut BytesMut) -> Result<()> {
        self.is_last = *self.shared.closing.borrow();
        response::write(&head, self.is_last, output);
        Ok(())
    }

    async fn write_response(&mut self, output: &mut BytesMut, _: bool) -> Result<()> {
        let writing = async {
            self.socket.write_all(output).await?;
            self.socket.flush().await
        };
        let written = timeout(self.shared.hooks.stall, writing).await;
        output.clear();
        match written {
            Ok(Ok(())) => Ok(()),
            _ => Err(Error::new_down(ErrorType::WriteError)),
        }
    }
}

/// Empties a buffer. An idle connection keeps no large one.
fn shrink(buffer: &mut BytesMut) {
    buffer.clear();
    if buffer.try_reclaim(LARGE_READ) {
        *buffer = BytesMut::new();
    }
}

//! The short way to a running application for a request that arrives whole, as most do.
//!
//! The same admission and the same header rules apply. Left out are pingora's sessions, channels
//! and pool, which such a request has no use for. Every other request, every refusal and
//! every retry is handed to pingora, which reads it from its first byte.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use http::Method;
use http::header::ORIGIN;
use pingora_core::{Error, ErrorType, Result};
use pingora_http::RequestHeader;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::pool::Key;
use super::{Hooks, NOT_SENT, RUN_ENDED, WRONG_HOST};
use crate::client::{Client, Ending};
use crate::connection::{ClientSocket, Shared};
use crate::exchange::Exchange;
use crate::host_check;
use crate::wire::request::{self, Plain};
use crate::wire::response;

const SMALL_READ: usize = 8 * 1024;
/// For a response that the first read did not hold.
const LARGE_READ: usize = 64 * 1024;
const UNWRITTEN: ErrorType = ErrorType::Custom("the guest took no byte of the request");
const STALE: ErrorType = ErrorType::Custom("the guest closed a kept connection");

/// One HTTP/1 connection, between the requests that pingora serves.
pub(crate) struct Direct<'shared> {
    shared: &'shared Shared,
    hooks: &'shared Hooks,
    client: Arc<Client>,
    socket: ClientSocket,
    from_client: BytesMut,
    from_guest: BytesMut,
    /// On its way to either.
    output: BytesMut,
    is_first: bool,
    /// The gateway is stopping, and the response says that no other follows.
    is_last: bool,
    /// A failure can no longer be explained: the client has part of the response, or has left.
    must_close: bool,
}

/// A request for pingora.
pub(crate) struct Handover {
    /// All that was read, from the request's first byte.
    pub input: BytesMut,
    /// See [`request::Sighting::length`].
    pub length: Option<usize>,
    /// Of an attempt that is to be repeated or explained.
    pub exchange: Option<Exchange>,
}

impl<'shared> Direct<'shared> {
    pub fn new(shared: &'shared Shared, socket: ClientSocket) -> Self {
        Self {
            shared,
            hooks: &shared.hooks,
            client: socket.client.clone(),
            socket,
            from_client: BytesMut::new(),
            from_guest: BytesMut::new(),
            output: BytesMut::new(),
            is_first: true,
            is_last: false,
            must_close: false,
        }
    }

    /// Serves plain requests until another kind comes. `None` ends the connection.
    pub async fn serve(&mut self) -> Option<Handover> {
        // A token of its own, so that connections do not contend for one lock.
        let mut dismissed = pin!(self.shared.dismissed.child_token().cancelled_owned());
        loop {
            if self.from_client.is_empty() {
                shrink(&mut self.from_client);
                self.from_client.reserve(SMALL_READ);
                tokio::select! {
                    biased;
                    read = self.socket.read_buf(&mut self.from_client) => read.ok().filter(|it| *it > 0)?,
                    () = &mut dismissed => return None,
                };
            }
            let request::Sighting { length, plain } = request::sight(&self.from_client);
            let mut exchange = Exchange::new(self.client.clone());
            let Some(plain) = plain.filter(|plain| self.admits(&plain.head, &mut exchange)) else {
                return Some(self.hand_over(length, None));
            };
            let size = plain.body.end;
            self.must_close = false;
            let outcome = self.forward(plain, &mut exchange).await;
            self.is_first = false;
            shrink(&mut self.from_guest);
            shrink(&mut self.output);
            match outcome {
                Ok(()) if self.is_last => return None,
                Ok(()) => self.from_client.advance(size),
                Err(_) if self.must_close => return None,
                Err(error) => {
                    let may_retry = [NOT_SENT, STALE, WRONG_HOST].contains(&error.etype);
                    exchange.avoids_pool = error.etype == STALE;
                    exchange.failure = (!may_retry).then_some(error);
                    self.client.mark_handling();
                    return Some(self.hand_over(length, Some(exchange)));
                }
            }
            self.client.mark_answered();
        }
    }

    fn admits(&self, request: &RequestHeader, exchange: &mut Exchange) -> bool {
        // It is pingora that tells a client that this request is its last.
        if *self.shared.closing.borrow() {
            return false;
        }
        exchange.permit = self.hooks.screen.admit_to_app(request, exchange);
        let (Some(target), Some(ingress)) = (&exchange.target, exchange.ingress()) else {
            return false;
        };
        !ingress.https_ports.contains(&target.port) && self.hooks.sandboxes.is_running(&target.id)
    }

    fn hand_over(&mut self, length: Option<usize>, exchange: Option<Exchange>) -> Handover {
        Handover {
            input: std::mem::take(&mut self.from_client),
            length,
            exchange,
        }
    }

    async fn forward(&mut self, plain: Plain, exchange: &mut Exchange) -> Result<()> {
        let (hooks, mut request, size) = (self.hooks, plain.head, plain.body.end);
        exchange.set_check(false, &hooks.sandboxes);
        let dialer = hooks.lease(&request, exchange).await?;
        let dialer = dialer.ok_or_else(|| Error::new_up(NOT_SENT))?;
        let key = Key {
            group: dialer.group(),
            port: dialer.port,
            carries_bodies: !request.method.is_safe(),
        };
        let ended = dialer.lease.ended();
        let kept = hooks.pool.take(key, self.is_first);
        let is_reused = kept.is_some();
        let guest = match kept {
            Some(guest) => Ok(guest),
            None => Box::pin(dialer.dial_plain()).await,
        };
        if ended.is_cancelled() {
            return Err(Error::new_up(NOT_SENT));
        }
        let mut guest = guest?;
        self.client.mark_relaying(Ending::Noticed, ended.clone());

        // Of the headers that may be rewritten, the response's rules read only this one.
        let original = (request.headers.contains_key(ORIGIN)).then(|| request.clone());
        hooks.prepare_request(&mut request, exchange)?;
        request::write(&request, &mut self.output);
        self.output.extend_from_slice(&self.from_client[plain.body]);
        let request = original.as_ref().unwrap_or(&request);
        let mut trip = Trip {
            guest: &mut guest,
            ended: &ended,
            size,
        };
        let may_repeat = |error: &Error| {
            // After any byte of it, the guest may have acted on the request.
            error.etype == UNWRITTEN
                || (error.etype == ErrorType::ConnectionClosed && request.method.is_safe())
        };
        match self.ask(&mut trip).await {
            Err(error) if is_reused && may_repeat(&error) => {
                return Err(if ended.is_cancelled() {
                    error
                } else {
                    Error::new_up(STALE)
                });
            }
            asked => asked?,
        }
        if self.answer(&mut trip, request, exchange).await? && self.from_guest.is_empty() {
            hooks.pool.put(key, guest);
        }
        Ok(())
    }

    /// Until the first bytes of the response.
    async fn ask(&mut self, trip: &mut Trip<'_>) -> Result<()> {
        let sending = async {
            let first = trip.guest.write(&self.output).await.or(Err(UNWRITTEN))?;
            let rest = trip.guest.write_all(&self.output[first..]).await;
            rest.or(Err(ErrorType::ConnectionClosed))
        };
        let sent = tokio::select! {
            biased;
            sent = sending => sent,
            () = trip.ended.cancelled() => Err(RUN_ENDED),
        };
        self.output.clear();
        sent.map_err(Error::new_up)?;
        match self.hear(trip, SMALL_READ).await? {
            true => Ok(()),
            false => Err(Error::new_up(ErrorType::ConnectionClosed)),
        }
    }

    /// Returns whether the guest takes another request on this connection.
    async fn answer(
        &mut self,
        trip: &mut Trip<'_>,
        request: &RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<bool> {
        let (hooks, is_for_head) = (self.hooks, request.method == Method::HEAD);
        let (mut body, keeps_alive) = loop {
            let Some(mut response) = response::take(&mut self.from_guest, is_for_head)? else {
                match self.hear(trip, SMALL_READ).await? {
                    true => continue,
                    false => return Err(Error::new_up(ErrorType::ConnectionClosed)),
                }
            };
            let can_repeat = request.method.is_safe();
            if host_check::may_be_about_host(response.head.status)
                && Box::pin(hooks.is_worth_readdressing(request, can_repeat, exchange)).await
            {
                return Err(Error::new_up(WRONG_HOST));
            }
            hooks.prepare_response(&mut response.head, request, exchange)?;
            self.is_last = *self.shared.closing.borrow();
            response::write(&response.head, self.is_last, &mut self.output);
            if !response.head.status.is_informational() {
                break (response.body, response.keeps_alive);
            }
            self.tell().await?;
        };
        self.must_close = true;
        loop {
            // A short response leaves in one write.
            let passed = body.pass(&mut self.from_guest, &mut self.output);
            self.tell().await.and(passed)?;
            if body.is_complete() {
                return Ok(keeps_alive);
            }
            if !self.hear(trip, LARGE_READ).await? {
                // A guest that stops looks like one that has finished.
                if trip.ended.is_cancelled() {
                    return Err(Error::new_up(RUN_ENDED));
                }
                body.close(&mut self.output)?;
            }
        }
    }

    /// Reads from the guest, unless the run ends or the client leaves. False at the guest's close.
    async fn hear(&mut self, trip: &mut Trip<'_>, room: usize) -> Result<bool> {
        self.from_guest.reserve(room);
        let client_leaves = async {
            // One read ahead is enough to notice a close, and bounds what is kept.
            if self.from_client.len() > trip.size
                || self
                    .socket
                    .read_buf(&mut self.from_client)
                    .await
                    .is_ok_and(|it| it > 0)
            {
                pending().await
            }
        };
        tokio::select! {
            biased;
            read = trip.guest.read_buf(&mut self.from_guest) => match read {
                Ok(length) => Ok(length > 0),
                Err(_) => Err(Error::new_up(ErrorType::ConnectionClosed)),
            },
            () = trip.ended.cancelled() => Err(Error::new_up(RUN_ENDED)),
            () = client_leaves => {
                self.must_close = true;
                Err(Error::new_down(ErrorType::ReadError))
            }
        }
    }

    /// Sends the output to the client.
    async fn tell(&mut self) -> Result<()> {
        let writing = async {
            self.socket.write_all(&self.output).await?;
            self.socket.flush().await
        };
        let is_written = matches!(timeout(self.hooks.stall, writing).await, Ok(Ok(())));
        self.output.clear();
        self.must_close |= !is_written;
        is_written
            .then_some(())
            .ok_or_else(|| Error::new_down(ErrorType::WriteError))
    }
}

/// Empties a buffer. An idle connection keeps no large one.
fn shrink(buffer: &mut BytesMut) {
    buffer.clear();
    if buffer.try_reclaim(LARGE_READ) {
        *buffer = BytesMut::new();
    }
}

/// One request's time with its guest.
struct Trip<'request> {
    guest: &'request mut TcpStream,
    ended: &'request CancellationToken,
    /// What the request takes of the client's input.
    size: usize,
}

//! One request's round trip to its guest, whichever version of HTTP its client speaks.

use bytes::BytesMut;
use http::Method;
use http::header::ORIGIN;
use pingora_core::{Error, ErrorType, Result};
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use super::pool::{GuestKey, Tunnel, TunnelKey};
use super::wire::body::Framing;
use super::wire::{request, response};
use crate::client::Ending;
use crate::exchange::Exchange;
use crate::retry::{NOT_SENT, RUN_ENDED, Stale, may_retry};
use crate::shared::Shared;
use crate::{Socket, headers, host_check};

pub(super) const SMALL_READ: usize = 8 * 1024;
/// For a response that the first read did not hold.
pub(super) const LARGE_READ: usize = 64 * 1024;
const UNWRITTEN: ErrorType = ErrorType::Custom("the guest took no byte of the request");

/// The client's side of a request.
pub(super) trait Caller {
    /// For a response that states no length.
    const FRAMING: Framing;

    fn request_body(&self) -> &[u8];

    /// Whether its connection has carried no request before this one.
    fn is_new(&self) -> bool;

    /// Ends only if the client stops waiting.
    async fn leaves(&mut self);

    /// Sends the head, or leaves it in `output` to go with the start of the body.
    fn begin(&mut self, head: ResponseHeader, is_all: bool, output: &mut BytesMut) -> Result<()>;

    /// Sends the output, and empties it.
    async fn write_response(&mut self, output: &mut BytesMut, is_last: bool) -> Result<()>;
}

#[derive(Default)]
pub(super) struct Buffers {
    pub from_guest: BytesMut,
    /// On its way to either side.
    pub output: BytesMut,
}

pub(super) enum Failure {
    /// The client still waits. Pingora is to repeat the request, or explain `Exchange::failure`.
    Unanswered,
    /// It can no longer be explained: the client has part of the response, or has left.
    Cut,
}

/// Passes on a request that has been admitted, and its response back.
pub(super) async fn forward(
    shared: &Shared,
    request: RequestHeader,
    exchange: &mut Exchange,
    caller: &mut impl Caller,
    buffers: &mut Buffers,
) -> std::result::Result<(), Failure> {
    let mut round_trip = RoundTrip {
        shared,
        caller,
        buffers,
        can_explain: true,
        stale: None,
    };
    let method = request.method.clone();
    let outcome = if exchange.is_passed_on {
        Box::pin(round_trip.pass_on(request, exchange)).await
    } else {
        round_trip.run(request, exchange).await
    };
    let Err(error) = outcome else {
        return Ok(());
    };
    if !round_trip.can_explain {
        return Err(Failure::Cut);
    }
    // `stale` is set only while the run lasts.
    let retries = may_retry(&error.etype, round_trip.stale, &method, false);
    exchange.avoids_pool = retries && round_trip.stale.is_some();
    exchange.is_passed_on &= !retries;
    exchange.failure = (!retries).then_some(error);
    exchange.client.mark_handling();
    Err(Failure::Unanswered)
}

struct RoundTrip<'request, C> {
    shared: &'request Shared,
    caller: &'request mut C,
    buffers: &'request mut Buffers,
    can_explain: bool,
    stale: Option<Stale>,
}

/// The guest's own socket, or a tunnel to its node.
struct Guest<S> {
    socket: S,
    is_reused: bool,
    ended: CancellationToken,
}

impl<C: Caller> RoundTrip<'_, C> {
    async fn run(&mut self, mut request: RequestHeader, exchange: &mut Exchange) -> Result<()> {
        let hooks = &self.shared.hooks;
        exchange.arm_watchdog(false, &hooks.sandboxes);
        let dialer = hooks.lease(&request, exchange).await?;
        let dialer = dialer.ok_or_else(|| Error::new_up(NOT_SENT))?;
        let key = GuestKey {
            group: dialer.group(),
            port: dialer.port,
            carries_bodies: !request.method.is_safe(),
        };
        let ended = dialer.lease.ended();
        let kept = self.shared.pool.take(&key, self.caller.is_new());
        let is_reused = kept.is_some();
        let socket = match kept {
            Some(socket) => Ok(socket),
            None => Box::pin(dialer.dial_plain()).await,
        };
        if ended.is_cancelled() {
            return Err(Error::new_up(NOT_SENT));
        }
        let socket = socket?;
        let client = &exchange.client;
        client.mark_relaying(Ending::Noticed, ended.clone());
        let mut guest = Guest {
            socket,
            is_reused,
            ended,
        };

        // Of the headers that may be rewritten, the response's rules read only this one.
        let original = (request.headers.contains_key(ORIGIN)).then(|| request.clone());
        hooks.prepare_request(&mut request, exchange)?;
        let output = &mut self.buffers.output;
        request::write(&request, output);
        output.extend_from_slice(self.caller.request_body());
        let request = original.as_ref().unwrap_or(&request);
        if self.relay(&mut guest, request, exchange).await? {
            self.shared.pool.put(key, guest.socket);
        }
        Ok(())
    }

    /// The other node screens and rewrites the request, and watches the run.
    async fn pass_on(&mut self, request: RequestHeader, exchange: &mut Exchange) -> Result<()> {
        let Shared {
            hooks,
            tunnels,
            cluster,
            ..
        } = self.shared;
        let is_here = || Error::new_up(NOT_SENT);
        let arrival = hooks.arrival(&request, exchange).ok_or_else(is_here)?;
        let sandbox = exchange.target.as_ref().ok_or_else(is_here)?.id.clone();
        let key = TunnelKey { sandbox, arrival };
        exchange.client.mark_handling();
        let kept = tunnels.take(&key, true);
        let is_reused = kept.is_some();
        let socket = match kept {
            Some(Tunnel(socket)) => socket,
            None => (hooks.open_tunnel(arrival, exchange).await?).ok_or_else(is_here)?,
        };
        if let Some(cluster) = cluster.as_ref().filter(|_| is_reused) {
            cluster.count_reuse();
        }
        let ended = CancellationToken::new();
        let mut node = Guest {
            socket,
            is_reused,
            ended,
        };
        request::write(&request, &mut self.buffers.output);
        if self.relay(&mut node, &request, exchange).await? {
            tunnels.put(key, Tunnel(node.socket));
        }
        Ok(())
    }

    /// Sends the output and passes the response back. Returns whether the connection can be kept.
    async fn relay(
        &mut self,
        guest: &mut Guest<impl Socket>,
        request: &RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<bool> {
        if let Err(error) = self.send_request(guest).await {
            self.stale = match error.etype {
                _ if !guest.is_reused || guest.ended.is_cancelled() => None,
                UNWRITTEN => Some(Stale::Unwritten),
                ErrorType::ConnectionClosed => Some(Stale::Unanswered),
                _ => None,
            };
            return Err(error);
        }
        let keeps_alive = self.relay_response(guest, request, exchange).await?;
        Ok(keeps_alive && self.buffers.from_guest.is_empty())
    }

    /// Writes the request, and waits for the first bytes of the response.
    async fn send_request(&mut self, guest: &mut Guest<impl Socket>) -> Result<()> {
        let output = &mut self.buffers.output;
        let sending = async {
            let first = guest.socket.write(output).await.or(Err(UNWRITTEN))?;
            let rest = guest.socket.write_all(&output[first..]).await;
            rest.or(Err(ErrorType::ConnectionClosed))
        };
        let sent = tokio::select! {
            biased;
            sent = sending => sent,
            () = guest.ended.cancelled() => Err(RUN_ENDED),
        };
        output.clear();
        sent.map_err(Error::new_up)?;
        self.read_head(guest).await
    }

    /// Returns whether the guest takes another request on this connection.
    async fn relay_response(
        &mut self,
        guest: &mut Guest<impl Socket>,
        request: &RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<bool> {
        let hooks = &self.shared.hooks;
        let is_for_head = request.method == Method::HEAD;
        let (mut body, keeps_alive) = loop {
            let taken = response::take(&mut self.buffers.from_guest, is_for_head)?;
            let Some(mut response) = taken else {
                self.read_head(guest).await?;
                continue;
            };
            let (status, can_repeat) = (response.head.status, request.method.is_safe());
            if exchange.is_passed_on {
                headers::adapt_to_client(&mut response.head, request.version);
            } else {
                if host_check::may_be_refusal(request, &response.head) {
                    let head = &response.head;
                    Box::pin(hooks.repeat_if_misaddressed(request, head, can_repeat, exchange))
                        .await?;
                }
                hooks.prepare_response(&mut response.head, request, exchange)?;
            }
            self.can_explain = false;
            let (output, is_all) = (&mut self.buffers.output, response.body.is_complete());
            self.caller.begin(response.head, is_all, output)?;
            if !status.is_informational() {
                break (response.body, response.keeps_alive);
            }
            self.caller.write_response(output, false).await?;
            self.can_explain = true;
        };
        loop {
            // A short response leaves in one write.
            let Buffers { from_guest, output } = &mut *self.buffers;
            let passed = body.pass(from_guest, output, C::FRAMING);
            let written = self.caller.write_response(output, body.is_complete()).await;
            written.and(passed)?;
            if body.is_complete() {
                return Ok(keeps_alive);
            }
            if !self.read_response(guest, LARGE_READ).await? {
                // A guest that stops looks like one that has finished.
                if guest.ended.is_cancelled() {
                    return Err(Error::new_up(RUN_ENDED));
                }
                body.close(&mut self.buffers.output, C::FRAMING)?;
            }
        }
    }

    async fn read_head(&mut self, guest: &mut Guest<impl Socket>) -> Result<()> {
        if !self.read_response(guest, SMALL_READ).await? {
            return Err(Error::new_up(ErrorType::ConnectionClosed));
        }
        Ok(())
    }

    /// Reads from the guest, unless the run ends or the client leaves. False at the guest's close.
    async fn read_response(&mut self, guest: &mut Guest<impl Socket>, room: usize) -> Result<bool> {
        let from_guest = &mut self.buffers.from_guest;
        from_guest.reserve(room);
        tokio::select! {
            biased;
            read = guest.socket.read_buf(from_guest) => match read {
                Ok(length) => Ok(length > 0),
                Err(_) => Err(Error::new_up(ErrorType::ConnectionClosed)),
            },
            () = guest.ended.cancelled() => Err(Error::new_up(RUN_ENDED)),
            () = self.caller.leaves() => {
                self.can_explain = false;
                Err(Error::new_down(ErrorType::ReadError))
            }
        }
    }
}

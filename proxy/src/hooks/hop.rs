//! Passing a request, just as it came, to the node that has its sandbox.

use std::fmt;

use async_trait::async_trait;
use parking_lot::Mutex;
use pingora_core::connectors::L4Connect;
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_http::RequestHeader;
use pingora_proxy::Session;
use tokio_util::sync::CancellationToken;

use super::Hooks;
use crate::admission::{Admission, asks_for_health};
use crate::dial::unpooled_peer;
use crate::duplex::Duplex;
use crate::exchange::Exchange;
use crate::peer::Peer;
use crate::refusal::Refusal;
use crate::{Arrival, Socket, framing};

/// Nodes that disagree on who has a sandbox must not pass a request round for ever.
const MAX_HOPS: u8 = 4;

/// Gives pingora a connection that is open already.
struct Opened(Mutex<Option<Duplex>>);

impl Hooks {
    /// Screens a request, and again after catching up if the verdict may rest on what this node
    /// does not know yet of the others' sandboxes.
    pub(super) async fn screen_with_catch_up(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> std::result::Result<Option<Admission>, Refusal> {
        use Refusal::{
            AccessToken, BadLink, ContextToken, NotFound, Paused, Signature, TrafficToken,
        };
        let verdict = self.screen.screen(session, exchange);
        let target = exchange.target.as_ref();
        let may_be_outdated = match &verdict {
            Err(
                AccessToken | BadLink | ContextToken | NotFound | Paused | Signature | TrafficToken,
            ) => true,
            // A client whose stream broke asks at once, to learn whether the sandbox was killed.
            Ok(Some(Admission::Answer(_))) => {
                target.is_some_and(|it| asks_for_health(it.port, session.req_header()))
            }
            _ => false,
        };
        match &self.cluster {
            Some(cluster)
                if may_be_outdated && !target.is_some_and(|it| cluster.serves(&it.id)) =>
            {
                cluster.clone().catch_up().await;
                self.screen.screen(session, exchange)
            }
            _ => verdict,
        }
    }

    /// `None` if the request is for this node.
    pub(super) async fn hop(
        &self,
        session: &Session,
        exchange: &mut Exchange,
    ) -> Result<Option<HttpPeer>> {
        let Some(arrival) = self.arrival(session.req_header(), exchange) else {
            return Ok(None);
        };
        let Some(socket) = self.open_tunnel(arrival, exchange).await? else {
            return Ok(None);
        };
        exchange.is_passed_on = true;
        let backlog = exchange.client.backlog.clone();
        let mut duplex = Duplex::new(socket, backlog, CancellationToken::new());
        if framing::is_websocket(session) {
            duplex = duplex.for_websocket();
        }
        let mut peer = unpooled_peer(Opened(Mutex::new(Some(duplex))));
        let version = if arrival.is_http2 { 2 } else { 1 };
        peer.options.set_http_version(version, version);
        Ok(Some(peer))
    }

    /// What the other node is told of a request. `None` if it is for this node.
    pub fn arrival(&self, request: &RequestHeader, exchange: &Exchange) -> Option<Arrival> {
        if !self.is_elsewhere(exchange) {
            return None;
        }
        let (target, permit) = (exchange.target.as_ref()?, exchange.permit.as_ref()?);
        let peer = exchange.client.peer;
        Some(Arrival {
            peer: Peer {
                hops: peer.hops.saturating_add(1),
                ..peer
            },
            is_http2: framing::is_grpc(request),
            may_wake: self.waker.may_wake(target, permit, request),
        })
    }

    /// `None` if the sandbox turns out to be on this node.
    pub async fn open_tunnel(
        &self,
        arrival: Arrival,
        exchange: &mut Exchange,
    ) -> Result<Option<Box<dyn Socket>>> {
        let (Some(cluster), Some(target)) = (&self.cluster, &exchange.target) else {
            return Ok(None);
        };
        exchange.client.mark_handling();
        exchange.dialer = None;
        let reached = if arrival.peer.hops <= MAX_HOPS {
            let reaching = cluster.clone().reach(&target.id, arrival);
            reaching.await.map_err(Refusal::from)
        } else {
            Err(Refusal::Busy)
        };
        reached.or_else(|refusal| {
            exchange.refusal = Some(refusal);
            Error::e_explain(ErrorType::ConnectError, "no node")
        })
    }

    /// Takes back a refusal that came of the sandbox leaving this node while the request waited.
    pub(super) fn has_left(&self, exchange: &mut Exchange) -> bool {
        let is_busy = |refusal: &mut Refusal| *refusal == Refusal::Busy;
        !exchange.is_passed_on
            && self.is_elsewhere(exchange)
            && exchange.refusal.take_if(is_busy).is_some()
    }

    pub fn is_elsewhere(&self, exchange: &Exchange) -> bool {
        let both = self.cluster.as_ref().zip(exchange.target.as_ref());
        both.is_some_and(|(cluster, target)| !cluster.serves(&target.id))
    }
}

#[async_trait]
impl L4Connect for Opened {
    async fn connect(&self, _: &SocketAddr) -> Result<Stream> {
        let duplex = self.0.lock().take().map(Stream::from);
        let problem = "the connection to the node is used up";
        duplex.or_err(ErrorType::ConnectError, problem)
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("another node")
    }
}

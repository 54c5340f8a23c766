//! Pingora's phases of a request, in the order in which it calls them.

use std::any::Any;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH};
use pingora_core::protocols::Digest;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorSource, ErrorType, OkOrErr, OrErr, Result, RetryType};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, Session};

use crate::admission::{Admission, Permit, admit};
use crate::connection::Client;
use crate::dial::{ApiDialer, GuestDialer, Transport, Turns};
use crate::metrics::Metrics;
use crate::refusal::Refusal;
use crate::route::{AGENT_PORT, Router, Target};
use crate::signed_files::{Search, SignedFile};
use crate::{FrontDoorConfig, Lease, Sandboxes, framing, headers};

/// A body up to this size fits in socket buffers, so writing it cannot hold up the response.
const LARGEST_POOLED_BODY: u64 = 32 * 1024;
const RUN_ENDED: ErrorType = ErrorType::Custom("the run ended");
const NOT_SENT: ErrorType = ErrorType::Custom("the run ended before the request was sent");

pub(crate) struct Hooks {
    router: Router,
    api: ApiDialer,
    sandboxes: Arc<dyn Sandboxes>,
    search: Search,
    turns: Arc<Turns>,
    metrics: Metrics,
}

/// One request and its response, or one WebSocket. Dropping it releases the lease.
#[derive(Default)]
pub(crate) struct Exchange {
    client: Option<Arc<Client>>,
    /// `None` for the API.
    target: Option<Target>,
    permit: Option<Permit>,
    lease: Option<Arc<dyn Lease>>,
    wake_refusal: Option<Refusal>,
    avoids_pool: bool,
    /// The response has no length, so a guest that stops looks like one that has finished.
    ends_at_close: bool,
}

impl Exchange {
    fn client(&self) -> Result<&Arc<Client>> {
        let client = self.client.as_ref();
        client.or_err(ErrorType::InternalError, "request without a connection")
    }

    fn run_has_ended(&self) -> bool {
        let lease = self.lease.as_ref();
        lease.is_some_and(|lease| lease.ended().is_cancelled())
    }

    fn transport(&self, session: &mut Session) -> Transport {
        let length = session.get_header(CONTENT_LENGTH);
        let length = length.and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        let is_short = length.is_some_and(|length| length <= LARGEST_POOLED_BODY);
        if framing::is_websocket(session) {
            Transport::WebSocket
        } else if !self.avoids_pool && (is_short || session.is_body_empty()) {
            Transport::Pooled
        } else {
            Transport::Dedicated
        }
    }
}

impl Hooks {
    pub fn new(config: FrontDoorConfig, sandboxes: Arc<dyn Sandboxes>, metrics: Metrics) -> Self {
        Self {
            router: Router::new(&config.domain),
            api: ApiDialer(config.api),
            sandboxes,
            search: Search::default(),
            turns: Arc::default(),
            metrics,
        }
    }

    /// `None` for the API, which checks its own keys.
    fn screen(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Option<Admission>, Refusal> {
        framing::check(session)?;
        let request = session.req_header();
        exchange.target = self.router.target(&request.headers)?;
        if exchange.target.is_none()
            && let Some(client) = &exchange.client
            && let Some(signed) = SignedFile::of(request)?
        {
            let found = self.search.find(&*self.sandboxes, &signed, client.address);
            exchange.target = Some(found?);
        }
        let Some(target) = &exchange.target else {
            return Ok(None);
        };
        admit(&*self.sandboxes, target, request).map(Some)
    }

    async fn refuse(&self, session: &mut Session, exchange: &Exchange, why: Refusal) -> Result<()> {
        let target = exchange.target.as_ref();
        if let (Refusal::WakeFailed(cause), Some(target)) = (&why, target) {
            tracing::warn!(sandbox = target.id, "cannot wake for a request: {cause}");
        }
        self.metrics.count_refusal(target, &why);
        why.send(session, target).await
    }

    /// What to tell the client of a failure, if it is still there.
    fn explain(&self, error: &Error, exchange: &mut Exchange) -> Option<Refusal> {
        if let Some(refusal) = exchange.wake_refusal.take() {
            return Some(refusal);
        }
        if error.esource == ErrorSource::Downstream {
            use ErrorType::{ConnectionClosed, ReadError, WriteError};
            let has_left = matches!(error.etype, ConnectionClosed | ReadError | WriteError);
            let malformed = Refusal::Malformed("the headers or the body are not valid HTTP");
            return (!has_left).then_some(malformed);
        }
        let Some(target) = &exchange.target else {
            return Some(Refusal::BadAnswer);
        };
        Some(match error.etype {
            _ if self.sandboxes.access(&target.id).is_none() => Refusal::NotFound,
            _ if exchange.run_has_ended() => Refusal::Interrupted,
            ErrorType::ConnectRefused => Refusal::PortClosed(target.port),
            ErrorType::ConnectNoRoute => Refusal::Unreachable(target.port),
            _ => Refusal::BadAnswer,
        })
    }
}

#[async_trait]
impl ProxyHttp for Hooks {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        Exchange::default()
    }

    /// Runs for first requests too: `connection` gives every session its client this way.
    fn on_connection_reuse(
        &self,
        _: &mut Session,
        exchange: &mut Exchange,
        client: Box<dyn Any + Send + Sync>,
    ) {
        exchange.client = client.downcast().ok().map(|client| *client);
    }

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        exchange.client()?.mark_handling();
        match self.screen(session, exchange) {
            Ok(None) => return Ok(false),
            Ok(Some(Admission::Forward(permit))) => {
                exchange.permit = Some(permit);
                // A WebSocket or a stream of input may be silent for as long as it likes.
                session.set_read_timeout(None);
                return Ok(false);
            }
            Ok(Some(Admission::Healthy)) => {
                let mut head = ResponseHeader::build(StatusCode::NO_CONTENT, None)?;
                head.insert_header(CACHE_CONTROL, "no-store")?;
                let target = exchange.target.as_ref();
                self.metrics.count_response(target, head.status);
                session.write_response_header(Box::new(head), true).await?;
            }
            Err(refusal) => self.refuse(session, exchange, refusal).await?,
        }
        Ok(true)
    }

    /// Runs again for each retry.
    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        let (Some(target), Some(_)) = (&exchange.target, &exchange.permit) else {
            return Ok(Box::new(self.api.peer()));
        };
        let client = exchange.client()?.clone();
        client.mark_handling();
        // A freeze may be waiting for the old lease, and the new one for the freeze.
        exchange.lease = None;
        let lease: Arc<dyn Lease> = match self.sandboxes.lease(&target.id).await {
            Ok(lease) => lease.into(),
            Err(error) => {
                exchange.wake_refusal = Some(error.into());
                return Error::e_explain(ErrorType::ConnectError, "no lease");
            }
        };
        exchange.lease = Some(lease.clone());
        let dialer = GuestDialer {
            lease,
            port: target.port,
            transport: exchange.transport(session),
            client,
            turns: self.turns.clone(),
        };
        Ok(Box::new(dialer.into_peer()))
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        exchange: &mut Exchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        error.set_retry(exchange.run_has_ended());
        error
    }

    /// The last moment at which the request is certain not to have been sent.
    async fn connected_to_upstream(
        &self,
        session: &mut Session,
        _reused: bool,
        _: &HttpPeer,
        descriptor: RawFd,
        _: Option<&Digest>,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let Some(lease) = &exchange.lease else {
            return Ok(());
        };
        if exchange.run_has_ended() {
            return Err(Error::new_up(NOT_SENT));
        }
        if exchange.transport(session) == Transport::Pooled {
            // SAFETY: a pooled connection is a real socket, and pingora holds it over this call.
            let socket = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
            let socket = socket.or_err(ErrorType::SocketError, "watching the guest's socket")?;
            let client = exchange.client()?;
            client.mark_relaying(socket.into(), lease.ended());
        }
        Ok(())
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if let (Some(target), Some(permit)) = (&exchange.target, &exchange.permit) {
            headers::hide_from_guest(request, target, permit);
        }
        headers::describe_client(request, exchange.client()?.address)
    }

    async fn upstream_response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if response.status == 101 && !framing::is_websocket(session) {
            return Err(Error::new_up(ErrorType::InvalidHTTPHeader));
        }
        let has = |name| response.headers.contains_key(name);
        exchange.ends_at_close = !has("content-length") && !has("transfer-encoding");
        Ok(())
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let target = exchange.target.as_ref();
        if !response.status.is_informational() || response.status == 101 {
            self.metrics.count_response(target, response.status);
        }
        headers::adapt_to_client(response, session.req_header().version);
        if target.is_some_and(|target| target.on_api_host || target.port == AGENT_PORT) {
            headers::confine(response)?;
        }
        Ok(())
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        _: &mut Option<Bytes>,
        is_last: bool,
        exchange: &mut Exchange,
    ) -> Result<Option<Duration>> {
        if is_last && exchange.ends_at_close && exchange.run_has_ended() {
            return Err(Error::new_up(RUN_ENDED));
        }
        Ok(None)
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        exchange: &mut Exchange,
        reused: bool,
    ) -> Box<Error> {
        let is_untouched = session.body_bytes_read() == 0 && session.response_written().is_none();
        let was_stale = reused && is_untouched && error.esource == ErrorSource::Upstream;
        let never_left =
            error.etype == NOT_SENT || (was_stale && error.etype == ErrorType::WriteError);
        // The guest closed a kept connection without answering. It may have seen the request.
        let may_repeat = was_stale
            && error.retry == RetryType::ReusedOnly
            && session.req_header().method.is_safe()
            && !exchange.run_has_ended();
        exchange.avoids_pool |= was_stale;
        error.set_retry(never_left || may_repeat);
        error
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        error: &Error,
        exchange: &mut Exchange,
    ) -> FailToProxy {
        tracing::debug!("a request failed: {}", error.etype.as_str());
        // Once a response has begun, only a broken connection tells the client that it is cut.
        let written = session.response_written().map(|head| head.status);
        let has_begun = written.is_some_and(|status| !status.is_informational() || status == 101);
        let refusal = self.explain(error, exchange).filter(|_| !has_begun);
        let error_code = refusal.as_ref().map_or(0, |why| why.status().as_u16());
        if let Some(refusal) = refusal {
            session.set_keepalive(None);
            let _ = self.refuse(session, exchange, refusal).await;
        }
        FailToProxy {
            error_code,
            can_reuse_downstream: false,
        }
    }
}

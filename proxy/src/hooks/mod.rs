//! Pingora's phases of a request, in the order in which it calls them.

mod hop;
mod readdress;

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, CACHE_CONTROL};
use pingora_core::protocols::Digest;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorSource, ErrorType, OkOrErr, OrErr, Result, RetryType};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, Session};

use crate::admission::{Admission, Proof, starts_command};
use crate::browser::{cookies, detour, isolation, service_worker};
use crate::client::Ending;
use crate::dial::{ApiDialer, GuestDialer, HandshakeLocks, Transport, unpooled_peer};
use crate::exchange::{CURRENT, Exchange};
use crate::host_check::{self, HostChecks, OriginForm};
use crate::metrics::Metrics;
use crate::refusal::Refusal;
use crate::retry::{NOT_SENT, RUN_ENDED, Stale, WRONG_HOST, may_retry};
use crate::route::AGENT_PORT;
use crate::screen::Screen;
use crate::waking::Waker;
use crate::{Cluster, FrontDoorConfig, Sandboxes, Settings, framing, headers};

/// How often a sandbox may leave this node under one request.
const MAX_MOVES: u8 = 2;

#[derive(Clone)]
pub(crate) struct Hooks {
    pub screen: Arc<Screen>,
    api: ApiDialer,
    pub sandboxes: Arc<dyn Sandboxes>,
    cluster: Option<Arc<dyn Cluster>>,
    waker: Arc<Waker>,
    handshakes: Arc<HandshakeLocks>,
    host_checks: Arc<HostChecks>,
    pub stall: Duration,
    metrics: Metrics,
}

impl Hooks {
    pub fn new(
        config: FrontDoorConfig,
        settings: Arc<Settings>,
        sandboxes: Arc<dyn Sandboxes>,
        cluster: Option<Arc<dyn Cluster>>,
        metrics: Metrics,
    ) -> Self {
        Self {
            api: ApiDialer::new(config.api),
            waker: Waker::new(sandboxes.clone(), settings.waking.clone()).into(),
            handshakes: Arc::default(),
            host_checks: Arc::default(),
            stall: settings.limits.stall,
            screen: Screen::new(&config.domain, settings, sandboxes.clone()).into(),
            sandboxes,
            cluster,
            metrics,
        }
    }

    /// `None` for the API.
    pub async fn lease<'a>(
        &self,
        request: &RequestHeader,
        exchange: &'a mut Exchange,
    ) -> Result<Option<&'a GuestDialer>> {
        let (Some(target), Some(permit)) = (&exchange.target, &exchange.permit) else {
            return Ok(None);
        };
        exchange.client.mark_handling();
        // A freeze may be waiting for the old lease, and the new one for the freeze.
        exchange.dialer = None;
        let lease = match self.waker.lease(target, permit, request).await {
            Ok(lease) => lease.into(),
            Err(refusal) => {
                exchange.refusal = Some(refusal);
                return Error::e_explain(ErrorType::ConnectError, "no lease");
            }
        };
        let dialer = exchange.dialer(lease, target.port, self.handshakes.clone());
        Ok(Some(exchange.dialer.insert(dialer)))
    }

    async fn refuse(&self, session: &mut Session, exchange: &Exchange, why: Refusal) -> Result<()> {
        let target = exchange.target.as_ref();
        match (&why, target) {
            (Refusal::WakeFailed(cause), Some(target)) => {
                tracing::warn!(sandbox = target.id, "cannot wake for a request: {cause}");
            }
            (Refusal::Malformed(_) | Refusal::HeadTooLarge, _) => session.set_keepalive(None),
            _ => {}
        }
        self.metrics.count_refusal(target, &why);
        let (request, site) = (session.req_header(), self.screen.site(exchange));
        let reply = isolation::show_to_own_pages(why.reply(request, site), request, site);
        reply.send(session).await
    }

    /// What to tell the client of a failure, if it is still there.
    async fn explain(&self, error: &Error, exchange: &mut Exchange) -> Option<Refusal> {
        if let Some(refusal) = exchange.refusal.take() {
            return Some(refusal);
        }
        if error.esource == ErrorSource::Downstream {
            use ErrorType::{ConnectionClosed, H2Error, ReadError, WriteError, WriteTimedout};
            let has_left = matches!(
                error.etype,
                ConnectionClosed | H2Error | ReadError | WriteError | WriteTimedout
            );
            let malformed = Refusal::Malformed("the headers or the body are not valid HTTP");
            return (!has_left).then_some(malformed);
        }
        let Some(target) = &exchange.target else {
            return Some(Refusal::BadAnswer);
        };
        Some(match error.etype {
            _ if self.sandboxes.access(&target.id).is_none() => Refusal::NotFound,
            _ if exchange.run_has_ended() || exchange.is_passed_on => Refusal::Interrupted,
            ErrorType::ConnectRefused => {
                Refusal::PortClosed(target.port, exchange.open_ports().await)
            }
            ErrorType::ConnectNoRoute => Refusal::Unreachable(target.port),
            _ => Refusal::BadAnswer,
        })
    }

    fn note_command(&self, request: &RequestHeader, exchange: &Exchange) {
        if let (Some(target), Some(permit)) = (&exchange.target, &exchange.permit)
            && let Proof::Token(token) = permit.proof()
            && starts_command(target.port, request.uri.path())
        {
            self.sandboxes.note_command(&target.id, token);
        }
    }

    /// Makes the client's request the one that the guest or the API gets.
    pub fn prepare_request(
        &self,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if let (Some(target), Some(permit)) = (&exchange.target, &exchange.permit) {
            headers::hide_from_guest(request, target, permit);
            cookies::hide_from_guest(request)?;
            if let Proof::Cookie(pass) = permit.proof()
                && pass.has_ticket
            {
                detour::remove_ticket(request)?;
            }
        }
        let visitor = exchange.visitor.as_ref();
        let visitor = visitor.or_err(ErrorType::InternalError, "a request was not screened")?;
        headers::describe_client(request, visitor)?;
        self.readdress(request, exchange)
    }

    /// Makes their response the one that the client gets.
    pub fn prepare_response(
        &self,
        response: &mut ResponseHeader,
        request: &RequestHeader,
        exchange: &Exchange,
    ) -> Result<()> {
        if !response.status.is_informational() || response.status == 101 {
            self.metrics
                .count_response(exchange.target.as_ref(), response.status);
        }
        headers::adapt_to_client(response, request.version);
        let (Some(site), Some(permit)) = (self.screen.site(exchange), &exchange.permit) else {
            return Ok(());
        };
        if site.target.on_api_host || site.target.port == AGENT_PORT {
            headers::confine(response)?;
        }
        cookies::keep_on_host(response)?;
        if let Some(host) = &exchange.given_host {
            host_check::restore_location(response, host, site)?;
        }
        let form =
            (exchange.given_host.as_ref()).map_or(exchange.given_origin, |_| OriginForm::Localhost);
        if form != OriginForm::Public {
            host_check::restore_allowed_origin(response, request, form, site)?;
        }
        match permit.proof() {
            Proof::PublicPort => Ok(()),
            // A cache in front of the gateway does not know that the header was a credential.
            Proof::Token(_) if exchange.ingress().is_some() && !site.target.on_api_host => {
                response.append_header(CACHE_CONTROL, "private").map(drop)
            }
            Proof::Token(_) => Ok(()),
            Proof::Signature(_) => response.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
            Proof::Cookie(pass) => isolation::protect(response, site, pass),
        }
    }
}

#[async_trait]
impl ProxyHttp for Hooks {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        CURRENT.with(|(client, begun)| {
            let begun = begun.take();
            begun.unwrap_or_else(|| Exchange::new(client.clone()))
        })
    }

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        exchange.client.mark_handling();
        session.set_write_timeout(Some(self.stall));
        session.set_total_drain_timeout(Some(self.stall));
        if let Some(failure) = exchange.failure.take().filter(|_| !self.has_left(exchange)) {
            return Err(failure);
        }
        // A body that the direct path has read rules out a retry, which a kept connection may need.
        exchange.avoids_pool |= session.body_bytes_read() > 0;
        let verdict = self.screen_with_catch_up(session, exchange).await;
        match verdict {
            Ok(None) => {}
            Ok(Some(Admission::Forward(permit))) => exchange.permit = Some(permit),
            Ok(Some(Admission::Answer(reply))) => {
                self.metrics
                    .count_response(exchange.target.as_ref(), reply.status);
                return reply.send(session).await.map(|()| true);
            }
            Err(refusal) => return self.refuse(session, exchange, refusal).await.map(|()| true),
        }
        exchange.set_timeouts(session, &self.sandboxes);
        Ok(false)
    }

    /// Runs again for each retry.
    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        let mut moves = 0..MAX_MOVES;
        loop {
            if let Some(peer) = self.hop(session, exchange).await? {
                return Ok(Box::new(peer));
            }
            match self.lease(session.req_header(), exchange).await.map(drop) {
                Ok(()) => break,
                Err(_) if moves.next().is_some() && self.has_left(exchange) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Box::new(match exchange.fit_dialer(session) {
            Some(dialer) => dialer.into_peer(),
            None => unpooled_peer(self.api.clone()),
        }))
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
        _: &mut Session,
        _reused: bool,
        _: &HttpPeer,
        descriptor: RawFd,
        _: Option<&Digest>,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let Some(dialer) = &exchange.dialer else {
            return Ok(());
        };
        if exchange.run_has_ended() {
            return Err(Error::new_up(NOT_SENT));
        }
        if dialer.speaks_http2 {
            // Another task owns the socket, and may have closed it.
            let ended = dialer.lease.ended();
            exchange.client.mark_relaying(Ending::Dropped, ended);
        } else if dialer.transport == Transport::Pooled {
            // SAFETY: a pooled connection is a real socket, and pingora holds it over this call.
            let socket = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
            let socket = socket.or_err(ErrorType::SocketError, "watching the guest's socket")?;
            let ending = Ending::Shutdown(Arc::new(socket.into()));
            exchange.client.mark_relaying(ending, dialer.lease.ended());
        }
        Ok(())
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if exchange.is_passed_on {
            Ok(())
        } else {
            self.note_command(request, exchange);
            service_worker::ask_for_plain_text(request);
            self.prepare_request(request, exchange)
        }
    }

    async fn request_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        is_last: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if session.is_http2() {
            exchange.client.backlog.room_or_output().await;
        }
        exchange.client.mark_body_sent(is_last);
        Ok(())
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
        let can_repeat = session.req_header().method.is_safe() && session.is_body_empty();
        let request = session.req_header();
        if host_check::may_be_refusal(request, response) {
            self.repeat_if_misaddressed(request, response, can_repeat, exchange)
                .await?;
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
        exchange.client.backlog.mark_output_passed();
        if exchange.is_passed_on {
            headers::adapt_to_client(response, session.req_header().version);
            return Ok(());
        }
        // The API opens a WebSocket only for a key that it has checked.
        if response.status == 101 && exchange.permit.is_none() {
            session.set_write_timeout(None);
        }
        if exchange.ingress().is_some() {
            exchange.appendix = service_worker::make_room(response, session.req_header())?;
        }
        self.prepare_response(response, session.req_header(), exchange)
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        body: &mut Option<Bytes>,
        is_last: bool,
        exchange: &mut Exchange,
    ) -> Result<Option<Duration>> {
        exchange.client.backlog.mark_output_passed();
        if is_last && exchange.ends_at_close && exchange.run_has_ended() {
            return Err(Error::new_up(RUN_ENDED));
        }
        if let Some(appendix) = exchange.appendix.take_if(|_| is_last) {
            let last = body.take().unwrap_or_default();
            *body = Some([&last, appendix.as_bytes()].concat().into());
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
        let is_upstream = error.esource == ErrorSource::Upstream && error.etype != WRONG_HOST;
        let was_stale = reused && is_untouched && is_upstream;
        exchange.avoids_pool |= was_stale;
        let stale = match error.etype {
            _ if !was_stale => None,
            ErrorType::WriteError => Some(Stale::Unwritten),
            _ => (error.retry == RetryType::ReusedOnly).then_some(Stale::Unanswered),
        };
        let method = &session.req_header().method;
        let retries = may_retry(&error.etype, stale, method, exchange.run_has_ended());
        error.set_retry(retries);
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
        let refusal = if has_begun {
            None
        } else {
            self.explain(error, exchange).await
        };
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

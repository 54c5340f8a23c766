//! One request and its response: judged, sent on with its credential, and logged.
//!
//! Rare steps are boxed, here and below. Every request would otherwise copy their large futures.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, UPGRADE};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, StatusCode, request};
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use postern_netpolicy::{Host, Layer, Permit, Target};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::answers::{self, Answer};
use super::body::{self, Outgoing, Pumped, Side};
use super::calls::Reading;
use super::git::commands::Commands;
use super::mcp::Listing;
use super::pool::{Upstream, UpstreamRequest};
use super::session::Session;
use super::source::Source;
use super::{Version, head};
use crate::UpstreamProxy;
use crate::credentials::{Injection, RequestFilter};
use crate::dial::Failure;
use crate::gate::{Claim, Direction, Pass, Refusal, Visibility};
use crate::journal::Entry;
use crate::mask::{self, Mask};
use crate::relay::copy_both_ways;
use crate::sandbox::Reserved;

/// How long a body is still read after its request was answered.
pub(super) const UPLOAD_GRACE: Duration = Duration::from_secs(5);

pub(super) struct Exchange<'a> {
    pub session: &'a Session,
    pub entry: &'a Entry,
    pub head: request::Parts,
    pub host: Host,
    authority: Authority,
    pub claim: Claim,
    pub injection: Option<Injection>,
    pub push: Option<Commands>,
    pub calls: Option<Reading>,
    /// Pays for `push` and its report.
    pub reserved: Option<Reserved>,
    is_unsent: bool,
    /// Each of these is taken when it is put to use.
    pub body: Option<Source>,
    pub reply: Option<oneshot::Sender<Answer>>,
    guest_upgrade: Option<OnUpgrade>,
}

pub(super) async fn run(
    session: Arc<Session>,
    request: Request<Incoming>,
    is_ambiguous: bool,
    reply: oneshot::Sender<Answer>,
) {
    let (mut head, body) = request.into_parts();
    let (addressee, mut verdict) = match head::addressee(&head) {
        Ok(addressee) => (addressee, head::check_form(&head)),
        Err(refusal) => (None, Err(refusal)),
    };
    if is_ambiguous {
        verdict = Err(Refusal::malformed(
            "the request has both Content-Length and Transfer-Encoding",
        ));
    }
    let addressee = addressee.unwrap_or_else(|| session.default_addressee());
    verdict = verdict.and_then(|()| session.check_addressee(&addressee));
    // An address in Host says nothing about where the connection goes.
    let host = match addressee.host {
        Host::Address(_) => Host::Address(session.dialled.ip()),
        name => name,
    };
    let target = Target::Request {
        tls: session.tls_host.is_some(),
        host: host.clone(),
        address: None,
        port: session.dialled.port(),
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        operation: None,
    };
    let claim = (session.sandbox).claim_at(target, session.destination, Visibility::Inspected);
    let entry = Entry::new(&session.sandbox, Layer::Http, &claim);
    entry.traced(&head.headers);
    let mut exchange = Exchange {
        session: &session,
        entry: &entry,
        guest_upgrade: head.extensions.remove(),
        head,
        host,
        authority: addressee.authority,
        claim,
        injection: None,
        reserved: None,
        is_unsent: false,
        push: None,
        calls: None,
        body: Some(Source::new(body)),
        reply: Some(reply),
    };
    let result = match verdict {
        Ok(()) => exchange.perform().await,
        Err(refusal) => Err(refusal.into()),
    };
    if let Err(failure) = result {
        Box::pin(exchange.explain(&failure)).await;
    }
}

impl Exchange<'_> {
    async fn perform(&mut self) -> Result<(), Failure> {
        let session = self.session;
        let mut reply = self.reply.take();
        let settled = unless_abandoned(&mut reply, self.judge_and_prepare()).await;
        self.reply = reply;
        let Some(admission) = settled? else {
            self.discard_body(UPLOAD_GRACE).await;
            if let Some(reply) = self.reply.take() {
                let _ = reply.send(answers::git_report(Vec::new()));
            }
            return Ok(());
        };
        let host = self.host.clone();
        let claim = self.claim.clone();
        let need = UpstreamRequest {
            host: &host,
            claim: &claim,
            route: &admission.route,
            upgrades: head::upgrade(&self.head, admission.permit.needs_inspection()).is_some(),
        };
        let (lock, (pass, upstream)) = unless_abandoned(&mut self.reply, async {
            let lock = session.pool.lock().await;
            Ok((lock, session.pool.get(session, &need).await?))
        })
        .await?;
        // HTTP/1 requests take turns anyway, and this way the next one finds the upstream free.
        let _lock = (session.version == Version::Http1).then_some(lock);

        // An origin may close an idle upstream just as it is reused.
        let can_repeat =
            upstream.is_reused && self.head.method.is_safe() && self.length() == Some(0);
        match self.send_over(pass, upstream).await {
            Err(Failure::Broken(_)) if (can_repeat || self.is_unsent) && self.is_awaited() => {
                let opening = Box::pin(session.pool.open(session, &need));
                let (pass, upstream) = unless_abandoned(&mut self.reply, opening).await?;
                self.send_over(pass, upstream).await
            }
            result => result,
        }
    }

    async fn send_over(&mut self, pass: Pass, mut upstream: Upstream) -> Result<(), Failure> {
        let (session, entry) = (self.session, self.entry);
        let exclusive = (upstream.version() == Version::Http1).then(|| upstream.socket.clone());
        let result = {
            let round_trip = pin!(self.round_trip(&pass, &mut upstream));
            entry.follow(&pass, round_trip).await
        };
        self.is_unsent = upstream.is_unsent;
        if let Ok(Pumped::Whole) = result {
            session.pool.give_back(upstream);
            return Ok(());
        }
        // An HTTP/2 stream resets itself when dropped. HTTP/1 has only its connection, which
        // hyper closes by itself, after what it has buffered, when it is the origin that failed.
        let is_refused = matches!(result, Err(Failure::Refused(_)));
        if is_refused && self.reply.is_none() && session.version == Version::Http1 {
            session.guest.reset().await;
        }
        if let Some(socket) = exclusive {
            socket.reset().await;
        }
        result.map(drop)
    }

    /// Returns whether both bodies went through whole, which leaves the upstream fit for reuse.
    async fn round_trip(
        &mut self,
        pass: &Pass,
        upstream: &mut Upstream,
    ) -> Result<Pumped, Failure> {
        let entry = self.entry;
        let permit = &pass.admission().permit;
        let upgrade = head::upgrade(&self.head, permit.needs_inspection());
        // The policy may have changed while the upstream was opened.
        self.apply_permit(permit).await?;
        let (head, filter) = self.outgoing_head(permit, upstream, upgrade.clone())?;
        let size = head::size(&self.head);
        pass.carry(Direction::Up, size).await?;
        entry.count(Direction::Up, size);

        self.log_other_operations();

        let side = Side::Request(filter.into());
        let (outgoing, mut pump) = match self.body.take().map(|body| body::pipe(body, side)) {
            Some((outgoing, pump)) => (outgoing, Some(pump)),
            None => (Outgoing::empty(), None),
        };
        let result = {
            let mut uploading = pin!(async {
                match &mut pump {
                    Some(pump) => pump.run(pass, entry).await,
                    None => Ok(Pumped::Whole),
                }
            });
            let mut responding = pin!(async {
                let sending =
                    async { Ok(upstream.send(Request::from_parts(head, outgoing)).await?) };
                let response = unless_abandoned(&mut self.reply, sending).await?;
                if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                    return Box::pin(self.tunnel(pass, upstream, upgrade, response)).await;
                }
                self.respond(pass, upstream, response).await
            });
            tokio::select! {
                biased;
                uploaded = &mut uploading => match uploaded {
                    Ok(Pumped::Whole) => responding.await,
                    Ok(Pumped::Abandoned) => responding.await.map(|_| Pumped::Abandoned),
                    Err(failure) => Err(failure),
                },
                responded = &mut responding => match responded {
                    Ok(Pumped::Whole) => tokio::select! {
                        uploaded = uploading => Ok(uploaded.unwrap_or(Pumped::Abandoned)),
                        () = sleep(UPLOAD_GRACE) => Ok(Pumped::Abandoned),
                    },
                    other => other,
                },
            }
        };
        self.body = pump.map(body::Pump::into_source);
        result
    }

    fn outgoing_head(
        &self,
        permit: &Permit,
        upstream: &Upstream,
        upgrade: Option<HeaderValue>,
    ) -> Result<(request::Parts, RequestFilter), Refusal> {
        let scheme = match self.session.tls_host {
            Some(_) => Scheme::HTTPS,
            None => Scheme::HTTP,
        };
        let mut head = self.head.clone();
        let version = upstream.version();
        head::for_origin(&mut head, &self.authority, scheme, version, self.length())
            .map_err(|_| Refusal::malformed("the request's URL is not valid"))?;
        if let Some(protocol) = upgrade {
            head::ask_for_upgrade(&mut head.headers, protocol);
        }
        // Last, so that no Connection header of the guest's can have them removed.
        if self.needles(upstream).is_some() {
            mask::narrow_request(&mut head.headers);
        }
        if self.may_list_tools() {
            head.headers
                .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if let Some(proxy) = self.proxy_of(upstream) {
            proxy
                .address(&mut head, &self.host, self.claim.port())
                .map_err(Refusal::new)?;
        }
        let Some(injection) = &self.injection else {
            return Ok((head, RequestFilter::default()));
        };
        let applied = injection.apply(&mut head, self.authority.as_str());
        let (filter, removed) = applied.map_err(|reason| Refusal::under(permit, reason))?;
        self.entry.injected(permit);
        self.entry.removed_keys(&removed);
        Ok((head, filter))
    }

    /// The upstream proxy, if it is what reads this upstream's requests.
    fn proxy_of(&self, upstream: &Upstream) -> Option<&UpstreamProxy> {
        let proxy = self.session.sandbox.broker.upstream_proxy.as_ref();
        proxy.filter(|_| upstream.is_forwarded)
    }

    fn needles(&self, upstream: &Upstream) -> Option<Arc<mask::Needles>> {
        match self.proxy_of(upstream) {
            Some(proxy) => proxy.needles(),
            None => self.injection.as_ref()?.needles.clone(),
        }
    }

    async fn respond(
        &mut self,
        pass: &Pass,
        upstream: &Upstream,
        response: Response<Incoming>,
    ) -> Result<Pumped, Failure> {
        if upstream.is_forwarded && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err(io::Error::other("upstream proxy: the request was answered 407").into());
        }
        let (mut head, body) = response.into_parts();
        let (mut body, mut mask) = (Source::new(body), None);
        if self.may_list_tools() {
            body = Listing::filter(&self.session.sandbox, &self.claim, &mut head.headers, body)?;
        }
        if let Some(injection) = &self.injection {
            injection.answered(head.status);
        }
        if let Some(needles) = self.needles(upstream) {
            let budget = &self.session.sandbox.memory_budget;
            let planning = async { Ok(Mask::new(needles, &mut head, &mut body, budget).await?) };
            mask = Some(Box::new(unless_abandoned(&mut self.reply, planning).await?));
        }
        head::strip_hop_by_hop(&mut head.headers);
        let (outgoing, mut pump) = body::pipe(body, Side::Response(mask));
        self.answer(Response::from_parts(head, outgoing));
        let pumped = pump.run(pass, self.entry).await?;
        self.entry.ended(match pumped {
            Pumped::Whole => "completed",
            Pumped::Abandoned => "abandoned by the client",
        });
        Ok(pumped)
    }

    /// Starts only once the origin has agreed to the very protocol that was asked for.
    async fn tunnel(
        &mut self,
        pass: &Pass,
        upstream: &Upstream,
        asked: Option<HeaderValue>,
        mut response: Response<Incoming>,
    ) -> Result<Pumped, Failure> {
        let agreed = (asked.zip(response.headers().get(UPGRADE)))
            .is_some_and(|(asked, given)| asked.as_bytes().eq_ignore_ascii_case(given.as_bytes()));
        let Some(guest) = self.guest_upgrade.take().filter(|_| agreed) else {
            let problem = "the origin switched to a protocol that was not asked for";
            return Err(io::Error::other(problem).into());
        };
        let origin = hyper::upgrade::on(&mut response).await?;
        let (mut head, _) = response.into_parts();
        if let Some(needles) = self.needles(upstream) {
            mask::blank_head(&needles, &mut head);
        }
        let protocol = head.headers.get(UPGRADE).cloned();
        head::strip_hop_by_hop(&mut head.headers);
        if let Some(protocol) = protocol {
            head::ask_for_upgrade(&mut head.headers, protocol);
        }
        self.answer(Response::from_parts(head, Outgoing::empty()));
        let (mut guest, mut origin) = (TokioIo::new(guest.await?), TokioIo::new(origin));
        // Declared after the streams, so that it acts before they are closed.
        let reset = [&self.session.guest, &upstream.socket].map(|socket| socket.abort_on_drop());
        tokio::select! {
            copied = copy_both_ways(&mut guest, &mut origin, pass, self.entry, |_| Ok(())) => copied?,
            () = self.session.guest.aborted() => return Err(io::Error::other("reset").into()),
        }
        for guard in reset {
            guard.disarm();
        }
        self.entry.ended("closed");
        Ok(Pumped::Abandoned)
    }

    fn answer(&mut self, mut response: Response<Outgoing>) {
        self.entry.answered(response.status());
        self.entry
            .count(Direction::Down, head::fields_size(response.headers()));
        // The origin's HTTP/1.0 must not turn off chunking, which shows a cut-off body as such.
        *response.version_mut() = http::Version::HTTP_11;
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(response.map(Either::Left));
        }
    }

    pub fn length(&self) -> Option<u64> {
        self.body.as_ref().map_or(Some(0), Source::length)
    }

    fn is_awaited(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }
}

/// Runs `step` for as long as the guest still waits for an answer.
async fn unless_abandoned<T>(
    reply: &mut Option<oneshot::Sender<Answer>>,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let abandoned = async {
        if let Some(reply) = reply {
            reply.closed().await;
        }
    };
    tokio::select! {
        result = step => result,
        () = abandoned => Err(io::Error::other("abandoned by the client").into()),
    }
}

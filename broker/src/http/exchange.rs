//! One request and its response: judged, sent on with its credential, and logged.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{EXPECT, UPGRADE};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, StatusCode, request};
use http_body_util::{BodyExt, Either};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use postern_netpolicy::{Host, Layer, Permit, Target};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::answers::{self, Answer};
use super::body::{self, Outgoing, Pumped};
use super::links::{Link, Need};
use super::session::Session;
use super::{Version, head};
use crate::credentials::Injection;
use crate::dial::Failure;
use crate::gate::{Claim, Direction, Pass, Reason, Refusal, Visibility};
use crate::journal::Entry;
use crate::relay::copy_both_ways;

/// How long a body is still read after its request was answered.
const UPLOAD_GRACE: Duration = Duration::from_secs(5);

struct Exchange<'a> {
    session: &'a Session,
    entry: &'a Entry,
    head: request::Parts,
    host: Host,
    authority: Authority,
    claim: Claim,
    /// Each of these is taken when it is put to use.
    body: Option<Incoming>,
    reply: Option<oneshot::Sender<Answer>>,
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
    };
    let claim = (session.sandbox).claim(target, session.dialled, Visibility::Inspected);
    let entry = Entry::new(&session.sandbox, Layer::Http, &claim);
    let mut exchange = Exchange {
        session: &session,
        entry: &entry,
        guest_upgrade: head.extensions.remove(),
        head,
        host,
        authority: addressee.authority,
        claim,
        body: Some(body),
        reply: Some(reply),
    };
    let result = match verdict {
        Ok(()) => exchange.perform().await,
        Err(refusal) => Err(refusal.into()),
    };
    let Exchange {
        head, body, reply, ..
    } = exchange;
    let Err(failure) = result else { return };
    entry.failed(&failure);
    let Some(reply) = reply else { return };
    entry.answered(answers::status_of(&failure).0);
    // Logged before it is answered, so that a guest that asks why finds the record.
    let _ = reply.send(answers::explain(&failure, &entry.finish()));
    // Many clients read no answer until they have sent everything.
    if let Some(mut body) = body
        && !head.headers.contains_key(EXPECT)
        && session.version == Version::Http1
    {
        let discard = async { while let Some(Ok(_)) = body.frame().await {} };
        let _ = timeout(UPLOAD_GRACE, discard).await;
    }
}

impl Exchange<'_> {
    async fn perform(&mut self) -> Result<(), Failure> {
        let session = self.session;
        let admission = session.sandbox.gate.judge(&self.claim)?;
        self.entry.admitted(&admission);
        // Whatever can be refused is refused before anything is dialled.
        self.meet_terms(&admission.permit)?;
        let (host, claim) = (self.host.clone(), self.claim.clone());
        let need = Need {
            host: &host,
            claim: &claim,
            route: &admission.route,
            upgrades: head::upgrade(&self.head, admission.permit.needs_inspection()).is_some(),
        };
        let (turn, (pass, link)) = unless_abandoned(&mut self.reply, async {
            let turn = session.links.turn().await;
            Ok((turn, session.links.get(session, &need).await?))
        })
        .await?;
        // HTTP/1 requests take turns anyway, and this way the next one finds the link free.
        let _turn = (session.version == Version::Http1).then_some(turn);

        // An origin may close an idle link just as it is reused.
        let can_repeat = link.is_reused && self.head.method.is_safe() && self.length() == Some(0);
        match self.send_over(pass, link).await {
            Err(Failure::Broken(_)) if can_repeat && self.is_awaited() => {
                let opening = session.links.open(session, &need);
                let (pass, link) = unless_abandoned(&mut self.reply, opening).await?;
                self.send_over(pass, link).await
            }
            result => result,
        }
    }

    /// Checks what a permit demands beyond the policy's decision, and returns what it grants.
    fn meet_terms(&self, permit: &Permit) -> Result<Option<Injection>, Refusal> {
        if permit.restricts_requests() && head::has_override(&self.head.headers) {
            let problem = "headers that override the method or path are refused on this host";
            return Err(Refusal::under(permit, Reason::Malformed(problem)));
        }
        let sandbox = &self.session.sandbox;
        let size = (head::size(&self.head) as u64).saturating_add(self.length().unwrap_or(0));
        sandbox.gate.uploads.check(permit, size)?;
        if self.session.tls_host.is_none() {
            return Ok(None);
        }
        let secrets = &*sandbox.broker.secrets;
        Injection::prepare(permit, &self.host, &self.head.method, secrets)
    }

    async fn send_over(&mut self, pass: Pass, mut link: Link) -> Result<(), Failure> {
        let (session, entry) = (self.session, self.entry);
        let exclusive = (link.version() == Version::Http1).then(|| link.socket.clone());
        let result = entry.follow(&pass, self.converse(&pass, &mut link)).await;
        if let Ok(Pumped::Whole) = result {
            session.links.give_back(link);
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

    /// Returns whether both bodies went through whole, which leaves the link fit for reuse.
    async fn converse(&mut self, pass: &Pass, link: &mut Link) -> Result<Pumped, Failure> {
        let entry = self.entry;
        let permit = &pass.admission().permit;
        let upgrade = head::upgrade(&self.head, permit.needs_inspection());
        let head = self.outgoing_head(permit, link.version(), upgrade.clone())?;
        let size = head::size(&self.head);
        pass.carry(Direction::Up, size).await?;
        entry.count(Direction::Up, size);

        let (outgoing, mut pump) = match self.body.take().map(body::pipe) {
            Some((outgoing, pump)) => (outgoing, Some(pump)),
            None => (Outgoing::empty(), None),
        };
        let result = {
            let mut uploading = pin!(async {
                match &mut pump {
                    Some(pump) => pump.run(Direction::Up, pass, entry).await,
                    None => Ok(Pumped::Whole),
                }
            });
            let mut responding = pin!(async {
                let sending = async { Ok(link.send(Request::from_parts(head, outgoing)).await?) };
                let response = unless_abandoned(&mut self.reply, sending).await?;
                if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                    return self.tunnel(pass, link, upgrade, response).await;
                }
                self.respond(pass, response).await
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
        version: Version,
        upgrade: Option<HeaderValue>,
    ) -> Result<request::Parts, Refusal> {
        let injection = self.meet_terms(permit)?;
        let scheme = match self.session.tls_host {
            Some(_) => Scheme::HTTPS,
            None => Scheme::HTTP,
        };
        let mut head = self.head.clone();
        head::for_origin(&mut head, &self.authority, scheme, version, self.length())
            .map_err(|_| Refusal::malformed("the request's URL is not valid"))?;
        if let Some(protocol) = upgrade {
            head::ask_for_upgrade(&mut head.headers, protocol);
        }
        // Last, so that no Connection header of the guest's can have it removed.
        if let Some(injection) = injection {
            injection.apply(&mut head);
            self.entry.injected(permit);
        }
        Ok(head)
    }

    async fn respond(
        &mut self,
        pass: &Pass,
        response: Response<Incoming>,
    ) -> Result<Pumped, Failure> {
        let (mut head, body) = response.into_parts();
        head::strip_hop_by_hop(&mut head.headers);
        let (outgoing, mut pump) = body::pipe(body);
        self.answer(Response::from_parts(head, outgoing));
        let pumped = pump.run(Direction::Down, pass, self.entry).await?;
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
        link: &Link,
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
        self.answer(response.map(|_| Outgoing::empty()));
        let (mut guest, mut origin) = (TokioIo::new(guest.await?), TokioIo::new(origin));
        // Declared after the streams, so that it acts before they are closed.
        let reset = [&self.session.guest, &link.socket].map(|socket| socket.doom_on_drop());
        tokio::select! {
            copied = copy_both_ways(&mut guest, &mut origin, pass, self.entry, |_| Ok(())) => copied?,
            () = self.session.guest.doomed() => return Err(io::Error::other("reset").into()),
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

    fn length(&self) -> Option<u64> {
        self.body.as_ref().map_or(Some(0), body::length)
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

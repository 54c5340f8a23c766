//! One sandbox's DNS decisions: what goes upstream, what comes back, and what that opens.

use std::net::IpAddr;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::{RData, RecordType};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::answers::{dialable, without_bypasses};
use super::recent::{CachedReply, KEPT_FOR, ReplyCache};
use super::resolver::{Found, LOOKUP_TIMEOUT, ResolveError, timed_out};
use super::wire::{Answer, Question, Reason, Rejected, Transport};
use crate::network::{Admission, Firewall, GATEWAY_V4, INFO_HOST, Services};
use crate::{Denial, Hostname, Layer, Permit, Record, Rules, Target};

/// Each upstream query takes a socket on the host.
const MAX_UPSTREAM_QUERIES: usize = 32;
/// The upstream queries under way, and those that wait to start.
const MAX_PENDING_QUERIES: usize = 512;
const MAX_RECORDS: usize = 128;
const LOCAL_TTL: u32 = 3600;
const STAND_IN_TTL: u32 = 1;
const INVALID_NAME_RULE: &str = "built-in";

pub(crate) struct Filter {
    sandbox: String,
    firewall: Arc<Firewall>,
    services: Services,
    pending: Arc<Semaphore>,
    upstream: Semaphore,
    pub(super) recent: Mutex<ReplyCache>,
}

/// What the rules make of a question before anything has left the host.
pub(crate) enum Triage {
    Local(Answer),
    InvalidName,
    Denied(Hostname, Denial),
    /// Its traffic will wait for a person, so the name gets a stand-in and stays on the host.
    Asks(Hostname, Denial),
    Allowed(Hostname, Permit),
}

pub(super) enum Progress {
    /// With the reply, if there is to be one.
    Done(Option<Vec<u8>>),
    Forward(Box<Forward>),
}

pub(super) struct Forward {
    question: Question,
    name: Hostname,
    /// The query, if it came by UDP.
    datagram: Option<Vec<u8>>,
    _pending: tokio::sync::OwnedSemaphorePermit,
}

pub(crate) fn triage(question: &Question, rules: &Rules) -> Triage {
    // Many programs look up their own or a peer's address. Upstream, that would map the
    // operator's private network.
    if question.reverse_of().is_some_and(crate::is_internal) {
        return Triage::Local(Answer::empty(ResponseCode::NXDomain));
    }
    let Some(name) = question.hostname() else {
        return Triage::InvalidName;
    };
    if name.as_str() == INFO_HOST {
        let wanted = question.is_ordinary() && question.kind() == RecordType::A;
        let records = Vec::from_iter(wanted.then(|| RData::A(GATEWAY_V4.into())));
        return Triage::Local(Answer::with_records(records, LOCAL_TTL));
    }
    match rules.decide(&Target::Lookup(name.clone()), Utc::now()) {
        Err(denial) if denial.is_question() => Triage::Asks(name, denial),
        Err(denial) => Triage::Denied(name, denial),
        Ok(_) if !question.is_ordinary() => Triage::Local(Answer::empty(ResponseCode::NotImp)),
        Ok(permit) => Triage::Allowed(name, permit),
    }
}

pub(crate) fn blocked(code: ResponseCode, rule: &str) -> Answer {
    let text = format!("denied by Postern, rule: {rule}; see http://{INFO_HOST}/");
    Answer::empty(code).because(Reason::Blocked, text)
}

impl Filter {
    pub fn new(sandbox: &str, firewall: Arc<Firewall>, services: Services) -> Filter {
        Filter {
            sandbox: sandbox.to_owned(),
            firewall,
            services,
            pending: Arc::new(Semaphore::new(MAX_PENDING_QUERIES)),
            upstream: Semaphore::new(MAX_UPSTREAM_QUERIES),
            recent: Mutex::default(),
        }
    }

    pub(super) fn lookups_per_second(&self) -> u32 {
        self.firewall.rules().lookups_per_second()
    }

    /// The reply to a datagram that was just answered, under the rules that still hold. It is
    /// logged like any other.
    pub(super) fn repeat(&self, query: &[u8], time: DateTime<Utc>) -> Option<Vec<u8>> {
        let recent = self.recent.lock();
        let cached = recent.find(query, &self.firewall.rules(), time)?;
        if !self.firewall.renew(&cached.name, &cached.addresses) {
            return None;
        }
        self.services.log.record_at(&cached.record, time);
        Some([&query[..2], &cached.reply[2..]].concat())
    }

    /// Whether the reply cache has entries, or may get some from the lookups under way.
    pub(super) fn may_keep_replies(&self) -> bool {
        self.pending.available_permits() < MAX_PENDING_QUERIES || !self.recent.lock().is_empty()
    }

    /// Answers whatever needs no upstream, so that a denial never waits behind a slow lookup.
    pub(super) fn begin(&self, query: &[u8], transport: Transport) -> Progress {
        let question = match Question::parse(query, transport) {
            Ok(question) => question,
            Err(Rejected(reply)) => return Progress::Done(reply),
        };
        let answer = match triage(&question, &self.firewall.rules()) {
            Triage::Local(answer) => answer,
            Triage::InvalidName => self.refuse_invalid(&question),
            Triage::Denied(name, denial) => self.refuse(&question, &name, denial),
            Triage::Asks(name, denial) => return self.forward(question, name, Err(denial), None),
            Triage::Allowed(name, permit) => {
                let datagram = (transport == Transport::Udp).then(|| query.to_vec());
                return self.forward(question, name, Ok(permit), datagram);
            }
        };
        Progress::Done(question.reply(answer))
    }

    fn forward(
        &self,
        question: Question,
        name: Hostname,
        decision: Result<Permit, Denial>,
        datagram: Option<Vec<u8>>,
    ) -> Progress {
        let Ok(_pending) = self.pending.clone().try_acquire_owned() else {
            let outcome = "too many lookups at once";
            let record = self.record(&question, &name, decision, outcome);
            self.services.log.record(record);
            let answer = Answer::empty(ResponseCode::ServFail).because(Reason::Other, outcome);
            return Progress::Done(question.reply(answer));
        };
        Progress::Forward(Box::new(Forward {
            question,
            name,
            datagram,
            _pending,
        }))
    }

    pub(super) async fn finish(&self, forward: Box<Forward>) -> Option<Vec<u8>> {
        let Forward { question, name, .. } = &*forward;
        let found = timeout(LOOKUP_TIMEOUT, self.ask_upstream(name, question.kind())).await;
        let found = found.unwrap_or_else(|_| Err(timed_out()));
        self.release(&forward, found).await
    }

    async fn ask_upstream(&self, name: &Hostname, kind: RecordType) -> Result<Found, ResolveError> {
        let lookup = Target::Lookup(name.clone());
        let is_allowed = || self.firewall.rules().decide(&lookup, Utc::now()).is_ok();
        let permit = if is_allowed() {
            self.upstream.acquire().await.ok()
        } else {
            None
        };
        // The rules may have changed during the wait.
        if permit.is_none() || !is_allowed() {
            return Err(ResolveError::Failed("the policy changed meanwhile".into()));
        }
        match name.peer() {
            Some(peer) => self.find_peer(peer).await,
            None => self.services.resolver.query(name, kind).await,
        }
    }

    /// A peer has no address of its own, and gets a stand-in.
    async fn find_peer(&self, peer: &str) -> Result<Found, ResolveError> {
        let starting = || ResolveError::Failed("the gateway is starting".into());
        let peers = self.services.peers.get().ok_or_else(starting)?;
        let found = Found {
            records: Vec::new(),
            ttl: STAND_IN_TTL,
        };
        let exists = peers.exists(&self.sandbox, peer).await;
        exists.then_some(found).ok_or(ResolveError::NotFound)
    }

    /// Judges the name again, then each address, and opens the firewall before the guest knows.
    async fn release(
        &self,
        forward: &Forward,
        found: Result<Found, ResolveError>,
    ) -> Option<Vec<u8>> {
        let Forward { question, name, .. } = forward;
        let mut admission = self.firewall.admission().await;
        let rules = admission.rules();
        let now = Utc::now();
        let permit = match rules.decide(&Target::Lookup(name.clone()), now) {
            Ok(permit) => permit,
            Err(denial) if denial.is_question() => {
                return question.reply(self.stand_in(&mut admission, question, name, Err(denial)));
            }
            Err(denial) => return question.reply(self.refuse(question, name, denial)),
        };
        let Found { records, ttl } = match found {
            Ok(found) => found,
            Err(error) => return question.reply(self.fail(question, name, permit, error)),
        };

        if rules.needs_stand_in(name, now) {
            return question.reply(self.stand_in(&mut admission, question, name, Ok(permit)));
        }

        let mut withheld = None;
        let mut may_have = |address: IpAddr| {
            let destination = self.services.host.destination(address);
            let denial = rules.decide_answer(name, destination, now).err();
            denial
                .map(|denial| withheld = Some((address, denial)))
                .is_none()
        };
        let records: Vec<RData> = (records.into_iter().take(MAX_RECORDS))
            .filter(|record| record.ip_addr().is_none_or(&mut may_have))
            .filter_map(without_bypasses)
            .map(dialable)
            .collect();
        if let (true, Some((address, denial))) = (records.is_empty(), withheld) {
            // Not NXDOMAIN: the name may have addresses of the other family.
            let answer = blocked(ResponseCode::NoError, denial.rule());
            let mut record = self.record(question, name, Err(denial), "address withheld");
            record.address = Some(address);
            self.services.log.record(record);
            return question.reply(answer);
        }

        let addresses: Vec<IpAddr> = records.iter().filter_map(RData::ip_addr).collect();
        if let Err(error) = admission.admit(name, &addresses) {
            let error = ResolveError::Failed(format!("cannot open the firewall: {error}"));
            return question.reply(self.fail(question, name, permit, error));
        }
        let outcome = if records.is_empty() {
            "no records"
        } else {
            "answered"
        };
        let mut record = self.record(question, name, Ok(permit), outcome);
        record.address = addresses.first().copied();
        let time = record.time;
        let record = self.services.log.prepare(record);
        let reply = question.reply(Answer::with_records(records, ttl))?;
        let outlasts = u64::from(ttl) > KEPT_FOR.as_secs();
        if let Some(query) = forward.datagram.as_ref().filter(|_| outlasts) {
            let end = now + KEPT_FOR;
            let cached = CachedReply {
                reply: reply.clone(),
                valid: now..rules.next_expiry(now).map_or(end, |expiry| expiry.min(end)),
                rules,
                name: name.clone(),
                addresses,
                record: record.clone(),
            };
            self.recent.lock().keep(query, cached);
        }
        self.services.log.record_at(&record, time);
        Some(reply)
    }

    /// The relay finds the host once the guest connects there, after a yes if the rules ask.
    fn stand_in(
        &self,
        admission: &mut Admission<'_>,
        question: &Question,
        name: &Hostname,
        decision: Result<Permit, Denial>,
    ) -> Answer {
        let mut records = Vec::new();
        if question.is_ordinary() && question.kind() == RecordType::A {
            match admission.admit_stand_in(name) {
                Ok(address) => records.push(RData::A(address.into())),
                Err(_) => return Answer::empty(ResponseCode::ServFail),
            }
        }
        let record = self.record(question, name, decision, "not sent upstream");
        self.services.log.record(record);
        Answer::with_records(records, STAND_IN_TTL)
    }

    fn refuse(&self, question: &Question, name: &Hostname, denial: Denial) -> Answer {
        let answer = blocked(ResponseCode::NXDomain, denial.rule());
        let record = self.record(question, name, Err(denial), "refused");
        self.services.log.record(record);
        answer
    }

    fn refuse_invalid(&self, question: &Question) -> Answer {
        let name = question.spelling();
        let mut record = Record::denial(&self.sandbox, Layer::Dns, name, INVALID_NAME_RULE);
        record.outcome = Some("not a host name".into());
        self.services.log.record(record);
        blocked(ResponseCode::NXDomain, INVALID_NAME_RULE)
    }

    fn fail(
        &self,
        question: &Question,
        name: &Hostname,
        permit: Permit,
        error: ResolveError,
    ) -> Answer {
        let (outcome, answer) = match &error {
            ResolveError::NotFound => ("no such name", Answer::empty(ResponseCode::NXDomain)),
            ResolveError::Failed(cause) => {
                // The cause may name the operator's servers, so only the log gets it.
                let answer = Answer::empty(ResponseCode::ServFail)
                    .because(Reason::NetworkError, "the lookup failed");
                (cause.as_str(), answer)
            }
        };
        let record = self.record(question, name, Ok(permit), outcome);
        self.services.log.record(record);
        answer
    }

    fn record(
        &self,
        question: &Question,
        name: &Hostname,
        decision: Result<Permit, Denial>,
        outcome: &str,
    ) -> Record {
        let target = Target::Lookup(name.clone());
        Record {
            outcome: Some(format!("{}: {outcome}", question.kind())),
            ..Record::of(&self.sandbox, Layer::Dns, &target, &decision)
        }
    }
}

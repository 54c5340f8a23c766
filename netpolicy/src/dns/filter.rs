//! One sandbox's DNS decisions: what goes upstream, what comes back, and what that opens.

use std::net::IpAddr;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::{RData, RecordType};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::answers::{dialable, without_bypasses};
use super::recent::{Given, KEPT_FOR, Recent};
use super::resolver::{DEADLINE, Found, ResolveError, timed_out};
use super::wire::{Answer, Question, Reason, Rejected, Transport};
use crate::log::plain_denial;
use crate::network::{Firewall, GATEWAY_V4, INFO_HOST, Services};
use crate::{Denial, Hostname, Layer, Permit, Record, Rules, Target};

/// Each takes a socket on the host.
const MAX_UPSTREAM_QUERIES: usize = 32;
/// More wait for their turn, up to this many in all.
const MAX_PENDING_QUERIES: usize = 512;
const MAX_RECORDS: usize = 128;
const LOCAL_TTL: u32 = 3600;
const INVALID_NAME_RULE: &str = "built-in";

pub(crate) struct Filter {
    sandbox: String,
    firewall: Arc<Firewall>,
    services: Services,
    pending: Arc<Semaphore>,
    upstream: Semaphore,
    recent: Mutex<Recent>,
}

/// What the rules make of a question before anything has left the host.
pub(crate) enum Triage {
    Local(Answer),
    InvalidName,
    Denied(Hostname, Denial),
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
        let recent = self.recent();
        let given = recent.find(query, &self.firewall.rules(), time)?;
        if !self.firewall.renew(&given.name, &given.addresses) {
            return None;
        }
        self.services.log.record_at(&given.record, time);
        Some([&query[..2], &given.reply[2..]].concat())
    }

    /// Now, or once the lookups under way are answered.
    pub(super) fn may_keep_replies(&self) -> bool {
        self.pending.available_permits() < MAX_PENDING_QUERIES || !self.recent().is_empty()
    }

    pub(super) fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock()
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
            Triage::Allowed(name, permit) => match self.pending.clone().try_acquire_owned() {
                Ok(_pending) => {
                    return Progress::Forward(Box::new(Forward {
                        question,
                        name,
                        datagram: (transport == Transport::Udp).then(|| query.to_vec()),
                        _pending,
                    }));
                }
                Err(_) => {
                    let outcome = "too many lookups at once";
                    self.log(&question, &name, Ok(permit), None, outcome);
                    Answer::empty(ResponseCode::ServFail).because(Reason::Other, outcome)
                }
            },
        };
        Progress::Done(question.reply(answer))
    }

    pub(super) async fn finish(&self, forward: Box<Forward>) -> Option<Vec<u8>> {
        let Forward { question, name, .. } = &*forward;
        let found = timeout(DEADLINE, self.ask_upstream(name, question.kind())).await;
        let found = found.unwrap_or_else(|_| Err(timed_out()));
        self.release(&forward, found).await
    }

    async fn ask_upstream(&self, name: &Hostname, kind: RecordType) -> Result<Found, ResolveError> {
        let _turn = self.upstream.acquire().await;
        // The rules may have changed during the wait.
        if self
            .firewall
            .rules()
            .decide(&Target::Lookup(name.clone()), Utc::now())
            .is_err()
        {
            return Err(ResolveError::Failed("the policy changed meanwhile".into()));
        }
        self.services.resolver.query(name, kind).await
    }

    /// Judges the name again, then each address, and opens the firewall before the guest knows.
    async fn release(
        &self,
        forward: &Forward,
        found: Result<Found, ResolveError>,
    ) -> Option<Vec<u8>> {
        let Forward { question, name, .. } = forward;
        let mut admission = self.firewall.admission().await;
        let (rules, now) = (admission.rules(), Utc::now());
        let permit = match rules.decide(&Target::Lookup(name.clone()), now) {
            Ok(permit) => permit,
            Err(denial) => return question.reply(self.refuse(question, name, denial)),
        };
        let Found { records, ttl } = match found {
            Ok(found) => found,
            Err(error) => return question.reply(self.fail(question, name, permit, error)),
        };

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
            self.log(
                question,
                name,
                Err(denial),
                Some(address),
                "address withheld",
            );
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
        let record = self.record(
            question,
            name,
            Ok(permit),
            addresses.first().copied(),
            outcome,
        );
        let (time, record) = (record.time, self.services.log.prepare(record));
        let reply = question.reply(Answer::with_records(records, ttl))?;
        let outlasts = u64::from(ttl) > KEPT_FOR.as_secs();
        if let Some(query) = forward.datagram.as_ref().filter(|_| outlasts) {
            let end = now + KEPT_FOR;
            let given = Given {
                reply: reply.clone(),
                valid: now..rules.next_expiry(now).map_or(end, |expiry| expiry.min(end)),
                rules,
                name: name.clone(),
                addresses,
                record: record.clone(),
            };
            self.recent().keep(query, given);
        }
        self.services.log.record_at(&record, time);
        Some(reply)
    }

    fn refuse(&self, question: &Question, name: &Hostname, denial: Denial) -> Answer {
        let answer = blocked(ResponseCode::NXDomain, denial.rule());
        self.log(question, name, Err(denial), None, "refused");
        answer
    }

    fn refuse_invalid(&self, question: &Question) -> Answer {
        self.services.log.record(Record {
            outcome: Some("not a host name".into()),
            ..plain_denial(
                &self.sandbox,
                Layer::Dns,
                question.spelling(),
                INVALID_NAME_RULE,
            )
        });
        blocked(ResponseCode::NXDomain, INVALID_NAME_RULE)
    }

    fn fail(
        &self,
        question: &Question,
        name: &Hostname,
        permit: Permit,
        error: ResolveError,
    ) -> Answer {
        match error {
            ResolveError::NotFound => {
                self.log(question, name, Ok(permit), None, "no such name");
                Answer::empty(ResponseCode::NXDomain)
            }
            ResolveError::Failed(cause) => {
                self.log(question, name, Ok(permit), None, &cause);
                // The cause may name the operator's servers.
                Answer::empty(ResponseCode::ServFail)
                    .because(Reason::NetworkError, "the lookup failed")
            }
        }
    }

    fn log(
        &self,
        question: &Question,
        name: &Hostname,
        decision: Result<Permit, Denial>,
        address: Option<IpAddr>,
        outcome: &str,
    ) {
        let record = self.record(question, name, decision, address, outcome);
        self.services.log.record(record);
    }

    fn record(
        &self,
        question: &Question,
        name: &Hostname,
        decision: Result<Permit, Denial>,
        address: Option<IpAddr>,
        outcome: &str,
    ) -> Record {
        let target = Target::Lookup(name.clone());
        Record {
            address,
            outcome: Some(format!("{}: {outcome}", question.kind())),
            ..Record::of(&self.sandbox, Layer::Dns, &target, &decision)
        }
    }
}

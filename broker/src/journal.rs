//! Writes each connection, request and flow to the decision log.

use std::collections::BTreeSet;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::{DateTime, Utc};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use postern_netpolicy::{Credential, DecisionLog, Layer, Permit, Record, Target, Verdict};
use tokio::time::sleep;

use crate::dial::Failure;
use crate::gate::{Admission, Claim, Direction, Pass, Reason, Refusal};
use crate::sandbox::Sandbox;

/// Traffic that lasts this long gets a first record, with the outcome `open`.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(500);
const MAX_NAMED_KEYS: usize = 8;

/// A record in the making. It is written when dropped, whatever became of the traffic.
pub(crate) struct Entry {
    log: Arc<DecisionLog>,
    began: DateTime<Utc>,
    draft: Mutex<Draft>,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
}

struct Draft {
    record: Record,
    /// Follows the outcome.
    remark: String,
    is_written: bool,
}

impl Entry {
    pub fn new(sandbox: &Sandbox, layer: Layer, claim: &Claim) -> Entry {
        let target = match claim.target.name() {
            Some(_) => &claim.target,
            None => &claim.target.clone().at(claim.address),
        };
        let record = Record {
            // Readers of the log take the name in a TLS record to have been spoken.
            layer: match (layer, target) {
                (Layer::Tls, Target::Connection { name: None, .. }) => Layer::Tcp,
                _ => layer,
            },
            outcome: Some("the sandbox stopped".to_owned()),
            ..Record::denial(&sandbox.id, layer, target.to_string(), "")
        };
        Entry {
            log: sandbox.broker.services.log.clone(),
            began: record.time,
            draft: Mutex::new(Draft {
                record,
                remark: String::new(),
                is_written: false,
            }),
            bytes_up: AtomicU64::new(0),
            bytes_down: AtomicU64::new(0),
        }
    }

    pub fn admitted(&self, admission: &Admission) {
        let record = &mut self.draft.lock().record;
        let decision = Ok(admission.permit.clone());
        let decided = Record::of(&record.sandbox, record.layer, &admission.target, &decision);
        *record = Record {
            operation: (decided.operation.clone()).or(record.login().map(Into::into)),
            // Set once it really is added.
            credential: None,
            secret: None,
            traceparent: record.traceparent.take(),
            outcome: record.outcome.take(),
            ..decided
        };
    }

    /// Notes what the guest asks of a connection, such as a login.
    pub fn performs(&self, operation: &str) {
        self.draft.lock().record.operation = Some(operation.into());
    }

    pub fn injected(&self, permit: &Permit) {
        let name = permit.credential().map(|credential| &credential.name);
        let rule = || permit.headers().map(|_| "header rule".to_owned());
        let of_credential = permit.credential().and_then(Credential::secret);
        let of_headers = permit.headers().into_iter().flat_map(|rule| rule.secrets());
        let secrets = BTreeSet::from_iter(of_headers.chain(of_credential));
        let record = &mut self.draft.lock().record;
        record.credential = name.cloned().or_else(rule);
        record.secret = (!secrets.is_empty()).then(|| Vec::from_iter(secrets).join(","));
    }

    /// Notes the guest's trace context, if it has the one form that it can.
    pub fn traced(&self, headers: &HeaderMap) {
        let is_hex = |part: &str| {
            part.bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let value = headers.get("traceparent").and_then(|it| it.to_str().ok());
        let value = value.filter(|it| {
            it.split('-').map(str::len).eq([2, 32, 16, 2]) && it.split('-').all(is_hex)
        });
        if let Some(value) = value {
            self.draft.lock().record.traceparent = Some(value.into());
        }
    }

    pub fn removed_keys(&self, names: &[String]) {
        if !names.is_empty() {
            let names = names[..names.len().min(MAX_NAMED_KEYS)].join(", ");
            self.draft.lock().remark = format!("; removed the guest's own {names}");
        }
    }

    pub fn answered(&self, status: StatusCode) {
        self.draft.lock().record.status = Some(status.as_u16());
    }

    pub fn count(&self, direction: Direction, bytes: usize) {
        let counter = match direction {
            Direction::Up => &self.bytes_up,
            Direction::Down => &self.bytes_down,
        };
        counter.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub fn ended(&self, outcome: &str) {
        let mut draft = self.draft.lock();
        draft.record.outcome = Some([outcome, &draft.remark].concat());
    }

    pub fn failed(&self, failure: &Failure) {
        match failure {
            Failure::Refused(refusal) => self.refused(refusal),
            Failure::Broken(error) => self.ended(&format!("failed: {}", describe(error))),
        }
    }

    /// Traffic that was already flowing keeps its record, and the refusal gets another.
    pub fn refused(&self, refusal: &Refusal) {
        let record = &mut self.draft.lock().record;
        let carried = self.with_bytes(record);
        if carried.bytes_up + carried.bytes_down > 0 {
            self.log.record(Record {
                outcome: Some(format!("cut off: {refusal}")),
                ..carried
            });
            self.bytes_up.store(0, Ordering::Relaxed);
            self.bytes_down.store(0, Ordering::Relaxed);
        }
        record.verdict = Verdict::Deny;
        record.rule = refusal.rule().to_owned();
        record.outcome = Some(refusal.to_string());
        (record.credential, record.secret) = (None, None);
        (record.suggestion, record.status) = (None, None);
        if let Some(target) = refusal.target() {
            // A request stays a request, even if its connection is what was refused.
            if record.layer != Layer::Http || target.operation().is_some() {
                record.target = target.to_string();
            }
            if let Some(operation) = target.operation() {
                record.operation = Some(operation.to_string());
            }
            record.address = target.destination().map(|destination| destination.ip);
            if let Reason::Policy(denial)
            | Reason::Unanswered {
                question: denial, ..
            } = refusal.reason()
            {
                record.suggestion = denial.suggestion(target);
            }
        }
    }

    /// Runs `traffic` for as long as `pass` holds, and makes it visible while it lasts.
    pub async fn follow<T>(
        &self,
        pass: &Pass,
        traffic: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.admitted(pass.admission());
        let announcing = async {
            sleep(ANNOUNCE_AFTER).await;
            // Without bytes, so that adding up records counts each byte once.
            self.log.record(Record {
                time: Utc::now(),
                outcome: Some("open".to_owned()),
                ..self.draft.lock().record.clone()
            });
            std::future::pending().await
        };
        tokio::select! {
            biased;
            refusal = pass.revoked() => Err(refusal.into()),
            never = announcing => never,
            result = traffic => result,
        }
    }

    /// Writes the record now, so that a guest that is told of it can already find it.
    pub fn finish(&self) -> Record {
        let mut draft = self.draft.lock();
        let record = self.with_bytes(&draft.record);
        if !std::mem::replace(&mut draft.is_written, true) && !record.rule.is_empty() {
            self.log.record(record.clone());
        }
        record
    }

    pub fn layer(&self) -> Layer {
        self.draft.lock().record.layer
    }

    /// For traffic that goes on under another entry.
    pub fn discard(self) {
        self.draft.lock().is_written = true;
    }

    fn with_bytes(&self, record: &Record) -> Record {
        let time = Utc::now();
        Record {
            time,
            duration_ms: (time - self.began).num_milliseconds().try_into().ok(),
            bytes_up: self.bytes_up.load(Ordering::Relaxed),
            bytes_down: self.bytes_down.load(Ordering::Relaxed),
            ..record.clone()
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Without a rule, the sandbox stopped before anything was decided.
        let draft = self.draft.lock();
        if !draft.is_written && !draft.record.rule.is_empty() {
            self.log.record(self.with_bytes(&draft.record));
        }
    }
}

/// hyper keeps the useful part of an error in its sources.
fn describe(error: &io::Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let parts: Vec<String> = chain.map(ToString::to_string).collect();
    parts.join(": ")
}

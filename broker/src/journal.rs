//! Writes each connection, request and flow to the decision log.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::Utc;
use http::StatusCode;
use parking_lot::Mutex;
use postern_netpolicy::{DecisionLog, Layer, Permit, Record, Target, Verdict};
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
            time: Utc::now(),
            sandbox: sandbox.id.clone(),
            // Readers of the log take the name in a TLS record to have been spoken.
            layer: match (layer, target) {
                (Layer::Tls, Target::Connection { name: None, .. }) => Layer::Tcp,
                _ => layer,
            },
            target: target.to_string(),
            verdict: Verdict::Deny,
            rule: String::new(),
            address: None,
            credential: None,
            suggestion: None,
            bytes_up: 0,
            bytes_down: 0,
            outcome: Some("the sandbox stopped".to_owned()),
            status: None,
        };
        Entry {
            log: sandbox.broker.services.log.clone(),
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
        *record = Record {
            // Set once it really is added.
            credential: None,
            outcome: record.outcome.take(),
            ..Record::of(&record.sandbox, record.layer, &admission.target, &decision)
        };
    }

    pub fn injected(&self, permit: &Permit) {
        let name = permit.credential().map(|credential| &credential.name);
        let rule = || permit.headers().map(|_| "header rule".to_owned());
        self.draft.lock().record.credential = name.cloned().or_else(rule);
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
        (record.credential, record.suggestion, record.status) = (None, None, None);
        if let Some(target) = refusal.target() {
            // A request stays a request, even if its connection is what was refused.
            if record.layer != Layer::Http || target.push().is_some() {
                record.target = target.to_string();
            }
            record.address = target.destination().map(|destination| destination.ip);
            if let Reason::Policy(denial) = refusal.reason() {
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
        if !std::mem::replace(&mut draft.is_written, true) {
            self.log.record(record.clone());
        }
        record
    }

    /// For traffic that goes on under another entry.
    pub fn discard(self) {
        self.draft.lock().is_written = true;
    }

    fn with_bytes(&self, record: &Record) -> Record {
        Record {
            time: Utc::now(),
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

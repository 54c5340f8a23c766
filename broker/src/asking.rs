//! Holds traffic that the policy asks about, until a person answers.

use futures_util::future::BoxFuture;
use postern_common::names::new_id;
use postern_common::text::multi_line;
use postern_netpolicy::{Approval, Denial, Layer, Record, Target};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::gate::{Admission, Claim, Reason, Refusal};
use crate::sandbox::Sandbox;

const MAX_SHOWN_BYTES: usize = 4096;
const MAX_SHOWN_QUERY: usize = 1024;

/// Puts one sandbox's questions to people.
pub trait Approver: Send + Sync {
    /// Lists the question, unless it is listed already. The guest reads the error.
    fn submit(&self, question: Question) -> BoxFuture<'_, Result<Submitted, String>>;
}

/// What a person is shown. All its text is the guest's, and printable.
#[derive(Clone, Serialize, Deserialize)]
pub struct Question {
    pub target: String,
    /// The rule that asks.
    pub rule: String,
    /// The entry that a lasting yes grants. `None` if no entry can be written for it.
    pub grant: Option<String>,
    /// The one that a yes would add.
    pub credential: Option<String>,
    /// `None` for a connection, and for what was asked ahead.
    pub content: Option<Content>,
    /// Only if the guest asks ahead, which uses up no yes.
    pub reason: Option<String>,
}

/// What tells one request for a target from another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Content {
    pub query: Option<String>,
    /// Its start. Of an MCP message, the parameters.
    pub body: String,
    /// Whether `query` and `body` show all of it.
    pub is_whole: bool,
    /// Equal for equal requests. Random for a body that was not read to its end.
    pub digest: String,
}

pub enum Submitted {
    /// The yes to this request, which was for one use, is now used up.
    Approved(String),
    /// With the request's id.
    Listed(String, oneshot::Receiver<Answer>),
}

#[derive(Clone)]
pub enum Answer {
    /// By a grant, which the rules have by now, or for whoever submits it again first.
    Approved,
    Rejected(Option<String>),
}

impl Question {
    pub(crate) fn of(target: &Target, denial: &Denial) -> Option<Question> {
        let Denial::Ask {
            rule,
            depth,
            credential,
        } = denial
        else {
            return None;
        };
        Some(Question {
            target: target.to_string(),
            rule: rule.to_string(),
            grant: target.grant_entry(*depth),
            credential: credential.clone(),
            content: None,
            reason: None,
        })
    }

    /// Whether one answer serves both.
    pub fn is_same(&self, other: &Question) -> bool {
        let digest = |it: &Question| it.content.as_ref().map(|content| content.digest.clone());
        self.target == other.target
            && self.credential == other.credential
            && digest(self) == digest(other)
    }
}

impl Content {
    pub(crate) fn of(path: &str, query: Option<&str>, body: &[u8], is_complete: bool) -> Content {
        let mut digest = Context::new(&SHA256);
        for part in [path.as_bytes(), query.unwrap_or_default().as_bytes(), body] {
            digest.update(&part.len().to_be_bytes());
            digest.update(part);
        }
        let mut is_whole = is_complete;
        let mut shown = |bytes: &[u8], limit: usize| {
            let mut text = multi_line(&String::from_utf8_lossy(&bytes[..bytes.len().min(limit)]));
            is_whole &= bytes.len().max(text.len()) <= limit;
            text.truncate(text.floor_char_boundary(limit));
            text
        };
        Content {
            query: query.map(|it| shown(it.as_bytes(), MAX_SHOWN_QUERY)),
            body: shown(body, MAX_SHOWN_BYTES),
            is_whole,
            digest: if is_complete {
                hex::encode(digest.finish())
            } else {
                new_id()
            },
        }
    }
}

impl Sandbox {
    /// As the gate judges, but waits for the answer to each question. The claim keeps what was
    /// approved once. Nothing is looked up or dialled meanwhile.
    pub async fn judge_or_ask(
        &self,
        claim: &mut Claim,
        layer: Layer,
    ) -> Result<Admission, Refusal> {
        match self.gate.judge(claim) {
            Err(refusal) if refusal.is_question() => Box::pin(self.ask(claim, layer, None)).await,
            verdict => verdict,
        }
    }

    pub async fn ask(
        &self,
        claim: &mut Claim,
        layer: Layer,
        content: Option<Content>,
    ) -> Result<Admission, Refusal> {
        let wait = self.broker.approval_wait;
        let deadline = Instant::now() + wait;
        let mut changes = self.gate.changes();
        'question: loop {
            let refusal = match self.gate.judge(claim) {
                Err(refusal) if refusal.is_question() => refusal,
                verdict => return verdict,
            };
            let (Reason::Policy(denial), Some(target)) =
                (refusal.reason().clone(), refusal.target().cloned())
            else {
                return Err(refusal);
            };
            let question = Question::of(&target, &denial).ok_or(refusal.clone())?;
            let submitting = self.submit(Question {
                content: content.clone(),
                ..question
            });
            let too_slow = Err("the gateway was too busy to list it".into());
            let (id, mut answer) = match timeout_at(deadline, submitting).await.unwrap_or(too_slow)
            {
                Ok(Submitted::Listed(id, answer)) => (id, answer),
                Ok(Submitted::Approved(id)) => {
                    let earlier = claim.approvals.iter().cloned();
                    claim.approvals = earlier.chain([Approval::new(&id, &target)]).collect();
                    continue;
                }
                Err(cause) => return Err(refusal.because(Reason::CannotAsk(cause))),
            };
            self.log_question(layer, &target, denial, format!("waits as request {id}"));
            loop {
                tokio::select! {
                    answer = &mut answer => match answer {
                        Ok(Answer::Rejected(reason)) => return Err(refusal.because(Reason::Rejected { id, reason })),
                        _ => continue 'question,
                    },
                    _ = changes.changed() => {
                        let is_same = |it: Refusal| it.is_question() && it.target() == Some(&target);
                        if !self.gate.judge(claim).is_err_and(is_same) {
                            continue 'question;
                        }
                    }
                    () = sleep_until(deadline) => return Err(refusal.because(Reason::Unanswered { id, wait })),
                }
            }
        }
    }

    pub async fn submit(&self, question: Question) -> Result<Submitted, String> {
        let approver = self
            .approver
            .as_ref()
            .ok_or("a build cannot ask for that")?;
        approver.submit(question).await
    }

    pub fn log_question(&self, layer: Layer, target: &Target, denial: Denial, outcome: String) {
        self.broker.services.log.record(Record {
            outcome: Some(outcome),
            ..Record::of(&self.id, layer, target, &Err(denial))
        });
    }
}

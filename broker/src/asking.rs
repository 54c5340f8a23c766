//! Holds traffic that the policy asks about, until a person answers.

use futures_util::future::BoxFuture;

use postern_netpolicy::{Approval, Denial, Layer, Record, Target};

use scopeguard::ScopeGuard;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::gate::{Admission, Claim, Reason, Refusal};
use crate::http::Content;
use crate::journal::Entry;
use crate::sandbox::Sandbox;

/// Puts one sandbox's questions to people.
pub trait Approver: Send + Sync {
    /// Lists the question, unless it is listed already or the rules that asked it have changed.
    /// The guest reads the error.
    fn submit(
        &self,
        question: Question,
        changes: watch::Receiver<()>,
    ) -> BoxFuture<'_, Result<Submitted, String>>;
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

pub enum Submitted {
    /// The yes to this request, which was for one use, is now used up.
    Approved(String),
    /// With the request's id.
    Listed(String, oneshot::Receiver<Answer>),
    /// The new rules may not ask it.
    Outdated,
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

impl Sandbox {
    /// As the gate judges, but waits for the answer to each question. The claim keeps what was
    /// approved once. Nothing is looked up or dialled meanwhile.
    pub async fn judge_or_ask(
        &self,
        claim: &mut Claim,
        entry: &Entry,
    ) -> Result<Admission, Refusal> {
        match self.gate.judge(claim) {
            Err(refusal) if refusal.is_question() => Box::pin(self.ask(claim, entry, None)).await,
            verdict => verdict,
        }
    }

    pub async fn ask(
        &self,
        claim: &mut Claim,
        entry: &Entry,
        content: Option<Content>,
    ) -> Result<Admission, Refusal> {
        let deadline = Instant::now() + self.broker.approval_wait;
        loop {
            let mut changes = self.gate.changes();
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
            let content = content.clone();
            let submitting = self.submit(
                Question {
                    content,
                    ..question
                },
                changes.clone(),
            );
            let too_slow = Err("the gateway was too busy to list it".into());
            // At each wait the client may give up, or the sandbox stop.
            let if_dropped = scopeguard::guard(&refusal, |it| entry.refused(it));
            let submitted = timeout_at(deadline, submitting).await.unwrap_or(too_slow);
            ScopeGuard::into_inner(if_dropped);
            let (id, mut answer) = match submitted {
                Ok(Submitted::Listed(id, answer)) => (id, answer),
                Ok(Submitted::Approved(id)) => {
                    let earlier = claim.approvals.iter().cloned();
                    claim.approvals = earlier.chain([Approval::new(&id, &target)]).collect();
                    continue;
                }
                Ok(Submitted::Outdated) => continue,
                Err(cause) => return Err(refusal.because(Reason::CannotAsk(cause))),
            };
            self.log_question(
                entry.layer(),
                &target,
                denial.clone(),
                format!("waits as request {id}"),
            );
            let unanswered = refusal.clone().because(Reason::Unanswered {
                id: id.clone(),
                question: denial,
            });
            let if_dropped = scopeguard::guard(unanswered, |it| entry.refused(&it));
            let is_same = |it: Refusal| it.is_question() && it.target() == Some(&target);
            let ending = loop {
                tokio::select! {
                    answer = &mut answer => break Some(answer.unwrap_or(Answer::Approved)),
                    _ = changes.changed() => if !self.gate.judge(claim).is_err_and(is_same) {
                        break Some(Answer::Approved);
                    },
                    () = sleep_until(deadline) => break None,
                }
            };
            let unanswered = ScopeGuard::into_inner(if_dropped);
            match ending {
                None => return Err(unanswered),
                Some(Answer::Rejected(reason)) => {
                    return Err(refusal.because(Reason::Rejected { id, reason }));
                }
                // It admits nothing by itself: the gate judges again.
                Some(Answer::Approved) => {}
            }
        }
    }

    /// `changes` is the gate's, from before the question was judged.
    pub async fn submit(
        &self,
        question: Question,
        changes: watch::Receiver<()>,
    ) -> Result<Submitted, String> {
        let approver = self
            .approver
            .as_ref()
            .ok_or("a build cannot ask for that")?;
        approver.submit(question, changes).await
    }

    pub fn log_question(&self, layer: Layer, target: &Target, denial: Denial, outcome: String) {
        self.broker.services.log.record(Record {
            outcome: Some(outcome),
            ..Record::of(&self.id, layer, target, &Err(denial))
        });
    }
}

//! Lists what a sandbox's traffic asks of people, and brings their answers to what waits.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use postern_broker::{Answer, Approver, Question, Submitted};
use postern_common::names::SandboxId;
use postern_common::{Error, Result};
use postern_tenants::Approvals;
use tokio::sync::{broadcast, oneshot, watch};

use crate::sandbox::Change;
use crate::{Sandbox, Settings};

/// How often a listed request may be answered between being found and being waited for.
const MAX_TRIES: usize = 4;

/// The traffic of one sandbox that waits, by its request's id.
#[derive(Default)]
pub(crate) struct Waiters {
    senders: Mutex<Vec<(String, oneshot::Sender<Answer>)>>,
    /// Held while a question is submitted, so that a flood of them takes one place in the actor's queue.
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub(crate) struct SandboxApprover {
    /// Weak, since the sandbox holds its network and so this.
    pub sandbox: Weak<Sandbox>,
    pub new_requests: broadcast::Sender<(SandboxId, String)>,
}

impl Approver for SandboxApprover {
    fn submit(
        &self,
        question: Question,
        changes: watch::Receiver<()>,
    ) -> BoxFuture<'_, std::result::Result<Submitted, String>> {
        Box::pin(async move {
            self.list(question, changes)
                .await
                .map_err(|error| match error {
                    Error::CapReached(cause) => cause,
                    // The cause may name the database, which a guest should not see.
                    error => {
                        tracing::warn!("cannot list a request: {error}");
                        "the gateway cannot list the request now".into()
                    }
                })
        })
    }
}

impl SandboxApprover {
    async fn list(&self, question: Question, changes: watch::Receiver<()>) -> Result<Submitted> {
        let sandbox = self.sandbox.upgrade().ok_or(Error::Moved)?;
        let turn = Arc::new(sandbox.waiters.turn.clone().lock_owned().await);
        for _ in 0..MAX_TRIES {
            let approvals = sandbox.approvals();
            let Some(request) = approvals.find(&question) else {
                approvals.check_room()?;
                let (sandbox, question, turn) = (sandbox.clone(), question.clone(), turn.clone());
                let new_requests = self.new_requests.clone();
                // In a task, so that it is announced even if its client gives up meanwhile.
                let adding = tokio::spawn(async move {
                    let _turn = turn;
                    let asker = sandbox.clone();
                    let add = move |approvals: &mut Approvals| {
                        // Checked by the actor, since a grant may be ahead in its queue.
                        if changes.has_changed().unwrap_or(false) {
                            return Ok(None);
                        }
                        let id = approvals.add_request(question)?;
                        // Waited for before anyone can see it, so that no answer comes too soon.
                        Ok(Some((asker.waiters.add(&id), id)))
                    };
                    let Some((answer, id)) = sandbox.change_approvals(add).await? else {
                        return Ok(Submitted::Outdated);
                    };
                    // Nobody may be listening.
                    let _ = new_requests.send((sandbox.id.clone(), id.clone()));
                    Ok(Submitted::Listed(id, answer))
                });
                return adding.await.map_err(|_| Error::Moved)?;
            };
            let id = request.id.clone();
            if request.approval.is_none() {
                let answer = sandbox.waiters.add(&id);
                if sandbox.approvals().unanswered().any(|it| it.id == id) {
                    return Ok(Submitted::Listed(id, answer));
                }
            } else if question.reason.is_some() || sandbox.use_approval(&id).await? {
                return Ok(Submitted::Approved(id));
            }
        }
        Err(Error::Unavailable("it was answered over and over".into()))
    }
}

impl Waiters {
    fn add(&self, id: &str) -> oneshot::Receiver<Answer> {
        let (sender, answer) = oneshot::channel();
        let mut senders = self.senders.lock();
        senders.retain(|(_, sender)| !sender.is_closed());
        senders.push((id.into(), sender));
        answer
    }
}

impl Sandbox {
    pub fn approvals(&self) -> Arc<Approvals> {
        self.status.lock().settings.approvals.clone()
    }

    /// For its requests. Returns once the change is stored.
    pub async fn change_approvals<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Approvals) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (change, outcome) = of_settings(change);
        self.change(change).await?;
        outcome.await.map_err(|_| Error::Moved)
    }

    /// Returns once the change is enforced.
    pub async fn change_grants<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Approvals) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (change, outcome) = of_settings(change);
        self.narrow(change).await?;
        outcome.await.map_err(|_| Error::Moved)
    }

    pub fn is_waiting_for(&self, request: &str) -> bool {
        let senders = self.waiters.senders.lock();
        senders
            .iter()
            .any(|(id, sender)| id == request && !sender.is_closed())
    }

    /// Call once the answer is stored and enforced.
    pub fn answer(&self, request: &str, answer: &Answer) {
        let mut senders = self.waiters.senders.lock();
        for (_, sender) in senders.extract_if(.., |(id, _)| id == request) {
            let _ = sender.send(answer.clone());
        }
    }

    /// Stored before the traffic goes, so that no crash lets it go twice. False if it was revoked.
    async fn use_approval(&self, id: &str) -> Result<bool> {
        let id = id.to_owned();
        self.change_approvals(move |it| Ok(it.remove_grant(&id).is_ok()))
            .await
    }
}

fn of_settings<T: Send + 'static>(
    change: impl FnOnce(&mut Approvals) -> Result<T> + Send + 'static,
) -> (Change, oneshot::Receiver<T>) {
    let (sender, outcome) = oneshot::channel();
    let change = |settings: &mut Settings| {
        let _ = sender.send(change(Arc::make_mut(&mut settings.approvals))?);
        Ok(())
    };
    (Box::new(change), outcome)
}

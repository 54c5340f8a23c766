//! The handle on one sandbox: what can be read at any time, and requests to its actor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_broker::EgressState;
use postern_proxy::Access;
use postern_vmm_worker::{Keep, WorkerKind};
use tokio::sync::{mpsc, oneshot};

use crate::node::NodePlacement;
use crate::pressure::WaitCause;
use crate::run::{Lease, Run};
use crate::watching::Samples;
use crate::{Error, Host, Pausing, PolicyChoice, Result, Settings, Version, VersionKind, qualify};

/// How many requests may wait for one transition.
pub(crate) const QUEUE_LENGTH: usize = 1024;
/// How long a request waits for a VM that is held.
const HOLD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    /// Memory and disk are saved; there is no process and no namespace.
    Frozen,
    /// Only the disk is saved; the next use boots it.
    Stopped,
}

pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    pub owner: String,
    pub created_at: DateTime<Utc>,
    pub(crate) status: Mutex<Status>,
    pub(crate) placement: NodePlacement,
    pub(crate) requests: mpsc::Sender<Request>,
}

/// Written only by the actor, but for the samples.
pub(crate) struct Status {
    pub state: State,
    pub worker: Option<WorkerKind>,
    pub settings: Settings,
    pub policy: PolicyChoice,
    pub access: Access,
    /// The run that may be leased. Absent from the moment that a freeze begins.
    pub open_run: Option<Arc<Run>>,
    /// The version that it rests at, or that its run builds on.
    pub version: Option<String>,
    pub samples: Samples,
}

/// An edit of a sandbox's settings, made in turn with its transitions.
pub type Change = Box<dyn FnOnce(&mut Settings) -> Result<()> + Send>;

pub(crate) struct Snapshot {
    pub version: String,
    pub egress: EgressState,
}

pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;

pub(crate) enum Request {
    Lease {
        asked: Instant,
        is_traffic: bool,
        reply: Reply<Lease>,
    },
    Freeze(Keep, Reply<()>),
    /// A freeze that nobody asked for.
    FreezeFor(WaitCause, Reply<()>),
    Snapshot(VersionKind, Keep, Reply<Snapshot>),
    RollBack(String, Reply<()>),
    Forget(String, Reply<()>),
    Reset(Reply<()>),
    EgressState(Reply<EgressState>),
    Checkpoint(Reply<()>),
    Kill(Reply<()>),
    /// Ends a guarded command's sandbox here, and leaves its record for the next gateway.
    Disconnect(Reply<()>),
    Leave(Reply<bool>),
    /// Enforces a new policy or, given none, the latest text of the present one.
    Enforce(Option<PolicyChoice>, Reply<()>),
    /// With whether the access token is replaced too.
    RotateToken(bool, Reply<()>),
    Pause(Pausing, Reply<bool>),
    Change(Change, Reply<()>),
    /// Changes the settings and enforces them.
    Narrow(Change, Reply<()>),
}

impl Sandbox {
    /// As the record of damage calls its row.
    pub(crate) const ROW: &str = "sandbox";

    pub fn state(&self) -> State {
        self.status.lock().state
    }

    /// `None` for a guarded command.
    pub fn worker(&self) -> Option<WorkerKind> {
        self.status.lock().worker
    }

    pub fn settings(&self) -> Settings {
        self.status.lock().settings.clone()
    }

    pub fn policy(&self) -> PolicyChoice {
        self.status.lock().policy.clone()
    }

    pub fn access(&self) -> Access {
        self.status.lock().access.clone()
    }

    /// The size of its own versions, without the template's.
    pub fn saved_bytes(&self, host: &Host) -> u64 {
        host.versions.bytes_made_by(&self.id)
    }

    pub(crate) fn waiting(&self) -> Option<WaitCause> {
        Some(self.status.lock().settings.lifecycle.waiting?.cause)
    }

    /// Those that it can be rolled back to, newest first.
    pub fn versions(&self, host: &Host) -> Vec<Version> {
        let mut own = host.versions.made_by(&self.id);
        own.retain(|version| version.listed);
        own
    }

    /// The version that it rests at, or that it has run on from.
    pub fn current_version(&self) -> Option<String> {
        self.status.lock().version.clone()
    }

    pub(crate) fn check_version(&self, host: &Host, id: &str) -> Result<()> {
        match host.versions.get(id) {
            Some(version) if version.listed && version.is_of(&self.id) => Ok(()),
            _ => Err(Error::NotFound(format!(
                "version {id:?} was not found; `postern versions {}` lists the ones that exist",
                self.id
            ))),
        }
    }

    /// Ends a pause too.
    pub async fn wake(&self) -> Result<()> {
        self.take_lease(false).await.map(drop)
    }

    /// Wakes it as traffic does, and holds off the idle freeze until dropped.
    pub async fn lease(&self) -> Result<Box<dyn postern_proxy::Lease>> {
        Ok(Box::new(self.take_lease(true).await?))
    }

    /// Neither wakes it nor restarts its idle time.
    pub fn lease_if_running(&self) -> Option<Box<dyn postern_proxy::Lease>> {
        self.placement.check().ok()?;
        let mut lease = self.lease_open_run()?;
        lease.is_quiet = true;
        Some(Box::new(lease))
    }

    /// False if it was paused already.
    pub async fn pause(&self, pausing: Pausing) -> Result<bool> {
        self.ask(|reply| Request::Pause(pausing, reply)).await
    }

    /// For its deadline and lifecycle.
    pub async fn change(&self, change: Change) -> Result<()> {
        self.ask(|reply| Request::Change(change, reply)).await
    }

    /// For its [`Narrowing`](crate::Narrowing). Returns once that is enforced.
    pub async fn narrow(&self, change: Change) -> Result<()> {
        self.ask(|reply| Request::Narrow(change, reply)).await
    }

    /// Its name as it is stored, which no other owner's can equal.
    pub(crate) fn qualified_name(&self) -> Option<String> {
        self.name.as_ref().map(|name| qualify(&self.owner, name))
    }

    /// Returns once the version is on disk and the worker is gone.
    pub async fn freeze(&self, keep: Keep) -> Result<()> {
        self.ask(|reply| Request::Freeze(keep, reply)).await
    }

    /// Returns the new version, or the current one of a frozen sandbox.
    pub async fn snapshot(&self, keep: Keep) -> Result<String> {
        Ok(self.take(VersionKind::Snapshot, keep).await?.version)
    }

    pub async fn roll_back(&self, version: String) -> Result<()> {
        self.ask(|reply| Request::RollBack(version, reply)).await
    }

    /// Takes a version off the list. Its files go once nothing builds on them.
    pub async fn forget(&self, version: String) -> Result<()> {
        self.ask(|reply| Request::Forget(version, reply)).await
    }

    /// Keeps the disk and boots afresh.
    pub async fn reset(&self) -> Result<()> {
        self.ask(Request::Reset).await
    }

    pub(crate) async fn take(&self, kind: VersionKind, keep: Keep) -> Result<Snapshot> {
        self.ask(|reply| Request::Snapshot(kind, keep, reply)).await
    }

    pub(crate) async fn egress_state(&self) -> Result<EgressState> {
        self.ask(Request::EgressState).await
    }

    /// Stores the network state and the usage of a VM that is to run on.
    pub(crate) async fn checkpoint(&self) -> Result<()> {
        self.ask(Request::Checkpoint).await
    }

    pub async fn kill(&self) -> Result<()> {
        self.ask(Request::Kill).await
    }

    /// Returns once `policy` is enforced. A frozen sandbox is not woken.
    pub async fn apply(&self, policy: PolicyChoice) -> Result<()> {
        self.ask(|reply| Request::Enforce(Some(policy), reply))
            .await
    }

    pub async fn rotate_token(&self) -> Result<()> {
        self.ask(|reply| Request::RotateToken(false, reply)).await
    }

    pub async fn rotate_both_tokens(&self) -> Result<()> {
        self.ask(|reply| Request::RotateToken(true, reply)).await
    }

    /// Returns once the sandbox has been killed, or has left this node.
    pub async fn gone(&self) {
        self.requests.closed().await;
    }

    pub(crate) async fn refresh_policy(&self) -> Result<()> {
        self.ask(|reply| Request::Enforce(None, reply)).await
    }

    fn lease_open_run(&self) -> Option<Lease> {
        // Taken first, so that a halt which comes just now ends it too.
        let lease = self.status.lock().open_run.as_ref()?.lease();
        (!lease.run.is_halted() && lease.run.held().is_none()).then_some(lease)
    }

    /// Returns once its VM is not held, or has ended.
    async fn outlast_hold(&self) -> Result<()> {
        let Some(run) = self.status.lock().open_run.clone() else {
            return Ok(());
        };
        let released = async {
            while let held @ Some(_) = run.held() {
                run.hold_differs_from(held).await;
            }
        };
        let released = run.fence.lifted.run_until_cancelled(released);
        match (
            tokio::time::timeout(HOLD_TIMEOUT, released).await,
            run.held(),
        ) {
            (Err(_), Some(cause)) => Err(Error::Unavailable(format!(
                "sandbox {} is paused, since {cause}",
                self.id
            ))),
            _ => Ok(()),
        }
    }

    fn without_owner(&self) -> Error {
        match self.is_here() {
            true => Error::no_sandbox(&self.id),
            false => Error::Moved,
        }
    }

    async fn take_lease(&self, is_traffic: bool) -> Result<Lease> {
        self.placement.check()?;
        if let Some(lease) = self.lease_open_run() {
            return Ok(lease);
        }
        self.outlast_hold().await?;
        let (reply, answer) = oneshot::channel();
        let asked = Instant::now();
        if let Err(mpsc::error::TrySendError::Full(_)) = self.requests.try_send(Request::Lease {
            asked,
            is_traffic,
            reply,
        }) {
            return Err(Error::Unavailable(
                "too many requests are waiting for this sandbox; try again shortly".into(),
            ));
        }
        answer.await.map_err(|_| self.without_owner())?
    }

    pub(crate) async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // An actor that has ended drops the request, and with it the reply.
        let _ = self.requests.send(request(reply)).await;
        answer.await.map_err(|_| self.without_owner())?
    }
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            State::Running => "running",
            State::Frozen => "frozen",
            State::Stopped => "stopped",
        }
    }
}

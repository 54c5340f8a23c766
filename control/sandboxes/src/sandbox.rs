//! The handle on one sandbox: what can be read at any time, and requests to its actor.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_broker::EgressState;
use postern_common::names::{Qualified, SandboxId, VersionId};
use postern_common::{Access, Error, Ingress, Result};
use postern_netpolicy::Attribution;
use postern_protocol::machine::Listener;
use postern_store::Holder;
use postern_tenants::{Narrowing, PolicyChoice, Restrictions};
use postern_versions::{Origin, VersionKind};
use postern_vmm_worker::{Keep, WorkerKind};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::asking::{SandboxApprover, Waiters};
use crate::ownership::Ownership;
use crate::run::{Lease, Plan, Run};
use crate::samples::{Sample, Samples};
use crate::state::State;
use crate::waiting::WaitCause;
use crate::{Defaults, Pausing, Services, Settings};

/// How many requests may wait for one transition.
pub(crate) const QUEUE_LENGTH: usize = 1024;
/// How long a request waits for a VM that is held.
const HOLD_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Sandbox {
    pub id: SandboxId,
    pub name: Option<String>,
    pub owner: String,
    pub created_at: DateTime<Utc>,
    pub(crate) status: Mutex<Status>,
    pub(crate) waiters: Waiters,
    /// Held by whoever replaces its policy, which takes several steps.
    pub policy_turn: tokio::sync::Mutex<()>,
    /// Held while its layers are merged.
    pub(crate) merge_turn: Arc<tokio::sync::Mutex<()>>,
    pub location: Location,
}

pub enum Location {
    Local(ActorHandle),
    /// Its row, as another gateway last wrote it. Every request is answered with [`Error::Moved`].
    Remote {
        /// `None` between two nodes.
        node: Option<String>,
    },
}

pub struct ActorHandle {
    pub(crate) requests: mpsc::Sender<Request>,
    /// Cancelled once it is no longer this gateway's.
    pub(crate) left: CancellationToken,
    pub(crate) ownership: Arc<dyn Ownership>,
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
    pub version: Option<VersionId>,
    pub samples: Samples,
}

/// An edit of a sandbox's settings, made in turn with its transitions.
pub type Change = Box<dyn FnOnce(&mut Settings) -> Result<()> + Send>;

pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;

pub(crate) enum Request {
    /// With when it was asked for, and whether it is for traffic.
    Lease(Instant, bool, Reply<Lease>),
    Freeze(Keep, Reply<()>),
    /// A freeze that nobody asked for.
    FreezeFor(WaitCause, Reply<()>),
    Snapshot(VersionKind, Keep, Reply<(VersionId, EgressState)>),
    RollBack(VersionId, Reply<()>),
    Forget(VersionId, Reply<()>),
    Reset(Reply<()>),
    EgressState(Reply<EgressState>),
    /// Stores the network state and the usage of a VM that is to run on.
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

    pub fn attribution(&self) -> Arc<Attribution> {
        let settings = &self.status.lock().settings;
        Arc::new(Attribution {
            owner: self.owner.clone(),
            key: settings.key.clone(),
            name: self.name.clone(),
            labels: settings.labels.clone(),
        })
    }

    pub fn restrictions(&self) -> Restrictions {
        let status = self.status.lock();
        Restrictions {
            policy: status.policy.clone(),
            narrowing: Narrowing {
                headers: None,
                ..status.settings.narrowing.clone()
            },
            public: Some(status.settings.public),
            ingress: Ingress {
                linked_ports: Vec::new(),
                ..status.settings.ingress.clone()
            },
        }
    }

    /// Whether it is within the reach of a key that is bound to this policy.
    pub fn is_bound_to(&self, policy: &Qualified) -> bool {
        let status = self.status.lock();
        status.policy.name() == Some(policy)
            || status.settings.narrowing.binding.as_ref() == Some(policy)
    }

    /// False for a remote one, and once it has left.
    pub fn is_here(&self) -> bool {
        self.actor().is_ok_and(|actor| !actor.left.is_cancelled())
    }

    /// Whether it runs, or would wake for a request.
    pub fn accepts_traffic(&self) -> bool {
        !self.status.lock().settings.lifecycle.refuses_traffic()
    }

    /// Whether a request would find it awake.
    pub fn is_serving(&self) -> bool {
        self.status.lock().open_run.is_some()
    }

    /// False while it is being created.
    pub fn has_row(&self) -> bool {
        let status = self.status.lock();
        !self.is_here() || status.version.is_some() || status.open_run.is_some()
    }

    pub(crate) fn waiting(&self) -> Option<WaitCause> {
        Some(self.status.lock().settings.lifecycle.waiting?.cause)
    }

    /// The version that it rests at, or that it has run on from.
    pub fn current_version(&self) -> Option<VersionId> {
        self.status.lock().version.clone()
    }

    /// Ends a pause too.
    pub async fn wake(&self) -> Result<()> {
        self.take_lease(false).await.map(drop)
    }

    /// Wakes it as traffic does, and holds off the idle freeze until dropped.
    pub async fn lease(&self) -> Result<Lease> {
        self.take_lease(true).await
    }

    /// Neither wakes it nor restarts its idle time.
    pub fn lease_if_running(&self) -> Option<Lease> {
        self.check_owned().ok()?;
        let mut lease = self.lease_open_run()?;
        lease.is_quiet = true;
        Some(lease)
    }

    /// False if it was paused already.
    pub async fn pause(&self, pausing: Pausing) -> Result<bool> {
        self.ask(|reply| Request::Pause(pausing, reply)).await
    }

    /// For its deadline and lifecycle.
    pub async fn change(&self, change: Change) -> Result<()> {
        self.ask(|reply| Request::Change(change, reply)).await
    }

    /// For its [`Narrowing`] and its grants. Returns once they are enforced.
    pub async fn narrow(&self, change: Change) -> Result<()> {
        self.ask(|reply| Request::Narrow(change, reply)).await
    }

    /// Its name as it is stored, which no other owner's can equal.
    pub(crate) fn qualified_name(&self) -> Option<Qualified> {
        Some(Qualified::new(&self.owner, self.name.as_ref()?))
    }

    /// For a new version of it on top of `parent`.
    pub(crate) fn origin<'a>(&'a self, parent: &'a VersionId, kind: VersionKind) -> Origin<'a> {
        Origin {
            parent: Some(parent),
            sandbox: Some(&self.id),
            kind,
        }
    }

    /// Makes a version the one that its row names.
    pub(crate) fn holder(&self, running: bool) -> Holder<'_> {
        let id = &self.id;
        Holder::Sandbox { id, running }
    }

    pub(crate) async fn plan<'a>(
        self: &'a Arc<Self>,
        settings: &'a Settings,
        services: &Services,
        egress: EgressState,
    ) -> Result<Plan<'a>> {
        static NO_DEFAULTS: LazyLock<Defaults> = LazyLock::new(Defaults::default);
        Ok(Plan {
            id: &self.id,
            attribution: self.attribution(),
            approver: Some(Arc::new(SandboxApprover {
                sandbox: Arc::downgrade(self),
                new_requests: services.new_requests.clone(),
            })),
            rules: settings.rules(&services.policies, &self.policy()).await?,
            egress,
            env: &settings.env,
            volumes: &settings.volumes,
            defaults: settings.vm.as_ref().map_or(&NO_DEFAULTS, |vm| &vm.defaults),
        })
    }

    /// Returns once the version is on disk and the worker is gone.
    pub async fn freeze(&self, keep: Keep) -> Result<()> {
        self.ask(|reply| Request::Freeze(keep, reply)).await
    }

    /// Returns the new version, or the current one of a frozen sandbox.
    pub async fn snapshot(&self, keep: Keep) -> Result<VersionId> {
        Ok(self.take(VersionKind::Snapshot, keep).await?.0)
    }

    /// A version that retention may delete.
    pub async fn periodic_snapshot(&self) -> Result<VersionId> {
        Ok(self.take(VersionKind::Periodic, Keep::Everything).await?.0)
    }

    pub async fn roll_back(&self, version: VersionId) -> Result<()> {
        self.ask(|reply| Request::RollBack(version, reply)).await
    }

    /// Takes a version off the list. Its files go once nothing builds on them.
    pub async fn forget(&self, version: VersionId) -> Result<()> {
        self.ask(|reply| Request::Forget(version, reply)).await
    }

    /// Keeps the disk and boots afresh.
    pub async fn reset(&self) -> Result<()> {
        self.ask(Request::Reset).await
    }

    pub(crate) async fn take(
        &self,
        kind: VersionKind,
        keep: Keep,
    ) -> Result<(VersionId, EgressState)> {
        self.ask(|reply| Request::Snapshot(kind, keep, reply)).await
    }

    pub async fn kill(&self) -> Result<()> {
        self.ask(Request::Kill).await
    }

    /// Returns once `policy` is enforced. A frozen sandbox is not woken.
    pub async fn apply(&self, policy: PolicyChoice) -> Result<()> {
        self.ask(|reply| Request::Enforce(Some(policy), reply))
            .await
    }

    /// Replaces the traffic token, and with `both` the access token too.
    pub async fn rotate_tokens(&self, both: bool) -> Result<()> {
        self.ask(|reply| Request::RotateToken(both, reply)).await
    }

    /// None unless its VM runs. Fails if it does but the agent is silent.
    pub async fn ports(&self) -> Result<Vec<Listener>> {
        let run = self.status.lock().open_run.clone();
        match run.filter(|run| run.vm.is_some() && run.held().is_none()) {
            Some(run) => run.ports().await,
            None => Ok(Vec::new()),
        }
    }

    /// Oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        self.status.lock().samples.iter().copied().collect()
    }

    /// Freezes and uploads it, and leaves it to whichever gateway takes it. Says whether it ran.
    pub async fn let_go(&self) -> Result<bool> {
        self.ask(Request::Leave).await
    }

    /// For one that another gateway has taken. Its actor halts it and ends.
    pub fn evict(&self) {
        if let Ok(actor) = self.actor() {
            actor.left.cancel();
        }
    }

    /// Returns once the sandbox has been killed, or has left this gateway.
    pub async fn gone(&self) {
        if let Ok(actor) = self.actor() {
            actor.requests.closed().await;
        }
    }

    /// Whether it may be used here at this moment.
    pub(crate) fn check_owned(&self) -> Result<()> {
        let actor = self.actor()?;
        if actor.left.is_cancelled() {
            return Err(Error::Moved);
        }
        actor.ownership.check()
    }

    fn actor(&self) -> Result<&ActorHandle> {
        match &self.location {
            Location::Local(actor) => Ok(actor),
            Location::Remote { .. } => Err(Error::Moved),
        }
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
        let waited = tokio::time::timeout(HOLD_TIMEOUT, released).await;
        match (waited, run.held()) {
            (Err(_), Some(cause)) => Err(Error::Unavailable(format!(
                "sandbox {} is paused, since {cause}",
                self.id
            ))),
            _ => Ok(()),
        }
    }

    fn without_actor(&self) -> Error {
        if self.is_here() {
            return Error::no_sandbox(&self.id);
        }
        Error::Moved
    }

    async fn take_lease(&self, is_traffic: bool) -> Result<Lease> {
        self.check_owned()?;
        if let Some(lease) = self.lease_open_run() {
            return Ok(lease);
        }
        self.outlast_hold().await?;
        let (reply, answer) = oneshot::channel();
        let request = Request::Lease(Instant::now(), is_traffic, reply);
        if let Err(mpsc::error::TrySendError::Full(_)) = self.actor()?.requests.try_send(request) {
            return Err(Error::Unavailable(
                "too many requests are waiting for this sandbox; try again shortly".into(),
            ));
        }
        answer.await.map_err(|_| self.without_actor())?
    }

    pub(crate) async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // An actor that has ended drops the request, and with it the reply.
        let _ = self.actor()?.requests.send(request(reply)).await;
        answer.await.map_err(|_| self.without_actor())?
    }
}

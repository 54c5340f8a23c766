//! All sandboxes of this gateway, and the changes that touch several at once.

mod copies;
mod guards;
mod monitor;
mod rows;

use std::sync::Arc;

use chrono::{DateTime, SubsecRound, Utc};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use postern_broker::EgressState;
use postern_common::names::{Qualified, SandboxId, VersionId, check_name};
use postern_common::{Access, Context, Error, Result, Token};

use postern_tenants::{DocumentReservation, GatewayPolicy, PolicyChoice, PolicyWrite};
use postern_vmm_worker::Keep;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::actor::{Inbox, Origin, SandboxActor};
use crate::builds::Builds;
use crate::directory::{Direction, Directory, Position, name_taken};
use crate::metrics::Transition;
use crate::ownership::shutting_down;
use crate::sandbox::{ActorHandle, Location, QUEUE_LENGTH, Request, Status};
use crate::{Sandbox, Services, Settings, State, shared};
pub use copies::MAX_FORKS;
pub use guards::Guarded;
pub use rows::Elsewhere;

/// How many sandboxes a gateway-wide change works on at a time.
const AT_ONCE: usize = 8;

pub struct Sandboxes {
    pub(crate) services: Arc<Services>,
    builds: Arc<Builds>,
    directory: Arc<Directory>,
}

/// What the gateway itself chooses for a sandbox.
struct Identity {
    id: SandboxId,
    created_at: DateTime<Utc>,
    traffic_token: Token,
    access_token: Token,
}

impl Identity {
    fn new(id: SandboxId) -> Identity {
        Identity {
            id,
            created_at: Utc::now(),
            traffic_token: Token::random(),
            access_token: Token::random(),
        }
    }
}

#[derive(Clone)]
pub struct NewSandbox {
    pub name: Option<String>,
    /// `None` takes the gateway's default.
    pub policy: Option<PolicyChoice>,
    pub settings: Settings,
}

type WithoutActor = (Arc<Sandbox>, Inbox);

impl Sandboxes {
    /// Follow it with [`Sandboxes::load`].
    pub fn new(services: Arc<Services>, builds: Arc<Builds>) -> Arc<Sandboxes> {
        Arc::new(Sandboxes {
            services,
            builds,
            directory: Arc::default(),
        })
    }

    /// Refuses what `create` would, so that a caller can ask before building a template.
    pub fn check(&self, new: &NewSandbox) -> Result<()> {
        if self.services.closing.is_cancelled() {
            return Err(shutting_down());
        }
        if let Some(name) = &new.name {
            check_name("sandbox", name)?;
            let qualified = Qualified::new(&new.settings.owner, name);
            if self.by_name(&qualified).is_some() {
                return Err(name_taken(name));
            }
        }
        if let Some(name) = new.policy.as_ref().and_then(PolicyChoice::name) {
            self.services.policies.named(name)?;
        }
        shared::check(new)?;
        new.settings.validate()
    }

    /// Starts a sandbox from the version `template`. Nothing is left of one that fails to start.
    pub async fn create(&self, new: NewSandbox, template: VersionId) -> Result<Arc<Sandbox>> {
        self.start(new, SandboxId::random(), template, EgressState::default())
            .await
    }

    async fn start(
        &self,
        new: NewSandbox,
        id: SandboxId,
        version: VersionId,
        egress: EgressState,
    ) -> Result<Arc<Sandbox>> {
        self.check(&new)?;
        let accounts = &self.services.accounts;
        accounts.admit_storage(&new.settings.owner)?;
        let sandbox_quota = accounts.of(&new.settings.owner).new_sandbox_quota()?;
        let listed = self.list_as(Identity::new(id), new)?;
        let sandbox = listed.0.clone();
        let stored = async {
            self.services.volumes.check_mounts_of(&sandbox).await?;
            self.insert_row(&sandbox, &version, &egress).await
        };
        if let Err(error) = stored.await {
            self.directory.remove(&sandbox);
            return Err(error);
        }
        let origin = Origin::Stored {
            first_start: Transition::Create,
            sandbox_quota,
            version,
            running: false,
            egress,
        };
        self.hand_over(listed, origin);
        if let Err(error) = sandbox.wake().await {
            let _ = sandbox.kill().await;
            return Err(error);
        }
        Ok(sandbox)
    }

    pub fn by_name(&self, name: &Qualified) -> Option<Arc<Sandbox>> {
        self.directory.get(name)
    }

    /// The id, owner and policy of a sandbox that lately ended, by its id or qualified name.
    pub async fn recall(&self, reference: &str) -> Result<(SandboxId, String, PolicyChoice)> {
        let former = self.services.store.former_sandbox(reference).await?;
        let former = former.ok_or_else(|| Error::no_sandbox(reference))?;
        let policy = serde_json::from_str(&former.policy).context("a stored policy is damaged")?;
        Ok((SandboxId::from_raw(former.id), former.owner, policy))
    }

    /// Names are guessable, so port URLs never take them.
    pub fn by_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.directory.get(id).filter(|found| *found.id == *id)
    }

    /// `None` for a remote one too, and once it has left.
    pub fn local(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.by_id(id).filter(|found| found.is_here())
    }

    /// Newest first.
    pub fn list(&self) -> Vec<Arc<Sandbox>> {
        self.walk(None, Direction::NewestFirst).collect()
    }

    /// Those beyond `after`, at a cost that follows how many are taken, not how many there are.
    pub fn walk(
        &self,
        after: Option<Position>,
        direction: Direction,
    ) -> impl Iterator<Item = Arc<Sandbox>> {
        self.directory.walk(after, direction)
    }

    /// Makes room for `count` sandboxes under these policies, perhaps in place of those of `replaced`.
    pub async fn reserve_documents(
        &self,
        owner: &str,
        wanted: Vec<PolicyChoice>,
        count: usize,
        replaced: Option<&Sandbox>,
    ) -> Result<Option<DocumentReservation>> {
        let held_by = |sandbox: &Sandbox| {
            let status = sandbox.status.lock();
            let narrowing = &status.settings.narrowing;
            narrowing.policies_with(Some(&status.policy))
        };
        let held = || {
            let own = self.list().into_iter().filter(|it| it.owner == owner);
            own.flat_map(|sandbox| held_by(&sandbox)).collect()
        };
        let freed = replaced.map(held_by).unwrap_or_default();
        let policies = &self.services.policies;
        policies
            .reserve_documents(owner, wanted, count, freed, held)
            .await
    }

    /// Stores a policy, and returns its revision once every sandbox under it enforces that.
    pub async fn set_policy(&self, name: &Qualified, write: PolicyWrite) -> Result<i64> {
        let revision = self.services.policies.set(name, write).await?;
        self.enforce_policy(name).await.map(|()| revision)
    }

    /// Returns once every sandbox under this stored policy enforces its latest text.
    pub async fn enforce_policy(&self, name: &Qualified) -> Result<()> {
        if self.services.policies.is_ceiling(name) {
            return self.enforce_ceiling().await;
        }
        self.builds.enforce(Some(name)).await;
        let affected = self.following(name);
        for_each(affected, async |sandbox| sandbox.refresh_policy().await).await
    }

    async fn enforce_ceiling(&self) -> Result<()> {
        self.builds.enforce(None).await;
        for_each(self.list(), async |sandbox| sandbox.refresh_policy().await).await
    }

    pub async fn remove_policy(&self, name: &Qualified) -> Result<()> {
        if let Some(sandbox) = self.following(name).first() {
            return Err(Error::Conflict(format!(
                "policy {name:?} is in use, by sandbox {} for one; apply another policy there \
                 first",
                sandbox.id
            )));
        }
        self.services.policies.remove(name).await?;
        self.builds.review().await;
        Ok(())
    }

    /// Replaces the default policy and the ceiling, and returns once the ceiling is enforced.
    pub async fn configure_policies(
        &self,
        default: GatewayPolicy,
        ceiling: Option<GatewayPolicy>,
    ) -> Result<()> {
        self.services.policies.configure(default, ceiling)?;
        self.enforce_ceiling().await
    }

    /// Refuses further wakes and freezes what runs. A VM that cannot be saved is left running
    /// for the next gateway to adopt.
    pub async fn shut_down(&self) -> Result<()> {
        self.services.closing.cancel();
        let save_and_stop = async |sandbox: Arc<Sandbox>| match sandbox.settings().vm {
            Some(_) => sandbox.freeze(Keep::Everything).await,
            None => sandbox.ask(Request::Disconnect).await,
        };
        let frozen = for_each(self.list(), save_and_stop).await;
        frozen.and(self.services.accounts.store_usage().await)
    }

    /// Refuses further wakes, waits for transitions, and stores what the next gateway needs in
    /// order to adopt the running VMs.
    pub async fn hand_on(&self) -> Result<()> {
        self.services.closing.cancel();
        let checkpoint = async |sandbox: Arc<Sandbox>| sandbox.ask(Request::Checkpoint).await;
        let stored = for_each(self.list(), checkpoint).await;
        stored.and(self.services.accounts.store_usage().await)
    }

    fn following(&self, policy: &Qualified) -> Vec<Arc<Sandbox>> {
        let mut all = self.list();
        all.retain(|sandbox| sandbox.policy().name() == Some(policy));
        all
    }

    /// Claims the id and name. Requests queue until the sandbox is handed to an actor.
    fn list_as(&self, identity: Identity, new: NewSandbox) -> Result<WithoutActor> {
        let (sandbox, inbox) = self.assemble_local(identity, new);
        self.directory.insert(&sandbox)?;
        Ok((sandbox, inbox))
    }

    fn assemble_local(&self, identity: Identity, new: NewSandbox) -> WithoutActor {
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let left = CancellationToken::new();
        let location = Location::Local(ActorHandle {
            requests: sender,
            left: left.clone(),
            ownership: self.services.ownership.clone(),
        });
        let sandbox = self.assemble(identity, new, location);
        (sandbox, Inbox { requests, left })
    }

    fn assemble(&self, identity: Identity, new: NewSandbox, location: Location) -> Arc<Sandbox> {
        let owner = new.settings.owner.clone();
        let status = Status {
            state: State::Frozen,
            worker: None,
            access: Access {
                public: new.settings.public,
                traffic_token: new.settings.with_derived(&identity.traffic_token),
                access_token: new.settings.with_derived(&identity.access_token),
                ingress: Arc::new(new.settings.ingress.clone()),
            },
            settings: new.settings,
            policy: (new.policy).unwrap_or_else(|| self.services.policies.default_choice()),
            open_run: None,
            version: None,
            samples: Default::default(),
        };
        Arc::new(Sandbox {
            id: identity.id,
            name: new.name,
            owner,
            // As the database has it, so that pages of a list hold across a restart.
            created_at: identity.created_at.trunc_subsecs(3),
            status: Mutex::new(status),
            waiters: Default::default(),
            policy_turn: Default::default(),
            merge_turn: Arc::default(),
            location,
        })
    }

    fn hand_over(&self, (sandbox, inbox): WithoutActor, origin: Origin) {
        let (services, directory) = (self.services.clone(), self.directory.clone());
        SandboxActor::spawn(services, directory, sandbox, origin, inbox);
    }
}

/// Visits every sandbox even if some fail, and returns the first failure.
pub async fn for_each<F: Future<Output = Result<()>>>(
    sandboxes: Vec<Arc<Sandbox>>,
    action: impl Fn(Arc<Sandbox>) -> F,
) -> Result<()> {
    let actions: Vec<F> = sandboxes.into_iter().map(action).collect();
    let results: Vec<_> = stream::iter(actions)
        .buffer_unordered(AT_ONCE)
        .collect()
        .await;
    // One that was killed meanwhile needs nothing more, and other gateways see to their own.
    let gone = |result: &Result<()>| matches!(result, Err(Error::NotFound(_) | Error::Moved));
    results.into_iter().filter(|result| !gone(result)).collect()
}

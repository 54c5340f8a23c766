//! All sandboxes of this gateway, and the changes that touch several at once.

mod guards;
mod rows;

use std::sync::Arc;

use chrono::{DateTime, SubsecRound, Utc};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use postern_broker::EgressState;
use postern_netpolicy::Policy;
use postern_proxy::{Access, Token};
use postern_store::Tokens;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use crate::actor::{Origin, SandboxActor};
use crate::directory::{Direction, Directory, Position, name_taken};
use crate::names::{check_name, new_id, new_token, qualify};
use crate::node::{Moves, NodePlacement, Progress};
use crate::sandbox::{QUEUE_LENGTH, Request, Status};
use crate::{
    Context, Error, GatewayPolicy, Host, Keep, PolicyChoice, Result, Sandbox, Settings, State,
};
pub use guards::Guarded;
use rows::row_of;

/// How many sandboxes a gateway-wide change works on at a time.
const AT_ONCE: usize = 8;

pub struct Sandboxes {
    pub host: Arc<Host>,
    pub(crate) directory: Arc<Directory>,
    pub(crate) progress: tokio::sync::Mutex<Progress>,
    /// What other nodes' changes have set going here.
    pub(crate) acts: TaskTracker,
    pub(crate) moves: Moves,
}

pub(crate) struct Identity<'a> {
    id: &'a str,
    created_at: DateTime<Utc>,
    tokens: &'a Tokens,
}

#[derive(Clone)]
pub struct NewSandbox {
    pub name: Option<String>,
    /// `None` takes the gateway's default.
    pub policy: Option<PolicyChoice>,
    pub settings: Settings,
}

/// What a new sandbox starts from.
pub(crate) struct Seed {
    pub id: String,
    pub version: String,
    pub egress: EgressState,
}

type Unowned = (Arc<Sandbox>, mpsc::Receiver<Request>);

impl Sandboxes {
    /// Refuses what `create` would, so that a caller can ask before building a template.
    pub fn check(&self, new: &NewSandbox) -> Result<()> {
        if self.host.closing.is_cancelled() {
            return Err(Error::shutting_down());
        }
        if let Some(name) = &new.name {
            check_name("sandbox", name)?;
            if self.find(&qualify(&new.settings.owner, name)).is_ok() {
                return Err(name_taken(name));
            }
        }
        if let Some(name) = new.policy.as_ref().and_then(PolicyChoice::name) {
            self.host.policies.named(name)?;
        }
        new.settings.validate()
    }

    /// Starts a sandbox from the version `template`. Nothing is left of one that fails to start.
    pub async fn create(&self, new: NewSandbox, template: String) -> Result<Arc<Sandbox>> {
        let seed = Seed {
            id: new_id(),
            version: template,
            egress: EgressState::default(),
        };
        self.start(new, seed).await
    }

    pub(crate) async fn start(&self, new: NewSandbox, seed: Seed) -> Result<Arc<Sandbox>> {
        self.check(&new)?;
        self.host.accounts.admit_storage(&new.settings.owner)?;
        let sandbox_quota = self
            .host
            .accounts
            .of(&new.settings.owner)
            .new_sandbox_quota()?;
        let tokens = new_tokens();
        let identity = Identity {
            id: &seed.id,
            created_at: Utc::now(),
            tokens: &tokens,
        };
        let listed = self.list_as(identity, new)?;
        let sandbox = listed.0.clone();
        if let Err(error) = self.insert_row(&sandbox, &seed, tokens).await {
            self.directory.remove(&sandbox);
            return Err(error);
        }
        self.hand_over(listed, Origin::New(seed, sandbox_quota));
        if let Err(error) = sandbox.wake().await {
            let _ = sandbox.kill().await;
            return Err(error);
        }
        Ok(sandbox)
    }

    /// By id or [qualified](qualify) name.
    pub fn find(&self, reference: &str) -> Result<Arc<Sandbox>> {
        let found = self.directory.get(reference);
        found.ok_or_else(|| Error::no_sandbox(reference))
    }

    /// The id, owner and policy of a sandbox that lately ended.
    pub async fn recall(&self, reference: &str) -> Result<(String, String, PolicyChoice)> {
        let former = self.host.store.former_sandbox(reference).await?;
        let former = former.ok_or_else(|| Error::no_sandbox(reference))?;
        let policy = serde_json::from_str(&former.policy).context("a stored policy is damaged")?;
        Ok((former.id, former.owner, policy))
    }

    /// Names are guessable, so port URLs never take them.
    pub fn by_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.directory.get(id).filter(|found| found.id == id)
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

    /// Stores a policy, and returns once every sandbox under it enforces the new text.
    pub async fn set_policy(&self, name: &str, policy: Policy) -> Result<()> {
        self.host.policies.set(name, policy).await?;
        self.enforce_policy(name).await
    }

    pub(crate) async fn enforce_policy(&self, name: &str) -> Result<()> {
        if self.host.policies.is_ceiling(name) {
            return self.enforce_ceiling().await;
        }
        self.host.builds.enforce(Some(name)).await;
        let affected = self.following(name);
        for_each(affected, async |sandbox| sandbox.refresh_policy().await).await
    }

    async fn enforce_ceiling(&self) -> Result<()> {
        self.host.builds.enforce(None).await;
        for_each(self.list(), async |sandbox| sandbox.refresh_policy().await).await
    }

    pub async fn remove_policy(&self, name: &str) -> Result<()> {
        if let Some(sandbox) = self.following(name).first() {
            return Err(Error::Conflict(format!(
                "policy {name:?} is in use, by sandbox {} for one; apply another policy there \
                 first",
                sandbox.id
            )));
        }
        self.host.policies.remove(name).await?;
        self.host.builds.review().await;
        Ok(())
    }

    /// Replaces the default policy and the ceiling, and returns once the ceiling is enforced.
    pub async fn configure_policies(
        &self,
        default: GatewayPolicy,
        ceiling: Option<GatewayPolicy>,
    ) -> Result<()> {
        self.host.policies.configure(default, ceiling)?;
        self.enforce_ceiling().await
    }

    /// Refuses further wakes and freezes what runs. A VM that cannot be saved is left running
    /// for the next gateway to adopt.
    pub async fn shut_down(&self) -> Result<()> {
        self.host.closing.cancel();
        let save_and_stop = async |sandbox: Arc<Sandbox>| match sandbox.settings().vm {
            Some(_) => sandbox.freeze(Keep::Everything).await,
            None => sandbox.ask(Request::Disconnect).await,
        };
        let frozen = for_each(self.list(), save_and_stop).await;
        frozen.and(self.host.accounts.store_usage().await)
    }

    /// Refuses further wakes, waits for transitions, and stores what the next gateway needs in
    /// order to adopt the running VMs.
    pub async fn hand_on(&self) -> Result<()> {
        self.host.closing.cancel();
        let stored = for_each(self.list(), async |sandbox| sandbox.checkpoint().await).await;
        stored.and(self.host.accounts.store_usage().await)
    }

    fn following(&self, policy: &str) -> Vec<Arc<Sandbox>> {
        let mut all = self.list();
        all.retain(|sandbox| sandbox.policy().name() == Some(policy));
        all
    }

    /// Claims the id and name. Requests queue until the sandbox is handed to an actor.
    fn list_as(&self, identity: Identity<'_>, new: NewSandbox) -> Result<Unowned> {
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let sandbox = self.assemble(identity, new, NodePlacement::here(&self.host, None), sender);
        self.directory.insert(&sandbox)?;
        Ok((sandbox, requests))
    }

    pub(crate) fn assemble(
        &self,
        Identity {
            id,
            created_at,
            tokens,
        }: Identity<'_>,
        new: NewSandbox,
        placement: NodePlacement,
        requests: mpsc::Sender<Request>,
    ) -> Arc<Sandbox> {
        let owner = new.settings.owner.clone();
        let status = Status {
            state: State::Frozen,
            worker: None,
            access: Access {
                public: new.settings.public,
                traffic_token: new.settings.lend(&Token::new(tokens.traffic.to_string())),
                access_token: new.settings.lend(&Token::new(tokens.access.to_string())),
                ingress: Arc::new(new.settings.ingress.clone()),
            },
            settings: new.settings,
            policy: (new.policy).unwrap_or_else(|| self.host.policies.default_choice()),
            open_run: None,
            version: None,
            samples: Default::default(),
        };
        Arc::new(Sandbox {
            id: id.to_owned(),
            name: new.name,
            owner,
            // As the database has it, so that pages of a list hold across a restart.
            created_at: created_at.trunc_subsecs(3),
            status: Mutex::new(status),
            placement,
            requests,
        })
    }

    fn hand_over(&self, (sandbox, requests): Unowned, origin: Origin) {
        let (host, directory) = (self.host.clone(), self.directory.clone());
        SandboxActor::spawn(host, directory, sandbox, origin, requests);
    }
}

/// Visits every sandbox even if some fail, and returns the first failure.
pub(crate) async fn for_each<F: Future<Output = Result<()>>>(
    sandboxes: Vec<Arc<Sandbox>>,
    action: impl Fn(Arc<Sandbox>) -> F,
) -> Result<()> {
    let actions: Vec<F> = sandboxes.into_iter().map(action).collect();
    let results: Vec<_> = stream::iter(actions)
        .buffer_unordered(AT_ONCE)
        .collect()
        .await;
    // One that was killed meanwhile needs nothing more, and other nodes see to their own.
    let gone = |result: &Result<()>| matches!(result, Err(Error::NotFound(_) | Error::Moved));
    results.into_iter().filter(|result| !gone(result)).collect()
}

fn new_tokens() -> Tokens {
    Tokens {
        traffic: new_token().into(),
        access: new_token().into(),
    }
}

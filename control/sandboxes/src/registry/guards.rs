//! Sandboxes that are only a network, for the commands of `postern guard`.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use postern_broker::EgressState;
use postern_common::names::SandboxId;
use postern_common::{Error, Result, Token};
use postern_netpolicy::{Link, Namespace};

use super::rows::row_of;
use super::{Identity, NewSandbox, Sandboxes};
use crate::Sandbox;
use crate::actor::Origin;
use crate::guard_record::GuardRecord;
use crate::ownership::shutting_down;
use crate::run::Run;

/// What `postern guard` needs to start its command.
pub struct Guarded {
    pub sandbox: Arc<Sandbox>,
    pub namespace: Namespace,
    /// For [`Sandboxes::resume_guard`]. It is emptied when the sandbox is killed.
    pub record: OwnedFd,
    pub env: BTreeMap<String, String>,
    pub trusted_pem: String,
}

impl Sandboxes {
    /// Makes a sandbox that is only a network, for a command's namespace or a new one. It lasts until killed.
    pub async fn guard(&self, new: NewSandbox, namespace: Option<Namespace>) -> Result<Guarded> {
        let identity = Identity::new(SandboxId::random());
        self.start_guard(identity, new, namespace, None, EgressState::default())
            .await
    }

    /// Serves a command that outlived its gateway, with the id, tokens and policy that it last had.
    /// With `owner`, only that owner's.
    pub async fn resume_guard(
        &self,
        namespace: Namespace,
        record: OwnedFd,
        owner: Option<&str>,
    ) -> Result<Guarded> {
        if self.services.closing.is_cancelled() {
            return Err(shutting_down());
        }
        let (record, mut saved) = GuardRecord::open(record, &namespace)?;
        if owner.is_some_and(|owner| owner != saved.settings.owner) {
            return Err(Error::Invalid("the command is another owner's".into()));
        }
        // Keys may have been deleted while it was away.
        let keys: HashSet<_> = self.services.store.key_ids().await?.into_iter().collect();
        let holders = &mut saved.settings.token_holders;
        holders.retain(|key, _| keys.contains(key));
        let identity = Identity {
            id: saved.id,
            created_at: saved.created_at,
            traffic_token: Token::new(saved.traffic_token),
            access_token: Token::new(saved.access_token),
        };
        let new = NewSandbox {
            name: saved.name,
            policy: Some(saved.policy),
            settings: saved.settings,
        };
        self.start_guard(identity, new, Some(namespace), Some(record), saved.egress)
            .await
    }

    async fn start_guard(
        &self,
        identity: Identity,
        new: NewSandbox,
        namespace: Option<Namespace>,
        record: Option<GuardRecord>,
        egress: EgressState,
    ) -> Result<Guarded> {
        self.check(&new)?;
        let settings = new.settings.clone();
        let listed = self.list_as(identity, new)?;
        let sandbox = listed.0.clone();
        let start = async {
            self.services.volumes.check_mounts_of(&sandbox).await?;
            let plan = sandbox.plan(&settings, &self.services, egress).await?;
            self.services.ownership.check()?;
            let run = Run::guarded(&self.services, &plan, Link::Command(namespace)).await?;
            let missing = || Error::Failed("the network has no side for a command".into());
            let namespace = run.egress.network().guest_namespace().ok_or_else(missing)?;
            let record = record.map_or_else(|| GuardRecord::create(namespace), Ok)?;
            record.save(&sandbox, plan.egress.clone())?;
            let guarded = Guarded {
                sandbox: sandbox.clone(),
                namespace: namespace.clone(),
                record: record.share()?,
                env: plan.environment(),
                trusted_pem: self.services.broker.trusted_pem().to_owned(),
            };
            let row = row_of(&sandbox, "", &plan.egress)?;
            self.services.store.insert_guard(&row).await?;
            Ok((Origin::Guarded(Box::new(run), record), guarded))
        };
        let started: Result<_> = start.await;
        let (origin, guarded) = started.inspect_err(|_| self.directory.remove(&sandbox))?;
        self.hand_over(listed, origin);
        Ok(guarded)
    }
}

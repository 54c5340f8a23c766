//! Sandboxes that are only a network, for the commands of `postern guard`.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use chrono::Utc;
use postern_broker::EgressState;
use postern_netpolicy::{Link, Namespace};
use postern_store::Tokens;

use super::{Identity, NewSandbox, Sandboxes, new_tokens, row_of};
use crate::actor::Origin;
use crate::guard_record::GuardRecord;
use crate::names::new_id;
use crate::run::{Plan, Run};
use crate::{Context, Defaults, Error, Result, Sandbox};

/// What `postern guard` needs to start its command.
pub struct Guarded {
    pub sandbox: Arc<Sandbox>,
    pub namespace: OwnedFd,
    /// For [`Sandboxes::resume_guard`]. It is emptied when the sandbox is killed.
    pub record: OwnedFd,
    pub env: BTreeMap<String, String>,
    pub trusted_pem: String,
}

/// What a command brings from an earlier gateway.
struct Resumed {
    namespace: Namespace,
    record: GuardRecord,
    egress: EgressState,
}

impl Sandboxes {
    /// Makes a sandbox that is only a network. It lasts until killed.
    pub async fn guard(&self, new: NewSandbox) -> Result<Guarded> {
        let identity = Identity {
            id: &new_id(),
            created_at: Utc::now(),
            tokens: &new_tokens(),
        };
        self.start_guard(identity, new, None).await
    }

    /// Serves a command that outlived its gateway, with the id, tokens and policy that it last had.
    pub async fn resume_guard(&self, namespace: OwnedFd, record: OwnedFd) -> Result<Guarded> {
        if self.host.closing.is_cancelled() {
            return Err(Error::shutting_down());
        }
        let namespace = Namespace::from(namespace);
        let (record, mut saved) = GuardRecord::open(record, &namespace)?;
        // Keys may have been deleted while it was away.
        let keys: HashSet<_> = self.host.store.key_ids().await?.into_iter().collect();
        saved.settings.borrowers.retain(|key, _| keys.contains(key));
        let identity = Identity {
            id: &saved.id,
            created_at: saved.created_at,
            tokens: &Tokens {
                traffic: saved.traffic_token.into(),
                access: saved.access_token.into(),
            },
        };
        let new = NewSandbox {
            name: saved.name,
            policy: Some(saved.policy),
            settings: saved.settings,
        };
        let resumed = Resumed {
            namespace,
            record,
            egress: saved.egress,
        };
        self.start_guard(identity, new, Some(resumed)).await
    }

    async fn start_guard(
        &self,
        identity: Identity<'_>,
        new: NewSandbox,
        resumed: Option<Resumed>,
    ) -> Result<Guarded> {
        self.check(&new)?;
        let settings = new.settings.clone();
        let tokens = Tokens {
            traffic: identity.tokens.traffic.clone(),
            access: identity.tokens.access.clone(),
        };
        let listed = self.list_as(identity, new)?;
        let sandbox = listed.0.clone();
        let (link, record, egress) = match resumed {
            Some(it) => (Link::Relink(it.namespace), Some(it.record), it.egress),
            None => (Link::Veth, None, EgressState::default()),
        };
        let start = async {
            let plan = Plan {
                id: &sandbox.id,
                owner: &sandbox.owner,
                rules: self.host.rules_of(&sandbox.policy(), &settings).await?,
                egress,
                env: &settings.env,
                defaults: &Defaults::default(),
            };
            self.host.check_fencing_deadline()?;
            let run = Run::guarded(&self.host, &plan, link).await?;
            let missing = || Error::Failed("the network has no side for a command".into());
            let namespace = run.egress.network().guest_namespace().ok_or_else(missing)?;
            let record = record.map_or_else(|| GuardRecord::create(namespace), Ok)?;
            record.save(&sandbox, plan.egress.clone())?;
            let namespace = namespace.as_fd().try_clone_to_owned();
            let guarded = Guarded {
                sandbox: sandbox.clone(),
                namespace: namespace.context("cannot share the namespace")?,
                record: record.share()?,
                env: plan.environment(),
                trusted_pem: self.host.broker.trusted_pem().to_owned(),
            };
            let row = row_of(&sandbox, String::new(), &plan.egress, tokens)?;
            self.host.store.insert_guard(&row).await?;
            Ok((Origin::Guarded(run, record), guarded))
        };
        let started: Result<_> = start.await;
        let (origin, guarded) = started.inspect_err(|_| self.directory.remove(&sandbox))?;
        self.hand_over(listed, origin);
        Ok(guarded)
    }
}

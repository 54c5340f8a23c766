//! Keeps this node's copy of what the others change.
//!
//! Each node knows every sandbox, and a sandbox changes node only through the database.

mod claiming;
mod stranded;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_common::names::VersionId;
use postern_common::{Error, KeyedMutex, Result};
use postern_sandboxes::{Builds, Elsewhere, Host, Sandbox, Sandboxes, Settings, State, for_each};
use postern_store::{Cursor, Keys, OwnedSandbox, Store};
use postern_tenants::{Accounts, Amounts, Charge, Policies, Secrets};
use postern_versions::{Bucket, Versions};
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

use crate::lease::Lease;

/// What a node shares with the others.
pub struct Services {
    pub store: Arc<Store>,
    pub secrets: Arc<Secrets>,
    pub policies: Arc<Policies>,
    pub accounts: Arc<Accounts>,
    pub versions: Arc<Versions>,
    pub bucket: Arc<dyn Bucket>,
    pub builds: Arc<Builds>,
    pub sandboxes: Arc<Sandboxes>,
    pub host: Arc<Host>,
}

pub struct Mirror {
    pub(crate) services: Services,
    pub(crate) lease: Arc<Lease>,
    /// How far the copy has come, and when the reading that got it there began.
    progress: tokio::sync::Mutex<(Cursor, Instant)>,
    /// What other nodes' changes have set going here.
    effects: TaskTracker,
    /// What each remote sandbox counts for in its owner's account.
    charges: Mutex<HashMap<String, Charge>>,
    recoveries: Mutex<HashMap<String, Recovery>>,
    /// By sandbox. Held while it is claimed, or what is left of it here is cleared.
    locks: KeyedMutex,
    /// The sandboxes that were taken from this node and may have left a VM, with any actor.
    departed: Mutex<HashMap<String, Option<Arc<Sandbox>>>>,
}

/// The last time that a sandbox went on from an older state because its node was lost. Stored as
/// JSON under the database's schema version.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recovery {
    pub at: DateTime<Utc>,
    pub lost_node: String,
    pub version: VersionId,
    pub saved_at: Option<DateTime<Utc>>,
}

impl Mirror {
    /// Loads the sandboxes of all nodes. `cursor` is from before any of `services` read a row.
    pub async fn open(
        lease: Arc<Lease>,
        services: Services,
        cursor: Cursor,
        is_database_current: bool,
    ) -> Result<Arc<Mirror>> {
        let rows = services.store.owned_sandboxes(&Keys::All).await?;
        let strandings = services.store.strandings().await?;
        let departed = strandings.iter().map(|it| (it.sandbox.clone(), None));
        let mirror = Arc::new(Mirror {
            services,
            lease,
            progress: (cursor, Instant::now()).into(),
            effects: TaskTracker::new(),
            charges: Mutex::default(),
            recoveries: Mutex::default(),
            locks: KeyedMutex::default(),
            departed: Mutex::new(departed.collect()),
        });
        // It takes tasks all the same, and now says when there are none.
        mirror.effects.close();
        let (own, others): (Vec<_>, Vec<_>) = rows.into_iter().partition(|it| mirror.is_ours(it));
        let stranded = strandings.into_iter().map(|it| (it.sandbox, it.version));
        let elsewhere = Elsewhere {
            ids: others.iter().map(|it| it.row.id.clone()).collect(),
            stranded: stranded.collect(),
        };
        own.iter().for_each(|owned| mirror.note_placement(owned));
        let own = own.into_iter().map(|it| it.row).collect();
        let sandboxes = &mirror.services.sandboxes;
        sandboxes.load(own, elsewhere, is_database_current).await?;
        for owned in others {
            mirror.show_remote(owned).await?;
        }
        let versions = mirror.services.versions.clone();
        tokio::spawn(async move { versions.keep_uploading().await });
        Ok(mirror)
    }

    pub(crate) fn recovery_of(&self, id: &str) -> Option<Recovery> {
        self.recoveries.lock().get(id).cloned()
    }

    /// Learns all that was committed before the call. Callers that wait together share one reading.
    pub(crate) async fn catch_up(self: &Arc<Self>) -> Result<()> {
        let asked = Instant::now();
        let services = &self.services;
        let mut progress = self.progress.lock().await;
        let (cursor, last_begun) = &*progress;
        if *last_begun > asked {
            return Ok(());
        }
        let begun = Instant::now();
        let changes = services.store.changes(cursor).await?;
        services.secrets.refresh(&changes.secrets).await?;
        for name in services.policies.refresh(&changes.policies).await? {
            let all = services.sandboxes.clone();
            self.act(async move { all.enforce_policy(&name).await });
        }
        services.accounts.refresh(&changes.accounts).await?;
        services.versions.refresh(&changes.versions).await?;
        self.refresh_sandboxes(&changes.sandboxes).await?;
        self.revoke_tokens_of_deleted(&changes.api_keys).await?;
        *progress = (changes.cursor, begun);
        Ok(())
    }

    /// Returns once this node's sandboxes and builds are under what it has learnt so far.
    pub(crate) async fn enforced(&self) {
        self.effects.wait().await;
        self.services.builds.review().await;
    }

    /// Apart from the reading, which one busy sandbox must not hold up.
    fn act(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        self.effects.spawn(async {
            if let Err(error) = work.await {
                tracing::warn!("cannot apply another node's change: {error}");
            }
        });
    }

    async fn refresh_sandboxes(self: &Arc<Self>, ids: &Keys) -> Result<()> {
        let mut deleted = match ids {
            Keys::Only(ids) if ids.is_empty() => return Ok(()),
            Keys::Only(ids) => ids.clone(),
            // One that is being created has no row yet.
            Keys::All => {
                let all = self.services.sandboxes.list();
                let stored = all.iter().filter(|it| it.has_row());
                stored.map(|it| it.id.to_string()).collect()
            }
        };
        let rows = self.services.store.owned_sandboxes(ids).await?;
        // A standby that lagged lacks rows too, and its word must delete nothing.
        self.services.store.check_generation().await?;
        for owned in rows {
            deleted.remove(&owned.row.id);
            let is_ours = self.is_ours(&owned);
            let known = self.services.sandboxes.by_id(&owned.row.id);
            // Its actor knows it better than the row does, also if it has just ended it.
            if is_ours && known.is_none_or(|known| known.is_here()) {
                continue;
            }
            self.show_remote(owned).await?;
        }
        for id in deleted {
            self.evict(&id);
            self.services.sandboxes.unlist(&id);
            self.charges.lock().remove(&id);
            self.recoveries.lock().remove(&id);
        }
        Ok(())
    }

    fn is_ours(&self, owned: &OwnedSandbox) -> bool {
        owned.node.as_ref() == Some(&self.lease.id)
    }

    /// Ends what it counted for elsewhere. A recovery is only shown, so a damaged one is left out.
    fn note_placement(&self, owned: &OwnedSandbox) {
        let id = &owned.row.id;
        if self.is_ours(owned) {
            self.charges.lock().remove(id);
        }
        let recovery = owned.recovery.as_deref().map(serde_json::from_str);
        match recovery {
            Some(Ok(recovery)) => self.recoveries.lock().insert(id.clone(), recovery),
            _ => self.recoveries.lock().remove(id),
        };
    }

    async fn show_remote(self: &Arc<Self>, owned: OwnedSandbox) -> Result<()> {
        let versions = &self.services.versions;
        self.evict(&owned.row.id);
        if !owned.row.version.is_empty() {
            versions
                .learn(&VersionId::from_raw(&owned.row.version))
                .await?;
        }
        self.note_placement(&owned);
        let sandbox = self.services.sandboxes.show_remote(owned.row, owned.node);
        let machine = sandbox.settings().vm.map(|vm| vm.admitted());
        let running = machine.filter(|_| sandbox.state() == State::Running);
        let own = versions.made_by(&sandbox.id);
        let amounts = Amounts {
            sandboxes: machine.is_some().into(),
            running: running.is_some().into(),
            cpu_count: running.map_or(0, |it| it.cpus.into()),
            memory_mib: running.map_or(0, |it| it.memory_mib.into()),
            stored_bytes: own.iter().map(|it| it.details.layer.bytes()).sum(),
            templates: 0,
        };
        let disk_bytes = own.iter().map(|it| it.details.layer.disk_bytes).sum();
        let account = self.services.accounts.of(&sandbox.owner);
        let charge = account.charge(amounts, disk_bytes);
        self.charges.lock().insert(sandbox.id.to_string(), charge);
        Ok(())
    }

    async fn revoke_tokens_of_deleted(&self, keys: &Keys) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        // Before the keys are read, so that a new one is not taken for a deleted one.
        let mut own = self.services.sandboxes.list();
        own.retain(|it| it.is_here());
        let mut deleted: BTreeSet<_> = own.iter().flat_map(|it| token_holders(it)).collect();
        let existing: HashSet<_> = self.services.store.key_ids().await?.into_iter().collect();
        deleted.retain(|key| !existing.contains(key));
        own.retain(|sandbox| token_holders(sandbox).iter().any(|it| deleted.contains(it)));
        self.act(for_each(own, move |sandbox| {
            let deleted = deleted.clone();
            let forget = move |settings: &mut Settings| {
                settings
                    .token_holders
                    .retain(|key, _| !deleted.contains(key));
                Ok(())
            };
            async move { sandbox.change(Box::new(forget)).await }
        }));
        Ok(())
    }
}

/// For work that holds up the reading of changes, without which the node halts. A query that a
/// partition has cut may never return.
pub(crate) async fn unless_database_hangs<T>(
    time_limit: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let done = tokio::time::timeout(time_limit, work).await;
    done.map_err(|_| Error::Unavailable("the database is slow; try again shortly".into()))?
}

fn token_holders(sandbox: &Sandbox) -> Vec<String> {
    sandbox.settings().token_holders.into_keys().collect()
}

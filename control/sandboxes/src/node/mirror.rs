//! Keeps this node's copy of what the others change.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postern_store::{Cursor, Keys, OwnedSandbox};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{NodePlacement, Recovery};
use crate::registry::for_each;
use crate::sandbox::Request;
use crate::{Amounts, Error, Result, Sandbox, Sandboxes, Settings, State};

/// Nobody reads it.
static NO_OWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| mpsc::channel(1).0);

/// How far the copy has come, and when the reading that got it there began.
pub(crate) type Progress = Option<(Cursor, Instant)>;

impl Sandboxes {
    /// Learns all that was committed before the call. Callers that wait together share one reading.
    pub async fn catch_up(self: &Arc<Self>) -> Result<()> {
        let (asked, host) = (Instant::now(), &self.host);
        let mut progress = self.progress.lock().await;
        let Some((cursor, _)) = progress.as_ref().filter(|(_, begun)| *begun <= asked) else {
            return Ok(());
        };
        let begun = Instant::now();
        let changes = host.store.changes(cursor).await?;
        host.secrets.refresh(&changes.secrets).await?;
        for name in host.policies.refresh(&changes.policies).await? {
            let all = self.clone();
            self.act(async move { all.enforce_policy(&name).await });
        }
        host.accounts.refresh(&changes.accounts).await?;
        host.versions.refresh(&changes.versions).await?;
        self.refresh_sandboxes(&changes.sandboxes).await?;
        self.recall_tokens_of_deleted(&changes.api_keys).await?;
        *progress = Some((changes.cursor, begun));
        Ok(())
    }

    /// Returns once this node's sandboxes and builds are under what it has learnt so far.
    pub async fn enforced(&self) {
        self.acts.wait().await;
        self.host.builds.review().await;
    }

    /// Apart from the reading, which one busy sandbox must not hold up.
    fn act(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        self.acts.spawn(async {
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
                let stored = self.list().into_iter().filter(|it| it.is_stored());
                stored.map(|it| it.id.clone()).collect()
            }
        };
        let rows = self.host.store.owned_sandboxes(ids).await?;
        // A standby that lagged lacks rows too, and its word must delete nothing.
        self.host.store.check_generation().await?;
        for owned in rows {
            deleted.remove(&owned.row.id);
            let is_ours = self.is_ours(&owned);
            let known = self.by_id(&owned.row.id);
            // Its actor knows it better than the row does, also if it has just ended it.
            if is_ours && known.is_none_or(|known| known.is_here()) {
                continue;
            }
            self.mirror(owned).await?;
        }
        for id in deleted {
            self.host.store.clear_damage(Sandbox::ROW, &id);
            self.evict(&id);
            if let Some(known) = self.by_id(&id) {
                self.directory.remove(&known);
            }
        }
        Ok(())
    }

    pub(crate) fn is_ours(&self, owned: &OwnedSandbox) -> bool {
        owned.node.as_ref() == self.host.member.as_ref().map(|member| &member.node)
    }

    pub(crate) async fn mirror(self: &Arc<Self>, mut owned: OwnedSandbox) -> Result<()> {
        let (new, _) = self.decode(&mut owned.row);
        let (row, host) = (&owned.row, &self.host);
        self.evict(&row.id);
        let head = Some(row.version.clone()).filter(|head| !head.is_empty());
        if let Some(head) = &head {
            host.versions.learn(head).await?;
        }
        let machine = new.settings.vm.as_ref().map(|vm| vm.machine);
        let running = machine.filter(|_| row.running);
        let own = host.versions.made_by(&row.id);
        let amounts = Amounts {
            sandboxes: machine.is_some().into(),
            running: running.is_some().into(),
            cpu_count: running.map_or(0, |it| it.cpus.into()),
            memory_mib: running.map_or(0, |it| it.memory_mib.into()),
            stored_bytes: own.iter().map(|it| it.details.layer.bytes()).sum(),
            templates: 0,
        };
        let disk_bytes = own.iter().map(|it| it.details.layer.disk_bytes).sum();
        let share = host
            .accounts
            .of(&new.settings.owner)
            .remote_quota(amounts, disk_bytes);
        let placement = NodePlacement {
            node: owned.node.clone(),
            recovery: recovery_of(&owned),
            left: CancellationToken::new(),
            fencing_deadline: None,
            share: Mutex::new(Some(share)),
        };
        placement.left.cancel();
        let mirror = self.assemble(row.into(), new, placement, NO_OWNER.clone());
        {
            let mut status = mirror.status.lock();
            let saver = head.as_ref().and_then(|it| host.versions.memory_worker(it));
            status.worker = saver.or(machine.and(host.worker().ok()));
            status.state = match saver {
                _ if row.running => State::Running,
                Some(_) => State::Frozen,
                None => State::Stopped,
            };
            status.version = head;
        }
        self.directory.replace(&mirror);
        Ok(())
    }

    async fn recall_tokens_of_deleted(&self, keys: &Keys) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        // Before the keys are read, so that a new one is not taken for a deleted one.
        let own = Vec::from_iter(self.list().into_iter().filter(|it| it.is_here()));
        let mut deleted: BTreeSet<_> = own.iter().flat_map(|it| borrowers(it)).collect();
        let existing: HashSet<_> = self.host.store.key_ids().await?.into_iter().collect();
        deleted.retain(|key| !existing.contains(key));
        let lent =
            |sandbox: &Arc<Sandbox>| borrowers(sandbox).iter().any(|it| deleted.contains(it));
        let lenders = Vec::from_iter(own.into_iter().filter(lent));
        self.act(for_each(lenders, move |sandbox| {
            let deleted = deleted.clone();
            let forget = move |settings: &mut Settings| {
                settings.borrowers.retain(|key, _| !deleted.contains(key));
                Ok(())
            };
            async move { sandbox.change(Box::new(forget)).await }
        }));
        Ok(())
    }
}

impl Sandbox {
    fn is_stored(&self) -> bool {
        let status = self.status.lock();
        !self.is_here() || status.version.is_some() || status.open_run.is_some()
    }
}

/// For work that holds up the reading of changes, without which the node halts. A query that a
/// partition has cut may never return.
pub async fn unless_database_hangs<T>(
    time_limit: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let done = tokio::time::timeout(time_limit, work).await;
    done.map_err(|_| Error::Unavailable("the database is slow; try again shortly".into()))?
}

fn borrowers(sandbox: &Sandbox) -> Vec<String> {
    let status = sandbox.status.lock();
    status.settings.borrowers.keys().cloned().collect()
}

/// It is only shown, so a damaged one is left out.
pub(crate) fn recovery_of(owned: &OwnedSandbox) -> Option<Recovery> {
    serde_json::from_str(owned.recovery.as_deref()?).ok()
}

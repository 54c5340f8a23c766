//! A sandbox's versions: making them on request, going back to one, and letting them go.

use std::time::Duration;

use chrono::{DateTime, Utc};
use postern_store::Holder;
use postern_vmm_worker::Keep;

use super::Owner;
use crate::sandbox::Snapshot;
use crate::saving::Afterwards;
use crate::versions::Origin;
use crate::{Error, Result, Version, VersionKind};

/// From this many layers, the next version waits for the merge that is under way.
const INSIST_FROM: usize = 12;
const GREETING_PATIENCE: Duration = Duration::from_secs(5);

/// How long versions are kept. A sandbox's current one always is, and its safe one.
#[derive(Clone, Copy)]
pub struct Retention {
    /// Of the versions that nobody asked for by `snapshot`.
    pub count: usize,
    pub age: Option<Duration>,
    /// After this long frozen, only disks are left.
    pub memory: Option<Duration>,
}

impl Owner {
    /// A version of the sandbox as it is now. It goes on as it was, running or not.
    pub(super) async fn snapshot(&mut self, kind: VersionKind, keep: Keep) -> Result<Snapshot> {
        self.settle().await?;
        let head = self.head()?;
        let id = self.sandbox.id.clone();
        let versions = &self.host.versions;
        let is_own = versions
            .get(&head)
            .is_some_and(|head| head.listed && head.is_of(&id));
        let origin = Origin {
            parent: Some(&head),
            sandbox: Some(&id),
            kind,
        };
        let version = match self.run.clone() {
            Some(run) => {
                self.host.admission.admit_bytes(0)?;
                // The next save builds on this one, which it can only if this has memory.
                let holder = match keep {
                    Keep::Everything => Holder::Sandbox {
                        id: &id,
                        running: true,
                    },
                    Keep::DiskOnly => Holder::List,
                };
                let version = self
                    .host
                    .save(&run, origin, holder, keep, Afterwards::Resume)
                    .await?;
                if keep == Keep::Everything {
                    self.move_to(version.clone());
                }
                let caught_up = self.greet_again(GREETING_PATIENCE).await;
                self.warn("cannot set its clock", caught_up);
                version
            }
            None if keep == Keep::DiskOnly => versions.commit_disk(origin, 0, Holder::List).await?,
            None if !is_own && kind == VersionKind::Snapshot => {
                self.wake().await?;
                return Box::pin(self.snapshot(kind, keep)).await;
            }
            None if kind == VersionKind::Snapshot => {
                versions.relabel(&head, kind).await.map(|()| head)?
            }
            None => head,
        };
        self.tend(Some(&version)).await;
        Ok(Snapshot {
            version,
            egress: self.egress_state(),
        })
    }

    /// What the sandbox held until now stays among its versions.
    pub(super) async fn roll_back(&mut self, version: String) -> Result<()> {
        self.head()?;
        self.own_version(&version)?;
        self.host.versions.chain(&version).await?;
        let settled = self.settle().await;
        let was_running = self.run.is_some();
        match self.host.versions.chain(&self.head()?).await {
            Ok(_) => {
                settled?;
                self.put_away(VersionKind::Freeze, Keep::Everything).await?;
            }
            // Nothing can be saved on top of a damaged layer.
            Err(damage) => {
                tracing::warn!(
                    "sandbox {}: leaving its state unsaved: {damage}",
                    self.sandbox.id
                );
                self.abandon_run().await;
            }
        }
        let holder = Holder::Sandbox {
            id: &self.sandbox.id,
            running: false,
        };
        self.host.versions.hold(&version, holder).await?;
        self.rest_at(version);
        self.tend(None).await;
        if was_running {
            self.wake().await?;
        }
        Ok(())
    }

    pub(super) async fn reset(&mut self) -> Result<()> {
        // Before the memory is given up.
        let (accounts, owner) = (&self.host.accounts, &self.sandbox.owner);
        match self.run {
            Some(_) => accounts.admit_restart(owner)?,
            None => accounts.admit_vm(owner, self.sandbox.settings().vm.map(|vm| vm.machine))?,
        }
        self.put_away(VersionKind::Reset, Keep::DiskOnly).await?;
        self.tend(None).await;
        self.wake().await.map(drop)
    }

    pub(super) async fn forget(&mut self, version: String) -> Result<()> {
        self.own_version(&version)?;
        if version == self.head()? {
            return Err(Error::Conflict(
                "that is the version which the sandbox is at; roll back or freeze first".into(),
            ));
        }
        self.host.versions.unlist(&[version]).await?;
        self.count_storage();
        Ok(())
    }

    /// Applies the retention, sparing `spared`, and starts a merge if one is due.
    pub(super) async fn tend(&mut self, spared: Option<&str>) {
        let pruned = self.prune(spared).await;
        self.warn("cannot delete old versions", pruned);
        self.count_storage();
        if let Some(head) = self.version.clone() {
            self.start_merge(head).await;
        }
    }

    async fn prune(&self, spared: Option<&str>) -> Result<()> {
        let head = self.head()?;
        let (retention, safe) = (self.host.retention, self.host.versions.safe(&head));
        let (now, mut automatic) = (Utc::now(), 0);
        let mut outdated = self.sandbox.versions(&self.host);
        outdated.retain(|version| {
            let is_automatic = !matches!(
                version.details.kind,
                VersionKind::Snapshot | VersionKind::Stranded
            );
            automatic += usize::from(is_automatic);
            let is_old = after(version, retention.age).is_some_and(|end| end <= now);
            (is_old || (is_automatic && automatic > retention.count))
                && version.id != head
                && Some(&version.id) != safe.as_ref()
                && Some(&*version.id) != spared
        });
        match Vec::from_iter(outdated.into_iter().map(|version| version.id)) {
            ids if ids.is_empty() => Ok(()),
            ids => self.host.versions.unlist(&ids).await,
        }
    }

    async fn start_merge(&mut self, head: String) {
        let plan = |owner: &Owner| owner.host.versions.plan_merge(&head, &owner.sandbox.id);
        if let Some(merge) = self.merge.take_if(|merge| !merge.is_finished()) {
            if plan(self).is_none_or(|(_, depth)| depth < INSIST_FROM) {
                self.merge = Some(merge);
                return;
            }
            let _ = merge.await;
        }
        let Some((plan, _)) = plan(self).filter(|_| !self.host.closing.is_cancelled()) else {
            return;
        };
        let host = self.host.clone();
        self.merge = Some(tokio::spawn(async move {
            let merging = async {
                host.admission.admit_bytes(0)?;
                host.versions.merge(&head, plan).await
            };
            if let Err(error @ (Error::Failed(_) | Error::Unavailable(_))) = merging.await {
                tracing::warn!("cannot merge the layers of version {head}: {error}");
            }
        }));
    }

    /// When [`Owner::expire`] next has something to do.
    pub(super) fn next_expiry(&self) -> Option<DateTime<Utc>> {
        let own = self.sandbox.versions(&self.host);
        let safe = self.sandbox.safe_version(&self.host);
        let spared = [self.version.as_ref(), safe.as_ref()];
        let older = own
            .iter()
            .filter(|version| !spared.contains(&Some(&version.id)));
        let by_age = older.filter_map(|version| after(version, self.host.retention.age));
        by_age.chain(self.memory_expiry()).min()
    }

    pub(super) async fn expire(&mut self) -> Result<()> {
        if self.memory_expiry().is_some_and(|end| end <= Utc::now()) {
            if let Some(merge) = self.merge.take() {
                let _ = merge.await;
            }
            self.host
                .versions
                .drop_memory(&self.sandbox.id, &self.head()?)
                .await?;
            self.rest_at(self.head()?);
            // In case a fork or a template still needs the memory of the current version.
            self.put_away(VersionKind::Expiry, Keep::DiskOnly).await?;
        }
        self.prune(None).await
    }

    fn memory_expiry(&self) -> Option<DateTime<Utc>> {
        let head = self
            .version
            .as_ref()
            .filter(|_| self.run.is_none() && !self.unsettled)?;
        self.host.versions.memory_worker(head)?;
        after(
            self.host.versions.made_by(&self.sandbox.id).first()?,
            self.host.retention.memory,
        )
    }

    pub(super) fn head(&self) -> Result<String> {
        self.version
            .clone()
            .ok_or_else(Error::guarded_cannot_freeze)
    }

    fn own_version(&self, id: &str) -> Result<()> {
        self.sandbox.check_version(&self.host, id)
    }
}

fn after(version: &Version, period: Option<Duration>) -> Option<DateTime<Utc>> {
    let since = version
        .details
        .asked_for_at
        .unwrap_or(version.details.created_at);
    since.checked_add_signed(chrono::TimeDelta::from_std(period?).ok()?)
}

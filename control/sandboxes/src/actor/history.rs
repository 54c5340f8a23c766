//! A sandbox's versions: making them on request, going back to one, and letting them go.

use std::time::Duration;

use postern_broker::EgressState;
use postern_common::names::VersionId;
use postern_common::{Error, Result};
use postern_store::Holder;
use postern_versions::{Version, VersionKind};
use postern_vmm_worker::Keep;

use super::SandboxActor;
use crate::run::{Afterwards, has_no_vm, note_base};
use crate::waiting::WaitCause;

/// From this many layers, the next version waits for the merge that is under way.
const INSIST_FROM: usize = 12;
/// Nothing deletes a snapshot unasked, so their number needs a bound.
const MAX_SNAPSHOTS: usize = 1000;

impl SandboxActor {
    /// A version of the sandbox as it is now. It goes on as it was, running or not.
    pub(super) async fn snapshot(
        &mut self,
        kind: VersionKind,
        keep: Keep,
    ) -> Result<(VersionId, EgressState)> {
        self.recover().await?;
        self.wake_for_sync(keep).await?;
        let head = self.head()?;
        let id = self.sandbox.id.clone();
        let versions = &self.services.versions;
        let kept = versions.listed_for(&id).into_iter();
        if kind == VersionKind::Snapshot
            && kept.filter(|it| !it.is_automatic()).count() >= MAX_SNAPSHOTS
        {
            return Err(Error::Conflict(format!(
                "a sandbox keeps at most {MAX_SNAPSHOTS} snapshots; delete some with `postern versions {id} --rm`"
            )));
        }
        let is_own = versions
            .get(&head)
            .is_some_and(|head| head.listed && head.is_of(&id));
        let origin = self.sandbox.origin(&head, kind);
        let version = match self.run.clone() {
            Some(run) => {
                self.services.host.admit_bytes(0)?;
                // The next save builds on this one, which it can only if this has memory.
                let holder = match keep {
                    Keep::Everything => self.sandbox.holder(true),
                    Keep::DiskOnly => Holder::List,
                };
                let version = run.save(origin, holder, keep, Afterwards::Resume).await?;
                if keep == Keep::Everything {
                    note_base(&self.run_dir(), &version);
                    self.move_to(version.clone());
                }
                self.resend_init().await;
                version
            }
            None if keep == Keep::DiskOnly => versions.commit_disk(origin, 0, Holder::List).await?,
            None if !is_own && kind == VersionKind::Snapshot => {
                self.wake().await?;
                return Box::pin(self.snapshot(kind, keep)).await;
            }
            None if kind == VersionKind::Snapshot => {
                versions.renew(&head, Some(kind)).await.map(|()| head)?
            }
            None => head,
        };
        self.prune_and_merge(Some(&version)).await;
        Ok((version, self.egress_state()))
    }

    /// What the sandbox held until now stays among its versions.
    pub(super) async fn roll_back(&mut self, version: VersionId) -> Result<()> {
        self.head()?;
        self.own_version(&version)?;
        self.services.versions.chain(&version).await?;
        let recovered = self.recover().await;
        let was_running = self.run.is_some();
        match self.services.versions.chain(&self.head()?).await {
            Ok(_) => {
                recovered?;
                self.save_and_stop(VersionKind::Freeze, Keep::Everything)
                    .await?;
            }
            // Nothing can be saved on top of a damaged layer.
            Err(Error::Damaged(damage)) => self.set_run_aside(&damage).await,
            Err(error) => return Err(error),
        }
        let holder = self.sandbox.holder(false);
        self.services.versions.hold(&version, holder).await?;
        let renewed = self.services.versions.renew(&version, None).await;
        self.warn("cannot restart the retention of its version", renewed);
        self.rest_at(version);
        self.prune_and_merge(None).await;
        if was_running {
            self.wake().await?;
        }
        Ok(())
    }

    pub(super) async fn reset(&mut self) -> Result<()> {
        // Before the memory is given up.
        let (accounts, owner) = (&self.services.accounts, &self.sandbox.owner);
        match self.run {
            Some(_) => accounts.admit_restart(owner)?,
            None => accounts.admit_vm(owner, self.sandbox.settings().vm.map(|vm| vm.admitted()))?,
        }
        if self.sandbox.waiting() == Some(WaitCause::Incompatible) {
            let (versions, head) = (&self.services.versions, self.head()?);
            if self.own_version(&head).is_ok() {
                versions.renew(&head, Some(VersionKind::Snapshot)).await?;
            }
        }
        self.save_and_stop(VersionKind::Reset, Keep::DiskOnly)
            .await?;
        self.prune_and_merge(None).await;
        self.wake().await.map(drop)
    }

    pub(super) async fn forget(&mut self, version: VersionId) -> Result<()> {
        self.own_version(&version)?;
        if version == self.head()? {
            return Err(Error::Conflict(
                "that is the version which the sandbox is at; roll back or freeze first".into(),
            ));
        }
        let (versions, id) = (&self.services.versions, &self.sandbox.id);
        versions.unlist(std::slice::from_ref(&version)).await?;
        tracing::info!("sandbox {id}: deleted version {version} on request");
        self.count_storage();
        Ok(())
    }

    /// Applies the retention, sparing `spared`, and starts a merge if one is due.
    pub(super) async fn prune_and_merge(&mut self, spared: Option<&VersionId>) {
        let pruned = self.prune(spared).await;
        self.warn("cannot delete old versions", pruned);
        self.count_storage();
        if let Some(head) = self.version.clone() {
            self.start_merge(head).await;
        }
    }

    async fn prune(&self, spared: Option<&VersionId>) -> Result<()> {
        let retention = self.services.retention;
        let mut outdated = Vec::new();
        for (newer, version) in self.prunable().filter(|(_, it)| Some(&it.id) != spared) {
            if newer >= retention.count {
                outdated.push((version.id, "--keep-versions"));
            } else if self.time_left(&version, retention.age) == Some(Duration::ZERO) {
                outdated.push((version.id, "--keep-for"));
            }
        }
        if outdated.is_empty() {
            return Ok(());
        }
        let ids = Vec::from_iter(outdated.iter().map(|(id, _)| id.clone()));
        self.services.versions.unlist(&ids).await?;
        for (id, rule) in outdated {
            tracing::info!("sandbox {}: deleted version {id} ({rule})", self.sandbox.id);
        }
        Ok(())
    }

    /// The versions that retention may delete, each with how many automatic ones are newer.
    fn prunable(&self) -> impl Iterator<Item = (usize, Version)> {
        let versions = &self.services.versions;
        let safe = self.version.as_ref().and_then(|head| versions.safe(head));
        let needed = [self.version.clone(), safe];
        let listed = versions.listed_for(&self.sandbox.id).into_iter();
        let automatic = listed.filter(Version::is_automatic).enumerate();
        automatic.filter(move |(_, it)| needed.iter().flatten().all(|id| *id != it.id))
    }

    async fn start_merge(&mut self, head: VersionId) {
        let room = self.services.host.room().unwrap_or(0);
        let plan = |actor: &SandboxActor| {
            actor
                .services
                .versions
                .plan_merge(&head, &actor.sandbox.id, room)
        };
        if let Some(merge) = self.merge.take_if(|merge| !merge.is_finished()) {
            if plan(self).is_none_or(|(_, depth)| depth < INSIST_FROM) {
                self.merge = Some(merge);
                return;
            }
            let _ = merge.await;
        }
        let Some((plan, _)) = plan(self).filter(|_| !self.services.closing.is_cancelled()) else {
            return;
        };
        let services = self.services.clone();
        let turn = self.sandbox.merge_turn.clone().lock_owned().await;
        self.merge = Some(tokio::spawn(async move {
            let _turn = turn;
            let merging = async {
                services.host.admit_bytes(0)?;
                services.versions.merge(&head, plan).await
            };
            if let Err(error @ (Error::Failed(_) | Error::Damaged(_) | Error::Unavailable(_))) =
                merging.await
            {
                tracing::warn!("cannot merge the layers of version {head}: {error}");
            }
        }));
    }

    pub(super) async fn finish_merge(&mut self) {
        if let Some(merge) = self.merge.take() {
            let _ = merge.await;
        }
    }

    /// The time until [`SandboxActor::expire`] has something to do.
    pub(super) fn next_expiry(&self) -> Option<Duration> {
        let age = self.services.retention.age;
        let by_age = self
            .prunable()
            .filter_map(|(_, it)| self.time_left(&it, age));
        by_age.chain(self.memory_expiry()).min()
    }

    pub(super) async fn expire(&mut self) -> Result<()> {
        if self.memory_expiry() == Some(Duration::ZERO) {
            self.finish_merge().await;
            let (versions, head) = (&self.services.versions, self.head()?);
            versions.drop_memory(&self.sandbox.id, &head).await?;
            self.rest_at(head);
            // In case a fork, a snapshot or a template still needs the memory of the current version.
            self.save_and_stop(VersionKind::Expiry, Keep::DiskOnly)
                .await?;
        }
        self.prune(None).await
    }

    fn memory_expiry(&self) -> Option<Duration> {
        let lifecycle = self.sandbox.status.lock().settings.lifecycle.clone();
        let is_kept = lifecycle.paused_at.is_some() || lifecycle.waiting.is_some();
        if is_kept || self.run.is_some() || self.needs_recovery {
            return None;
        }
        let (versions, head) = (&self.services.versions, self.version.as_ref()?);
        versions.memory_worker(head)?;
        let left = |version: &Version| self.time_left(version, self.services.retention.memory);
        // The head is the younger one after a rollback.
        let since_freeze = left(versions.made_by(&self.sandbox.id).first()?)?;
        Some(since_freeze.max(left(&versions.get(head)?)?))
    }

    fn time_left(&self, version: &Version, period: Option<Duration>) -> Option<Duration> {
        let details = &version.details;
        let since = details.asked_for_at.unwrap_or(details.created_at);
        Some(period?.saturating_sub(self.services.clock.age(since)))
    }

    pub(super) fn head(&self) -> Result<VersionId> {
        self.version.clone().ok_or_else(has_no_vm)
    }

    fn own_version(&self, id: &VersionId) -> Result<()> {
        self.services.versions.check_listed(&self.sandbox.id, id)
    }
}

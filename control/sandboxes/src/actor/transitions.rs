//! Wake, freeze, kill, and picking up after a crash.
//!
//! The row's `running` flag says which copy of a sandbox counts. It is set before a woken guest
//! serves anyone, and cleared in the transaction that commits the next version. While it is set
//! the run's folder is the truth; otherwise that folder is debris.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_common::names::{VersionId, new_id};
use postern_common::{Context, Error, Result};
use postern_store::FormerSandbox;
use postern_versions::{VersionKind, set_aside};
use postern_vmm_worker::{Keep, Vm};

use super::SandboxActor;
use crate::metrics::Transition;
use crate::run::{Afterwards, Plan, Run, Size, discard, has_no_vm, last_console_lines};
use crate::waiting::WaitCause;
use crate::{Sandbox, Settings, State};

/// How long a freeze waits for requests in flight before it cuts them off.
const DRAIN: Duration = Duration::from_secs(1);

impl SandboxActor {
    pub(super) async fn wake(&mut self) -> Result<Arc<Run>> {
        if self.services.closing.is_cancelled() {
            return Err(self.services.ownership.when_closing());
        }
        self.recover().await?;
        if let Some(run) = &self.run {
            return Ok(run.clone());
        }
        let started = Instant::now();
        let launched = self.launch().await;
        let transition = std::mem::replace(&mut self.first_start, Transition::Wake);
        if !matches!(&launched, Err(error) if error.limit_code().is_some()) {
            self.observe(transition, started, &launched);
        }
        if matches!(launched, Err(Error::Incompatible(_))) {
            self.begin_waiting(WaitCause::Incompatible).await;
        }
        let run = launched?;
        self.open(run.clone());
        self.note_running().await;
        Ok(run)
    }

    async fn launch(&self) -> Result<Arc<Run>> {
        let settings = self.sandbox.settings();
        let (Some(version), Some(vm)) = (&self.version, &settings.vm) else {
            return Err(Error::no_sandbox(&self.sandbox.id));
        };
        // Fetching its layers can take so long that another gateway has the sandbox afterwards.
        self.services.versions.gather(version).await?;
        self.sandbox.check_owned()?;
        let plan = self.plan(&settings).await?;
        let run = Run::launch(&self.services, &plan, version, Size::of(vm)).await?;
        let run = run.fenced();
        if let Err(error) = self.set_running(true).await {
            run.end().await;
            discard(self.run_dir()).await;
            return Err(error);
        }
        Ok(run)
    }

    pub(super) async fn freeze(&mut self, keep: Keep) -> Result<()> {
        self.save_and_stop(VersionKind::Freeze, keep).await?;
        self.prune_and_merge(None).await;
        Ok(())
    }

    /// Leaves the sandbox resting at a version that has no more than `keep`.
    pub(super) async fn save_and_stop(&mut self, kind: VersionKind, keep: Keep) -> Result<()> {
        self.recover().await?;
        self.wake_for_sync(keep).await?;
        let parent = self.head()?;
        let origin = self.sandbox.origin(&parent, kind);
        let holder = self.sandbox.holder(false);
        let Some(run) = self.run.clone() else {
            let versions = &self.services.versions;
            if keep == Keep::DiskOnly && versions.memory_worker(&parent).is_some() {
                let version = versions.commit_disk(origin, 0, holder).await?;
                self.rest_at(version);
            }
            return Ok(());
        };
        let started = Instant::now();
        self.sandbox.status.lock().open_run = None;
        let _ = tokio::time::timeout(DRAIN, run.all_leases_released()).await;
        run.end_leases();
        let saved = run.save(origin, holder, keep, Afterwards::StayPaused).await;
        match &saved {
            Ok(version) => {
                self.end_run().await;
                discard(self.run_dir()).await;
                self.rest_at(version.clone());
            }
            Err(_) => self.open(run),
        }
        self.observe(Transition::Freeze, started, &saved);
        saved.map(drop)
    }

    pub(super) async fn disconnect(&mut self) -> Result<()> {
        self.end_run().await;
        self.record = None;
        self.kill("since the gateway stops").await
    }

    /// `why` is for the log.
    pub(super) async fn kill(&mut self, why: &str) -> Result<()> {
        if let Some(record) = self.record.take() {
            self.warn("a later gateway may resume it", record.clear());
        }
        let former = FormerSandbox {
            id: self.sandbox.id.to_string(),
            name: self.sandbox.qualified_name().map(|it| it.to_string()),
            owner: self.sandbox.owner.clone(),
            policy: self.sandbox.policy().encode(),
        };
        let deleting = self.services.store.delete_sandbox(&former);
        match self.services.versions.release(deleting).await {
            // A guarded command has no row, so a failing database must not keep it alive.
            Err(_) if self.version.is_none() => {}
            deleted => deleted?,
        }
        if self.version.is_some() {
            tracing::info!("sandbox {}: deleted with its versions, {why}", former.id);
        }
        self.services.store.clear_damage(Sandbox::ROW, &former.id);
        (self.version, self.sandbox_quota) = (None, None);
        // First, so that a client whose stream breaks already finds the sandbox gone.
        self.directory.remove(&self.sandbox);
        self.killed = true;
        self.end_run().await;
        discard(self.run_dir()).await;
        // A merge keeps the layers that it reads.
        self.finish_merge().await;
        Ok(())
    }

    pub(super) async fn worker_died(&mut self) {
        tracing::warn!(
            "sandbox {}: its VM ended; keeping the disk{}",
            self.sandbox.id,
            last_console_lines(&self.run_dir())
        );
        self.end_run().await;
        self.needs_recovery = true;
        let recovered = self.recover().await;
        self.warn("cannot keep its disk", recovered);
    }

    /// Adopts the worker in the run's folder or, if it is gone, keeps its disk as a version.
    /// After a failure the folder stays, and the next use tries again.
    pub(super) async fn recover(&mut self) -> Result<()> {
        self.end_halt().await?;
        let Some(version) = self.version.clone().filter(|_| self.needs_recovery) else {
            return Ok(());
        };
        if self.run_dir().exists() {
            let found = Vm::adopt(&self.run_dir()).await;
            if let Some(vm) = found.context("cannot adopt the VM")? {
                let settings = self.sandbox.settings();
                let size = Size::of(settings.vm.as_ref().ok_or_else(has_no_vm)?);
                let run =
                    Run::adopt(&self.services, &self.plan(&settings).await?, vm, size).await?;
                self.open(run.fenced());
                self.note_running().await;
            } else {
                self.show(State::Stopped);
                let started = Instant::now();
                let kept = self.keep_disk(version).await;
                self.observe(Transition::Stop, started, &kept);
                self.rest_at(kept?);
                discard(self.run_dir()).await;
                self.prune_and_merge(None).await;
            }
        } else {
            tracing::warn!(
                "sandbox {}: its running disk was deleted; back at its last version",
                self.sandbox.id
            );
            self.set_running(false).await?;
            self.rest_at(version);
        }
        self.needs_recovery = false;
        Ok(())
    }

    async fn keep_disk(&self, parent: VersionId) -> Result<VersionId> {
        let origin = self.sandbox.origin(&parent, VersionKind::Stop);
        let (versions, holder) = (&self.services.versions, self.sandbox.holder(false));
        versions.salvage(&self.run_dir(), origin, holder).await
    }

    async fn set_running(&self, is_running: bool) -> Result<()> {
        let store = &self.services.store;
        Ok(store.set_running(&self.sandbox.id, is_running).await?)
    }

    fn observe<T>(&self, transition: Transition, started: Instant, result: &Result<T>) {
        self.services.metrics.observe(transition, started, result);
    }

    /// Ends a VM that cannot be saved, and keeps its disk for whoever can mend what it rests on.
    pub(super) async fn set_run_aside(&mut self, why: &str) {
        let run_dir = self.run_dir();
        if let Some(run) = &self.run {
            let _ = run.flush_guest(Keep::Everything).await;
        }
        self.end_run().await;
        if let Ok(Some(vm)) = Vm::adopt(&run_dir).await {
            vm.kill().await;
        }
        // Under another name, so that it is never taken for the disk of a later run.
        let renamed = run_dir.with_extension(new_id());
        if std::fs::rename(&run_dir, &renamed).is_ok() {
            set_aside(&renamed, why);
        }
        self.needs_recovery = false;
    }

    pub(super) async fn end_run(&mut self) {
        self.sandbox.status.lock().open_run = None;
        if let Some(run) = &self.run {
            run.end().await;
        }
        let stored = self.store_egress_state().await;
        self.warn("cannot store its network state", stored);
        (self.run, self.held) = (None, None);
    }

    pub(super) async fn plan<'a>(&'a self, settings: &'a Settings) -> Result<Plan<'a>> {
        let egress = self.egress.clone();
        let plan = self.sandbox.plan(settings, &self.services, egress).await;
        plan.context("cannot load the sandbox's policy")
    }

    pub(super) fn run_dir(&self) -> PathBuf {
        self.services.host.run_dir(&self.sandbox.id)
    }
}

//! Wake, freeze, kill, and picking up after a crash.
//!
//! The row's `running` flag says which copy of a sandbox counts. It is set before a woken guest
//! serves anyone, and cleared in the transaction that commits the next version. While it is set
//! the run's folder is the truth; otherwise that folder is debris.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_store::{FormerSandbox, Holder};
use postern_vmm_worker::Vm;

use super::SandboxActor;
use crate::console::last_console_lines;
use crate::metrics::Transition;
use crate::names::new_id;
use crate::pressure::WaitCause;
use crate::run::{Plan, Run, discard};
use crate::saving::Afterwards;
use crate::set_aside::set_aside;
use crate::versions::Origin;
use crate::{Context, Defaults, Error, Keep, Result, Sandbox, Settings, State, VersionKind};

/// How long a freeze waits for requests in flight before it cuts them off.
const DRAIN: Duration = Duration::from_secs(1);

static NO_DEFAULTS: Defaults = Defaults {
    env: BTreeMap::new(),
    user: None,
    workdir: None,
    start: None,
};

impl SandboxActor {
    pub(super) async fn wake(&mut self) -> Result<Arc<Run>> {
        if self.host.closing.is_cancelled() {
            let member = self.host.member.as_ref();
            return Err(member.map_or_else(Error::shutting_down, |_| Error::Moved));
        }
        self.recover().await?;
        if let Some(run) = &self.run {
            return Ok(run.clone());
        }
        let started = Instant::now();
        let launched = self.launch().await;
        let transition = std::mem::replace(&mut self.first_start, Transition::Wake);
        if !matches!(launched, Err(Error::OverLimit { .. })) {
            self.host.metrics.observe(transition, started, &launched);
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
        if self.host.member.is_some() {
            // Fetching can take so long that another node has the sandbox afterwards.
            self.host.fetch(version).await?;
            self.sandbox.placement.check()?;
        }
        let plan = self.plan(&settings).await?;
        let run = Run::launch(&self.host, &plan, version, vm.machine).await?;
        let run = run.fenced(&self.host);
        if let Err(error) = self.host.store.set_running(&self.sandbox.id, true).await {
            run.end().await;
            discard(self.run_dir()).await;
            return Err(error.into());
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
        let (parent, id) = (self.head()?, self.sandbox.id.clone());
        let origin = Origin {
            parent: Some(&parent),
            sandbox: Some(&id),
            kind,
        };
        let holder = Holder::Sandbox {
            id: &id,
            running: false,
        };
        let Some(run) = self.run.clone() else {
            if keep == Keep::DiskOnly && self.host.versions.memory_worker(&parent).is_some() {
                let version = self.host.versions.commit_disk(origin, 0, holder).await?;
                self.rest_at(version);
            }
            return Ok(());
        };
        let started = Instant::now();
        self.sandbox.status.lock().open_run = None;
        let _ = tokio::time::timeout(DRAIN, run.all_leases_released()).await;
        run.end_leases();
        let saved = self
            .host
            .save(&run, origin, holder, keep, Afterwards::StayPaused)
            .await;
        match &saved {
            Ok(version) => {
                self.end_run().await;
                discard(self.run_dir()).await;
                self.rest_at(version.clone());
            }
            Err(_) => self.open(run),
        }
        self.host
            .metrics
            .observe(Transition::Freeze, started, &saved);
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
            id: self.sandbox.id.clone(),
            name: self.sandbox.qualified_name(),
            owner: self.sandbox.owner.clone(),
            policy: self.sandbox.policy().encode(),
        };
        let deleting = self.host.store.delete_sandbox(&former);
        match self.host.versions.release(deleting).await {
            // A guarded command has no row, so a failing database must not keep it alive.
            Err(_) if self.version.is_none() => {}
            deleted => deleted?,
        }
        if self.version.is_some() {
            tracing::info!("sandbox {}: deleted with its versions, {why}", former.id);
        }
        self.host.store.clear_damage(Sandbox::ROW, &former.id);
        (self.version, self.sandbox_quota) = (None, None);
        // First, so that a client whose stream breaks already finds the sandbox gone.
        self.directory.remove(&self.sandbox);
        self.killed = true;
        self.end_run().await;
        discard(self.run_dir()).await;
        // A merge keeps the layers that it reads.
        if let Some(merge) = self.merge.take() {
            let _ = merge.await;
        }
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
                let machine = settings
                    .vm
                    .as_ref()
                    .ok_or_else(Error::guarded_cannot_freeze)?
                    .machine;
                let run = Run::adopt(&self.host, &self.plan(&settings).await?, vm, machine).await?;
                self.open(run.fenced(&self.host));
                self.note_running().await;
            } else {
                self.show(State::Stopped);
                let started = Instant::now();
                let kept = self.keep_disk(version).await;
                self.host.metrics.observe(Transition::Stop, started, &kept);
                self.rest_at(kept?);
                discard(self.run_dir()).await;
                self.prune_and_merge(None).await;
            }
        } else {
            tracing::warn!(
                "sandbox {}: its running disk was deleted; back at its last version",
                self.sandbox.id
            );
            self.host.store.set_running(&self.sandbox.id, false).await?;
            self.rest_at(version);
        }
        self.needs_recovery = false;
        Ok(())
    }

    async fn keep_disk(&self, parent: String) -> Result<String> {
        let id = &self.sandbox.id;
        let origin = Origin {
            parent: Some(&parent),
            sandbox: Some(id),
            kind: VersionKind::Stop,
        };
        let holder = Holder::Sandbox { id, running: false };
        self.host.keep_disk(&self.run_dir(), origin, holder).await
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
        let rules = self.host.rules_of(&self.sandbox.policy(), settings).await;
        Ok(Plan {
            id: &self.sandbox.id,
            owner: &settings.owner,
            rules: rules.context("cannot load the sandbox's policy")?,
            egress: self.egress.clone(),
            env: &settings.env,
            defaults: settings.vm.as_ref().map_or(&NO_DEFAULTS, |vm| &vm.defaults),
        })
    }

    pub(super) fn run_dir(&self) -> PathBuf {
        self.host.runs.join(&self.sandbox.id)
    }
}

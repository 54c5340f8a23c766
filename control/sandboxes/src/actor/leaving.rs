//! In a cluster: going on after a halt, and passing to another node.

use std::time::Duration;

use super::SandboxActor;
use crate::run::Run;
use crate::{Error, Host, Keep, Result, VersionKind};

/// How long a move waits for requests in flight. New ones wait meanwhile.
const DRAIN: Duration = Duration::from_secs(5);
/// For what changed since the last upload, while requests wait.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);
const INIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns once the run is halted and need not be any more.
pub(super) async fn may_go_on(run: &Run, host: &Host) {
    run.halts().await;
    host.has_tenure().await;
}

impl SandboxActor {
    /// Under the rules as they are now. A run that cannot go on is ended.
    pub(super) async fn end_halt(&mut self) -> Result<()> {
        self.sandbox.placement.check()?;
        let Some(run) = self.run.clone().filter(|run| run.is_halted()) else {
            return Ok(());
        };
        let going_on = async {
            let rules = self.plan(&self.sandbox.settings()).await?.rules;
            run.go_on(self.host.policies.under_ceiling(rules)?).await
        };
        if let Err(error) = going_on.await {
            self.end_run().await;
            self.needs_recovery = true;
            return Err(error);
        }
        if run.vm.is_some() {
            let caught_up = self.resend_init(INIT_TIMEOUT).await;
            self.warn("cannot set its clock", caught_up);
        }
        Ok(())
    }

    /// Says whether it ran. After a failure it is still this node's.
    pub(super) async fn leave(&mut self) -> Result<bool> {
        self.head()?;
        self.recover().await?;
        if let Some(merge) = self.merge.take() {
            let _ = merge.await;
        }
        let running = self.run.clone();
        if let Some(run) = &running {
            self.sandbox.status.lock().open_run = None;
            let _ = tokio::time::timeout(DRAIN, run.all_leases_released()).await;
        }
        if let Err(error) = self
            .save_and_stop(VersionKind::Freeze, Keep::Everything)
            .await
        {
            if let Some(run) = self.run.clone() {
                self.open(run);
            }
            return Err(error);
        }
        if let Err(error) = self.upload_and_release().await {
            if running.is_some() {
                let woken = self.wake().await;
                self.warn("cannot run on after a failed move", woken.map(drop));
            }
            return Err(error);
        }
        self.sandbox.placement.left.cancel();
        Ok(running.is_some())
    }

    async fn upload_and_release(&self) -> Result<()> {
        let head = self.head()?;
        let uploaded = tokio::time::timeout(UPLOAD_TIMEOUT, self.host.upload(&head)).await;
        uploaded.map_err(|_| Error::Unavailable("its upload takes too long".into()))??;
        Ok(self.host.store.release_sandbox(&self.sandbox.id).await?)
    }

    /// It is no longer this node's. A VM stays behind, paused, to be kept as a version.
    pub(super) async fn give_up(&mut self) {
        self.sandbox.status.lock().open_run = None;
        if let Some(run) = self.run.take() {
            run.halt(&self.host).await;
            run.detach().await;
        }
    }
}

//! While the gateway keeps a sandbox from running, its deadline waits and `inspect` says why.

use chrono::Utc;
use postern_common::{Error, Result};
use postern_vmm_worker::Keep;

use super::SandboxActor;
use crate::Settings;
use crate::run::LOW_SHARE;
use crate::sandbox::Request;
use crate::waiting::{WaitCause, Waiting};

impl SandboxActor {
    /// Follows a hold of the VM that has begun or ended.
    pub(super) async fn follow_hold(&mut self) {
        let held = self.run.as_ref().and_then(|run| run.held());
        if std::mem::replace(&mut self.held, held) == held {
            return;
        }
        match held {
            Some(cause) if self.should_freeze_at_cap() => {
                let frozen = self.freeze_for(cause).await;
                self.warn("cannot freeze at its owner's cap", frozen);
            }
            Some(cause) => self.begin_waiting(cause).await,
            None => {
                self.note_running().await;
                self.resend_init().await;
            }
        }
    }

    /// The host's room can come back by itself, but a cap waits for a person. Saving needs room.
    pub(super) fn should_freeze_at_cap(&self) -> bool {
        self.held == Some(WaitCause::StoredCap) && self.services.host.admit_bytes(0).is_ok()
    }

    pub(super) async fn freeze_for(&mut self, cause: WaitCause) -> Result<()> {
        if self.run.is_none() {
            return Ok(());
        }
        let was_waiting = self.sandbox.waiting().is_some();
        // First, so that whoever finds it frozen also finds why.
        self.begin_waiting(cause).await;
        let frozen = self.freeze(Keep::Everything).await;
        match &frozen {
            Ok(()) => tracing::warn!("sandbox {}: frozen, since {cause}", self.sandbox.id),
            Err(_) if was_waiting || self.held.is_some() => {}
            Err(_) => self.note_running().await,
        }
        frozen
    }

    /// A guest that was frozen while it was held could not sync, so its disk alone is not whole.
    pub(super) async fn wake_for_sync(&mut self, keep: Keep) -> Result<()> {
        if keep == Keep::DiskOnly && self.frozen_for().is_some_and(WaitCause::holds) {
            self.wake().await?;
        }
        Ok(())
    }

    /// The cause of a freeze, if that can pass.
    pub(super) fn frozen_for(&self) -> Option<WaitCause> {
        let cause = self.sandbox.waiting().filter(|_| self.run.is_none())?;
        (cause.holds() || matches!(cause, WaitCause::Budget | WaitCause::BurstCap)).then_some(cause)
    }

    /// Goes on with a sandbox once what it was frozen for has passed.
    pub(super) async fn end_wait_if_over(&mut self) -> Result<()> {
        let settings = self.sandbox.settings();
        let (Some(cause), Some(vm)) = (self.frozen_for(), &settings.vm) else {
            return Ok(());
        };
        let (accounts, host) = (&self.services.accounts, &self.services.host);
        if settings.lifecycle.paused_at.is_some()
            || accounts.admit_restart(&settings.owner).is_err()
        {
            return Ok(());
        }
        if cause == WaitCause::Budget {
            // New credits are spent only when someone asks.
            self.note_running().await;
            return Ok(());
        }
        // Room for its full size, so that it is not frozen again at once. Of a burst, for what it used.
        let [base, full] = [vm.admitted(), vm.machine].map(|it| i64::from(it.memory_mib) << 20);
        let saved = self.services.versions.bytes_made_by(&self.sandbox.id);
        let size = saved.cast_signed().min(full).max(base);
        if host.has_room()
            && (vm.base.is_none() || accounts.of(&settings.owner).burst_share() < LOW_SHARE)
            && host.spare_memory()? >= size
            && accounts
                .admit_vm(&settings.owner, Some(vm.admitted()))
                .is_ok()
        {
            self.wake().await?;
        }
        Ok(())
    }

    pub(super) async fn begin_waiting(&mut self, cause: WaitCause) {
        let mut settings = self.sandbox.settings();
        let waiting = &mut settings.lifecycle.waiting;
        if waiting.is_none_or(|it| it.cause != cause) {
            let since = waiting.map_or_else(Utc::now, |it| it.since);
            *waiting = Some(Waiting { cause, since });
            self.note(settings).await;
        }
    }

    /// Ends a pause or a wait.
    pub(super) async fn note_running(&mut self) {
        let mut settings = self.sandbox.settings();
        if settings.lifecycle.paused_at.is_some() || settings.lifecycle.waiting.is_some() {
            settings.resume();
            self.note(settings).await;
        }
    }

    /// The timers follow these settings even if the database fails.
    async fn note(&mut self, settings: Settings) {
        self.sandbox.status.lock().settings = settings.clone();
        let stored = self.store_settings(settings).await;
        self.warn("cannot store whether it waits", stored);
    }

    /// A sandbox whose row is damaged can only be killed. Nothing overwrites that row.
    pub(super) async fn handle_damaged(&mut self, request: Request) {
        fn refuse<T>() -> Result<T> {
            Err(Error::Damaged(WaitCause::Damaged.to_string()))
        }
        match request {
            Request::Kill(reply) => drop(reply.send(self.kill("on request").await)),
            // These are asked of all sandboxes at once, and one that does not run needs none.
            Request::Freeze(Keep::Everything, reply)
            | Request::FreezeFor(_, reply)
            | Request::Checkpoint(reply)
            | Request::Disconnect(reply)
            | Request::Enforce(None, reply) => drop(reply.send(Ok(()))),
            Request::Freeze(_, reply)
            | Request::RollBack(_, reply)
            | Request::Forget(_, reply)
            | Request::Reset(reply)
            | Request::Enforce(_, reply)
            | Request::RotateToken(_, reply)
            | Request::Change(_, reply)
            | Request::Narrow(_, reply) => drop(reply.send(refuse())),
            Request::Leave(reply) | Request::Pause(_, reply) => drop(reply.send(refuse())),
            Request::Lease(_, _, reply) => drop(reply.send(refuse())),
            Request::Snapshot(_, _, reply) => drop(reply.send(refuse())),
            Request::EgressState(reply) => drop(reply.send(refuse())),
        }
    }
}

//! What a sandbox does by itself, and when.

use std::time::{Duration, Instant};

use postern_versions::VersionKind;
use postern_vmm_worker::Keep;

use super::SandboxActor;
use crate::OnTimeout;
use crate::waiting::WaitCause;

/// How stale the stored DNS names and upload counters can be after a crash, and how long a VM
/// can outrun its budget.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(5);
const REVIEW_WAIT_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(60);

impl SandboxActor {
    pub(super) fn next_timer(&self) -> Option<Duration> {
        if self.is_damaged() {
            return None;
        }
        let (expiry, periodic) = (self.next_expiry(), self.until_periodic_snapshot());
        let review = self.frozen_for().map(|_| REVIEW_WAIT_EVERY);
        let status = self.sandbox.status.lock();
        let deadline = status.settings.due_in(&self.services.clock);
        let deadline = deadline.map(|(left, _)| left);
        let run = self.run.as_ref();
        let idle = run.zip(status.settings.idle).map(|(run, limit)| {
            let idle_for = run.idle_since().map(|since| since.elapsed());
            limit.saturating_sub(idle_for.unwrap_or_default())
        });
        let backoff = self
            .timers_resume
            .map(|at| at.saturating_duration_since(Instant::now()));
        let due = [deadline, idle, expiry, periodic, review];
        let action = due.into_iter().flatten().min();
        let action = action.map(|due| due.max(backoff.unwrap_or_default()));
        let checkpoint = run.map(|_| CHECKPOINT_EVERY.saturating_sub(self.checkpointed.elapsed()));
        action.into_iter().chain(checkpoint).min()
    }

    pub(super) async fn on_timer(&mut self) {
        self.checkpointed = Instant::now();
        self.follow_hold().await;
        self.count_storage();
        let stored = self.store_egress_state().await;
        self.warn("cannot store its network state", stored);
        let run = self.run.as_ref();
        let is_spent = run.is_some_and(|run| run.meter().is_err() && run.held().is_none());
        let is_past_cap = run.is_some_and(|run| run.is_bursting_past_cap() && run.held().is_none());
        if self.timers_resume.is_some_and(|at| Instant::now() < at) {
            return;
        }
        let clock = &self.services.clock;
        let deadline = self.sandbox.status.lock().settings.due_in(clock);
        let result = match deadline {
            Some((Duration::ZERO, OnTimeout::Kill)) => self.kill("at its deadline").await,
            Some((Duration::ZERO, OnTimeout::Freeze)) => self.freeze_at_deadline().await,
            _ if self.should_freeze_at_cap() => self.freeze_for(WaitCause::StoredCap).await,
            _ if is_spent => self.freeze_for(WaitCause::Budget).await,
            _ if is_past_cap => self.freeze_for(WaitCause::BurstCap).await,
            _ if self.close_if_idle() => self.freeze(Keep::Everything).await,
            _ if self.until_periodic_snapshot() == Some(Duration::ZERO) => {
                let taken = self.snapshot(VersionKind::Periodic, Keep::Everything).await;
                self.period_began = Instant::now();
                self.warn("cannot take its periodic snapshot", taken.map(drop));
                Ok(())
            }
            _ if self.next_expiry() == Some(Duration::ZERO) => self.expire().await,
            _ => self.end_wait_if_over().await,
        };
        self.timers_resume = result.is_err().then(|| Instant::now() + RETRY_AFTER);
        self.warn("cannot act on its timer", result);
    }

    fn until_periodic_snapshot(&self) -> Option<Duration> {
        self.run
            .as_ref()
            .filter(|run| run.vm.is_some() && run.held().is_none())?;
        let own = self.sandbox.status.lock().settings.snapshot_every;
        let period = own.or(self.services.snapshot_every)?;
        Some(period.saturating_sub(self.period_began.elapsed()))
    }

    /// Checks and closes under one lock, so that no request slips in before the freeze.
    fn close_if_idle(&self) -> bool {
        let mut status = self.sandbox.status.lock();
        let since = self.run.as_ref().and_then(|run| run.idle_since());
        let idle = since.zip(status.settings.idle);
        let idle = idle.is_some_and(|(since, limit)| since.elapsed() >= limit);
        if idle {
            status.open_run = None;
        }
        idle
    }
}

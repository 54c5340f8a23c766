//! Collects a running guest's own figures, and keeps its clock on time.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::run::Run;
use crate::samples::{SAMPLE_EVERY, add_sample};
use crate::sandbox::Sandbox;

/// Of one vCPU. The guest's own figure holds also on a host that has little time for it.
const BUSY_PERCENT: f64 = 50.0;

/// Samples for as long as the run lasts. That neither wakes the guest nor keeps it awake.
pub(super) async fn keep_sampling(sandbox: Arc<Sandbox>, run: Weak<Run>) {
    let cpus = sandbox.settings().vm.map_or(1, |vm| vm.machine.cpus);
    let mut ticks = tokio::time::interval(SAMPLE_EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    // Not at once, when the request that woke the guest is waiting.
    ticks.reset_after(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        let Some(run) = run.upgrade() else { return };
        let metrics = tokio::select! {
            biased;
            () = run.worker_exited() => return,
            metrics = run.metrics() => metrics,
        };
        if let Ok(metrics) = metrics {
            if metrics.cpu_used_pct * f64::from(cpus) >= BUSY_PERCENT {
                run.note_work();
            }
            add_sample(&mut sandbox.status.lock().samples, metrics);
            run.correct_clock().await;
        }
    }
}

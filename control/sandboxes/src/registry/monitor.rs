//! Watches the host: says when it is short of disk or memory, and frees memory.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_common::{Result, blocking};
use tokio::time::sleep;

use crate::host::time_to_fill;
use crate::sandbox::Request;
use crate::waiting::WaitCause;
use crate::{Sandbox, Sandboxes};

const MIN_TICK: Duration = Duration::from_millis(20);
const MAX_TICK: Duration = Duration::from_millis(500);
/// After every freeze has failed, as on a full disk.
const RETRY_AFTER: Duration = Duration::from_secs(10);
const SAVE_CLOCK_EVERY: Duration = Duration::from_secs(60);

impl Sandboxes {
    /// Never returns.
    pub(crate) async fn monitor_host(&self) {
        tokio::join!(
            self.keep_measuring(),
            self.keep_freeing_memory(),
            self.keep_clock()
        );
    }

    /// Whether one more VM would be admitted.
    pub fn has_room(&self) -> bool {
        let host = &self.services.host;
        host.worker().is_ok() && !self.is_closing() && host.has_room()
    }

    pub fn is_closing(&self) -> bool {
        self.services.closing.is_cancelled()
    }

    /// What is left once every VM has grown to its full size. It can be negative.
    pub fn free_memory(&self) -> Result<i64> {
        let taken = self.services.accounts.running_mib().cast_signed() << 20;
        Ok(self.services.host.spare_memory()? - taken)
    }

    /// For a sandbox that goes on here from an older version.
    pub fn count_recovery(&self) {
        self.services.metrics.recoveries.inc();
    }

    /// Call before the metrics are read.
    pub fn update_gauges(&self) {
        let waits = self.list().into_iter().filter(|it| it.is_here());
        let waits = Vec::from_iter(waits.filter_map(|it| it.waiting()));
        for cause in WaitCause::ALL {
            let count = waits.iter().filter(|it| **it == cause).count();
            self.services.metrics.waiting(cause).set(count as i64);
        }
    }

    async fn keep_measuring(&self) {
        let host = &self.services.host;
        loop {
            let spare_memory = host.spare_memory().unwrap_or(i64::MAX);
            self.report("disk", host.spare_disk() < 0);
            self.report("memory", spare_memory < 0);
            // Guests can grow faster than they are frozen, so halfway into the reserve all stop.
            let until_critical =
                spare_memory.saturating_add(host.reserves.memory.cast_signed() / 2);
            host.memory_is_critical.send_if_modified(|is_critical| {
                let is_now = until_critical < 0 || (*is_critical && spare_memory < 0);
                std::mem::replace(is_critical, is_now) != is_now
            });
            sleep(time_to_fill(until_critical).clamp(MIN_TICK, MAX_TICK)).await;
        }
    }

    fn report(&self, resource: &str, is_short: bool) {
        let gauge = self.services.metrics.shortage(resource);
        if gauge.get() == i64::from(is_short) {
            return;
        }
        gauge.set(is_short.into());
        if is_short {
            tracing::warn!(
                "the host has less {resource} free than --reserve-{resource}; nothing new starts, \
                 and guests that grow are stopped"
            );
        } else {
            tracing::info!("the host has enough {resource} again");
        }
    }

    async fn keep_freeing_memory(&self) {
        let is_short = || self.services.host.spare_memory().is_ok_and(|it| it < 0);
        loop {
            if !is_short() {
                sleep(MAX_TICK).await;
            } else if !self.freeze_idlest().await {
                sleep(RETRY_AFTER).await;
            }
        }
    }

    /// The one that bursts most, or else the idlest, and of those the largest. False if none could
    /// be frozen.
    async fn freeze_idlest(&self) -> bool {
        let now = Instant::now();
        let rank = |sandbox: Arc<Sandbox>| {
            let run = sandbox.status.lock().open_run.clone()?;
            let burst_mib = run.burst_mib();
            let size = sandbox.settings().vm?.admitted().memory_mib + burst_mib;
            // A freeze that fails has cut the sandbox's connections and filled the disk for nothing.
            self.services.host.admit_bytes(u64::from(size) << 20).ok()?;
            let used_at = run.used_at().unwrap_or(now);
            Some(((Reverse(burst_mib), used_at, Reverse(size)), sandbox))
        };
        let mut running = Vec::from_iter(self.list().into_iter().filter_map(rank));
        running.sort_by_key(|(rank, _)| *rank);
        for (_, sandbox) in running {
            let freezing = sandbox.ask(|reply| Request::FreezeFor(WaitCause::HostMemory, reply));
            match freezing.await {
                Ok(()) => return true,
                Err(error) => {
                    tracing::warn!("sandbox {}: cannot free its memory: {error}", sandbox.id)
                }
            }
        }
        false
    }

    async fn keep_clock(&self) {
        loop {
            let clock = self.services.clock.clone();
            if let Ok(Err(error)) = blocking(move || clock.save()).await {
                tracing::warn!("cannot write the home's clock.json: {error}");
            }
            sleep(SAVE_CLOCK_EVERY).await;
        }
    }
}

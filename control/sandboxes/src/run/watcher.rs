//! Watches one VM: whether it is at work, and whether it may go on growing. If not, it is *held*, by
//! pausing it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use postern_vmm_worker::Vm;

use super::{Run, cpu_time};
use crate::host::{Host, time_to_fill};
use crate::waiting::WaitCause;

const MIB: i64 = 1 << 20;
/// What a guest may still write without headroom, so that one which only logs serves on.
const GRACE_BYTES: i64 = 4 * MIB;
/// The headroom at which a hold ends, so that it does not begin again at once.
const RELEASE_BYTES: i64 = 8 * MIB;
const MIN_TICK_WRITING: Duration = Duration::from_millis(10);
const MIN_TICK: Duration = Duration::from_millis(50);
const MAX_TICK: Duration = Duration::from_millis(500);
/// A worker can also meet a disk that was full only between two ticks.
const STALL_CHECK_EVERY: Duration = Duration::from_secs(5);
/// Of one CPU. An idle guest takes a few hundredths, also under emulation.
const BUSY_SHARE: f64 = 0.2;
const BUSY_BYTES_PER_SECOND: f64 = MIB as f64;
/// Short bursts, such as a runtime's timers, vanish in an average over this long.
const LOAD_PERIOD: Duration = Duration::from_secs(3);

struct Watcher {
    host: Arc<Host>,
    /// Of the sandbox's own versions.
    saved_bytes: i64,
    live_bytes: i64,
    /// The live disk's size when there last was headroom.
    allowed_bytes: i64,
    cpu_time: Duration,
    /// In units of what counts as busy.
    load: f64,
    ticked: Instant,
    stall_checked: Instant,
}

/// Returns when the run is gone.
pub(crate) async fn watch(run: Weak<Run>) {
    let Some(mut watcher) = run.upgrade().and_then(|run| Watcher::new(&run)) else {
        return;
    };
    let mut memory = watcher.host.memory_is_critical.subscribe();
    while let Some(run) = run.upgrade() {
        let Some(vm) = &run.vm else { return };
        let pause = watcher.tick(&run, vm).await;
        drop(run);
        let _ = tokio::time::timeout(pause, memory.changed()).await;
    }
}

impl Watcher {
    fn new(run: &Run) -> Option<Watcher> {
        let vm = run.vm.as_ref()?;
        let live_bytes = vm.live_disk_bytes().cast_signed();
        Some(Watcher {
            host: run.services.host.clone(),
            saved_bytes: run.services.versions.bytes_made_by(&run.id).cast_signed(),
            live_bytes,
            allowed_bytes: live_bytes,
            cpu_time: cpu_time(vm),
            load: 0.0,
            ticked: Instant::now(),
            stall_checked: Instant::now(),
        })
    }

    /// Returns the time until the next tick.
    async fn tick(&mut self, run: &Run, vm: &Vm) -> Duration {
        let live_bytes = vm.live_disk_bytes().cast_signed();
        let growth = live_bytes - std::mem::replace(&mut self.live_bytes, live_bytes);
        let spare = self.host.spare_disk();
        let on_host = spare - self.must_leave();
        let under_cap = run.count_live_disk(live_bytes.cast_unsigned());
        let headroom = on_host.min(under_cap);
        if headroom > 0 {
            self.allowed_bytes = live_bytes;
        }

        let held = run.held();
        let is_stopped = match held {
            Some(WaitCause::HostDisk | WaitCause::StoredCap) => headroom < RELEASE_BYTES,
            _ => live_bytes > self.allowed_bytes + GRACE_BYTES || self.is_stalled(vm).await,
        };
        let cause = if is_stopped && under_cap < RELEASE_BYTES {
            Some(WaitCause::StoredCap)
        } else if is_stopped {
            Some(WaitCause::HostDisk)
        } else {
            let is_critical = *self.host.memory_is_critical.borrow();
            is_critical.then_some(WaitCause::HostMemory)
        };
        if cause != held {
            run.hold(cause).await;
        }

        run.follow_burst(vm).await;

        // An idle freeze would spend the disk's reserve on a sandbox that does no harm running.
        if self.is_busy(vm, growth) || cause.is_some() || spare < 0 {
            run.note_work();
        }
        let floor = if growth > 0 {
            MIN_TICK_WRITING
        } else {
            MIN_TICK
        };
        match cause {
            Some(_) => MAX_TICK,
            None => time_to_fill(headroom).clamp(floor, MAX_TICK),
        }
    }

    /// Beyond the reserve: room for the copy of the live disk that a freeze makes. A sandbox that
    /// has stored much also stops sooner than its smaller neighbours, however often it is frozen.
    fn must_leave(&self) -> i64 {
        let reserve = self.host.reserves.disk.cast_signed();
        (self.live_bytes + self.saved_bytes)
            .min(reserve)
            .max(self.live_bytes)
    }

    async fn is_stalled(&mut self, vm: &Vm) -> bool {
        let period = if self.host.is_disk_full() {
            MAX_TICK
        } else {
            STALL_CHECK_EVERY
        };
        if self.stall_checked.elapsed() < period {
            return false;
        }
        self.stall_checked = Instant::now();
        vm.is_stalled().await.unwrap_or(false)
    }

    fn is_busy(&mut self, vm: &Vm, growth: i64) -> bool {
        let (now, cpu_time) = (Instant::now(), cpu_time(vm));
        let elapsed = now - std::mem::replace(&mut self.ticked, now);
        let used = cpu_time.saturating_sub(std::mem::replace(&mut self.cpu_time, cpu_time));
        let work = used.as_secs_f64() / BUSY_SHARE + growth.max(0) as f64 / BUSY_BYTES_PER_SECOND;
        let current = work / elapsed.max(MIN_TICK_WRITING).as_secs_f64();
        let weight = elapsed.div_duration_f64(LOAD_PERIOD).min(1.0);
        self.load += (current - self.load) * weight;
        current >= 1.0 && self.load >= 1.0
    }
}

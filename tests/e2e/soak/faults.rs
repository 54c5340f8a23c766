//! What goes wrong, one thing after another.

use std::collections::HashMap;
use std::fs;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use postern_harness::{Outage, World};
use serde_json::Value;

use super::Soak;
use crate::support::{Disk, Visitor, wait_until};

pub const GATEWAY: &str = "killed gateways";
const WORKER: &str = "killed workers";
pub const RESOLVER: &str = "resolver outages";
pub const DISK: &str = "full disks";
pub const ORIGINS: &str = "origin outages";
pub const CLOCK: &str = "clock jumps";
pub const KINDS: [&str; 6] = [GATEWAY, WORKER, RESOLVER, DISK, ORIGINS, CLOCK];
const OUTAGE: Duration = Duration::from_secs(6);
/// How long a fault still excuses a failure once it is over.
const RECOVERY: Duration = Duration::from_secs(2);
/// Ahead, it is past every default retention.
const JUMP: TimeDelta = TimeDelta::days(40);

/// When each kind of fault last ended; `None` while it lasts.
#[derive(Default)]
pub struct History(Mutex<HashMap<&'static str, Option<Instant>>>);

impl History {
    pub fn has_any_since(&self, kinds: &[&str], start: Instant) -> bool {
        let ends = self.0.lock().unwrap();
        let mut ends = kinds.iter().filter_map(|kind| ends.get(kind));
        ends.any(|end| end.is_none_or(|end| end + RECOVERY > start))
    }

    fn record(&self, kind: &'static str, end: Option<Instant>) {
        self.0.lock().unwrap().insert(kind, end);
    }
}

/// For `length`, or longer if each kind has not had its turn by then.
pub fn inflict(
    soak: &Soak,
    world: &World,
    ids: &[String],
    length: Duration,
    seed: u64,
    has_failed: &dyn Fn() -> bool,
) {
    let began = Instant::now();
    let mut random = Rng::with_seed(seed);
    let mut jump = JUMP;
    for (turn, kind) in KINDS.into_iter().cycle().enumerate() {
        sleep(Duration::from_millis(random.u64(3_000..15_000)));
        if has_failed() || (turn >= KINDS.len() && began.elapsed() >= length) {
            return;
        }
        // The last gateway must live long enough to show a leak.
        if kind == GATEWAY && began.elapsed() > length * 2 / 3 {
            continue;
        }
        soak.faults.record(kind, None);
        match kind {
            GATEWAY => {
                let mut gateway = soak.gateway.write().unwrap();
                gateway.crash();
                sleep(Duration::from_millis(random.u64(..2000)));
                let up = gateway.up_command();
                soak.clock.start(&mut gateway, up);
            }
            WORKER => wait_until("a worker runs", || {
                kill_worker(soak, &ids[random.usize(..ids.len())]).is_some()
            }),
            RESOLVER => {
                let outage = random.choice([Outage::Silence, Outage::ServerFailure]);
                world.dns().set_outage(outage);
                sleep(OUTAGE);
                world.dns().set_outage(None);
            }
            DISK => fill_disk(soak),
            CLOCK => {
                set_clock(soak, jump);
                sleep(OUTAGE);
                set_clock(soak, TimeDelta::zero());
                jump = -jump;
            }
            _ => {
                soak.origins.are_failing.store(true, SeqCst);
                sleep(OUTAGE);
                soak.origins.are_failing.store(false, SeqCst);
            }
        }
        soak.faults.record(kind, Some(Instant::now()));
        soak.count(kind);
    }
}

fn fill_disk(soak: &Soak) {
    /// Gives the room back after a panic too, or the guests would wait for good.
    struct Filled<'a>(&'a Disk);
    impl Drop for Filled<'_> {
        fn drop(&mut self) {
            self.0.empty();
        }
    }

    let api = Visitor::of_api(&soak.gateway());
    let filled = Filled(&soak.disk);
    soak.disk.fill();
    wait_until("/health names the disk", || {
        let health = api.get("/health").unwrap();
        health.status == 503 && health.body.contains("disk")
    });
    sleep(2 * OUTAGE);
    drop(filled);
    wait_until("the gateway has room again", || {
        api.get("/health").unwrap().status == 200
    });
}

/// Returns once the gateway is seen to have followed.
fn set_clock(soak: &Soak, offset: TimeDelta) {
    soak.clock.set(offset);
    let api = Visitor::of_api(&soak.gateway());
    let links = format!("/sandboxes/{}/links", soak.neighbour.get().unwrap());
    wait_until("the gateway's clock jumps", || {
        let link = api.send("POST", &links, br#"{"port": 80, "ttl": 60}"#);
        let expiry = link.unwrap().json()["expiresAt"].take();
        let expiry: DateTime<Utc> = serde_json::from_value(expiry).unwrap();
        (expiry - Utc::now() - offset).abs() < TimeDelta::days(1)
    });
}

fn kill_worker(soak: &Soak, id: &str) -> Option<()> {
    let record = fs::read(soak.gateway().home().join(format!("runs/{id}/worker.json"))).ok()?;
    let pid = serde_json::from_slice::<Value>(&record).ok()?["process"]["pid"].as_i64()?;
    // The record may be of a worker that has just ended.
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let pid = Pid::from_raw(pid.try_into().ok()?);
    cgroups
        .contains(id)
        .then(|| kill(pid, Signal::SIGKILL))?
        .ok()
}

//! What goes wrong, one thing after another.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use postern_harness::{Outage, World};
use serde_json::Value;

use super::Soak;
use crate::support::wait_until;

const GATEWAY: &str = "killed gateways";
const WORKER: &str = "killed workers";
const RESOLVER: &str = "resolver outages";
const ORIGINS: &str = "origin outages";
pub const KINDS: [&str; 4] = [GATEWAY, WORKER, RESOLVER, ORIGINS];
const OUTAGE: Duration = Duration::from_secs(6);

pub fn inflict(soak: &Soak, world: &World, ids: &[String], length: Duration, seed: u64) {
    let (began, mut random) = (Instant::now(), Rng::with_seed(seed));
    for kind in KINDS.into_iter().cycle() {
        sleep(Duration::from_millis(random.u64(3_000..15_000)));
        match kind {
            _ if began.elapsed() >= length => return,
            // The last gateway must live long enough to show a leak.
            GATEWAY if began.elapsed() > length * 2 / 3 => continue,
            GATEWAY => {
                let mut gateway = soak.gateway.write().unwrap();
                gateway.crash();
                sleep(Duration::from_millis(random.u64(..2000)));
                gateway.up();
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
            _ => {
                soak.origins.are_failing.store(true, SeqCst);
                sleep(OUTAGE);
                soak.origins.are_failing.store(false, SeqCst);
            }
        }
        soak.count(kind);
    }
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

//! Mixed traffic while things fail. `make soak` runs it for half an hour.
//!
//! Any request may fail during a fault. What was acknowledged must hold, and what was denied must
//! not arrive. One tenant takes all that it can, and its neighbour must not notice.

pub mod clock;
mod faults;
mod greedy;
mod http2;
mod leftovers;
mod neighbour;
mod origins;
mod tenant;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use postern_harness::World;

use crate::support::{Disk, Gateway, Run};
use clock::FakeClock;
use greedy::Greedy;
use leftovers::Baseline;
use neighbour::Neighbour;
use origins::Origins;
use tenant::Tenant;

const TENANTS: u64 = 3;
const USUAL_MINUTES: u64 = 3;
const MAX_MINUTES: u64 = 24 * 60;
const DISK_MIB: u64 = 8 << 10;
/// For what a busy machine has not got round to when the faults end.
const OVERTIME: Duration = Duration::from_secs(600);

type Step<'a> = Box<dyn FnMut() + Send + 'a>;

struct Soak<'world> {
    /// Holds the home. First, so that it is unmounted before the gateway's folder is removed.
    disk: Disk,
    /// Taken for writing only to restart it.
    gateway: RwLock<Gateway<'world>>,
    clock: FakeClock,
    faults: faults::History,
    /// The id of its sandbox.
    neighbour: OnceLock<String>,
    origins: Origins,
    tally: Mutex<BTreeMap<&'static str, usize>>,
    /// Of every sandbox that was acknowledged.
    ids: Mutex<Vec<String>>,
}

impl<'world> Soak<'world> {
    fn gateway(&self) -> RwLockReadGuard<'_, Gateway<'world>> {
        self.gateway.read().unwrap()
    }

    /// What a command printed, if it succeeded.
    fn attempt(&self, line: &str) -> Option<String> {
        let mut command = self.gateway().command(&Vec::from_iter(line.split(' ')));
        let finished = command.finish();
        (finished.code == Some(0)).then(|| finished.stdout.trim().to_owned())
    }

    fn count(&self, what: &'static str) {
        *self.tally.lock().unwrap().entry(what).or_default() += 1;
    }

    fn lacks(&self) -> Vec<&'static str> {
        let all: [&[&str]; 4] = [
            &faults::KINDS,
            &tenant::ACHIEVEMENTS,
            &neighbour::ACHIEVEMENTS,
            &greedy::ACHIEVEMENTS,
        ];
        let mut all = all.concat();
        all.retain(|what| !self.tally.lock().unwrap().contains_key(what));
        all
    }

    fn kill_all(&self) {
        self.gateway().run("kill --label soak=yes");
    }
}

/// The workers' records vanish with the disk.
impl Drop for Soak<'_> {
    fn drop(&mut self) {
        self.gateway.clear_poison();
        self.gateway().kill_workers();
    }
}

/// Repeats each step on a thread of its own while `work` runs, which can ask if one has panicked.
fn repeat_during(steps: Vec<Step>, work: impl FnOnce(&dyn Fn() -> bool)) {
    // Dropped also when `work` panics.
    let working = Arc::new(());
    std::thread::scope(move |scope| {
        let threads = Vec::from_iter(steps.into_iter().map(|mut step| {
            let working = Arc::downgrade(&working);
            scope.spawn(move || {
                while working.strong_count() > 0 {
                    step();
                }
            })
        }));
        work(&|| threads.iter().any(|thread| thread.is_finished()));
    });
}

#[test]
#[ignore = "slow: make test-full"]
fn nothing_is_lost_leaked_or_let_through_while_things_fail() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse().unwrap());
    let minutes: u64 = setting("POSTERN_SOAK_MINUTES").unwrap_or(USUAL_MINUTES);
    assert!(
        (1..=MAX_MINUTES).contains(&minutes),
        "choose 1 to {MAX_MINUTES} minutes"
    );
    let seed = setting("POSTERN_TEST_SEED").unwrap_or(1);
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--keep-versions", "3", "--wake-rate", "0"]);
    let disk = Disk::mount(&gateway.home(), DISK_MIB);
    let clock = FakeClock::new(&gateway);
    let up = gateway.up_command();
    clock.start(&mut gateway, up);
    let soak = Soak {
        disk,
        clock,
        faults: faults::History::default(),
        neighbour: OnceLock::new(),
        origins: Origins::start(&world, &gateway),
        gateway: RwLock::new(gateway),
        tally: Mutex::default(),
        ids: Mutex::default(),
    };
    Tenant::move_in(&soak, seed).try_everything();
    soak.kill_all();
    let mut greedy = Greedy::move_in(&soak);
    greedy.warm_up();
    let baseline = Baseline::take(&soak.gateway());
    soak.tally.lock().unwrap().clear();

    let tenants = (0..TENANTS).map(|number| Tenant::move_in(&soak, seed * TENANTS + number));
    let mut tenants = Vec::from_iter(tenants);
    let ids = Vec::from_iter(tenants.iter().map(|tenant| tenant.id().to_owned()));
    let length = Duration::from_secs(60 * minutes);
    let mut neighbour = Neighbour::move_in(&soak, !seed);
    let mut steps: Vec<Step> = vec![Box::new(|| neighbour.step()), Box::new(|| greedy.step())];
    for tenant in &mut tenants {
        let guest = tenant.guest();
        steps.push(Box::new(move || guest.browse()));
        steps.push(Box::new(|| tenant.step()));
    }
    repeat_during(steps, |has_failed| {
        faults::inflict(&soak, &world, &ids, length, seed, has_failed);
        let deadline = Instant::now() + OVERTIME;
        while !soak.lacks().is_empty() && Instant::now() < deadline && !has_failed() {
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    println!(
        "{minutes} minutes, seed {seed}: {:#?}",
        soak.tally.lock().unwrap()
    );

    greedy.move_out();
    for tenant in tenants.iter_mut().chain([&mut neighbour.tenant]) {
        tenant.settle_up();
    }
    soak.origins.saw_nothing_denied(&world);
    soak.kill_all();
    baseline.is_regained(&soak.gateway(), &soak.ids.lock().unwrap());
    assert!(soak.lacks().is_empty(), "it had no {:?}", soak.lacks());
}

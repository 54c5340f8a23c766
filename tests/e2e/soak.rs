//! Mixed traffic while things fail. `make soak` runs it for half an hour.
//!
//! Any request may fail during a fault. What was acknowledged must hold, and what was denied must
//! not arrive.

mod faults;
mod leftovers;
mod origins;
mod tenant;

use std::collections::BTreeMap;
use std::sync::{Mutex, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use postern_harness::World;

use crate::support::{Gateway, Run, meanwhile};
use leftovers::Baseline;
use origins::Origins;
use tenant::Tenant;

const TENANTS: u64 = 3;
const USUAL_MINUTES: u64 = 3;
const MOST_MINUTES: u64 = 24 * 60;

struct Soak<'world> {
    /// Taken for writing only to restart it.
    gateway: RwLock<Gateway<'world>>,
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

    fn kill_all(&self) {
        self.gateway().run("kill --label soak=yes");
    }
}

#[test]
#[ignore = "slow: make test-full"]
fn nothing_is_lost_leaked_or_let_through_while_things_fail() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse().unwrap());
    let minutes: u64 = setting("POSTERN_SOAK_MINUTES").unwrap_or(USUAL_MINUTES);
    assert!(
        (1..=MOST_MINUTES).contains(&minutes),
        "choose 1 to {MOST_MINUTES} minutes"
    );
    let seed = setting("POSTERN_TEST_SEED").unwrap_or(1);
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--keep-versions", "3", "--wake-rate", "0"]);
    let soak = Soak {
        origins: Origins::start(&world, &gateway),
        gateway: RwLock::new(gateway),
        tally: Mutex::default(),
        ids: Mutex::default(),
    };
    Tenant::move_in(&soak, seed).try_everything();
    soak.kill_all();
    let baseline = Baseline::take(&soak.gateway());
    soak.tally.lock().unwrap().clear();

    let tenants = (0..TENANTS).map(|number| Tenant::move_in(&soak, seed * TENANTS + number));
    let mut tenants = Vec::from_iter(tenants);
    let ids = Vec::from_iter(tenants.iter().map(|tenant| tenant.id().to_owned()));
    let length = Duration::from_secs(60 * minutes);
    let end = Instant::now() + length;
    std::thread::scope(|scope| {
        for tenant in &mut tenants {
            scope.spawn(move || {
                let guest = tenant.guest();
                meanwhile(move || guest.browse(), || tenant.live_until(end));
            });
        }
        faults::inflict(&soak, &world, &ids, length, seed);
    });

    for tenant in &mut tenants {
        tenant.settle_up();
    }
    soak.origins.saw_nothing_denied(&world);
    soak.kill_all();
    let tally = soak.tally.lock().unwrap();
    println!("{minutes} minutes, seed {seed}: {tally:#?}");
    baseline.is_regained(&soak.gateway(), &soak.ids.lock().unwrap());
    for what in tenant::ACHIEVEMENTS.iter().chain(&faults::KINDS) {
        assert!(tally.contains_key(what), "the soak had no {what}");
    }
}

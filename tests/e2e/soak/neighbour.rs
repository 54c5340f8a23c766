//! A tenant whose worker is never killed. Whatever it asks must succeed, unless a fault that bears
//! on that request was going on.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Soak;
use super::faults::{CLOCK, DISK, GATEWAY, ORIGINS, RESOLVER};
use super::origins::API;
use super::tenant::Tenant;

const WRITES: &str = "neighbour: writes";
const STREAMS: &str = "neighbour: HTTP/2 connections";
const CALLS: &str = "neighbour: calls out";
const GUARDED: &str = "neighbour: calls out over HTTP/2";
const COMMANDS: &str = "neighbour: API calls";
const WAKES: &str = "neighbour: freezes and wakes";
pub const ACHIEVEMENTS: [&str; 6] = [WRITES, STREAMS, CALLS, GUARDED, COMMANDS, WAKES];
const OF_THE_HOST: &[&str] = &[GATEWAY, DISK];
/// Certificates are judged by the clock.
const OF_THE_WAY_OUT: &[&str] = &[GATEWAY, DISK, RESOLVER, ORIGINS, CLOCK];
const BETWEEN_WAKES: Duration = Duration::from_secs(30);

pub struct Neighbour<'soak, 'world> {
    soak: &'soak Soak<'world>,
    pub tenant: Tenant<'soak, 'world>,
    /// A wake gives the guest the gateway's time, right or wrong.
    woken_at: Instant,
}

impl<'soak, 'world> Neighbour<'soak, 'world> {
    pub fn move_in(soak: &'soak Soak<'world>, seed: u64) -> Self {
        let tenant = Tenant::move_in(soak, seed);
        soak.neighbour.set(tenant.id().to_owned()).unwrap();
        Neighbour {
            soak,
            tenant,
            woken_at: Instant::now(),
        }
    }

    pub fn step(&mut self) {
        self.expect(WRITES, OF_THE_HOST, Tenant::write);
        self.expect(STREAMS, OF_THE_HOST, |tenant| tenant.guest().multiplex());
        self.expect(COMMANDS, OF_THE_HOST, |tenant| {
            tenant.run("policy apply", "wide.yaml")?;
            tenant.run("log", "-n 10").map(drop)
        });
        self.expect(GUARDED, OF_THE_WAY_OUT, |tenant| tenant.call_from_guard());
        let doubts_its_clock = self.soak.faults.has_any_since(&[CLOCK], self.woken_at);
        if !doubts_its_clock {
            self.expect(CALLS, OF_THE_WAY_OUT, |tenant| tenant.call("https", API));
        }
        if doubts_its_clock || self.woken_at.elapsed() > BETWEEN_WAKES {
            let start = Instant::now();
            let wake = |tenant: &mut Tenant| tenant.freeze().and_then(|()| tenant.audit());
            if self.expect(WAKES, OF_THE_HOST, wake) {
                self.woken_at = start;
            }
        }
        sleep(Duration::from_millis(200));
    }

    fn expect(
        &mut self,
        what: &'static str,
        excuses: &[&str],
        action: impl FnOnce(&mut Tenant<'soak, 'world>) -> Option<()>,
    ) -> bool {
        let start = Instant::now();
        if action(&mut self.tenant).is_some() {
            self.soak.count(what);
            return true;
        }
        assert!(
            self.soak.faults.has_any_since(excuses, start),
            "{what}: one failed with no excuse: {}",
            self.tenant.guest().last_failure()
        );
        self.soak.count("neighbour: excused failures");
        false
    }
}

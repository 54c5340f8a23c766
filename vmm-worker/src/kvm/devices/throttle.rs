//! Holds a disk to its rates. A request is served whole, and the next waits until it is paid for.

use std::time::{Duration, Instant};

use postern_common::RateLimiter;

use crate::disk::DiskRates;

/// What a quiet disk may do at once, as under QEMU.
const BURST: Duration = Duration::from_millis(100);

pub struct Throttle {
    /// Each with its rate: bytes read, bytes written and requests.
    limiters: [(RateLimiter, u64); 3],
}

impl Throttle {
    pub fn new(rates: DiskRates, now: Instant) -> Self {
        let rates = [rates.read_bytes, rates.written_bytes, rates.requests];
        Self {
            limiters: rates.map(|rate| (RateLimiter::by_cost(BURST, now), rate.max(1))),
        }
    }

    pub fn wait(&self, now: Instant) -> Option<Duration> {
        let limiters = self.limiters.iter();
        limiters
            .filter_map(|(it, _)| it.wait(Duration::ZERO, now))
            .max()
    }

    /// For one request.
    pub fn charge(&mut self, read: u64, written: u64, now: Instant) {
        for ((limiter, rate), amount) in self.limiters.iter_mut().zip([read, written, 1]) {
            limiter.spend(Duration::from_secs_f64(amount as f64 / *rate as f64), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_rate_sets_the_pace() {
        let rates = DiskRates {
            read_bytes: 4000,
            written_bytes: 1000,
            requests: 100,
        };
        let served_in_ten_seconds = |read, written| {
            let start = Instant::now();
            let (mut throttle, mut now, mut count) = (Throttle::new(rates, start), start, 0);
            while now < start + Duration::from_secs(10) {
                throttle.charge(read, written, now);
                now += throttle.wait(now).unwrap_or_default();
                count += 1;
            }
            count
        };
        let counts = [(100, 0), (0, 100), (1, 1)]
            .map(|(read, written)| served_in_ten_seconds(read, written));
        assert_eq!(counts, [404, 101, 1010]);
    }
}

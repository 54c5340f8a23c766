//! The rate limit that all of a sandbox's traffic in one direction shares.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postern_common::RateLimiter;
use tokio::sync::Notify;

/// How much unused time may be made up for.
const BURST: Duration = Duration::from_millis(100);
const UNLIMITED: u64 = u64::MAX;

pub(super) struct Bandwidth {
    bytes_per_second: AtomicU64,
    limiter: Mutex<RateLimiter>,
    changed: Notify,
}

impl Bandwidth {
    pub fn new(rate: Option<u64>) -> Bandwidth {
        Bandwidth {
            bytes_per_second: AtomicU64::new(rate.unwrap_or(UNLIMITED)),
            limiter: Mutex::new(RateLimiter::by_cost(BURST, Instant::now())),
            changed: Notify::new(),
        }
    }

    pub fn set_rate(&self, rate: Option<u64>) {
        let rate = rate.unwrap_or(UNLIMITED);
        if self.bytes_per_second.swap(rate, Ordering::Relaxed) != rate {
            *self.limiter.lock() = RateLimiter::by_cost(BURST, Instant::now());
            self.changed.notify_waiters();
        }
    }

    /// A tenth of a second's worth.
    pub fn step(&self) -> usize {
        let rate = self.bytes_per_second.load(Ordering::Relaxed);
        usize::try_from(rate / 10).unwrap_or(usize::MAX).max(1)
    }

    pub async fn wait_for(&self, bytes: usize) {
        while self.bytes_per_second.load(Ordering::Relaxed) != UNLIMITED {
            let changed = self.changed.notified();
            let Some(due) = self.reserve(bytes, Instant::now()) else {
                return;
            };
            if tokio::time::timeout_at(due.into(), changed).await.is_err() {
                return;
            }
        }
    }

    /// When `bytes` may go, unless that is now.
    fn reserve(&self, bytes: usize, now: Instant) -> Option<Instant> {
        let rate = self.bytes_per_second.load(Ordering::Relaxed);
        if rate == UNLIMITED {
            return None;
        }
        let cost = Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        let mut limiter = self.limiter.lock();
        limiter.spend(cost, now);
        limiter.wait(Duration::ZERO, now).map(|wait| now + wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_queue_up_and_idle_time_earns_only_a_burst() {
        let bandwidth = Bandwidth::new(Some(1000));
        let later = Instant::now() + Duration::from_secs(60);
        let after = |seconds| Some(later + Duration::from_secs(seconds));
        assert_eq!(bandwidth.reserve(100, later), None);
        assert_eq!(bandwidth.reserve(1000, later), after(1));
        assert_eq!(bandwidth.reserve(2000, later), after(3));
        bandwidth.set_rate(None);
        assert_eq!(bandwidth.reserve(1 << 30, later), None);
    }
}

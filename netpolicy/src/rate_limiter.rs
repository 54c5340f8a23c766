//! A token bucket, for the quotas that keep one guest from using up the gateway.

use std::time::{Duration, Instant};

pub(crate) struct RateLimiter {
    interval: Duration,
    /// How far `next` may run ahead of the clock.
    burst: Duration,
    /// When the turns taken so far would have ended at the steady rate.
    next: Instant,
}

impl RateLimiter {
    pub fn new(per_second: u32, burst: u32) -> RateLimiter {
        let interval = Duration::from_secs(1) / per_second;
        RateLimiter {
            interval,
            burst: interval * burst,
            next: Instant::now(),
        }
    }

    /// Turns that were taken stay taken.
    pub fn set(&mut self, per_second: u32, burst: u32) {
        self.interval = Duration::from_secs(1) / per_second;
        self.burst = self.interval * burst;
    }

    /// Takes a turn if one is left.
    pub fn try_take(&mut self, now: Instant) -> bool {
        let free = self.next < now + self.burst;
        if free {
            self.next = self.next.max(now) + self.interval;
        }
        free
    }

    /// How many turns are left for certain.
    pub fn spare(&self, now: Instant) -> usize {
        let ahead = (now + self.burst).saturating_duration_since(self.next.max(now));
        (ahead.as_nanos() / self.interval.as_nanos().max(1)) as usize
    }

    /// Waits for a turn.
    pub async fn take(&mut self) {
        while !self.try_take(Instant::now()) {
            tokio::time::sleep(self.interval).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_burst_and_then_the_rate() {
        let mut rate_limiter = RateLimiter::new(10, 5);
        let start = Instant::now();
        let mut turns_at = |millis| {
            let now = start + Duration::from_millis(millis);
            let spare = rate_limiter.spare(now);
            let taken = (0..100).filter(|_| rate_limiter.try_take(now)).count();
            assert!((spare..=spare + 1).contains(&taken));
            taken
        };
        assert_eq!(turns_at(0), 5);
        assert_eq!(turns_at(300), 3);
        assert_eq!(turns_at(60_000), 5);
    }
}

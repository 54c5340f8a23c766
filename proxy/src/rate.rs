//! Token buckets, each kept as the time at which it will be full again.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

const FIRST_SWEEP: usize = 1024;

/// One bucket for each key. Full buckets take no memory.
pub(crate) struct Buckets<K> {
    full_at: HashMap<K, Instant>,
    /// How long an empty bucket takes to fill.
    depth: Duration,
    sweep_at: usize,
}

impl<K: Hash + Eq> Buckets<K> {
    pub fn new(depth: Duration) -> Self {
        Self {
            full_at: HashMap::new(),
            depth,
            sweep_at: FIRST_SWEEP,
        }
    }

    /// How long until the bucket holds `cost`, or `None` if it does now.
    pub fn wait(&self, key: &K, cost: Duration, now: Instant) -> Option<Duration> {
        let missing = self.full_at.get(key)?.saturating_duration_since(now);
        let wait = (missing + cost).saturating_sub(self.depth);
        (!wait.is_zero()).then_some(wait)
    }

    pub fn spend(&mut self, key: K, cost: Duration, now: Instant) {
        if self.full_at.len() >= self.sweep_at {
            self.full_at.retain(|_, full_at| *full_at > now);
            self.sweep_at = FIRST_SWEEP.max(self.full_at.len() * 2);
        }
        let full_at = self.full_at.entry(key).or_insert(now);
        *full_at = now.max(*full_at) + cost;
    }
}

/// What counts as one client: an IPv4 address, or the /64 that an IPv6 host can pick from.
pub(crate) fn client_key(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_allows_its_burst_and_then_its_rate() {
        let (second, start) = (Duration::from_secs(1), Instant::now());
        let mut buckets = Buckets::new(3 * second);
        for _ in 0..3 {
            assert_eq!(buckets.wait(&"a", second, start), None);
            buckets.spend("a", second, start);
        }
        assert_eq!(buckets.wait(&"a", second, start), Some(second));
        assert_eq!(buckets.wait(&"b", second, start), None);
        assert_eq!(buckets.wait(&"a", second, start + second), None);
    }

    #[test]
    fn full_buckets_are_forgotten() {
        let (second, start) = (Duration::from_secs(1), Instant::now());
        let mut buckets = Buckets::new(second);
        for key in 0..10_000 {
            buckets.spend(key, second, start + key * second);
        }
        assert!(buckets.full_at.len() <= FIRST_SWEEP);
    }
}

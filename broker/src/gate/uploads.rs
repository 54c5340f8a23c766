//! The `max_upload` counters of one sandbox.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use postern_netpolicy::Permit;

use super::{Reason, Refusal};

/// Counters outlive their rules, so that removing a rule and adding it again refills nothing.
pub(crate) struct Uploads(Mutex<BTreeMap<String, u64>>);

impl Uploads {
    pub fn new(totals: BTreeMap<String, u64>) -> Uploads {
        Uploads(Mutex::new(totals))
    }

    pub fn totals(&self) -> BTreeMap<String, u64> {
        self.0.lock().clone()
    }

    /// Whether `bytes` more would fit, without counting them.
    pub fn check(&self, permit: &Permit, bytes: u64) -> Result<(), Refusal> {
        check(&self.0.lock(), permit, bytes)
    }

    /// Counts `bytes` against all of the permit's limits, or against none.
    pub(super) fn charge(&self, permit: &Permit, bytes: u64) -> Result<(), Refusal> {
        if permit.upload_limits().is_empty() {
            return Ok(());
        }
        let mut totals = self.0.lock();
        check(&totals, permit, bytes)?;
        for limit in permit.upload_limits() {
            let used = totals.entry(limit.key.clone()).or_default();
            *used = used.saturating_add(bytes);
        }
        Ok(())
    }
}

fn check(totals: &BTreeMap<String, u64>, permit: &Permit, bytes: u64) -> Result<(), Refusal> {
    for limit in permit.upload_limits() {
        let used = totals.get(&limit.key).copied().unwrap_or(0);
        if used.saturating_add(bytes) > limit.bytes {
            let limit = limit.bytes;
            return Err(Refusal::under(permit, Reason::Upload { limit, used }));
        }
    }
    Ok(())
}

//! The log's Prometheus series. No label comes from a guest or a policy.

use std::sync::Arc;

use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};

use crate::{Layer, Record, Verdict};

/// In the order of their declaration, as are the two lists below.
const LAYERS: [Layer; 6] = [
    Layer::Dns,
    Layer::Kernel,
    Layer::Tcp,
    Layer::Udp,
    Layer::Tls,
    Layer::Http,
];
const VERDICTS: [Verdict; 4] = [
    Verdict::Allow,
    Verdict::Deny,
    Verdict::Observe,
    Verdict::Ask,
];
const LOSSES: [&str; 5] = ["kernel", "queue", "disk", "evicted", "export"];

/// Where a record was lost.
#[derive(Clone, Copy)]
pub(crate) enum Loss {
    /// The kernel refused packets faster than they could be recorded.
    Kernel,
    /// The sandbox's queue to the disk was full.
    Queue,
    /// Writing it failed, and it could not wait.
    Disk,
    /// It was stored, and has made room for newer ones.
    Evicted,
    /// It was kept from the SIEM file and from followers.
    Export,
}

#[derive(Clone)]
pub(super) struct Metrics {
    /// By layer and verdict, and by loss, so that a record need not search for its series.
    decisions: Arc<[[IntCounter; 4]; 6]>,
    lost: Arc<[IntCounter; 5]>,
    stored_bytes: IntGauge,
}

impl Metrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Metrics> {
        let decisions = Opts::new("postern_decisions_total", "Egress decisions");
        let lost = Opts::new(
            "postern_decision_log_dropped_total",
            "Decision records dropped",
        );
        let decisions = IntCounterVec::new(decisions, &["layer", "verdict"])?;
        let lost = IntCounterVec::new(lost, &["reason"])?;
        // A series that starts at zero lets `rate()` see its first increase.
        let series = |layer: Layer| {
            VERDICTS.map(|verdict| decisions.with_label_values(&[layer.as_str(), verdict.as_str()]))
        };
        let metrics = Metrics {
            decisions: LAYERS.map(series).into(),
            lost: LOSSES.map(|loss| lost.with_label_values(&[loss])).into(),
            stored_bytes: IntGauge::new("postern_decision_log_bytes", "Size of the decision log")?,
        };
        registry.register(Box::new(decisions))?;
        registry.register(Box::new(lost))?;
        registry.register(Box::new(metrics.stored_bytes.clone()))?;
        Ok(metrics)
    }

    pub fn count(&self, record: &Record) {
        self.decisions[record.layer as usize][record.verdict as usize].inc();
    }

    pub fn count_lost(&self, loss: Loss, records: u64) {
        if records > 0 {
            self.lost[loss as usize].inc_by(records);
        }
    }

    pub fn set_stored_bytes(&self, bytes: u64) {
        self.stored_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }
}

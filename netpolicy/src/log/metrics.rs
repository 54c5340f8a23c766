//! The log's Prometheus series. No label comes from a guest or a policy.

use prometheus::{IntCounterVec, IntGauge, Opts, Registry};

use crate::{Layer, Record, Verdict};

/// Where a record was lost.
#[derive(Clone, Copy)]
pub(crate) enum Loss {
    /// The kernel refused packets faster than they could be recorded.
    Kernel,
    /// The sandbox's queue to the disk was full.
    Queue,
    /// Writing it failed.
    Disk,
    /// It was stored, and has made room for newer ones.
    Evicted,
    /// It was kept from the SIEM file and from followers.
    Export,
}

impl Loss {
    const ALL: [Loss; 5] = [
        Loss::Kernel,
        Loss::Queue,
        Loss::Disk,
        Loss::Evicted,
        Loss::Export,
    ];

    fn label(self) -> &'static str {
        match self {
            Loss::Kernel => "kernel",
            Loss::Queue => "queue",
            Loss::Disk => "disk",
            Loss::Evicted => "evicted",
            Loss::Export => "export",
        }
    }
}

#[derive(Clone)]
pub(super) struct Metrics {
    decisions: IntCounterVec,
    lost: IntCounterVec,
    stored_bytes: IntGauge,
}

impl Metrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Metrics> {
        let decisions = Opts::new("postern_decisions_total", "Egress decisions");
        let lost = Opts::new(
            "postern_decision_log_dropped_total",
            "Decision records dropped",
        );
        let metrics = Metrics {
            decisions: IntCounterVec::new(decisions, &["layer", "verdict"])?,
            lost: IntCounterVec::new(lost, &["reason"])?,
            stored_bytes: IntGauge::new("postern_decision_log_bytes", "Size of the decision log")?,
        };
        // A series that starts at zero lets `rate()` see its first increase.
        for layer in [
            Layer::Dns,
            Layer::Kernel,
            Layer::Tcp,
            Layer::Udp,
            Layer::Tls,
            Layer::Http,
        ] {
            for verdict in [Verdict::Allow, Verdict::Deny, Verdict::Observe] {
                metrics
                    .decisions
                    .with_label_values(&[layer.as_str(), verdict.as_str()]);
            }
        }
        for loss in Loss::ALL {
            metrics.lost.with_label_values(&[loss.label()]);
        }
        registry.register(Box::new(metrics.decisions.clone()))?;
        registry.register(Box::new(metrics.lost.clone()))?;
        registry.register(Box::new(metrics.stored_bytes.clone()))?;
        Ok(metrics)
    }

    pub fn count(&self, record: &Record) {
        let labels = [record.layer.as_str(), record.verdict.as_str()];
        self.decisions.with_label_values(&labels).inc();
    }

    pub fn count_lost(&self, loss: Loss, records: u64) {
        if records > 0 {
            self.lost.with_label_values(&[loss.label()]).inc_by(records);
        }
    }

    pub fn set_stored_bytes(&self, bytes: u64) {
        self.stored_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }
}

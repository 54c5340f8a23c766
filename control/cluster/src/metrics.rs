//! The series that a node adds to a gateway's.

use prometheus::{Gauge, IntCounter, IntGauge, IntGaugeVec, Opts, Registry};

use crate::{Cluster, Standing};

pub(crate) struct Metrics {
    nodes: IntGaugeVec,
    fencing_deadline: Gauge,
    unsent: IntGauge,
    pub hops: IntCounter,
    pub moves: IntCounter,
}

impl Metrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Metrics> {
        let metrics = Metrics {
            nodes: IntGaugeVec::new(
                Opts::new(
                    "postern_cluster_nodes",
                    "Nodes, as the database last had them",
                ),
                &["state"],
            )?,
            fencing_deadline: Gauge::new(
                "postern_cluster_tenure_seconds",
                "How long this node's sandboxes may run without another renewal of its lease",
            )?,
            unsent: IntGauge::new(
                "postern_cluster_unsent_layers",
                "Layers that only this node has",
            )?,
            hops: IntCounter::new(
                "postern_cluster_hops_total",
                "Requests passed on to another node",
            )?,
            moves: IntCounter::new(
                "postern_cluster_moves_total",
                "Sandboxes for which this node found a new one",
            )?,
        };
        registry.register(Box::new(metrics.nodes.clone()))?;
        registry.register(Box::new(metrics.fencing_deadline.clone()))?;
        registry.register(Box::new(metrics.unsent.clone()))?;
        registry.register(Box::new(metrics.hops.clone()))?;
        registry.register(Box::new(metrics.moves.clone()))?;
        Ok(metrics)
    }
}

impl Cluster {
    /// Call before gathering the metrics.
    pub fn update_gauges(&self) {
        let (metrics, roster) = (&self.metrics, self.lease.roster());
        for state in [Standing::Up, Standing::Stopped, Standing::Lost] {
            let nodes = roster.nodes.iter().filter(|it| Standing::of(it) == state);
            let gauge = metrics.nodes.with_label_values(&[state.as_str()]);
            gauge.set(nodes.count() as i64);
        }
        metrics
            .fencing_deadline
            .set(self.lease.fencing_deadline.left().as_secs_f64());
        metrics.unsent.set(self.host().unsent_layers() as i64);
    }
}

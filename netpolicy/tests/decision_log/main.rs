//! The decision log: what it keeps, for how long, and what it counts.

mod bounds;
mod faults;
mod queries;
mod siem;
mod tallies;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use postern_netpolicy::{Attribution, DecisionLog, Layer, LogConfig, LogQuery, Record, Verdict};
use prometheus::Registry;
use tempfile::TempDir;

const KIB: u64 = 1024;

struct Log {
    log: Arc<DecisionLog>,
    registry: Registry,
}

impl Log {
    fn open(dir: &TempDir, config: LogConfig) -> Result<Log> {
        let registry = Registry::new();
        let log = DecisionLog::open(&dir.path().join("log"), config, &registry)?;
        Ok(Log { log, registry })
    }

    /// Slowly enough that no queue overflows.
    async fn fill(&self, sandbox: &str, count: usize, target: impl Fn(usize) -> String) {
        for index in 0..count {
            self.log
                .record(record(sandbox, &target(index), Verdict::Allow));
            if index % 500 == 0 {
                self.log.flush().await;
            }
        }
        self.log.flush().await;
    }

    async fn targets(&self, query: LogQuery) -> Result<Vec<String>> {
        let records = self.log.query(&query).await?;
        Ok(records.into_iter().map(|record| record.target).collect())
    }

    async fn targets_of(&self, sandbox: &str) -> Result<Vec<String>> {
        self.targets(LogQuery {
            sandboxes: Some([sandbox.to_owned()].into()),
            ..LogQuery::default()
        })
        .await
    }

    fn counter(&self, name: &str, labels: &[&str]) -> usize {
        let families = self.registry.gather();
        let family = families
            .iter()
            .find(|family| family.name() == name)
            .unwrap();
        let series = family.get_metric().iter().find(|series| {
            series
                .get_label()
                .iter()
                .map(|pair| pair.value())
                .eq(labels.iter().copied())
        });
        series.unwrap().get_counter().get_value() as usize
    }

    fn dropped(&self, reason: &str) -> usize {
        self.counter("postern_decision_log_dropped_total", &[reason])
    }
}

fn record(sandbox: &str, target: &str, verdict: Verdict) -> Record {
    Record {
        verdict,
        ..Record::denial(sandbox, Layer::Http, target.into(), "default")
    }
}

fn owned_by(owner: &str) -> Arc<Attribution> {
    Arc::new(Attribution {
        owner: owner.into(),
        ..Attribution::default()
    })
}

fn host(index: usize) -> String {
    format!("n{index}.example.test:443")
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn size(dir: &Path) -> u64 {
    files(dir)
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum()
}

fn siem_targets(file: &Path) -> Result<Vec<String>> {
    let parse = |line| Ok(serde_json::from_str::<Record>(line)?.target);
    fs::read_to_string(file)?.lines().map(parse).collect()
}

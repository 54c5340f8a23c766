//! The decision log: one record for each verdict of every layer, bounded in memory and on disk.

mod archive;
mod clean;
mod export;
mod intake;
mod line;
mod metrics;
mod prepared;
mod search;
mod writer;

use std::hash::RandomState;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use chrono::{DateTime, Utc};
use postern_common::Clock;
use prometheus::Registry;
use tokio::sync::{broadcast, oneshot};

use self::archive::Archive;
use self::export::Export;
use self::intake::{Intake, Request};
pub(crate) use self::metrics::Loss;
use self::metrics::Metrics;
pub(crate) use self::prepared::Prepared;
use self::writer::Writer;
use crate::{Layer, Record, Verdict};

/// More than one sandbox's burst, so that no single guest can make a follower miss records.
const FOLLOWER_BACKLOG: usize = 16_384;

#[derive(Clone, Debug)]
pub struct LogConfig {
    /// A JSON Lines file for a SIEM to follow.
    pub siem_file: Option<PathBuf>,
    /// The most that this file and its one predecessor, `NAME.1`, hold together.
    pub siem_bytes: u64,
    pub total_bytes: u64,
    pub sandbox_bytes: u64,
    /// Past this many, the sandbox that has been quiet longest loses its records.
    pub max_sandboxes: usize,
    pub max_age: Duration,
    /// Says how old records are.
    pub clock: Clock,
}

impl Default for LogConfig {
    fn default() -> LogConfig {
        LogConfig {
            siem_file: None,
            siem_bytes: 256 << 20,
            total_bytes: 1 << 30,
            sandbox_bytes: 16 << 20,
            max_sandboxes: 10_000,
            max_age: Duration::from_secs(30 * 24 * 60 * 60),
            clock: Clock::default(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct LogQuery {
    pub sandbox: Option<String>,
    /// Only records whose verdict is `deny`.
    pub denied: bool,
    /// Only records of this time or later.
    pub since: Option<DateTime<Utc>>,
    /// Only the newest so many. There are never more than [`LogQuery::MAX_RECORDS`].
    pub limit: Option<usize>,
}

impl LogQuery {
    /// More than one sandbox can hold under the default bounds.
    pub const MAX_RECORDS: usize = 200_000;
}

pub struct DecisionLog {
    intake: Arc<Intake>,
    hasher: RandomState,
    metrics: Metrics,
    followers: broadcast::Sender<Arc<Record>>,
    writer: Option<JoinHandle<()>>,
}

impl DecisionLog {
    /// Creates the folder if needed, and takes up the records in it.
    pub fn open(
        dir: &Path,
        config: LogConfig,
        registry: &Registry,
    ) -> io::Result<Arc<DecisionLog>> {
        let metrics = Metrics::register(registry).map_err(io::Error::other)?;
        let export = config
            .siem_file
            .clone()
            .map(|path| Export::open(path, config.siem_bytes));
        let writer = Writer {
            export: export.transpose()?,
            archive: Archive::open(dir, config, metrics.clone())?,
            metrics: metrics.clone(),
        };
        let intake = Arc::new(Intake::new(metrics.clone()));
        let writer = std::thread::Builder::new()
            .name("decision-log".into())
            .spawn({
                let intake = intake.clone();
                move || writer.run(&intake)
            })?;
        Ok(Arc::new(DecisionLog {
            intake,
            hasher: RandomState::new(),
            metrics,
            followers: broadcast::Sender::new(FOLLOWER_BACKLOG),
            writer: Some(writer),
        }))
    }

    /// Never waits for the disk. What does not fit the sandbox's own queue is counted as lost.
    pub fn record(&self, record: Record) {
        let time = record.time;
        self.record_at(&self.prepare(record), time);
    }

    /// For a decision that may be taken many times over.
    pub(crate) fn prepare(&self, record: Record) -> Arc<Prepared> {
        Arc::new(Prepared::new(record, &self.hasher))
    }

    pub(crate) fn record_at(&self, prepared: &Arc<Prepared>, time: DateTime<Utc>) {
        self.metrics.count(&prepared.record);
        if self.intake.offer(prepared, time) && self.followers.receiver_count() > 0 {
            let record = prepared.record.clone();
            // It is no error that the last follower has just left.
            drop(self.followers.send(Arc::new(Record { time, ..record })));
        }
    }

    /// Oldest first. Sees whatever was recorded before the call.
    pub async fn query(&self, query: &LogQuery) -> io::Result<Vec<Record>> {
        let (reply, segments) = oneshot::channel();
        self.intake
            .request(Request::Segments(query.sandbox.clone(), reply));
        let segments = segments
            .await
            .map_err(|_| io::Error::other("the decision log has stopped"))?;
        let query = query.clone();
        tokio::task::spawn_blocking(move || search::run(segments, &query)).await?
    }

    /// Every sandbox's records from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Record>> {
        self.followers.subscribe()
    }

    /// The last few targets denied to a sandbox, each once, oldest first.
    pub fn recent_denials(&self, sandbox: &str) -> Vec<Record> {
        self.intake.recent_denials(sandbox)
    }

    /// Returns once whatever was recorded before the call is in the files.
    pub async fn flush(&self) {
        let (reply, written) = oneshot::channel();
        self.intake.request(Request::Flush(reply));
        drop(written.await);
    }

    pub(crate) fn count_lost(&self, loss: Loss, records: u64) {
        self.metrics.count_lost(loss, records);
    }
}

impl Drop for DecisionLog {
    fn drop(&mut self) {
        self.intake.request(Request::Stop);
        drop(self.writer.take().map(JoinHandle::join));
    }
}

/// The record of a refusal that no [`crate::Target`] can express.
pub(crate) fn plain_denial(sandbox: &str, layer: Layer, target: String, rule: &str) -> Record {
    Record {
        time: Utc::now(),
        sandbox: sandbox.to_owned(),
        layer,
        target,
        verdict: Verdict::Deny,
        rule: rule.to_owned(),
        address: None,
        credential: None,
        suggestion: None,
        bytes_up: 0,
        bytes_down: 0,
        outcome: None,
        status: None,
    }
}

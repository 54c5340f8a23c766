//! The decision log: one record for each verdict of every layer, bounded in memory and on disk.

mod archive;
mod backlog;
mod clean;
mod config;
mod damage;
mod deletions;
mod export;
mod feeds;
mod intake;
mod line;
mod metrics;
mod ocsf;
mod owners;
mod prepared;
mod query;
mod search;
mod source;
mod tally;
mod writer;

use std::hash::RandomState;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use chrono::{DateTime, Utc};
use prometheus::Registry;
use tokio::sync::{broadcast, oneshot};

use self::archive::Archive;
use self::backlog::Backlog;
pub use self::config::{LogConfig, LogFormat};
use self::damage::Damage;
use self::export::Export;
pub(crate) use self::feeds::Feed;
use self::feeds::Feeds;
use self::intake::{Intake, Request};
pub(crate) use self::metrics::Loss;
use self::metrics::Metrics;
pub(crate) use self::prepared::Prepared;
pub use self::query::LogQuery;
pub use self::search::LogCursor;
use self::source::Source;
pub use self::tally::{Grouping, Sums, Tallies, Tally, TallyQuery};
use self::writer::Writer;
use crate::{Attribution, Record};

/// More than one sandbox's burst, so that no single guest can make a follower miss records.
const FOLLOWER_BACKLOG: usize = 16_384;

pub struct DecisionLog {
    intake: Arc<Intake>,
    feeds: Arc<Feeds>,
    hasher: RandomState,
    metrics: Metrics,
    damage: Damage,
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
        let open_export = |path| Export::open(path, &config, metrics.clone());
        let export = config.siem_file.clone().map(open_export).transpose()?;
        let damage = Damage::default();
        let backlog = Backlog::new(config.backlog_bytes);
        let archive = Archive::open(dir, config, metrics.clone(), damage.clone())?;
        let writer = Writer::new(archive, backlog, export, metrics.clone());
        let intake = Arc::new(Intake::new(metrics.clone()));
        let thread = std::thread::Builder::new().name("decision-log".into());
        let writer_intake = intake.clone();
        let writer = thread.spawn(move || writer.run(&writer_intake))?;
        Ok(Arc::new(DecisionLog {
            intake,
            feeds: Arc::default(),
            hasher: RandomState::new(),
            metrics,
            damage,
            followers: broadcast::Sender::new(FOLLOWER_BACKLOG),
            writer: Some(writer),
        }))
    }

    /// Holds for the sandbox's records for as long as the caller keeps `attribution`.
    pub fn attribute(&self, sandbox: &str, attribution: &Arc<Attribution>) {
        self.intake.attribute(sandbox, attribution);
    }

    /// The feed is asked before the sandbox's records are read, for as long as it exists.
    pub(crate) fn add_feed(&self, sandbox: &str, feed: Weak<dyn Feed>) {
        self.feeds.add(sandbox, feed);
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
            let attribution = self.intake.attribution(&record.sandbox);
            // It is no error that the last follower has just left.
            drop(self.followers.send(Arc::new(Record {
                time,
                attribution,
                ..record
            })));
        }
    }

    /// Sees whatever was decided before the call, short of a flood of refusals.
    pub async fn search(&self, query: LogQuery) -> io::Result<LogCursor> {
        let query = Arc::new(query);
        let (sources, damage) = (self.sources(query.clone()).await?, self.damage.clone());
        tokio::task::spawn_blocking(move || LogCursor::open(sources, &query, damage)).await?
    }

    /// Counts what [`DecisionLog::search`] would see.
    pub async fn tally(&self, asked: TallyQuery) -> io::Result<Tallies> {
        let sources = self.sources(Arc::new(asked.query.clone())).await?;
        let damage = self.damage.clone();
        tokio::task::spawn_blocking(move || Tallies::of(&sources, &asked, &damage)).await?
    }

    async fn sources(&self, query: Arc<LogQuery>) -> io::Result<Vec<Source>> {
        let (feeds, wanted) = (self.feeds.clone(), query.clone());
        tokio::task::spawn_blocking(move || match &wanted.sandboxes {
            Some(listed) => listed.iter().for_each(|it| feeds.catch_up(it)),
            None => feeds.sandboxes().iter().for_each(|it| feeds.catch_up(it)),
        })
        .await?;
        let (reply, sources) = oneshot::channel();
        self.intake.request(Request::Sources(query, reply));
        sources
            .await
            .map_err(|_| io::Error::other("the decision log has stopped"))
    }

    /// All that [`DecisionLog::search`] finds, at once.
    pub async fn query(&self, query: &LogQuery) -> io::Result<Vec<Record>> {
        let mut cursor = self.search(query.clone()).await?;
        let mut records = Vec::with_capacity(cursor.remaining());
        while let Some(record) = cursor.next_record().await? {
            records.push(record);
        }
        Ok(records)
    }

    /// A sentence for each file in the log's folder that it cannot use, and has left alone.
    pub fn damage(&self) -> Vec<String> {
        self.damage.list()
    }

    /// Every sandbox's records from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Record>> {
        self.followers.subscribe()
    }

    /// Whether the sandbox has had a record lately.
    pub fn has_records(&self, sandbox: &str) -> bool {
        self.feeds.catch_up(sandbox);
        self.intake.has_records(sandbox)
    }

    /// The last few targets denied to a sandbox, each once, oldest first.
    pub fn recent_denials(&self, sandbox: &str) -> Vec<Record> {
        self.feeds.catch_up(sandbox);
        self.intake.recent_denials(sandbox)
    }

    /// Returns once whatever was recorded before the call is in the files, unless the disk is full.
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

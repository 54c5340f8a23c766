//! The decision log of the cluster. Each node keeps the decisions that it made.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::future::join_all;
use postern_netpolicy::{DecisionLog, LogQuery, Record, Verdict};
use postern_sandboxes::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::calls::{Call, line};
use crate::roster::Node;
use crate::{Cluster, Tunnel};

const SEARCH_PATIENCE: Duration = Duration::from_secs(30);
const FOLLOW_PATIENCE: Duration = Duration::from_secs(5);
const BACKLOG: usize = 256;

/// A record, or how many went by too fast.
pub type Followed = std::result::Result<Arc<Record>, u64>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LogSearch {
    /// `None` for all.
    pub sandboxes: Option<Vec<String>>,
    pub denied: bool,
    pub since: Option<DateTime<Utc>>,
    pub limit: Option<usize>,
}

impl LogSearch {
    /// In one node's log. Oldest first.
    pub async fn run(&self, log: &DecisionLog) -> Result<Vec<Record>> {
        let read = |sandbox| async move {
            let (denied, since, limit) = (self.denied, self.since, self.limit);
            let query = LogQuery {
                sandbox,
                denied,
                since,
                limit,
            };
            log.query(&query).await.context("cannot read the log")
        };
        let ids = match self.sandboxes.as_deref() {
            None => return read(None).await,
            Some([only]) => return read(Some(only.clone())).await,
            Some(ids) => ids,
        };
        let mut records = Vec::new();
        for id in ids {
            self.merge(&mut records, read(Some(id.clone())).await?);
        }
        Ok(records)
    }

    pub fn matches(&self, record: &Record) -> bool {
        self.sandboxes
            .as_ref()
            .is_none_or(|ids| ids.contains(&record.sandbox))
            && (!self.denied || record.verdict == Verdict::Deny)
    }

    fn merge(&self, records: &mut Vec<Record>, more: Vec<Record>) {
        if !more.is_empty() {
            let limit = self.limit.unwrap_or(usize::MAX).min(LogQuery::MAX_RECORDS);
            records.extend(more);
            records.sort_by_key(|record| record.time);
            records.drain(..records.len().saturating_sub(limit));
        }
    }
}

impl Cluster {
    /// Also returns the names of the nodes whose records are missing.
    pub async fn search_log(&self, search: &LogSearch) -> Result<(Vec<Record>, Vec<String>)> {
        self.lease.freshen_roster().await?;
        let mut others = self.lease.roster().nodes.clone();
        others.retain(|node| node.id() != self.lease.id);
        let answers = join_all(others.iter().map(|node| self.search_node(node, search))).await;
        let (mut records, mut missing) = (search.run(&self.log).await?, Vec::new());
        for (node, answer) in others.iter().zip(answers) {
            match answer {
                Some(more) => search.merge(&mut records, more),
                None => missing.push(node.details.name.clone()),
            }
        }
        Ok((records, missing))
    }

    /// What the other nodes decide from now on, those that join later too.
    pub async fn follow_others(self: &Arc<Self>, search: LogSearch) -> mpsc::Receiver<Followed> {
        let (sink, followed) = mpsc::channel(BACKLOG);
        let mut followers = Followers {
            cluster: self.clone(),
            tasks: JoinSet::new(),
            by_node: HashMap::new(),
            search,
            sink: sink.clone(),
        };
        followers.complete().await;
        let mut rosters = self.lease.roster.subscribe();
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = sink.closed() => return,
                    _ = rosters.changed() => followers.complete().await,
                }
            }
        });
        followed
    }

    /// The first line is empty, and says that nothing from then on is missed.
    pub(crate) async fn feed(&self, search: LogSearch, mut tunnel: Tunnel) {
        let (mut records, mut next) = (self.log.subscribe(), b"\n".to_vec());
        while tunnel.write_all(&next).await.is_ok() {
            let event = tokio::select! {
                event = records.recv() => event,
                _ = tunnel.read_u8() => return,
                () = self.leaving.cancelled() => return,
            };
            next = match event {
                Ok(record) if search.matches(&record) => line(&Followed::Ok(record)),
                Ok(_) => Vec::new(),
                Err(RecvError::Lagged(missed)) => line(&Followed::Err(missed)),
                Err(RecvError::Closed) => return,
            };
        }
    }

    async fn search_node(&self, node: &Node, search: &LogSearch) -> Option<Vec<Record>> {
        let asking = node
            .has_lease()
            .then(|| self.call(node, Call::Search(search.clone())))?;
        timeout(SEARCH_PATIENCE, asking).await.ok()?.ok()
    }

    async fn subscribe_to(
        &self,
        node: &Node,
        search: &LogSearch,
    ) -> Option<Lines<BufReader<Tunnel>>> {
        let tunnel = self.send(node, &Call::Follow(search.clone())).await.ok()?;
        let mut lines = BufReader::new(tunnel).lines();
        timeout(FOLLOW_PATIENCE, lines.next_line())
            .await
            .ok()?
            .ok()??;
        Some(lines)
    }
}

struct Followers {
    cluster: Arc<Cluster>,
    search: LogSearch,
    sink: mpsc::Sender<Followed>,
    tasks: JoinSet<()>,
    by_node: HashMap<String, AbortHandle>,
}

impl Followers {
    /// Follows each node that is not followed yet, or no longer.
    async fn complete(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        self.by_node.retain(|_, task| !task.is_finished());
        let Followers {
            cluster, search, ..
        } = &*self;
        let mut new = Vec::from_iter(cluster.lease.roster().live().cloned());
        new.retain(|node| node.id() != cluster.lease.id && !self.by_node.contains_key(node.id()));
        let feeds = join_all(new.iter().map(|node| cluster.subscribe_to(node, search))).await;
        for (node, feed) in new.iter().zip(feeds) {
            if let Some(lines) = feed {
                let task = self.tasks.spawn(relay(lines, self.sink.clone()));
                self.by_node.insert(node.id().into(), task);
            }
        }
    }
}

async fn relay(mut lines: Lines<BufReader<Tunnel>>, sink: mpsc::Sender<Followed>) {
    while let Ok(Some(line)) = lines.next_line().await {
        if sink
            .send(serde_json::from_str(&line).unwrap_or(Err(1)))
            .await
            .is_err()
        {
            return;
        }
    }
}

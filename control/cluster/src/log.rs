//! The decision log of the cluster. Each node keeps the decisions that it made.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use postern_common::{Context, Error, Result};
use postern_netpolicy::{DecisionLog, LogQuery, Record, Tallies, TallyQuery};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, Lines};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::calls::{Call, LogSearch, line};
use crate::roster::Node;
use crate::{Cluster, Tunnel};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(5);
const BACKLOG: usize = 256;
/// A usual record, and what a link buffers of a stream.
const RECORD_BYTES: usize = 512;
const IN_TRANSIT_BYTES: usize = 512 << 10;
const STEP: &str = "cannot read the log";

/// A record, or how many went by too fast.
pub type Followed = std::result::Result<Arc<Record>, u64>;

/// The first line of a node's stored records.
#[derive(Serialize, Deserialize)]
struct Header {
    count: usize,
    footprint: usize,
}

/// The outcome of a search. Its records are read as they are taken.
pub struct Found {
    /// Oldest first.
    pub records: Records,
    /// About how much memory it holds, on all nodes together.
    pub footprint: usize,
    /// The names of the nodes whose records are missing.
    pub missing: Vec<String>,
}

type Records = BoxStream<'static, Result<Record>>;

/// What one node has found.
struct Part {
    header: Header,
    records: Records,
}

/// In this node's log, and those of the others if there is a cluster.
pub async fn search_log(
    query: &LogQuery,
    log: &DecisionLog,
    cluster: Option<&Cluster>,
) -> Result<Found> {
    let mut parts = Vec::new();
    let mut missing = Vec::new();
    if let Some(cluster) = cluster {
        let others = cluster.others().await?;
        let searches = others.iter().map(|node| cluster.search_node(node, query));
        let answers = join_all(searches.map(|search| timeout(SEARCH_TIMEOUT, search))).await;
        for (node, answer) in others.iter().zip(answers) {
            match answer {
                Ok(Some(part)) => parts.push(part),
                _ => missing.push(node.details.name.clone()),
            }
        }
    }
    parts.push(search_here(query, log).await?);
    let count: usize = parts.iter().map(|part| part.header.count).sum();
    let limit = query.limit.unwrap_or(usize::MAX).min(LogQuery::MAX_RECORDS);
    Ok(Found {
        footprint: parts.iter().map(|part| part.header.footprint).sum(),
        records: merge(parts, count.saturating_sub(limit)),
        missing,
    })
}

/// Likewise. The counts are partial if a node does not answer.
pub async fn tally_log(
    asked: &TallyQuery,
    log: &DecisionLog,
    cluster: Option<&Cluster>,
) -> Result<Tallies> {
    let mut tallies = log.tally(asked.clone()).await.context(STEP)?;
    if let Some(cluster) = cluster {
        let call = || Call::Tally(Box::new(asked.clone()));
        let (live, lost): (Vec<_>, Vec<_>) = cluster
            .others()
            .await?
            .into_iter()
            .partition(|node| node.has_lease());
        tallies.is_partial |= !lost.is_empty();
        let asking = live
            .iter()
            .map(|node| timeout(SEARCH_TIMEOUT, cluster.call(node, call())));
        for answer in join_all(asking).await {
            match answer {
                Ok(Ok(part)) => tallies.merge(part, asked.grouping),
                _ => tallies.is_partial = true,
            }
        }
    }
    Ok(tallies)
}

async fn search_here(query: &LogQuery, log: &DecisionLog) -> Result<Part> {
    let cursor = log.search(query.clone()).await.context(STEP)?;
    let header = Header {
        count: cursor.remaining(),
        footprint: cursor.footprint(),
    };
    let records = stream::try_unfold(cursor, |mut cursor| async {
        let record = cursor.next_record().await.context(STEP)?;
        Ok(record.map(|record| (record, cursor)))
    });
    let records = records.boxed();
    Ok(Part { header, records })
}

/// By time, without the oldest `surplus` records.
fn merge(parts: Vec<Part>, surplus: usize) -> Records {
    let sources = Vec::from_iter(parts.into_iter().map(|part| (None, part.records.fuse())));
    let merged = stream::try_unfold(
        (sources, surplus),
        |(mut sources, mut surplus)| async move {
            loop {
                for (head, records) in &mut sources {
                    if head.is_none() {
                        *head = records.try_next().await?;
                    }
                }
                let heads = sources.iter_mut().map(|(head, _)| head);
                let oldest = heads
                    .filter(|head| head.is_some())
                    .min_by_key(|head| head.as_ref().map(|record: &Record| record.time));
                match oldest.and_then(Option::take) {
                    None => return Ok(None),
                    Some(_) if surplus > 0 => surplus -= 1,
                    Some(record) => return Ok(Some((record, (sources, surplus)))),
                }
            }
        },
    );
    merged.boxed()
}

/// Up to the empty line that ends them. A node that fails before it must not pass for complete.
fn receive(lines: Lines<BufReader<Tunnel>>, node: String) -> Records {
    let records = stream::try_unfold((lines, node), |(mut lines, node)| async {
        let Ok(Ok(Some(line))) = timeout(SEARCH_TIMEOUT, lines.next_line()).await else {
            let problem = format!("node {node} stopped sending its log; see `postern node ls`");
            return Err(Error::Unavailable(problem));
        };
        if line.is_empty() {
            return Ok(None);
        }
        let record = serde_json::from_str(&line).context(STEP)?;
        Ok(Some((record, (lines, node))))
    });
    records.boxed()
}

impl Cluster {
    /// What the other nodes decide from now on, those that join later too.
    pub async fn follow_others(self: &Arc<Self>, search: LogQuery) -> mpsc::Receiver<Followed> {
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
        if search.is_past {
            return self.send_past(&search.query, tunnel).await.unwrap_or(());
        }
        let (mut records, mut next) = (self.log.subscribe(), b"\n".to_vec());
        while tunnel.write_all(&next).await.is_ok() {
            let event = tokio::select! {
                event = records.recv() => event,
                _ = tunnel.read_u8() => return,
                () = self.leaving.cancelled() => return,
            };
            next = match event {
                Ok(record) if search.query.matches(&record) => line(&Followed::Ok(record)),
                Ok(_) => Vec::new(),
                Err(RecvError::Lagged(missed)) => line(&Followed::Err(missed)),
                Err(RecvError::Closed) => return,
            };
        }
    }

    async fn others(&self) -> Result<Vec<Arc<Node>>> {
        self.lease.freshen_roster().await?;
        let mut others = self.lease.roster().nodes.clone();
        others.retain(|node| node.id() != self.lease.id);
        Ok(others)
    }

    async fn send_past(&self, query: &LogQuery, tunnel: Tunnel) -> Option<()> {
        let mut part = search_here(query, &self.log).await.ok()?;
        let mut tunnel = BufWriter::new(tunnel);
        tunnel.write_all(&line(&part.header)).await.ok()?;
        while let Some(record) = part.records.try_next().await.ok()? {
            tunnel.write_all(&line(&record)).await.ok()?;
        }
        tunnel.write_all(b"\n").await.ok()?;
        tunnel.shutdown().await.ok()
    }

    async fn search_node(&self, node: &Node, query: &LogQuery) -> Option<Part> {
        if !node.has_lease() {
            return None;
        }
        let call = Call::Follow(Box::new(LogSearch {
            query: query.clone(),
            is_past: true,
        }));
        let mut lines = BufReader::new(self.send(node, &call).await.ok()?).lines();
        let first = lines.next_line().await.ok()??;
        let mut header: Header = serde_json::from_str(&first).ok()?;
        header.footprint += (header.count * RECORD_BYTES).min(IN_TRANSIT_BYTES);
        let records = receive(lines, node.details.name.clone());
        Some(Part { header, records })
    }

    async fn subscribe_to(
        &self,
        node: &Node,
        query: &LogQuery,
    ) -> Option<Lines<BufReader<Tunnel>>> {
        let call = Call::Follow(Box::new(LogSearch {
            query: query.clone(),
            is_past: false,
        }));
        let tunnel = self.send(node, &call).await.ok()?;
        let mut lines = BufReader::new(tunnel).lines();
        let first = timeout(FOLLOW_TIMEOUT, lines.next_line()).await;
        matches!(first, Ok(Ok(Some(_)))).then_some(lines)
    }
}

struct Followers {
    cluster: Arc<Cluster>,
    search: LogQuery,
    sink: mpsc::Sender<Followed>,
    tasks: JoinSet<()>,
    by_node: HashMap<String, AbortHandle>,
}

impl Followers {
    /// Follows each node that is not followed yet, or no longer.
    async fn complete(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        self.by_node.retain(|_, task| !task.is_finished());
        let (cluster, search) = (&self.cluster, &self.search);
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
        let followed = serde_json::from_str(&line).unwrap_or(Err(1));
        if sink.send(followed).await.is_err() {
            return;
        }
    }
}

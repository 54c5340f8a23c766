//! Records that wait in memory while the disk is full.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::archive::Line;
use super::intake::Novelty;
use super::owners;
use super::query::LogQuery;
use super::source::{Content, Owner, Source};
use crate::Attribution;

/// What a batch takes beside its lines.
const BATCH_OVERHEAD: u64 = 128;

pub(super) struct Backlog {
    max_bytes: u64,
    /// Oldest first. None is empty.
    queues: HashMap<(String, Novelty), Queue>,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    pub attribution: Option<Arc<Attribution>>,
    pub batches: VecDeque<Batch>,
    bytes: u64,
}

pub(super) struct Batch {
    text: Arc<[u8]>,
    newest: DateTime<Utc>,
    pub records: u64,
}

impl Backlog {
    pub fn new(max_bytes: u64) -> Backlog {
        Backlog {
            max_bytes,
            queues: HashMap::new(),
            bytes: 0,
        }
    }

    pub fn push(
        &mut self,
        sandbox: &str,
        attribution: Option<&Arc<Attribution>>,
        novelty: Novelty,
        lines: &[Line],
    ) {
        let Some(newest) = lines.iter().map(|line| line.time).max() else {
            return;
        };
        let batch = Batch {
            text: Vec::from_iter(lines.iter().map(|line| line.bytes))
                .concat()
                .into(),
            newest,
            records: lines.len() as u64,
        };
        let queue = self.queues.entry((sandbox.into(), novelty)).or_default();
        queue.attribution = attribution.cloned().or(queue.attribution.take());
        queue.bytes += batch.footprint();
        self.bytes += batch.footprint();
        queue.batches.push_back(batch);
    }

    /// If the backlog is over its limit, takes the oldest batch in the longest queue of the owner
    /// with the most bytes.
    pub fn pop_surplus(&mut self) -> Option<(String, Novelty, Batch)> {
        if self.bytes <= self.max_bytes {
            return None;
        }
        let queues = self.queues.iter();
        let sizes = queues.map(|(key, queue)| (key, queue.owner(), queue.bytes));
        let largest = owners::with_most(sizes.clone().map(|(_, owner, bytes)| (owner, bytes)));
        let (key, ..) = sizes
            .filter(|(_, owner, _)| *owner == largest)
            .max_by_key(|(.., bytes)| *bytes)?;
        let key = key.clone();
        let queue = self.queues.get_mut(&key)?;
        let batch = queue.batches.pop_front()?;
        queue.bytes -= batch.footprint();
        self.bytes -= batch.footprint();
        if queue.batches.is_empty() {
            self.queues.remove(&key);
        }
        Some((key.0, key.1, batch))
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = (String, Novelty, Queue)> + use<> {
        self.bytes = 0;
        let queues = std::mem::take(&mut self.queues).into_iter();
        queues.map(|((sandbox, novelty), queue)| (sandbox, novelty, queue))
    }

    pub fn sources(&self, query: &LogQuery) -> Vec<Source> {
        let mut sources = Vec::new();
        for ((sandbox, _), queue) in &self.queues {
            if query.takes_sandbox(query.lists(sandbox), queue.owner()) {
                sources.extend(queue.batches.iter().map(|batch| Source {
                    content: Content::Memory(batch.text.clone()),
                    owner: Owner::Known(queue.attribution.clone()),
                    newest: batch.newest,
                }));
            }
        }
        sources
    }
}

impl Queue {
    fn owner(&self) -> Option<&str> {
        Some(&self.attribution.as_ref()?.owner)
    }
}

impl Batch {
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let lines = self.text.split_inclusive(|byte| *byte == b'\n');
        lines.map(|bytes| Line {
            time: self.newest,
            bytes,
        })
    }

    fn footprint(&self) -> u64 {
        self.text.len() as u64 + BATCH_OVERHEAD
    }
}

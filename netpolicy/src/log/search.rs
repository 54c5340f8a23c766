//! Answers a query in two passes, so that a slow reader holds little memory: the first finds where
//! the records are, and the second reads a few at a time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use memchr::memmem::Finder;
use parking_lot::Mutex;

use super::damage::Damage;
use super::line;
use super::query::LogQuery;
use super::source::{Content, OwnerCache, Source};
use crate::Record;

const BATCH_BYTES: usize = 32 << 10;
/// A search of less than this has one thread, and a larger one up to so many.
const MIN_SHARED_BYTES: u64 = 16 << 20;
const MAX_THREADS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    source: u32,
    offset: u32,
    length: u32,
}

/// By its time and sequence.
type Hit = Reverse<(DateTime<Utc>, u64, Position)>;

/// The first pass, which its threads share.
struct Scan<'a> {
    /// Newest first, so that the rest can go unread once enough is found.
    sources: &'a [Source],
    query: &'a LogQuery,
    limit: usize,
    damage: &'a Damage,
    /// How many sources are taken, and the newest hits in them.
    progress: Mutex<(usize, BinaryHeap<Hit>)>,
}

/// The records that a query found, oldest first.
pub struct LogCursor {
    reader: Arc<Reader>,
    unread: VecDeque<Position>,
    batch: std::vec::IntoIter<Record>,
}

struct Reader {
    sources: Vec<Source>,
    owners: Mutex<OwnerCache>,
    damage: Damage,
}

impl Scan<'_> {
    fn run(&self) -> io::Result<()> {
        let finder = self.query.needle().map(Finder::new);
        let (mut text, mut hits, mut owners) = (Vec::new(), Vec::new(), OwnerCache::default());
        while let Some(number) = self.trade(&mut hits) {
            let Source { content, owner, .. } = &self.sources[number];
            if !self.query.needs_attribution()
                || self.query.takes_attribution(owners.get(owner).as_deref())
            {
                content.skip_damaged(content.read(&mut text), self.damage)?;
                self.search(number, &text, finder.as_ref(), &mut hits);
            }
        }
        Ok(())
    }

    /// Takes a thread's hits, and gives it the next source that can hold any that count.
    fn trade(&self, hits: &mut Vec<Hit>) -> Option<usize> {
        let (taken, found) = &mut *self.progress.lock();
        for hit in hits.drain(..) {
            found.push(hit);
            if found.len() > self.limit {
                found.pop();
            }
        }
        let oldest_kept = found.peek().map(|Reverse((time, ..))| *time);
        let horizon = oldest_kept
            .filter(|_| found.len() >= self.limit)
            .or(self.query.since);
        let newest = self.sources.get(*taken)?.newest;
        *taken += 1;
        (self.limit > 0 && horizon.is_none_or(|horizon| newest >= horizon)).then_some(*taken - 1)
    }

    fn search(&self, source: usize, text: &[u8], finder: Option<&Finder<'_>>, hits: &mut Vec<Hit>) {
        let query = self.query;
        for (start, bytes) in candidates(text, query, finder) {
            if let Some(head) = line::decode_head(bytes).filter(|it| query.takes_time(it.time))
                && (!query.needs_content()
                    || line::decode(bytes).is_some_and(|it| query.takes_content(&it)))
            {
                // No source is near 4 GiB.
                let position = Position {
                    source: source as u32,
                    offset: start as u32,
                    length: bytes.len() as u32,
                };
                hits.push(Reverse((head.time, head.sequence, position)));
            }
        }
    }
}

/// The lines that `query` cannot rule out unparsed, with their offsets. `finder` has its needle.
pub(super) fn candidates<'text>(
    text: &'text [u8],
    query: &LogQuery,
    finder: Option<&Finder<'_>>,
) -> impl Iterator<Item = (usize, &'text [u8])> {
    let mut end = 0;
    std::iter::from_fn(move || {
        while end < text.len() {
            let found = end + finder.map_or(Some(0), |it| it.find(&text[end..]))?;
            let start = memchr::memrchr(b'\n', &text[end..found]).map_or(end, |at| end + at + 1);
            end = memchr::memchr(b'\n', &text[found..]).map_or(text.len(), |at| found + at + 1);
            if query.takes_line(&text[start..end], &text[found..end]) {
                return Some((start, &text[start..end]));
            }
        }
        None
    })
}

/// Runs `work` here and, if it `reads_all` of large `sources`, on further cores.
pub(super) fn in_threads<T: Send>(
    sources: &[Source],
    reads_all: bool,
    work: impl Fn() -> io::Result<T> + Sync,
) -> io::Result<Vec<T>> {
    let is_large = sources.iter().map(|it| it.content.len()).sum::<u64>() >= MIN_SHARED_BYTES;
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let helpers = if is_large && reads_all {
        cores().min(MAX_THREADS) - 1
    } else {
        0
    };
    std::thread::scope(|scope| {
        // With fewer threads it only takes longer.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, &work).ok();
        let helpers = Vec::from_iter((0..helpers).filter_map(start));
        let joined = helpers
            .into_iter()
            .map(|it| it.join().unwrap_or(Err(io::ErrorKind::Other.into())));
        [work()].into_iter().chain(joined).collect()
    })
}

impl LogCursor {
    pub(super) fn open(
        mut sources: Vec<Source>,
        query: &LogQuery,
        damage: Damage,
    ) -> io::Result<LogCursor> {
        sources.sort_by_key(|source| Reverse(source.newest));
        let scan = Scan {
            sources: &sources,
            query,
            limit: query.limit.unwrap_or(usize::MAX).min(LogQuery::MAX_RECORDS),
            damage: &damage,
            progress: Mutex::default(),
        };
        in_threads(&sources, query.needle().is_some(), || scan.run())?;

        let found = scan.progress.into_inner().1.into_sorted_vec();
        let mut unread = VecDeque::from_iter(found.iter().rev().map(|Reverse(hit)| hit.2));
        let mut sources = Vec::from_iter(sources.into_iter().map(|source| (Some(source), 0)));
        let mut used = Vec::new();
        for position in &mut unread {
            let (source, number) = &mut sources[position.source as usize];
            if let Some(source) = source.take() {
                *number = used.len() as u32;
                used.push(source);
            }
            position.source = *number;
        }
        Ok(LogCursor {
            reader: Arc::new(Reader {
                sources: used,
                owners: Mutex::default(),
                damage,
            }),
            unread,
            batch: Vec::new().into_iter(),
        })
    }

    /// Fewer come if a bound removes some meanwhile.
    pub fn remaining(&self) -> usize {
        self.unread.len() + self.batch.len()
    }

    /// About how much memory it holds.
    pub fn footprint(&self) -> usize {
        let sources = self
            .reader
            .sources
            .iter()
            .map(|source| match &source.content {
                Content::File(..) => size_of::<Source>(),
                Content::Memory(text) => size_of::<Source>() + text.len(),
            });
        OwnerCache::footprint(sources.len())
            + sources.sum::<usize>()
            + self.unread.capacity() * size_of::<Position>()
            + 2 * BATCH_BYTES
    }

    pub async fn next_record(&mut self) -> io::Result<Option<Record>> {
        while self.batch.len() == 0 && !self.unread.is_empty() {
            let mut positions = Vec::new();
            let mut bytes = 0;
            while bytes < BATCH_BYTES
                && let Some(position) = self.unread.pop_front()
            {
                bytes += position.length as usize;
                positions.push(position);
            }
            let reader = self.reader.clone();
            let read = move || reader.read(&positions);
            self.batch = tokio::task::spawn_blocking(read).await??.into_iter();
        }
        Ok(self.batch.next())
    }
}

impl Reader {
    fn read(&self, positions: &[Position]) -> io::Result<Vec<Record>> {
        let mut records = Vec::with_capacity(positions.len());
        for neighbours in positions.chunk_by(|one, next| one.source == next.source) {
            let Source { content, owner, .. } = &self.sources[neighbours[0].source as usize];
            let attribution = self.owners.lock().get(owner);
            let ranges = neighbours.iter().map(|it| (it.offset, it.length));
            let read = content.read_parts(ranges, |bytes| {
                let attribution = attribution.clone();
                records.extend(line::decode(bytes).map(|record| Record {
                    attribution,
                    ..record
                }));
            });
            content.skip_damaged(read, &self.damage)?;
        }
        Ok(records)
    }
}

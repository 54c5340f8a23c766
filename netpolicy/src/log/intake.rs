//! Records on their way to the disk. Each sandbox has queues of its own, so a flood fills no other.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::{Condvar, Mutex};
use postern_common::RateLimiter;
use tokio::sync::oneshot;

use super::metrics::{Loss, Metrics};
use super::prepared::Prepared;
use super::query::LogQuery;
use super::source::Source;
use crate::{Attribution, Record, Verdict};

/// For each sandbox and novelty, as are the three figures below.
const QUEUE_RECORDS: usize = 4096;
/// A cached answer's records share their text, and come faster than any others.
const QUEUE_SHARED_RECORDS: usize = 8 * QUEUE_RECORDS;
const EXPORTS_PER_SECOND: u32 = 500;
const EXPORT_BURST: u32 = 4096;
const MAX_REMEMBERED: usize = 8192;
const RECENT_DENIALS: usize = 32;
/// A quiet sandbox's state is dropped from memory after this long.
const QUIET: Duration = Duration::from_secs(60 * 60);
const MAX_INBOXES: usize = 10_000;
/// How long records gather, so that a busy gateway writes them in batches.
const LINGER: Duration = Duration::from_millis(50);

/// How much a record tells that earlier ones did not. Each kind is queued and stored apart, so
/// that a flood of one kind leaves the rare destinations that `policy learn` needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Novelty {
    NewDestination,
    /// A new method or path at a known destination.
    NewRequest,
    Repeat,
}

impl Novelty {
    pub const ALL: [Novelty; 3] = [
        Novelty::NewDestination,
        Novelty::NewRequest,
        Novelty::Repeat,
    ];
}

pub(super) struct Queued {
    pub sequence: u64,
    pub time: DateTime<Utc>,
    pub prepared: Arc<Prepared>,
    pub attribution: Option<Arc<Attribution>>,
    pub novelty: Novelty,
    pub export: bool,
}

/// Answered once the records queued before it are written.
pub(super) enum Request {
    Flush(oneshot::Sender<()>),
    Sources(Arc<LogQuery>, oneshot::Sender<Vec<Source>>),
    Stop,
}

#[derive(Default)]
pub(super) struct Work {
    pub records: Vec<Queued>,
    pub requests: Vec<Request>,
}

pub(super) struct Intake {
    state: Mutex<State>,
    arrived: Condvar,
    metrics: Metrics,
}

#[derive(Default)]
struct State {
    inboxes: HashMap<String, Inbox>,
    /// By sandbox, for as long as that runs.
    attributions: HashMap<String, Weak<Attribution>>,
    work: Work,
    /// Counts the writer's visits.
    round: u64,
    urgent: bool,
    sequence: u64,
}

struct Inbox {
    /// The round in which `queued` was counted.
    round: u64,
    queued: [usize; 3],
    export: [RateLimiter; 3],
    destinations: HashSet<u64>,
    requests: HashSet<u64>,
    denials: VecDeque<Arc<Prepared>>,
    last_record: Instant,
}

impl Intake {
    pub fn new(metrics: Metrics) -> Intake {
        let state = State {
            // From the clock, so that it keeps rising across restarts.
            sequence: Utc::now().timestamp_micros().unsigned_abs(),
            ..State::default()
        };
        Intake {
            state: Mutex::new(state),
            arrived: Condvar::new(),
            metrics,
        }
    }

    /// Queues a record. True if it is within the sandbox's share of the outputs that all share.
    pub fn offer(&self, prepared: &Arc<Prepared>, time: DateTime<Utc>) -> bool {
        let record = &prepared.record;
        let now = Instant::now();

        let mut guard = self.state.lock();
        let state = &mut *guard;
        let inbox = match state.inboxes.get_mut(&record.sandbox) {
            Some(inbox) => inbox,
            None => (state.inboxes.entry(record.sandbox.clone())).or_insert(Inbox::new(now)),
        };
        inbox.note(prepared, state.round, now);

        let novelty = inbox.novelty(prepared.destination, prepared.request);
        let queued = &mut inbox.queued[novelty as usize];
        let capacity = if novelty == Novelty::Repeat && time != record.time {
            QUEUE_SHARED_RECORDS
        } else {
            QUEUE_RECORDS
        };
        if *queued >= capacity {
            self.metrics.count_lost(Loss::Queue, 1);
            return false;
        }
        *queued += 1;
        let filling = *queued == QUEUE_RECORDS / 4;
        if novelty != Novelty::Repeat {
            inbox.remember(prepared.destination, prepared.request);
        }
        let export = inbox.export[novelty as usize].try_take(now);
        self.metrics.count_lost(Loss::Export, u64::from(!export));

        state.sequence += 1;
        state.work.records.push(Queued {
            sequence: state.sequence,
            time,
            prepared: prepared.clone(),
            attribution: state
                .attributions
                .get(&record.sandbox)
                .and_then(Weak::upgrade),
            novelty,
            export,
        });
        state.urgent |= filling;
        if filling || state.work.records.len() == 1 {
            self.arrived.notify_one();
        }
        export
    }

    pub fn attribute(&self, sandbox: &str, attribution: &Arc<Attribution>) {
        let attributions = &mut self.state.lock().attributions;
        attributions.insert(sandbox.to_owned(), Arc::downgrade(attribution));
    }

    pub fn attribution(&self, sandbox: &str) -> Option<Arc<Attribution>> {
        self.state.lock().attributions.get(sandbox)?.upgrade()
    }

    pub fn request(&self, request: Request) {
        let mut state = self.state.lock();
        state.work.requests.push(request);
        state.urgent = true;
        self.arrived.notify_one();
    }

    /// Waits for work, for about `time_limit` at most.
    pub fn take(&self, time_limit: Duration) -> Work {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| !state.urgent && state.work.records.is_empty();
        self.arrived.wait_while_for(&mut state, is_idle, time_limit);
        self.arrived
            .wait_while_for(&mut state, |state| !state.urgent, LINGER);
        state.urgent = false;
        state.round += 1;
        std::mem::take(&mut state.work)
    }

    pub fn has_records(&self, sandbox: &str) -> bool {
        self.state.lock().inboxes.contains_key(sandbox)
    }

    pub fn recent_denials(&self, sandbox: &str) -> Vec<Record> {
        let state = self.state.lock();
        let inbox = state.inboxes.get(sandbox);
        let denials = inbox.into_iter().flat_map(|inbox| &inbox.denials);
        denials.map(|denial| denial.record.clone()).collect()
    }

    /// Makes destinations new again, once the records that introduced them are gone.
    pub fn forget_destinations(&self, sandbox: &str) {
        if let Some(inbox) = self.state.lock().inboxes.get_mut(sandbox) {
            inbox.destinations.clear();
        }
    }

    pub fn forget_quiet_sandboxes(&self) {
        let mut state = self.state.lock();
        let mut times = Vec::from_iter(state.inboxes.values().map(|inbox| inbox.last_record));
        times.sort_unstable();
        state.attributions.retain(|_, it| it.strong_count() > 0);
        let oldest_kept = times.get(times.len().saturating_sub(MAX_INBOXES)).copied();
        state.inboxes.retain(|_, inbox| {
            Some(inbox.last_record) >= oldest_kept && inbox.last_record.elapsed() < QUIET
        });
    }
}

impl Inbox {
    fn new(now: Instant) -> Inbox {
        Inbox {
            round: 0,
            queued: [0; 3],
            export: Novelty::ALL.map(|_| RateLimiter::new(EXPORTS_PER_SECOND, EXPORT_BURST)),
            destinations: HashSet::new(),
            requests: HashSet::new(),
            denials: VecDeque::new(),
            last_record: now,
        }
    }

    fn note(&mut self, prepared: &Arc<Prepared>, round: u64, now: Instant) {
        let record = &prepared.record;
        self.last_record = now;
        if self.round != round {
            (self.round, self.queued) = (round, [0; 3]);
        }
        if record.verdict == Verdict::Deny {
            self.denials
                .retain(|earlier| earlier.record.target != record.target);
            if self.denials.len() == RECENT_DENIALS {
                self.denials.pop_front();
            }
            self.denials.push_back(prepared.clone());
        }
    }

    fn novelty(&self, destination: u64, request: u64) -> Novelty {
        if !self.destinations.contains(&destination) {
            Novelty::NewDestination
        } else if request != destination && !self.requests.contains(&request) {
            Novelty::NewRequest
        } else {
            Novelty::Repeat
        }
    }

    fn remember(&mut self, destination: u64, request: u64) {
        let insert = |known: &mut HashSet<u64>, key| {
            if known.len() >= MAX_REMEMBERED && !known.contains(&key) {
                known.clear();
            }
            known.insert(key);
        };
        insert(&mut self.destinations, destination);
        if request != destination {
            insert(&mut self.requests, request);
        }
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;
    use crate::Layer;

    #[test]
    fn records_that_share_their_text_have_a_longer_queue() {
        let intake = Intake::new(Metrics::register(&Default::default()).unwrap());
        let record = Record::denial("one", Layer::Dns, "a.test".into(), "default");
        let prepared = Arc::new(Prepared::new(record.clone(), &Default::default()));
        intake.offer(&prepared, record.time);
        intake.take(Duration::ZERO);
        for (later, capacity) in [(0, QUEUE_RECORDS), (1, QUEUE_SHARED_RECORDS)] {
            for _ in 0..=capacity {
                intake.offer(&prepared, record.time + TimeDelta::seconds(later));
            }
            assert_eq!(intake.take(Duration::ZERO).records.len(), capacity);
        }
    }
}

//! Counts the records that a query matches, in one pass and in bounded memory.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use chrono::{DateTime, Utc};
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

use super::damage::Damage;
use super::line::{self, Brief};
use super::query::LogQuery;
use super::search::{candidates, in_threads};
use super::source::{OwnerCache, Source};
use crate::{Attribution, Layer, Record, Verdict};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Grouping {
    /// Records of one sandbox that differ only in their time and what they carried.
    Target,
    Host,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TallyQuery {
    /// Its limit is ignored.
    pub query: LogQuery,
    pub grouping: Grouping,
    /// The keys of the groups to count, if not all.
    pub only: Option<HashSet<String>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Tallies {
    /// By host, the key is that host.
    groups: HashMap<String, Tally>,
    /// Whether groups were dropped, or a part of the log was not read.
    pub is_partial: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Tally {
    pub latest: Record,
    pub sums: Sums,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sums {
    /// Each request or connection once. By host, without lookups and what only began to wait.
    pub count: u64,
    pub denied: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
}

impl Sums {
    fn of(brief: &Brief<'_>, grouping: Grouping) -> Sums {
        // Traffic that lasts is also recorded as open, and what is cut off also as denied.
        let is_aside = brief.layer == Layer::Dns
            || brief.verdict == Verdict::Ask
            || brief.outcome.starts_with("cut off");
        let is_repeat = brief.outcome == "open" || (grouping == Grouping::Host && is_aside);
        Sums {
            count: u64::from(!is_repeat),
            denied: u64::from(brief.verdict == Verdict::Deny),
            bytes_up: brief.bytes_up,
            bytes_down: brief.bytes_down,
        }
    }

    fn add(&mut self, other: Sums) {
        self.count += other.count;
        self.denied += other.denied;
        self.bytes_up += other.bytes_up;
        self.bytes_down += other.bytes_down;
    }
}

impl Tallies {
    /// Twice as many are held at most.
    pub const MAX_GROUPS: usize = 5000;

    pub(super) fn of(
        sources: &[Source],
        asked: &TallyQuery,
        damage: &Damage,
    ) -> io::Result<Tallies> {
        let (query, taken) = (&asked.query, AtomicUsize::new(0));
        let parts = in_threads(sources, true, || {
            let finder = query.needle().map(Finder::new);
            let (mut text, mut owners) = (Vec::new(), OwnerCache::default());
            let mut tallies = Tallies::default();
            while let Some(source) = sources.get(taken.fetch_add(1, Ordering::Relaxed)) {
                if query.since.is_some_and(|since| source.newest < since) {
                    continue;
                }
                let attribution = owners.get(&source.owner);
                if query.takes_attribution(attribution.as_deref()) {
                    source
                        .content
                        .skip_damaged(source.content.read(&mut text), damage)?;
                    let lines = candidates(&text, query, finder.as_ref()).map(|(_, line)| line);
                    tallies.count(
                        lines,
                        asked,
                        attribution.as_ref().map(Attribution::for_export),
                    );
                }
            }
            Ok(tallies)
        })?;
        let mut all = Tallies::default();
        for part in parts {
            all.merge(part, asked.grouping);
        }
        Ok(all)
    }

    pub fn merge(&mut self, other: Tallies, grouping: Grouping) {
        self.is_partial |= other.is_partial;
        for (key, tally) in other.groups {
            self.add(key, tally, grouping);
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.groups.contains_key(key)
    }

    /// With their keys: the busiest hosts first, or the latest targets.
    pub fn take_ranked(&mut self, grouping: Grouping) -> Vec<(String, Tally)> {
        let weight = |sums: Sums| match grouping {
            Grouping::Host => sums.count.max(sums.denied),
            Grouping::Target => 0,
        };
        let mut groups = Vec::from_iter(self.groups.drain());
        groups.sort_by_cached_key(|(_, it)| Reverse((weight(it.sums), it.latest.time)));
        groups
    }

    /// Of lines that are alike only the latest is read whole, which takes far longer.
    fn count<'text>(
        &mut self,
        lines: impl Iterator<Item = &'text [u8]>,
        asked: &TallyQuery,
        attribution: Option<Arc<Attribution>>,
    ) {
        let mut alike: HashMap<_, (Sums, DateTime<Utc>, &[u8])> = HashMap::new();
        for bytes in lines {
            let Some(brief) =
                line::decode_brief(bytes).filter(|it| asked.query.takes_time(it.time))
            else {
                continue;
            };
            let (sums, time) = (Sums::of(&brief, asked.grouping), brief.time);
            let key = (
                brief.sandbox,
                brief.layer,
                brief.verdict,
                brief.target,
                brief.rule,
            );
            let known = alike.entry(key).or_insert((Sums::default(), time, bytes));
            known.0.add(sums);
            if time >= known.1 {
                (known.1, known.2) = (time, bytes);
            }
        }
        for ((sandbox, layer, verdict, target, rule), (sums, _, bytes)) in alike {
            let Some(mut latest) = line::decode(bytes).filter(|it| asked.query.takes_content(it))
            else {
                continue;
            };
            let key = match asked.grouping {
                Grouping::Target => Some(format!("{sandbox} {layer} {verdict} {target}\n{rule}")),
                Grouping::Host => latest.host().map(|host| host.to_string()),
            };
            if let Some(key) =
                key.filter(|key| asked.only.as_ref().is_none_or(|it| it.contains(key)))
            {
                latest.attribution.clone_from(&attribution);
                self.add(key, Tally { latest, sums }, asked.grouping);
            }
        }
    }

    fn add(&mut self, key: String, tally: Tally, grouping: Grouping) {
        match self.groups.entry(key) {
            Entry::Vacant(place) => {
                place.insert(tally);
            }
            Entry::Occupied(mut place) => {
                let known = place.get_mut();
                known.sums.add(tally.sums);
                if tally.latest.time >= known.latest.time {
                    known.latest = tally.latest;
                }
            }
        }
        if self.groups.len() >= 2 * Tallies::MAX_GROUPS {
            let kept = self
                .take_ranked(grouping)
                .into_iter()
                .take(Tallies::MAX_GROUPS);
            self.groups.extend(kept);
            self.is_partial = true;
        }
    }
}

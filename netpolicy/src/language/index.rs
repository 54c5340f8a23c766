//! Finds the few rules that can match a target, however many there are.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use ipnet::IpNet;
use smallvec::SmallVec;

use super::endpoint::HostPattern;
use super::glob::prefixes;
use super::name_glob::NameGlob;
use super::rule::Rule;
use crate::host::Hostname;
use crate::target::Target;

/// A host pattern with more rules than this is indexed by port and path too.
const MAX_UNINDEXED_RULES: usize = 8;
/// A rule with more ports than this is tried for every port.
const MAX_INDEXED_PORTS: usize = 8;

/// In a large policy each pointer that a decision follows is a cache miss, so the usual name and
/// its one rule lie in the table itself.
type Name = SmallVec<[u8; 32]>;
type Ids = SmallVec<[usize; 2]>;

/// Holds positions in the policy's list of rules.
#[derive(Default)]
pub(crate) struct Index {
    exact: HashMap<Name, Bucket>,
    below: HashMap<Name, Bucket>,
    /// By their domain. A policy has few enough to try each.
    globs: HashMap<Name, Vec<(Box<NameGlob>, Bucket)>>,
    /// Sorted, so that a range precedes those inside it.
    ranges: Vec<RangeEntry>,
    /// The `rough_start` of each range: few enough bytes to be searched within the cache.
    starts: Vec<u64>,
    pub expiries: BTreeSet<DateTime<Utc>>,
    /// Whether some rule takes knowing a connection's name to restrict it.
    pub restricts_by_name: bool,
    /// Whether some rule has `mcp` or `graphql`.
    pub has_calls: bool,
    pub asks_by_address: bool,
}

struct RangeEntry {
    range: IpNet,
    /// The smallest range around this one.
    parent: Option<usize>,
    bucket: Bucket,
}

/// The rules of one host pattern.
pub(crate) struct Bucket {
    all: Ids,
    sub_index: Option<Box<SubIndex>>,
}

#[derive(Default)]
struct SubIndex {
    /// The longest-lived rule of each kind that has a say on lookups.
    lookup: Vec<usize>,
    /// These two hold the rules without paths, and one stand-in for each kind of rule with paths.
    by_port: HashMap<u16, Vec<usize>>,
    many_ports: Vec<usize>,
    by_stem: StemIndex,
}

#[derive(Default)]
struct StemIndex {
    rules: HashMap<Box<str>, Ids>,
    /// Bit `n` is set if some stem has `n` segments.
    depths: u32,
}

impl Index {
    pub fn new(rules: &[Rule]) -> Index {
        let mut by_pattern: HashMap<&HostPattern, Ids> = HashMap::with_capacity(rules.len());
        let mut index = Index::default();
        for (id, rule) in rules.iter().enumerate() {
            by_pattern.entry(rule.hosts()).or_default().push(id);
            index.expiries.extend(rule.terms.until);
            index.restricts_by_name |= !rule.hosts().is_range()
                && (!rule.allows_unasked() || rule.is_http() || rule.terms.max_upload.is_some());
            index.has_calls |= rule.terms.calls.is_some();
            index.asks_by_address |= rule.asks() && rule.hosts().is_range();
        }
        let key = |name: &Hostname| Name::from(name.as_str().as_bytes());
        let mut ranges = BTreeMap::new();
        for (pattern, ids) in by_pattern {
            let bucket = Bucket::new(ids, rules);
            match pattern {
                HostPattern::Exact(name) => index.exact.insert(key(name), bucket),
                HostPattern::Below(name) => index.below.insert(key(name), bucket),
                HostPattern::Glob(glob) => {
                    let globs = index.globs.entry(key(&glob.domain));
                    globs.or_default().push((glob.clone(), bucket));
                    None
                }
                HostPattern::Range(range) => ranges.insert(*range, bucket),
            };
        }
        for (range, bucket) in ranges {
            let parent = index.smallest_around(range);
            index.starts.push(rough_start(range));
            index.ranges.push(RangeEntry {
                range,
                parent,
                bucket,
            });
        }
        index
    }

    pub fn has_names(&self) -> bool {
        !(self.exact.is_empty() && self.below.is_empty() && self.globs.is_empty())
    }

    pub fn for_name(&self, name: &Hostname) -> impl Iterator<Item = &Bucket> {
        let exact = self.exact.get(name.as_str().as_bytes());
        let wildcards = name
            .parents()
            .filter_map(|domain| self.below.get(domain.as_bytes()));
        let globs = self.globs_under(name.parents());
        let globs = globs.filter_map(|(glob, bucket)| glob.matches(name).then_some(bucket));
        exact.into_iter().chain(wildcards).chain(globs)
    }

    /// The buckets of the ranges that contain this one, smallest first.
    pub fn for_range(&self, range: IpNet) -> impl Iterator<Item = &Bucket> {
        self.outwards(self.smallest_around(range))
            .map(|at| &self.ranges[at].bucket)
    }

    /// The buckets for the target's name, then those for its address.
    pub fn for_target(&self, target: &Target) -> impl Iterator<Item = &Bucket> {
        let name = target.name().into_iter();
        let address = target.destination().into_iter();
        name.flat_map(|name| self.for_name(name))
            .chain(address.flat_map(|at| self.for_range(at.ip.into())))
    }

    /// The buckets of the patterns that cover this one.
    pub fn covering<'a>(
        &'a self,
        pattern: &'a HostPattern,
    ) -> Box<dyn Iterator<Item = &'a Bucket> + 'a> {
        match pattern {
            HostPattern::Exact(name) => Box::new(self.for_name(name)),
            HostPattern::Below(domain) => Box::new(self.covering_wildcard(pattern, domain)),
            HostPattern::Glob(glob) => Box::new(self.covering_wildcard(pattern, &glob.domain)),
            HostPattern::Range(range) => Box::new(self.for_range(*range)),
        }
    }

    fn covering_wildcard<'a>(
        &'a self,
        pattern: &'a HostPattern,
        domain: &'a Hostname,
    ) -> impl Iterator<Item = &'a Bucket> {
        let domains = || [domain.as_str()].into_iter().chain(domain.parents());
        let globs = self.globs_under(domains()).filter_map(|(glob, bucket)| {
            HostPattern::Glob(glob.clone())
                .covers(pattern)
                .then_some(bucket)
        });
        let wildcards = domains().filter_map(|domain| self.below.get(domain.as_bytes()));
        wildcards.chain(globs)
    }

    fn globs_under<'a>(
        &self,
        domains: impl Iterator<Item = &'a str>,
    ) -> impl Iterator<Item = &(Box<NameGlob>, Bucket)> {
        let domains = domains.take_while(|_| !self.globs.is_empty());
        domains
            .filter_map(|domain| self.globs.get(domain.as_bytes()))
            .flatten()
    }

    /// Ranges nest or are apart, so any around `range` is also around its predecessor, or is it.
    fn smallest_around(&self, range: IpNet) -> Option<usize> {
        let start = rough_start(range);
        let from = self.starts.partition_point(|other| *other < start);
        let to = self.starts.partition_point(|other| *other <= start);
        let after = from + self.ranges[from..to].partition_point(|entry| entry.range <= range);
        self.outwards(after.checked_sub(1))
            .find(|&at| self.ranges[at].range.contains(&range))
    }

    fn outwards(&self, from: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(from, |&at| self.ranges[at].parent)
    }
}

/// Never contradicts the order of ranges, in which IPv4 comes first.
fn rough_start(range: IpNet) -> u64 {
    match range {
        IpNet::V4(range) => range.addr().to_bits().into(),
        IpNet::V6(range) => ((range.addr().to_bits() >> 64) as u64).max(1 << 32),
    }
}

impl Bucket {
    fn new(all: Ids, rules: &[Rule]) -> Bucket {
        let sub_index =
            (all.len() > MAX_UNINDEXED_RULES).then(|| Box::new(SubIndex::new(&all, rules)));
        Bucket { all, sub_index }
    }

    pub fn all(&self) -> &[usize] {
        &self.all
    }

    /// Enough of the rules to decide a lookup.
    pub fn for_lookup(&self) -> &[usize] {
        self.sub_index
            .as_ref()
            .map_or(self.all(), |sub_index| &sub_index.lookup)
    }

    /// Enough of the rules to decide a connection, or a request whose path has this stem.
    /// A rule may come twice.
    pub fn for_port<'a>(&'a self, port: u16, stem: &'a str) -> impl Iterator<Item = usize> + 'a {
        let sub_index = self.sub_index.as_deref();
        let general = sub_index.map_or(self.all(), |sub_index| &sub_index.many_ports);
        let by_port = sub_index.and_then(|sub_index| sub_index.by_port.get(&port));
        let by_stem = sub_index.map(|sub_index| &sub_index.by_stem);
        let along_path = by_stem.into_iter().flat_map(move |it| it.along(stem));
        let lists = [general].into_iter().chain(by_port.map(Vec::as_slice));
        lists.chain(along_path).flatten().copied()
    }
}

impl SubIndex {
    fn new(ids: &[usize], rules: &[Rule]) -> SubIndex {
        let mut ids = ids.to_vec();
        ids.sort_by_key(|&id| (Reverse(rules[id].expiry()), rules[id].precedence()));
        let longest_lived =
            |wanted: fn(&Rule) -> bool| ids.iter().copied().find(|&id| wanted(&rules[id]));
        let mut sub_index = SubIndex::default();
        let asks_for_host = |rule: &Rule| rule.asks() && !rule.is_http();
        let lookup = [
            Rule::allows_unasked,
            Rule::asks,
            asks_for_host,
            Rule::denies_everything,
        ]
        .map(longest_lived);
        sub_index.lookup.extend(lookup.into_iter().flatten());

        let mut kinds = std::collections::HashSet::new();
        for id in ids {
            let rule = &rules[id];
            for path in rule.paths() {
                sub_index.by_stem.insert(path.stem(), id);
            }
            let terms = &rule.terms;
            let kind = (
                terms.action,
                &terms.endpoint,
                terms.internal,
                rule.narrows(),
            );
            if !rule.paths().is_empty() && !kinds.insert(kind) {
                continue;
            }
            if rule.ports.count() > MAX_INDEXED_PORTS {
                sub_index.many_ports.push(id);
            } else {
                for port in rule.ports.ranges().flatten() {
                    sub_index.by_port.entry(port).or_default().push(id);
                }
            }
        }
        sub_index
    }
}

impl StemIndex {
    /// Deeper segments are left to the pattern, which bounds the lookups for one request.
    const MAX_DEPTH: usize = 16;

    fn insert(&mut self, stem: &str, id: usize) {
        let within_depth = prefixes(stem).take(Self::MAX_DEPTH + 1);
        let (depth, stem) = within_depth.enumerate().last().unwrap_or_default();
        self.depths |= 1 << depth;
        let ids = self.rules.entry(stem.into()).or_default();
        if ids.last() != Some(&id) {
            ids.push(id);
        }
    }

    /// The rules of each stem that this one starts with.
    fn along<'a>(&'a self, stem: &'a str) -> impl Iterator<Item = &'a [usize]> {
        let within_depth = prefixes(stem).take(Self::MAX_DEPTH + 1).enumerate();
        within_depth
            .filter(|(depth, _)| self.depths & (1 << depth) != 0)
            .filter_map(|(_, prefix)| self.rules.get(prefix).map(Ids::as_slice))
    }
}

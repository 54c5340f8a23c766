//! Finds the traffic that two policies treat differently, by asking both.
//!
//! The rules cut hosts, ports, methods and paths into pieces within which no verdict varies.
//! One sample stands for each piece.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use chrono::{DateTime, Utc};
use ipnet::IpNet;
use serde::Serialize;

use super::explain::outcome_of;
use super::ruling::{Effect, Ruling};
use super::samples::{
    GitUse, UNLISTED, port_pieces, sample_call, sample_host, sample_request, spread,
};
use crate::address::{is_internal, is_internal_range};
use crate::decision::{Denial, Permit, Rules};

use crate::host::Host;
use crate::language::{Endpoint, HostPattern, Index, PathPattern, Policy, Rule, Terms, glob};
use crate::operation::CallKind;
use crate::target::{Protocol, Target};

const MAX_SAMPLES: usize = 3_000_000;
/// Comparing this many pairs of characters takes about as long as a sample.
const PAIRS_PER_SAMPLE: usize = 256;
const SOME_INTERNAL_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 255, 254));

#[derive(Clone, Debug, Serialize)]
pub struct TrafficChange {
    pub effect: Effect,
    /// The broadest traffic that passes from the one ruling to the other.
    pub traffic: String,
    pub before: Ruling,
    pub after: Ruling,
}

type Shift = (Effect, Ruling, Ruling);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind<'a> {
    Tcp,
    Udp,
    /// TCP that is neither TLS nor HTTP.
    Opaque,
    Internal(Protocol),
    /// Requests for one pattern, or for the paths that no rule mentions.
    Requests(Option<&'a str>),
    Git(GitUse<'a>),
    /// At a pattern of paths, for a pattern of names.
    Call(Option<&'a str>, CallKind, &'a str),
}

/// The samples of one host pattern that shifted alike.
#[derive(Default)]
struct Extent<'a> {
    ports: Vec<RangeInclusive<u16>>,
    methods: BTreeSet<&'a str>,
}

struct Prober<'a> {
    old: &'a Rules,
    new: &'a Rules,
    changed: HashSet<&'a Terms>,
    now: DateTime<Utc>,
    samples: usize,
}

/// The changes, and whether the search was complete. `changed` holds the rules that differ.
pub(super) fn compare(
    old: &Rules,
    new: &Rules,
    changed: &[Rule],
    now: DateTime<Utc>,
) -> (Vec<TrafficChange>, bool) {
    let fallback = |rules: &Rules| {
        let policy = rules.policy();
        (policy.default, policy.mode, policy.index.restricts_by_name)
    };
    let everything_is_affected = fallback(old) != fallback(new);
    let changed_terms = changed.iter().map(|rule| &rule.terms).collect();
    let changed = Index::new(changed);
    let policies = old.policies().chain(new.policies());
    let hosts = policies.flat_map(|policy| &policy.rules).map(Rule::hosts);
    let patterns = BTreeSet::from_iter(hosts.map(|hosts| (hosts.specificity(), hosts)));
    let affected = patterns.iter().map(|(_, pattern)| *pattern);
    let affected = affected
        .filter(|pattern| everything_is_affected || changed.covering(pattern).next().is_some());

    let mut prober = Prober {
        old,
        new,
        changed: changed_terms,
        now,
        samples: 0,
    };
    let mut changes = Vec::new();
    // Broad patterns come first, and the narrow ones inside them do not repeat their findings.
    let mut reported = HashSet::new();
    for pattern in [None].into_iter().chain(affected.map(Some)) {
        let mut found = prober.probe(pattern);
        found.retain(|(shift, _)| !reported.contains(shift));
        for (shift, traffic) in found {
            reported.insert(shift.clone());
            let (effect, before, after) = shift;
            changes.push(TrafficChange {
                effect,
                traffic,
                before,
                after,
            });
        }
        if prober.samples > MAX_SAMPLES {
            return (changes, false);
        }
    }
    (changes, true)
}

impl<'a> Prober<'a> {
    /// `None` stands for the hosts that no rule mentions.
    fn probe(&mut self, pattern: Option<&'a HostPattern>) -> Vec<(Shift, String)> {
        let Some(host) = self.sample_host(pattern) else {
            return Vec::new();
        };
        let covering = |pattern| {
            self.policies()
                .flat_map(move |policy| policy.rules_in(policy.index.covering(pattern)))
        };
        let rules: Vec<&Rule> = pattern.into_iter().flat_map(covering).collect();
        let methods = rules.iter().flat_map(|rule| &rule.terms.methods).copied();
        let methods: BTreeSet<&str> = methods.chain([UNLISTED]).collect();
        let common_paths = self.in_common(&rules, paths_of, glob::common_list);
        let paths = rules.iter().flat_map(|rule| paths_of(rule));
        let paths = paths.chain(common_paths.iter().map(String::as_str));
        let paths: BTreeSet<_> = paths.map(Some).chain([None]).collect();
        let common_names = self.in_common(&rules, names_of, glob::common_word);
        let calls = calls_of(&rules, &common_names);
        let git_uses: BTreeSet<_> = rules.iter().flat_map(|rule| GitUse::all_of(rule)).collect();
        let opens_internal =
            matches!(host, Host::Name(_)) && rules.iter().any(|rule| rule.opens_internal_names());
        self.samples += rules.len();

        let mut extents: BTreeMap<(Kind<'_>, Shift), Extent<'_>> = BTreeMap::new();
        for ports in port_pieces(&rules) {
            let mut note = |kind, shift: Option<Shift>, method| {
                if let Some(shift) = shift {
                    let extent = extents.entry((kind, shift)).or_default();
                    extent.ports.push(ports.clone());
                    extent.methods.extend(method);
                }
            };
            let port = *ports.start();
            let [tcp, udp] = [Protocol::Tcp, Protocol::Udp]
                .map(|each| Target::connection(each, host.clone(), port));
            let decisions = self.decide(&tcp);
            let tcp_shift = shift(&decisions);
            if opens_internal {
                for (protocol, target) in [(Protocol::Tcp, &tcp), (Protocol::Udp, &udp)] {
                    let inside = target.clone().at(SOME_INTERNAL_ADDRESS.into());
                    note(Kind::Internal(protocol), shift(&self.decide(&inside)), None);
                }
            }
            note(Kind::Udp, shift(&self.decide(&udp)), None);
            if tcp_shift.is_none() {
                note(Kind::Opaque, shift(&self.decide(&tcp.into_opaque())), None);
            }
            if !decisions.iter().flatten().any(Permit::needs_inspection) {
                note(Kind::Tcp, tcp_shift, None);
                continue;
            }
            for (&path, &method) in paths
                .iter()
                .flat_map(|path| methods.iter().map(move |method| (path, method)))
            {
                if self.samples > MAX_SAMPLES {
                    break;
                }
                let request = sample_request(&host, port, method, path);
                let shifted = shift(&self.decide(&request));
                note(Kind::Requests(path), shifted, Some(method));
            }
            for &path in paths.iter().filter(|_| !calls.is_empty()) {
                let request = sample_request(&host, port, "POST", path);
                let is_endpoint = [self.old, self.new]
                    .iter()
                    .any(|it| !it.dialects_at(&request, self.now).is_empty());
                let samples_left = MAX_SAMPLES.saturating_sub(self.samples);
                for &(kind, name) in calls.iter().filter(|_| is_endpoint).take(samples_left) {
                    let sample =
                        sample_call(kind, name).map(|call| request.clone().performing(call));
                    let shifted = sample.and_then(|sample| shift(&self.decide(&sample)));
                    note(Kind::Call(path, kind, name), shifted, None);
                }
            }
            let samples_left = MAX_SAMPLES.saturating_sub(self.samples);
            for git in git_uses.iter().take(samples_left) {
                let sample = git.sample(&host, port);
                let shifted = sample.and_then(|sample| shift(&self.decide(&sample)));
                note(Kind::Git(*git), shifted, None);
            }
        }
        // What two patterns have in common is news only if neither shows that shift by itself.
        let is_common = |kind: &Kind<'_>| match kind {
            Kind::Requests(Some(path)) => common_paths.contains(*path),
            Kind::Call(path, _, name) => {
                common_names.contains(*name) || path.is_some_and(|it| common_paths.contains(it))
            }
            _ => false,
        };
        let shown = extents.keys().filter(|(kind, _)| !is_common(kind));
        let shown = HashSet::<Shift>::from_iter(shown.map(|(_, shift)| shift.clone()));
        extents.retain(|(kind, shift), _| !is_common(kind) || !shown.contains(shift));
        let mut found = Vec::new();
        for ((kind, shift), extent) in &extents {
            // A shift of every path says it all.
            let everywhere = extents.get(&(Kind::Requests(None), shift.clone()));
            let is_implied = matches!(kind, Kind::Requests(Some(_)))
                && everywhere.is_some_and(|all| all.methods == extent.methods);
            if !is_implied {
                let traffic = describe(pattern, *kind, extent, &methods, paths.len() > 1);
                found.push((shift.clone(), traffic));
            }
        }
        found
    }

    /// The new patterns for what a wildcard of a changed rule has in common with another. A deny rule
    /// for `*_secret` matters only where it meets an allow rule for `get_*`.
    fn in_common(
        &mut self,
        rules: &[&Rule],
        patterns_of: fn(&Rule) -> Vec<&str>,
        common: fn(&str, &str) -> Option<String>,
    ) -> BTreeSet<String> {
        let all = BTreeSet::from_iter(rules.iter().flat_map(|rule| patterns_of(rule)));
        let changed = rules
            .iter()
            .filter(|rule| self.changed.contains(&rule.terms));
        let changed = BTreeSet::from_iter(changed.flat_map(|rule| patterns_of(rule)));
        let wildcards = Vec::from_iter(all.iter().filter(|it| it.contains('*')));
        let mut found = BTreeSet::new();
        for own in changed.iter().filter(|it| it.contains('*')) {
            for other in &wildcards {
                self.samples += 1 + own.len() * other.len() / PAIRS_PER_SAMPLE;
                if self.samples > MAX_SAMPLES {
                    return found;
                }
                found.extend(common(own, other).filter(|it| !all.contains(it.as_str())));
            }
        }
        found
    }

    fn decide(&mut self, target: &Target) -> [Result<Permit, Denial>; 2] {
        self.samples += 1;
        [self.old, self.new].map(|rules| outcome_of(rules, target, self.now))
    }

    fn policies(&self) -> impl Iterator<Item = &'a Policy> + use<'a> {
        self.old.policies().chain(self.new.policies())
    }

    fn sample_host(&self, pattern: Option<&HostPattern>) -> Option<Host> {
        match pattern {
            None => format!("{UNLISTED}.invalid").parse().ok(),

            Some(HostPattern::Range(range)) => {
                let depth = |range: IpNet| -> usize {
                    self.policies()
                        .map(|policy| policy.index.for_range(range).count())
                        .sum()
                };
                let (own_depth, internal) = (depth(*range), is_internal_range(range));
                let is_typical =
                    |ip: &IpAddr| depth((*ip).into()) == own_depth && is_internal(*ip) == internal;
                let typical = spread(*range).find(is_typical);
                Some(Host::Address(typical.unwrap_or(range.addr())))
            }
            Some(names) => sample_host(names),
        }
    }
}

fn paths_of(rule: &Rule) -> Vec<&str> {
    rule.terms.paths.iter().map(PathPattern::as_str).collect()
}

fn names_of(rule: &Rule) -> Vec<&str> {
    let patterns = rule.terms.calls.iter().flat_map(|calls| &calls.patterns);
    patterns.map(|(_, name)| name.as_str()).collect()
}

/// With, for each kind of call, the names that no rule mentions.
fn calls_of<'a>(
    rules: &[&'a Rule],
    common_names: &'a BTreeSet<String>,
) -> BTreeSet<(CallKind, &'a str)> {
    let lists = rules.iter().filter_map(|rule| rule.terms.calls.as_ref());
    let kinds = BTreeSet::from_iter(lists.clone().flat_map(|calls| calls.dialect.kinds()));
    let others = common_names.iter().map(String::as_str).chain(["*"]);
    let others = others.flat_map(|name| kinds.iter().map(move |kind| (**kind, name)));
    let listed = lists
        .flat_map(|calls| &calls.patterns)
        .map(|(kind, name)| (*kind, name.as_str()));
    listed.chain(others).collect()
}

fn shift(decisions: &[Result<Permit, Denial>; 2]) -> Option<Shift> {
    let [before, after] = decisions.each_ref().map(Ruling::of);
    Some((before.effect(&after)?, before, after))
}

fn describe(
    pattern: Option<&HostPattern>,
    kind: Kind<'_>,
    extent: &Extent<'_>,
    methods: &BTreeSet<&str>,
    has_paths: bool,
) -> String {
    let is_udp = matches!(kind, Kind::Udp | Kind::Internal(Protocol::Udp));
    let ports = extent.ports.iter().cloned().collect();
    let Some(pattern) = pattern else {
        let protocol = if is_udp { "UDP" } else { "TCP" };
        return format!("every public host that no rule mentions, {protocol} ports {ports}");
    };
    let endpoint = Endpoint {
        protocol: is_udp.then_some(Protocol::Udp),
        hosts: pattern.clone(),
        ports: Some(ports),
    };
    let list = |methods: &BTreeSet<&str>| methods.iter().copied().collect::<Vec<_>>().join(",");
    let path = match kind {
        Kind::Tcp | Kind::Udp => return endpoint.to_string(),
        Kind::Opaque => return format!("{endpoint}, for protocols other than TLS and HTTP"),
        Kind::Internal(_) => return format!("{endpoint}, at internal addresses"),
        Kind::Git(GitUse {
            repos,
            refs,
            deletes,
        }) => {
            return match (refs, deletes) {
                (None, _) => format!("git fetch from {endpoint}/{repos}"),
                (Some(refs), false) => format!("git push to {refs} in {endpoint}/{repos}"),
                (Some(refs), true) => format!("git deletion of {refs} in {endpoint}/{repos}"),
            };
        }
        Kind::Call(path, kind, name) => {
            let (dialect, path) = (kind.dialect().key(), path.unwrap_or_default());
            return format!("{endpoint}{path}, {dialect} {} {name}", kind.key());
        }
        Kind::Requests(Some(path)) => path,
        Kind::Requests(None) if has_paths => ", on other paths",
        Kind::Requests(None) => "",
    };
    match methods - &extent.methods {
        unchanged if unchanged.is_empty() => format!("{endpoint}{path}"),
        unchanged if unchanged.contains(UNLISTED) => {
            format!("{} {endpoint}{path}", list(&extent.methods))
        }
        unchanged => format!(
            "{endpoint}{path}, with methods other than {}",
            list(&unchanged)
        ),
    }
}

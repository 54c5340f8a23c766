//! The tightest readable policy for what a sandbox did.

use std::collections::{BTreeMap, BTreeSet};

use chrono::Utc;

use super::counted;
use crate::address::{HOST_ALIAS, is_internal};
use crate::decision::{Approval, Rules};
use crate::git::RefUpdate;
use crate::host::Host;
use crate::language::{
    Action, Calls, Endpoint, GitAccess, HostPattern, MAX_LIST, METHODS, PathPattern, Terms,
    format_size,
};
use crate::operation::{Call, Dialect, Operation};
use crate::record::{Layer, Record, Verdict};
use crate::target::{Protocol, Target};
use crate::text::{printable, quoted, yaml_scalar};

/// More paths than this for one host and method are folded into their common folders.
const READABLE_PATHS: usize = 12;
/// The log may have cut a longer one short.
const MAX_WHOLE_TARGET: usize = 1000;
const MAX_REMARKS: usize = 50;
/// A longer entry is written as a block.
const LINE_WIDTH: usize = 96;

/// What passed on one port of one host.
#[derive(Default)]
struct Usage {
    /// Some traffic passed whose requests were not seen or cannot be written as a rule.
    unread: bool,
    tls: bool,
    /// Requests were seen, if only denied ones, so `requests` is all that TLS carried.
    inspected: bool,
    internal: bool,
    /// The credential with which the gateway logged in to a database.
    login: Option<String>,
    /// The credential of each path and method.
    requests: BTreeMap<(String, &'static str), Option<String>>,
    /// The refs that were pushed, by path and credential.
    pushes: BTreeMap<(String, Option<String>), BTreeSet<RefUpdate>>,
    /// Likewise.
    calls: BTreeMap<(String, Option<String>, Dialect), BTreeSet<Call>>,
}

#[derive(Default)]
struct Observations {
    records: usize,
    usage: BTreeMap<(Host, Protocol, u16), Usage>,
    looked_up: BTreeSet<Host>,
    denied: BTreeSet<String>,
    approved_once: BTreeSet<String>,
    lost_credentials: BTreeSet<String>,
}

/// A policy file that allows what passed and nothing else. It never guesses a wildcard host.
pub fn learn<'a>(records: impl IntoIterator<Item = &'a Record>) -> String {
    learn_from(records, None)
}

/// As [`learn`], keeping the credentials, limits, ask and deny rules of the sandbox's `current` rules.
pub fn learn_from<'a>(
    records: impl IntoIterator<Item = &'a Record>,
    current: Option<&Rules>,
) -> String {
    let mut observed = Observations::default();
    for record in records {
        observed.take(record, current);
    }
    let rules = observed.rules();
    let source = counted(observed.records, "record");
    let mut lines = vec![
        format!("# Learned from {source}. It allows whatever the sandbox did: review it."),
        "default: deny".into(),
    ];
    let empty_list = if rules.is_empty() { " []" } else { "" };
    lines.push(format!("allow:{empty_list}"));
    lines.extend(rules.iter().map(entry));
    if let Some(current) = current {
        lines.extend(carried_over(current, &rules));
    }
    let contacted: BTreeSet<_> = observed.usage.keys().map(|(host, ..)| host).collect();
    let looked_up = observed.looked_up.iter();
    let unused = looked_up.filter(|host| !contacted.contains(host));
    let unused = unused.map(Host::to_string);
    lines.extend(remarks("Looked up but never reached, so left out:", unused));
    lines.extend(remarks("Denied, so left out:", observed.denied.into_iter()));
    lines.extend(remarks(
        "Approved only once, so left out:",
        observed.approved_once.into_iter(),
    ));
    lines.extend(remarks(
        "Credentials that were used; add them to their rules:",
        observed.lost_credentials.into_iter(),
    ));
    lines.join("\n") + "\n"
}

impl Usage {
    /// Whether a rule for its POSTs could admit pushes or calls that it never made.
    fn has_operations(&self) -> bool {
        let is_fetch = |(path, _): &(String, _)| path.ends_with("/git-upload-pack");
        !self.pushes.is_empty() || !self.calls.is_empty() || self.requests.keys().any(is_fetch)
    }
}

impl Observations {
    fn take(&mut self, record: &Record, current: Option<&Rules>) {
        self.records += 1;
        // What became of a question has a record of its own.
        let target = record
            .to_target()
            .filter(|_| record.verdict != Verdict::Ask);
        let Some((host, target)) = target.and_then(|it| Some((it.host()?, it))) else {
            return;
        };
        let is_single = record.rule.starts_with(Approval::LABEL);
        let passed = record.verdict != Verdict::Deny && !is_single;
        if is_single {
            self.approved_once.insert(target.to_string());
        } else if !passed {
            self.denied.insert(target.to_string());
        }
        let Some((protocol, port)) = target.port() else {
            self.looked_up.extend(passed.then_some(host));
            return;
        };
        if !passed && !matches!(target, Target::Request { .. }) {
            return;
        }
        // A guest chooses its names, and not every name can stand in a rule.
        if Endpoint::parse(&host.to_string()).is_err() {
            return;
        }
        let usage = self.usage.entry((host, protocol, port)).or_default();
        let is_named = target.name().is_some_and(|it| it.as_str() != HOST_ALIAS);
        usage.internal |= passed && is_named && record.address.is_some_and(is_internal);
        let is_defined = |name: &String| {
            current.is_some_and(|rules| rules.policy().credentials.contains_key(name))
        };
        let Target::Request { method, path, .. } = &target else {
            if let Some(name) = &record.credential {
                if is_defined(name) {
                    usage.login = Some(name.clone());
                } else {
                    let endpoint = target.endpoint().unwrap_or_default();
                    self.lost_credentials
                        .insert(format!("{} on {endpoint}", quoted(name)));
                }
            }
            let decision = current.map(|rules| rules.decide(&target, record.time));
            usage.inspected |= matches!(decision, Some(Ok(permit)) if permit.restricts_requests());
            usage.tls |= record.layer == Layer::Tls;
            usage.unread |= record.layer != Layer::Tls;
            return;
        };
        usage.inspected = true;
        if !passed {
            return;
        }
        if record.target.len() > MAX_WHOLE_TARGET {
            usage.unread = true;
            return;
        }
        if let Some(update) = target.push() {
            let key = (path.clone(), record.credential.clone().filter(is_defined));
            usage.pushes.entry(key).or_default().insert(update.clone());
            return;
        }
        if let Some(Operation::Call(call)) = target.operation() {
            if let Some(path) = PathPattern::for_request(path) {
                let credential = record.credential.clone().filter(is_defined);
                let key = (path.as_str().into(), credential, call.kind().dialect());
                usage.calls.entry(key).or_default().insert(call.clone());
            }
            return;
        }
        let mut credential = None;
        let method = METHODS.into_iter().find(|known| known == method);
        match (method, PathPattern::for_request(path)) {
            (Some(method), Some(path)) => {
                credential = record.credential.clone().filter(is_defined);
                let key = (path.as_str().into(), method);
                usage.requests.insert(key, credential.clone());
            }
            _ => usage.unread = true,
        }
        if let (Some(name), None) = (&record.credential, credential) {
            let endpoint = target.endpoint().unwrap_or_default();
            let usage = format!("{} on {endpoint}", quoted(name));
            self.lost_credentials.insert(usage);
        }
    }

    fn rules(&mut self) -> Vec<Terms> {
        let mut whole_ports: BTreeMap<_, Vec<u16>> = BTreeMap::new();
        let mut rules = Vec::new();
        for ((host, protocol, port), usage) in &self.usage {
            // An HTTP rule would close UDP on its port too, to keep QUIC out.
            let udp = (host.clone(), Protocol::Udp, *port);
            if usage.login.is_some() {
                rules.push(Terms {
                    credential: usage.login.clone(),
                    ..rule_for(host, *protocol, &[*port], usage.internal)
                });
            } else if usage.unread
                || self.usage.contains_key(&udp)
                || (usage.tls && !usage.inspected)
            {
                let key = (host, *protocol, usage.internal);
                whole_ports.entry(key).or_default().push(*port);
                let used = usage.requests.values().flatten();
                self.lost_credentials
                    .extend(used.map(|name| format!("{} on {host}:{port}", quoted(name))));
            } else {
                let base = rule_for(host, *protocol, &[*port], usage.internal);
                rules.extend(http_rules(&base, usage));
                rules.extend(git_rules(&base, usage));
                rules.extend(call_rules(&base, usage));
            }
        }
        for ((host, protocol, internal), ports) in whole_ports {
            let rule = |ports| rule_for(host, protocol, ports, internal);
            rules.extend(ports.chunks(MAX_LIST).map(rule));
        }
        rules.sort_by(|a, b| a.endpoint.hosts.cmp(&b.endpoint.hosts));
        rules
    }
}

fn rule_for(host: &Host, protocol: Protocol, ports: &[u16], internal: bool) -> Terms {
    let endpoint = Endpoint {
        protocol: (protocol == Protocol::Udp).then_some(protocol),
        hosts: match host {
            Host::Name(name) => HostPattern::Exact(name.clone()),
            Host::Address(address) => HostPattern::Range((*address).into()),
        },
        ports: Some(ports.iter().map(|&port| port..=port).collect()),
    };
    Terms {
        internal,
        ..Terms::bare(Action::Allow, endpoint)
    }
}

/// One rule for each credential and set of methods, so that no method gains another's paths.
fn http_rules(base: &Terms, usage: &Usage) -> Vec<Terms> {
    let mut methods_by_path: BTreeMap<_, Vec<&'static str>> = BTreeMap::new();
    for ((path, method), credential) in &usage.requests {
        let key = (credential, path.as_str());
        methods_by_path.entry(key).or_default().push(method);
    }
    let mut groups: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for ((credential, path), methods) in methods_by_path {
        groups.entry((credential, methods)).or_default().push(path);
    }
    // Folding could hand one path the credential of another.
    let may_fold = usage.requests.values().collect::<BTreeSet<_>>().len() == 1;
    let mut rules = Vec::new();
    for ((credential, methods), paths) in groups {
        // Nor may a folded POST come to cover a push or a call, which would open them all.
        let may_fold = may_fold && !(methods.contains(&"POST") && usage.has_operations());
        let paths = fold(&paths, if may_fold { READABLE_PATHS } else { usize::MAX });
        let patterns = Vec::from_iter(paths.iter().flat_map(|path| PathPattern::parse(path)));
        rules.extend(patterns.chunks(MAX_LIST).map(|paths| Terms {
            methods: methods.clone(),
            paths: paths.to_vec(),
            credential: credential.clone(),
            ..base.clone()
        }));
    }
    rules
}

fn git_rules(base: &Terms, usage: &Usage) -> Vec<Terms> {
    let mut rules = Vec::new();
    for ((path, credential), updates) in &usage.pushes {
        let (deleted, moved): (Vec<_>, Vec<_>) = updates.iter().partition(|one| one.deletes());
        let lists = moved.chunks(MAX_LIST).chain(deleted.chunks(MAX_LIST));
        let accesses = lists.filter_map(|updates| GitAccess::for_pushes(path, updates));
        rules.extend(accesses.map(|git| Terms {
            git: Some(Box::new(git)),
            credential: credential.clone(),
            ..base.clone()
        }));
    }
    rules
}

fn call_rules(base: &Terms, usage: &Usage) -> Vec<Terms> {
    let mut rules = Vec::new();
    for ((path, credential, dialect), calls) in &usage.calls {
        rules.extend(Vec::from_iter(calls).chunks(MAX_LIST).map(|calls| Terms {
            paths: Vec::from_iter(PathPattern::parse(path)),
            calls: Some(Calls::of(*dialect, calls.iter().copied()).into()),
            credential: credential.clone(),
            ..base.clone()
        }));
    }
    rules
}

/// At most `limit` patterns that match the paths, keeping as many leading segments as that allows.
fn fold(paths: &[&str], limit: usize) -> Vec<String> {
    let at_depth = |depth: usize| {
        let mut folders: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for path in paths {
            let slash = path.match_indices('/').nth(depth);
            let end = slash.map_or(path.len(), |(slash, _)| slash);
            folders.entry(&path[..end]).or_default().push(path);
        }
        folders
    };
    let deepest = paths.iter().map(|path| path.matches('/').count()).max();
    let levels = (0..=deepest.unwrap_or(0)).map(at_depth);
    let fitting = levels.take_while(|folders| folders.len() <= limit).last();
    let folders = fitting.into_iter().flatten();
    let patterns = folders.map(|(folder, paths)| match paths[..] {
        [only] => only.into(),
        _ => format!("{folder}/**"),
    });
    patterns.collect()
}

fn entry(terms: &Terms) -> String {
    match terms.to_yaml() {
        line if line.len() <= LINE_WIDTH => format!("  - {line}"),
        _ => terms.to_yaml_block(),
    }
}

fn carried_over(current: &Rules, learned: &[Terms]) -> Vec<String> {
    let (policy, now) = (current.policy(), Utc::now());
    let live = || policy.rules.iter().filter(|rule| rule.is_live(now));
    let denials = live().filter(|rule| !rule.allows());
    let denials = denials.map(|rule| entry(&rule.terms));
    let questions = live().filter(|rule| rule.asks()).map(|rule| &rule.terms);
    let used = learned.iter().chain(questions.clone());
    let used = BTreeSet::from_iter(used.filter_map(|it| it.credential.as_ref()));
    let credentials = policy.credentials().filter(|it| used.contains(&it.name));
    let credentials =
        credentials.map(|each| format!("  {}: {}", yaml_scalar(&each.name), each.to_yaml()));
    let stated = policy.limits;
    let limits = [
        ("bandwidth", stated.bandwidth.map(format_size)),
        ("connections", stated.connections.map(|it| it.to_string())),
        ("lookups", stated.lookups.map(|it| it.to_string())),
    ];
    let limits = limits.map(|(key, value)| Some(format!("  {key}: {}", value?)));
    let bounded = live().filter(|rule| {
        rule.allows_unasked() && (rule.terms.until.is_some() || rule.terms.max_upload.is_some())
    });
    [
        section("ask:", questions.map(entry)),
        section("deny:", denials),
        section("credentials:", credentials),
        section("limits:", limits.into_iter().flatten()),
        remarks(
            "The `until` and `max_upload` of these rules are not carried over:",
            bounded.map(|rule| rule.label.to_string()),
        ),
    ]
    .concat()
}

fn section(heading: &str, lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.collect();
    if !lines.is_empty() {
        lines.insert(0, heading.into());
    }
    lines
}

fn remarks(heading: &str, mut items: impl Iterator<Item = String>) -> Vec<String> {
    let mut shown: Vec<_> = items.by_ref().take(MAX_REMARKS).collect();
    if let more @ 1.. = items.count() {
        shown.push(format!("and {more} more"));
    }
    let lines = shown.iter().map(|item| format!("#   {}", printable(item)));
    section(&format!("\n# {heading}"), lines)
}

//! Whether a grant would do anything.

use chrono::{DateTime, Utc};

use super::explain::outcome_of;
use super::samples::{GitUse, UNLISTED, sample_call, sample_host, sample_request};
use crate::decision::{Denial, Rules};
use crate::language::{GrantEntry, Rule};
use crate::target::{Protocol, Target};

/// Why `rules` would stop the entry's traffic all the same, if they would stop each sample of it.
pub fn grant_obstacle(rules: &Rules, entry: &GrantEntry, now: DateTime<Utc>) -> Option<Denial> {
    let before = rules.clone().granting([]);
    let after = rules.clone().granting([("new", entry.clone(), None)]);
    let decide = |rules, target: &Target| outcome_of(rules, target, now);
    let mut obstacle = None;
    for target in samples(&entry.0) {
        let mut decision = decide(&after, &target);
        // On a host with HTTP rules, a connection passes anyway.
        if let (Target::Connection { port, .. }, Some(host)) = (&target, target.host())
            && decide(&before, &target).is_ok_and(|permit| permit.restricts_requests())
        {
            decision = decide(&after, &sample_request(&host, *port, UNLISTED, None));
        }
        obstacle = obstacle.or(Some(decision.err()?));
    }
    obstacle
}

fn samples(rule: &Rule) -> Vec<Target> {
    let Some(host) = sample_host(rule.hosts()) else {
        return Vec::new();
    };
    let terms = &rule.terms;
    let ports = if rule.ports.contains(443) {
        [443; 2]
    } else {
        [rule.ports.first(), rule.ports.last()]
    };
    let mut samples = Vec::new();
    for port in ports {
        let request = |method, path| sample_request(&host, port, method, path);
        let paths = terms.paths.iter().map(|path| Some(path.as_str()));
        let paths = paths.chain(terms.paths.is_empty().then_some(None));
        if let Some(calls) = &terms.calls {
            let calls = calls
                .patterns
                .iter()
                .filter_map(|(kind, name)| sample_call(*kind, name));
            samples.extend(calls.flat_map(|call| {
                paths
                    .clone()
                    .map(move |path| request("POST", path).performing(call.clone()))
            }));
        } else if terms.git.is_some() {
            samples.extend(GitUse::all_of(rule).filter_map(|git| git.sample(&host, port)));
        } else if rule.is_http() {
            let methods = terms
                .methods
                .iter()
                .copied()
                .chain(terms.methods.is_empty().then_some(UNLISTED));
            samples.extend(
                methods.flat_map(|method| paths.clone().map(move |path| request(method, path))),
            );
        } else {
            let protocol = terms.endpoint.protocol.unwrap_or(Protocol::Tcp);
            samples.push(Target::connection(protocol, host.clone(), port));
        }
    }
    samples
}

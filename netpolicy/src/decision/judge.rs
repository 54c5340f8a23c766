//! What one policy says about one target.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::outcome::{Approval, DEFAULT_RULE, Denial, Depth, Permit};
use super::traffic::{Traffic, Visibility};
use crate::address::{HOST_ALIAS, embedded_v4};
use crate::host::{Host, Hostname};
use crate::language::{Action, Bucket, Policy, Readings, Rule};
use crate::target::{NameSource, Protocol, Target};

/// What people have said yes to.
#[derive(Clone, Copy)]
pub(super) struct Answers<'a> {
    pub grants: Option<&'a Policy>,
    pub approval: Option<&'a Approval>,
    /// Whether grants also admit what the policy leaves out without asking.
    pub admit_unasked: bool,
}

impl Answers<'_> {
    pub const NONE: Answers<'static> = Answers {
        grants: None,
        approval: None,
        admit_unasked: false,
    };
}

/// Whether a policy has a say on internal addresses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Internal addresses are closed unless the policy opens them.
    Guarding,
    /// Internal addresses count as public ones here; the policy that is narrowed guards them.
    Narrowing,
}

pub(super) fn judge(
    policy: &Policy,
    role: Role,
    answers: Answers<'_>,
    target: &Target,
    now: DateTime<Utc>,
) -> Result<Permit, Denial> {
    // Known without a lookup, so that the tools answer as the wire does.
    let is_host_alias = |name: &Hostname| name.as_str() == HOST_ALIAS;
    if target.destination().is_none()
        && target.port().is_some()
        && target.name().is_some_and(is_host_alias)
    {
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        return judge(
            policy,
            role,
            answers,
            &target.clone().at(loopback.into()),
            now,
        );
    }
    if policy.damage.is_some() {
        return Err(Denial::Damaged {
            policy: policy.name.clone(),
        });
    }
    let judge_traffic = |protocol, port, stem, visibility| {
        let grants = answers.grants.map(|it| rules_for(it, target, port, stem));
        let traffic = Traffic {
            policy,
            rules: rules_for(policy, target, port, stem),
            grants: grants.unwrap_or_default(),
            answers,
            target,
            protocol,
            visibility,
            now,
        };
        traffic.judge(role)
    };
    let path = match target {
        Target::Request { path, .. } => Readings::of(path),
        _ => Err(""),
    };
    match target {
        Target::Lookup(name) => judge_lookup(policy, answers, name, now),
        Target::Connection {
            protocol,
            name,
            port,
            opaque,
            ..
        } => {
            let inferred = matches!(name, Some((_, NameSource::Dns)));
            let opaque = *opaque || inferred || *protocol == Protocol::Udp;
            let visibility = if opaque {
                Visibility::Opaque
            } else {
                Visibility::Connection
            };
            judge_traffic(*protocol, *port, "", visibility)
        }
        Target::Request { port, method, .. } => {
            let stem = path.as_ref().map_or("", Readings::stem);

            let visibility = match &path {
                Ok(path) => Visibility::Request { method, path },
                Err(_) => Visibility::Connection,
            };
            let permit = judge_traffic(Protocol::Tcp, *port, stem, visibility)?;
            match &path {
                Err(reason) if permit.http_rules => Err(Denial::Malformed { reason }),
                _ => Ok(permit),
            }
        }
    }
}

/// A question means that the name must not go upstream before the answer.
fn judge_lookup(
    policy: &Policy,
    answers: Answers<'_>,
    name: &Hostname,
    now: DateTime<Utc>,
) -> Result<Permit, Denial> {
    let rules = rules_naming(policy, name, now);
    if let Some(rule) = best(&rules, Rule::denies_everything) {
        return Err(Denial::Rule {
            rule: rule.label.clone(),
        });
    }
    let asking = best(&rules, |rule| rule.asks() && !rule.is_http());
    let allowing = best(&rules, Rule::allows_unasked);
    if asking.is_none() && (allowing.is_some() || policy.passes_by_default()) {
        return Ok(permit(policy, allowing.map(|rule| &rule.label)));
    }
    let question = asking
        .or_else(|| best(&rules, Rule::asks))
        .map(|rule| rule.label.clone());
    let question =
        question.or_else(|| (policy.default_action() == Action::Ask).then(|| DEFAULT_RULE.into()));
    let grants = answers
        .grants
        .filter(|_| answers.admit_unasked || question.is_some());
    let grant = grants.and_then(|it| best(&rules_naming(it, name, now), Rule::allows));
    match (grant, question) {
        (Some(grant), _) => Ok(permit(policy, Some(&grant.label))),
        (None, Some(rule)) => Err(Denial::Ask {
            rule,
            depth: Depth::Host,
            credential: None,
        }),
        (None, None) => Err(Denial::Default),
    }
}

fn rules_naming<'a>(policy: &'a Policy, name: &Hostname, now: DateTime<Utc>) -> Vec<&'a Rule> {
    let ids = policy.index.for_name(name).flat_map(Bucket::for_lookup);
    let rules = ids.map(|&id| &policy.rules[id]);
    rules.filter(|rule| rule.is_live(now)).collect()
}

/// The rules, live or not and of either protocol, that match the target's host and port.
pub(super) fn rules_for<'a>(
    policy: &'a Policy,
    target: &Target,
    port: u16,
    stem: &str,
) -> Vec<&'a Rule> {
    let index = &policy.index;
    let address = target.destination().map(|destination| destination.ip);
    let on_port = |bucket: &'a Bucket| bucket.for_port(port, stem).map(|id| &policy.rules[id]);
    let mut rules = Vec::from_iter(index.for_target(target).flat_map(on_port));

    // An address that the target only hints at can get it denied, never admitted.
    let claimed = match target {
        Target::Request {
            host: Host::Address(ip),
            ..
        } => Some(ip.to_canonical()),
        _ => None,
    };
    let claimed = claimed.filter(|&ip| Some(ip) != address);
    for ip in claimed.into_iter().chain(address.and_then(embedded_v4)) {
        let hinted = index.for_range(ip.into()).flat_map(on_port);
        rules.extend(hinted.filter(|rule| !rule.allows()));
    }
    rules.retain(|rule| rule.ports.contains(port));
    rules
}

/// The rule to report, of those that are `wanted`.
pub(super) fn best<'a>(rules: &[&'a Rule], wanted: impl Fn(&Rule) -> bool) -> Option<&'a Rule> {
    let matching = rules.iter().copied().filter(|rule| wanted(rule));
    matching.min_by_key(|rule| rule.precedence())
}

/// `None` is the default.
pub(super) fn permit(policy: &Policy, rule: Option<&Arc<str>>) -> Permit {
    Permit {
        rule: rule.cloned(),
        observed: rule.is_none() && !policy.allows_by_default(),
        http_rules: false,
        asks_later: None,
        host_has_credential: false,
        credential: None,
        aws_actions: Vec::new(),
        headers: None,
        upload_limits: Vec::new(),
    }
}

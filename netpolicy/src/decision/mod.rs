//! The pure decision that DNS, the relay, the broker and `policy explain` share.

mod headers;
mod judge;
mod kernel;
mod outcome;
mod summary;
mod traffic;
mod variables;

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::Serialize;

pub use headers::{HeaderRule, HeaderRules, HeaderTemplate, Piece};
use judge::{Answers, Role, judge};
pub use kernel::KernelPlan;
pub(crate) use outcome::DEFAULT_RULE;
pub use outcome::{Approval, Denial, Depth, Permit, UploadLimit};

use crate::address::is_link_local;
use crate::host::{Host, Hostname};
use crate::language::{Credential, GrantEntry, Policy, Ports, Readings, TokenUrl};
use crate::operation::Dialect;
use crate::target::{Destination, Protocol, Target};

const DEFAULT_LOOKUPS: u32 = 1000;
const DEFAULT_CONNECTIONS: u32 = 1024;

/// A sandbox's policy under the gateway's ceiling.
#[derive(Clone, Debug)]
pub struct Rules {
    policy: Arc<Policy>,
    ceiling: Option<Arc<Policy>>,
    /// Each must also allow the traffic, and grants nothing.
    narrowings: Vec<Arc<Policy>>,
    /// How many of the first narrowings are inherited.
    inherited: usize,
    /// They admit what `policy` leaves out or asks about, and nothing that it denies.
    grants: Option<Arc<Policy>>,
    headers: Arc<HeaderRules>,
    /// Replace the policy's credentials of the same name.
    credentials: BTreeMap<String, Arc<Credential>>,
    workload: Option<Arc<Workload>>,
}

/// What an identity token says of a sandbox, besides its id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    pub owner: String,
    /// As `OWNER/NAME`, if it is a stored one.
    pub policy: Option<String>,
    /// Of the policy's document.
    pub policy_digest: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Limits {
    /// Bytes a second.
    pub bandwidth: Option<u64>,
    /// Open at one time.
    pub connections: u32,
}

impl Rules {
    pub fn new(policy: Arc<Policy>, ceiling: Option<Arc<Policy>>) -> Rules {
        Rules {
            policy,
            ceiling,
            narrowings: Vec::new(),
            inherited: 0,
            grants: None,
            headers: Arc::default(),
            credentials: BTreeMap::new(),
            workload: None,
        }
    }

    pub fn identified_as(self, workload: Workload) -> Rules {
        let workload = Some(Arc::new(workload));
        Rules { workload, ..self }
    }

    pub fn workload(&self) -> Option<&Workload> {
        self.workload.as_deref()
    }

    pub fn under(self, ceiling: Option<Arc<Policy>>) -> Rules {
        Rules { ceiling, ..self }
    }

    pub fn narrowed_by(mut self, narrowing: Arc<Policy>) -> Rules {
        self.narrowings.push(narrowing);
        self
    }

    /// Narrows by the policy of the sandbox that this one is a copy of. It is judged as it was
    /// there: it closes the internal addresses that it does not open, and may only observe.
    pub fn inheriting(mut self, source: Arc<Policy>) -> Rules {
        self.narrowings.insert(self.inherited, source);
        self.inherited += 1;
        self
    }

    /// Replaces the grants. Each has an id, and may have an end.
    pub fn granting<'a>(
        self,
        grants: impl IntoIterator<Item = (&'a str, GrantEntry, Option<DateTime<Utc>>)>,
    ) -> Rules {
        let grants = Policy::of_grants(grants);
        let grants = (!grants.rules.is_empty()).then(|| Arc::new(grants));
        Rules { grants, ..self }
    }

    /// Another policy under the same ceiling and narrowings.
    pub fn with_policy(self, policy: Arc<Policy>) -> Rules {
        Rules {
            policy,
            credentials: BTreeMap::new(),
            ..self
        }
    }

    pub fn setting(self, headers: HeaderRules) -> Rules {
        let headers = Arc::new(headers);
        Rules { headers, ..self }
    }

    /// Has the policy's credentials name their secrets as the store does.
    pub fn with_secrets(mut self, stored_as: impl Fn(&str) -> String) -> Rules {
        for credential in self.policy.credentials() {
            let mut renamed = credential.clone();
            for name in renamed.secrets_mut() {
                *name = stored_as(name);
            }
            self.credentials
                .insert(renamed.name.clone(), Arc::new(renamed));
        }
        self
    }

    pub fn narrowings(&self) -> &[Arc<Policy>] {
        &self.narrowings
    }

    /// How many of the first narrowings are [inherited](Rules::inheriting).
    pub fn inherited_count(&self) -> usize {
        self.inherited
    }

    /// Whether some traffic may wait for a person.
    pub fn asks(&self) -> bool {
        self.policies().any(Policy::asks)
    }

    /// Whether an `ask` rule names a range.
    pub fn asks_by_address(&self) -> bool {
        self.policies().any(|policy| policy.index.asks_by_address)
    }

    /// Whether any of the policies speaks of this name.
    pub fn has_rule_for(&self, name: &Hostname) -> bool {
        (self.with_grants()).any(|policy| policy.index.for_name(name).next().is_some())
    }

    /// The ports on which the gateway answers in the place of a database of this name.
    fn logins<'a>(
        &'a self,
        name: &'a Hostname,
        now: DateTime<Utc>,
    ) -> impl Iterator<Item = &'a Ports> {
        let policy = &self.policy;
        let named = policy.has_logins.then(|| policy.index.for_name(name));
        let rules = policy.rules_in(named.into_iter().flatten());
        let rules = rules.filter(move |rule| policy.logs_in(rule) && rule.is_live(now));
        rules.map(|rule| &rule.ports)
    }

    pub fn has_login(&self, name: &Hostname, port: u16, now: DateTime<Utc>) -> bool {
        self.logins(name, now).any(|ports| ports.contains(port))
    }

    /// A database's clients do not say which name they are after, and names may share an address.
    pub(crate) fn needs_stand_in(&self, name: &Hostname, now: DateTime<Utc>) -> bool {
        name.peer().is_some() || self.logins(name, now).next().is_some()
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    pub fn ceiling(&self) -> Option<&Arc<Policy>> {
        self.ceiling.as_ref()
    }

    pub fn decide(&self, target: &Target, now: DateTime<Utc>) -> Result<Permit, Denial> {
        self.decide_approved(target, &[], now)
    }

    /// As [`Rules::decide`], where a person has said yes to some of this very traffic.
    pub fn decide_approved(
        &self,
        target: &Target,
        approvals: &[Approval],
        now: DateTime<Utc>,
    ) -> Result<Permit, Denial> {
        let answers = Answers {
            grants: self.grants.as_deref(),
            approval: approvals.iter().find(|it| it.is_for(target)),
            admit_unasked: true,
        };
        let own = judge(&self.policy, Role::Guarding, answers, target, now);
        if let Err(Denial::Rule { .. }) = own {
            return own;
        }
        // These denials come first, since no change to the policy would lift them.
        let enforced = |policy, role, answers| match judge(policy, role, answers, target, now) {
            Ok(cap) if cap.observed => Err(Denial::Default),
            other => other,
        };
        let mut caps = Vec::new();
        if let Some(ceiling) = &self.ceiling {
            let cap = enforced(ceiling, Role::Guarding, Answers::NONE);
            caps.push(("ceiling", cap.map_err(Denial::by_ceiling)?));
        }
        let answers = Answers {
            admit_unasked: false,
            ..answers
        };
        let mut question = None;
        for (position, narrowing) in self.narrowings.iter().enumerate() {
            let cap = if position < self.inherited {
                judge(narrowing, Role::Guarding, answers, target, now)
            } else {
                enforced(narrowing, Role::Narrowing, answers)
            };
            match cap {
                Err(Denial::Ask { rule, depth, .. }) => question = Some((rule, depth)),
                cap => caps.push(("narrowing", cap.map_err(Denial::by_narrowing)?)),
            }
        }
        let mut permit = own?;
        if let Some((rule, depth)) = question {
            let credential = permit.credential().map(|it| it.name.clone());
            return Err(Denial::Ask {
                rule,
                depth,
                credential,
            });
        }
        for (source, cap) in caps {
            permit.http_rules |= cap.http_rules;
            permit.asks_later = permit.asks_later.or(cap.asks_later);
            let limits = cap.upload_limits.into_iter().map(|limit| UploadLimit {
                key: format!("{source}: {}", limit.key),
                ..limit
            });
            permit.upload_limits.extend(limits);
        }
        let credential = permit.credential();
        if let Some(renamed) = credential.and_then(|own| self.credentials.get(&own.name)) {
            permit.credential = Some(renamed.clone());
        }
        if let Some(rule) = self.headers.for_target(target) {
            permit.host_has_credential = true;
            permit.headers = matches!(target, Target::Request { .. }).then(|| rule.clone());
        }
        Ok(permit)
    }

    /// The protocols in which the rules expect this request to make its calls.
    pub fn dialects_at(&self, target: &Target, now: DateTime<Utc>) -> Vec<Dialect> {
        let mut policies = self
            .with_grants()
            .filter(|it| it.index.has_calls)
            .peekable();
        let (Target::Request { path, port, .. }, Some(_)) = (target, policies.peek()) else {
            return Vec::new();
        };
        // The decision refuses such a path.
        let Ok(path) = Readings::of(path) else {
            return Vec::new();
        };
        let rules =
            policies.flat_map(|policy| judge::rules_for(policy, target, *port, path.stem()));
        let rules = rules.filter(|rule| {
            rule.terms.calls.is_some() && rule.is_live(now) && rule.catches_path(&path)
        });
        let mut dialects =
            Vec::from_iter(rules.filter_map(|rule| Some(rule.terms.calls.as_ref()?.dialect)));
        dialects.sort_unstable();
        dialects.dedup();
        dialects
    }

    /// Whether DNS may hand out this address for this name: some port must be open there, or ask.
    pub fn decide_answer(
        &self,
        name: &Hostname,
        address: Destination,
        now: DateTime<Utc>,
    ) -> Result<(), Denial> {
        let rules = self.with_grants().flat_map(|policy| {
            let by_address = policy.index.for_range(address.ip.to_canonical().into());
            policy.rules_in(policy.index.for_name(name).chain(by_address))
        });
        // A verdict can only change where some rule's ports begin or end.
        let edges = rules.flat_map(|rule| rule.ports.ranges());
        let edges = edges.flat_map(|ports| [*ports.start(), ports.end().saturating_add(1)]);
        let mut tried = HashSet::new();
        let mut reason = Denial::Default;
        for port in edges.chain([1]).filter(|&port| tried.insert(port)) {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let target = Target::connection(protocol, Host::Name(name.clone()), port);
                match self.decide(&target.at(address), now) {
                    Ok(_) | Err(Denial::Ask { .. }) => return Ok(()),
                    Err(denial) if reason == Denial::Default => reason = denial,
                    Err(_) => {}
                }
            }
        }
        Err(reason)
    }

    /// Whether the gateway may ask for a token at this address. The guest need not be able to.
    pub fn opens_token_url(
        &self,
        url: &TokenUrl,
        address: Destination,
        now: DateTime<Utc>,
    ) -> bool {
        let host = Host::Name(url.host.clone());
        self.opens_own_call(host, url.port, address, url.internal, now)
    }

    /// Whether the gateway may pull an image from this address for a build under these rules.
    pub fn opens_registry(
        &self,
        host: Host,
        port: u16,
        address: Destination,
        now: DateTime<Utc>,
    ) -> bool {
        self.opens_own_call(host, port, address, false, now)
    }

    fn opens_own_call(
        &self,
        host: Host,
        port: u16,
        address: Destination,
        is_marked_internal: bool,
        now: DateTime<Utc>,
    ) -> bool {
        let target = Target::connection(Protocol::Tcp, host, port).at(address);
        let opens = |policy: &Policy| policy.judge_alone(&target, now).is_ok();
        let is_opened = (is_marked_internal && !is_link_local(address.ip)) || opens(&self.policy);
        !address.is_internal() || (is_opened && self.ceiling.as_deref().is_none_or(opens))
    }

    /// When the next rule's `until` comes.
    pub fn next_expiry(&self, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let later = (Bound::Excluded(now), Bound::Unbounded);
        self.with_grants()
            .filter_map(|policy| policy.index.expiries.range(later).next())
            .min()
            .copied()
    }

    /// The tightest limits that any of the policies states.
    pub fn limits(&self) -> Limits {
        let own = self.policy.limits.connections;
        let stated = || self.policies().map(|policy| policy.limits);
        let connections = stated().filter_map(|limits| limits.connections);
        Limits {
            bandwidth: stated().filter_map(|limits| limits.bandwidth).min(),
            connections: connections.fold(own.unwrap_or(DEFAULT_CONNECTIONS), u32::min),
        }
    }

    /// The tightest rate of DNS lookups that any of the policies states.
    pub fn lookups_per_second(&self) -> u32 {
        let own = self.policy.limits.lookups.unwrap_or(DEFAULT_LOOKUPS);
        let stated = self.policies().filter_map(|policy| policy.limits.lookups);
        stated.fold(own, u32::min)
    }

    /// The policy, then all that must agree with it.
    pub(crate) fn policies(&self) -> impl Iterator<Item = &Policy> {
        let caps = self.ceiling.iter().chain(&self.narrowings);
        std::iter::once(&self.policy).chain(caps).map(Arc::as_ref)
    }

    fn with_grants(&self) -> impl Iterator<Item = &Policy> {
        self.policies().chain(self.grants.as_deref())
    }
}

impl Policy {
    /// Its own verdict, under no ceiling.
    pub(crate) fn judge_alone(
        &self,
        target: &Target,
        now: DateTime<Utc>,
    ) -> Result<Permit, Denial> {
        judge(self, Role::Guarding, Answers::NONE, target, now)
    }
}

impl From<Policy> for Rules {
    /// The policy under no ceiling.
    fn from(policy: Policy) -> Rules {
        Rules::new(Arc::new(policy), None)
    }
}

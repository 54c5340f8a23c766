//! One policy's verdict on a connection or a request, from the rules for its host and port.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::judge::{Answers, Role, best, permit};
use super::outcome::{DEFAULT_RULE, Denial, Depth, Permit, UploadLimit};
use crate::address::{is_internal_range, is_link_local};
use crate::git::RECEIVE_PACK;
use crate::language::{Action, HostPattern, Policy, Readings, Rule};
use crate::operation::Operation;
use crate::target::{Destination, Protocol, Target};

const QUIC: (Protocol, u16) = (Protocol::Udp, 443);

/// How much of the traffic the gateway can read.
#[derive(Clone, Copy)]
pub(super) enum Visibility<'a> {
    /// Neither TLS with a name nor HTTP.
    Opaque,
    /// A connection whose requests can be judged later.
    Connection,
    Request {
        method: &'a str,
        path: &'a Readings,
    },
}

pub(super) struct Traffic<'a> {
    pub policy: &'a Policy,
    /// Live or not, and of either protocol, as are `grants`.
    pub rules: Vec<&'a Rule>,
    pub grants: Vec<&'a Rule>,
    pub answers: Answers<'a>,
    pub target: &'a Target,
    pub protocol: Protocol,
    pub visibility: Visibility<'a>,
    pub now: DateTime<Utc>,
}

impl Traffic<'_> {
    pub fn judge(&self, role: Role) -> Result<Permit, Denial> {
        self.check_prohibitions()?;
        let narrowing = best(&self.rules, Rule::narrows);
        let allowing = |rule: &Rule| {
            rule.allows_unasked() && self.admits(rule) && (narrowing.is_none() || rule.is_http())
        };
        let allowing = best(&self.rules, allowing);
        let admitting =
            allowing.or_else(|| best(&self.rules, |rule| rule.asks() && self.admits(rule)));
        if role == Role::Guarding {
            self.check_internal(narrowing, admitting)?;
        }
        let label = admitting.map(|rule| &rule.label);
        let denial = admitting
            .is_none()
            .then(|| self.denial(narrowing))
            .flatten();
        let asking = self
            .rules
            .iter()
            .filter(|rule| rule.asks() && self.catches(rule));
        let asking = asking.max_by_key(|rule| (rule.depth(), &rule.label));
        if denial.is_none() && asking.is_none() {
            let mut permit = self.permit(label);
            let only_asks = admitting.filter(|rule| rule.asks() && !self.is_request());
            permit.asks_later = only_asks.map(|rule| rule.label.clone());
            return Ok(permit);
        }
        let is_left_out = narrowing.is_some() && allowing.is_none();
        self.put_to_people(denial, asking.copied(), is_left_out)
    }

    /// The denials that no grant lifts and nobody is asked about, but for internal addresses.
    fn check_prohibitions(&self) -> Result<(), Denial> {
        let label =
            |wanted: &dyn Fn(&Rule) -> bool| best(&self.rules, wanted).map(|it| it.label.clone());
        if let Some(rule) = label(&|rule| !rule.allows() && self.catches(rule)) {
            return Err(Denial::Rule { rule });
        }
        if let Some(rule) = label(&|rule| self.is_request() && self.logs_in(rule)) {
            return Err(Denial::NotPostgres { rule });
        }
        let denial = match self.visibility {
            Visibility::Opaque => label(&|rule| self.needs_http(rule))
                .or_else(|| label(&|rule| self.has_credential(rule)))
                .map(|rule| Denial::NotHttp { rule }),
            Visibility::Request { method, path } if self.target.operation().is_none() => {
                label(&|rule| self.applies(rule) && rule.needs_operation(method, path))
                    .map(|rule| Denial::Unread { rule })
            }
            _ => None,
        };
        denial.map_or(Ok(()), Err)
    }

    fn check_internal(
        &self,
        narrowing: Option<&Rule>,
        admitting: Option<&Rule>,
    ) -> Result<(), Denial> {
        let Some(destination) = self.target.destination().filter(Destination::is_internal) else {
            return Ok(());
        };
        let opening = Vec::from_iter(
            self.rules
                .iter()
                .filter(|rule| rule.allows() && self.applies(rule) && opens(rule, destination)),
        );
        match narrowing {
            _ if opening.iter().any(|rule| self.admits(rule)) => Ok(()),
            // It is open to other requests.
            Some(rule) if !opening.is_empty() => Err(self.narrowed(rule)),
            _ => Err(Denial::Internal {
                address: destination.ip,
                is_narrowed: narrowing.is_some() && admitting.is_none(),
            }),
        }
    }

    /// For traffic that no rule admits. `None` if the default lets it pass.
    fn denial(&self, narrowing: Option<&Rule>) -> Option<Denial> {
        let policy = self.policy;
        if let Some(rule) = narrowing {
            return Some(self.narrowed(rule));
        }
        let is_quic = self.target.port() == Some(QUIC);
        if policy.passes_by_default() {
            return (is_quic && policy.index.restricts_by_name).then_some(Denial::Quic);
        }
        // A client that is refused at once falls back to TCP, where it names its host.
        if is_quic && policy.default_action() == Action::Ask {
            return Some(Denial::Quic);
        }
        Some(match best(&self.rules, |rule| self.matches(rule)) {
            Some(rule) => Denial::Unnamed {
                rule: rule.label.clone(),
            },
            None => Denial::Default,
        })
    }

    /// For traffic that the policy leaves out, with `denial`, or that a rule is `asking` about.
    /// Where HTTP rules have left it out, a yes must be as narrow as they are.
    fn put_to_people(
        &self,
        denial: Option<Denial>,
        asking: Option<&Rule>,
        is_left_out: bool,
    ) -> Result<Permit, Denial> {
        let has_operation = self.target.operation().is_some();
        let depth = if is_left_out {
            Depth::Operation
        } else {
            asking.map_or(Depth::Host, Rule::depth)
        };
        // Without an operation, a grant for the request is the closest that there can be.
        let depth = if has_operation {
            depth
        } else {
            depth.min(Depth::Request)
        };
        // Nobody could tell which branches such a push is for.
        if let (Some(unread @ Denial::Operation { .. }), false) = (&denial, has_operation) {
            return Err(unread.clone());
        }
        let rule: Option<Arc<str>> = match &denial {
            None => asking.map(|rule| rule.label.clone()),
            Some(Denial::Quic) => None,

            Some(_) => (self.policy.default_action() == Action::Ask).then(|| DEFAULT_RULE.into()),
        };

        let may_grant = self.answers.admit_unasked || rule.is_some();
        let grants = self
            .grants
            .iter()
            .filter(|grant| may_grant && self.applies(grant));
        let would_use_secret = || {
            let permit = self.permit(None);
            permit.host_has_credential || permit.credential.is_some()
        };
        let answering = grants.clone().filter(|grant| {
            grant.depth() >= depth
                && self.admits(grant)
                && !(grant.terms.withholds_credential && would_use_secret())
        });
        if let Some(grant) = answering.min_by_key(|grant| (grant.depth(), &grant.label)) {
            let mut permit = self.permit(Some(&grant.label));
            permit.http_rules |= grant.is_http();
            return Ok(permit);
        }
        let Some(rule) = rule else {
            let other_requests = grants.filter(|grant| grant.is_http() && self.is_request());
            return Err(
                match (denial, other_requests.min_by_key(|grant| &grant.label)) {
                    (Some(Denial::Default), Some(grant)) => self.narrowed(grant),
                    (denial, _) => denial.unwrap_or(Denial::Default),
                },
            );
        };
        if let Some(approval) = self.answers.approval {
            let mut permit = self.permit(Some(&approval.label));
            // No header may turn it into another request than was approved.
            permit.http_rules |= self.is_request();
            return Ok(permit);
        }
        let mut permit = self.permit(Some(&rule));
        // Where its requests are read anyway, a person is shown those. Nothing leaves until then.
        if matches!(self.visibility, Visibility::Connection) && permit.needs_inspection() {
            permit.http_rules = true;
            permit.asks_later = Some(rule);
            return Ok(permit);
        }
        let credential = permit.credential().map(|it| it.name.clone());
        Err(Denial::Ask {
            rule,
            depth,
            credential,
        })
    }

    /// With the credential and the limits of every rule that matches.
    fn permit(&self, label: Option<&Arc<str>>) -> Permit {
        let mut permit = permit(self.policy, label);
        permit.http_rules = self.rules.iter().any(|rule| self.needs_http(rule));
        let holds_throughout = |rule: &Rule| self.is_request() || !rule.is_http();
        let withholds = |rule: &&Rule| {
            rule.terms.withholds_credential && self.matches(rule) && holds_throughout(rule)
        };
        let is_withheld = self.rules.iter().any(withholds);
        for rule in self.rules.iter().filter(|rule| self.matches(rule)) {
            match self.policy.credential_of(rule).filter(|_| !is_withheld) {
                Some(credential) if credential.login().is_some() => {
                    permit.credential = Some(credential.clone());
                }
                Some(credential) => {
                    permit.host_has_credential = true;
                    if matches!(self.target, Target::Request { tls: true, .. }) {
                        permit.credential = Some(credential.clone());
                        let actions = &rule.terms.aws_actions;
                        permit.aws_actions.extend_from_slice(actions);
                    }
                }
                None => {}
            }
            if let Some(bytes) = rule.terms.max_upload.filter(|_| holds_throughout(rule)) {
                let key = rule.terms.scope(usize::MAX);
                permit.upload_limits.push(UploadLimit { key, bytes });
            }
        }
        let limits = &mut permit.upload_limits;
        limits.sort_by(|a, b| (&a.key, a.bytes).cmp(&(&b.key, b.bytes)));
        limits.dedup_by(|later, first| later.key == first.key);
        permit
    }

    /// Says what the rule for the repository or the endpoint has against it, if there is one.
    fn narrowed(&self, narrowing: &Rule) -> Denial {
        let rule = narrowing.label.clone();
        let Visibility::Request { method, path } = self.visibility else {
            return Denial::Narrowed { rule };
        };
        let objection =
            |rule: &Rule| match (&rule.terms.git, &rule.terms.calls, self.target.operation()) {
                (Some(git), _, _)
                    if method == "POST" && path.last() == RECEIVE_PACK && git.concerns(path) =>
                {
                    git.objection(self.target.push())
                }
                (_, Some(_), Some(call @ Operation::Call(_))) if rule.catches_path(path) => {
                    Some(format!("does not allow `{call}`"))
                }
                _ => None,
            };
        let objects = |rule: &Rule| {
            rule.allows_unasked() && rule.is_live(self.now) && objection(rule).is_some()
        };
        let objecting = best(&self.rules, objects)
            .and_then(|rule| Some((rule.label.clone(), objection(rule)?)));
        match objecting {
            Some((rule, objection)) => Denial::Operation { rule, objection },
            None => Denial::Narrowed { rule },
        }
    }

    fn is_request(&self) -> bool {
        matches!(self.visibility, Visibility::Request { .. })
    }

    fn applies(&self, rule: &Rule) -> bool {
        rule.is_live(self.now) && rule.has_protocol(self.protocol)
    }

    /// An expired allow rule goes on narrowing: its end must not open the rest of the host.
    fn needs_http(&self, rule: &Rule) -> bool {
        rule.is_http() && (rule.allows_unasked() || rule.is_live(self.now))
    }

    fn has_credential(&self, rule: &Rule) -> bool {
        rule.terms.credential.is_some() && self.matches(rule) && !self.policy.logs_in(rule)
    }

    fn logs_in(&self, rule: &Rule) -> bool {
        self.policy.logs_in(rule) && self.matches(rule)
    }

    /// Whether an allow rule, an ask rule or a grant is about this traffic.
    fn matches(&self, rule: &Rule) -> bool {
        rule.allows()
            && self.applies(rule)
            && match self.visibility {
                _ if !rule.is_http() => true,
                Visibility::Request { method, path } => {
                    rule.admits_request(method, path, self.target.operation())
                }
                Visibility::Connection => true,
                Visibility::Opaque => false,
            }
    }

    /// Many sites share an address, so a name that was only inferred needs a port spelt out.
    fn admits(&self, rule: &Rule) -> bool {
        let is_opaque = matches!(self.visibility, Visibility::Opaque);
        self.matches(rule) && (!is_opaque || rule.names_ports() || rule.hosts().is_range())
    }

    /// Whether a deny or an ask rule stops this traffic.
    fn catches(&self, rule: &Rule) -> bool {
        self.applies(rule)
            && match self.visibility {
                _ if !rule.is_http() => true,
                Visibility::Request { method, path } => {
                    rule.catches_request(method, path, self.target.operation())
                }
                Visibility::Connection | Visibility::Opaque => false,
            }
    }
}

/// Whether a rule that matches an internal address also opens it.
fn opens(rule: &Rule, destination: Destination) -> bool {
    let inside = matches!(rule.hosts(), HostPattern::Range(range)
        if *range == destination.ip.into() || is_internal_range(range));
    inside || (rule.opens_internal_names() && !is_link_local(destination.ip))
}

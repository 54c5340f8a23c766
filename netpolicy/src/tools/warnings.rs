//! What is valid but probably not meant.

use std::collections::HashSet;
use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::undone::{undone_calls, wide_endpoint};
use crate::address::HOST_ALIAS;
use crate::decision::Depth;
use crate::host::Hostname;
use crate::language::{HostPattern, Mode, Origin, Policy, Rule, format_instant};

/// How many rules of one host pattern each rule is compared with, which keeps the check linear.
pub(super) const MAX_NEIGHBOURS: usize = 32;
/// The list of public suffixes cannot be searched downwards, so these stand for it: they find
/// storage services below a company's own domain.
const SHARED_SUBDOMAINS: [&str; 3] = ["", "s3.", "blob.core."];
const OTHER_PROTOCOLS: [(u16, &str); 15] = [
    (21, "FTP"),
    (22, "SSH"),
    (25, "SMTP"),
    (389, "LDAP"),
    (465, "SMTP"),
    (587, "SMTP"),
    (636, "LDAP"),
    (993, "IMAP"),
    (1433, "SQL Server"),
    (3306, "MySQL"),
    (5432, "PostgreSQL"),
    (5672, "AMQP"),
    (6379, "Redis"),
    (9092, "Kafka"),
    (27017, "MongoDB"),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Warning {
    pub kind: WarningKind,
    #[serde(flatten)]
    pub origin: Origin,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    /// Another rule leaves this one nothing to decide.
    Shadowed,
    PublicSuffix,
    /// HTTP rules close what a broader rule or the default would allow.
    Narrowed,
    Expired,
    /// Another rule, or the default, lets through pushes that a `git` rule refuses.
    PushUndone,
    /// Another rule, or a wide path, lets through calls that an `mcp` or `graphql` rule refuses.
    CallUndone,
    /// A setting, rule or credential that does nothing.
    NoEffect,
}

impl Policy {
    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings_at(Utc::now())
    }

    pub fn warnings_at(&self, now: DateTime<Utc>) -> Vec<Warning> {
        let mut warnings = Vec::new();
        let mut warn = |kind, origin: &Origin, message: Option<String>| {
            warnings.extend(message.map(|message| Warning {
                kind,
                origin: origin.clone(),
                message,
            }));
        };
        let mut narrowed = HashSet::new();
        for rule in &self.rules {
            let (origin, neighbours) = (&rule.origin, self.neighbours(rule));
            if rule.is_live(now) {
                warn(WarningKind::Shadowed, origin, shadowed(rule, &neighbours));
                warn(WarningKind::PublicSuffix, origin, public_suffix(rule));
                let mistake = mistaken(rule).filter(|_| !self.logs_in(rule));
                warn(WarningKind::NoEffect, origin, mistake);
                warn(WarningKind::NoEffect, origin, self.own_loopback(rule));
                let undone = self.bypassed_git_rule(rule, now);
                let undone = undone.or_else(|| self.bypassing_path_rule(rule, &neighbours, now));
                warn(WarningKind::PushUndone, origin, undone);
                let undone = undone_calls(rule, &neighbours, now).or_else(|| wide_endpoint(rule));
                warn(WarningKind::CallUndone, origin, undone);
                warn(
                    WarningKind::NoEffect,
                    origin,
                    asks_without_credential(rule, &neighbours),
                );
            } else {
                warn(WarningKind::Expired, origin, Some(expired(rule)));
            }
            if rule.allows_unasked()
                && (!rule.is_http() || (rule.narrows() && narrowed.insert(&rule.terms.endpoint)))
            {
                let narrowing = self.narrowing(rule, &neighbours, now);
                warn(WarningKind::Narrowed, origin, narrowing);
            }
        }
        let is_plain =
            |rule: &&Rule| rule.allows_unasked() && rule.is_plain() && !rule.is_internal();
        if self.allows_by_default()
            && let Some(rule) = self.rules.iter().find(is_plain)
        {
            let message = "under `default: allow` every public host passes, listed or not; \
                           write `default: deny` to allow only what is listed";
            warn(WarningKind::NoEffect, &rule.origin, Some(message.into()));
        }
        for origin in &self.overruled_includes {
            let message =
                "this include's `default` or `mode` has no effect: only the top file's count";
            warn(WarningKind::NoEffect, origin, Some(message.into()));
        }
        let terms = self.rules.iter().map(|rule| &rule.terms);
        let used: HashSet<_> = terms.filter_map(|it| it.credential.as_ref()).collect();
        for (name, (_, origin)) in &self.credentials {
            let unused = || format!("no rule uses the credential `{name}`");
            let message = (!used.contains(name)).then(unused);
            warn(WarningKind::NoEffect, origin, message);
        }
        warnings.sort_by_key(|warning| (warning.origin.file.clone(), warning.origin.position));
        warnings
    }

    /// Other rules for all of this rule's hosts and some of its ports.
    fn neighbours<'a>(&'a self, rule: &'a Rule) -> Vec<&'a Rule> {
        let stem = rule.paths().first().map_or("", |path| path.stem());
        let ids = self.index.covering(rule.hosts()).flat_map(|bucket| {
            let ports = [rule.ports.first(), rule.ports.last()].into_iter();
            ports.flat_map(|port| bucket.for_port(port, stem).take(MAX_NEIGHBOURS))
        });
        let is_near =
            |other: &&Rule| !std::ptr::eq(*other, rule) && other.ports.overlaps(&rule.ports);
        ids.map(|id| &self.rules[id]).filter(is_near).collect()
    }

    /// A range on the loopback does serve the names that resolve there.
    fn own_loopback(&self, rule: &Rule) -> Option<String> {
        let is_own = match rule.hosts() {
            HostPattern::Exact(name) => name.is_localhost(),
            HostPattern::Range(range) => {
                range.addr().is_loopback() && !self.index.has_names() && !self.allows_by_default()
            }
            HostPattern::Below(_) | HostPattern::Glob(_) => false,
        };
        (is_own && rule.allows()).then(|| {
            format!(
                "a guest takes `{}` for itself; for a server on the gateway's host write `{HOST_ALIAS}:{}`",
                rule.hosts(),
                rule.ports
            )
        })
    }

    fn narrowing(&self, rule: &Rule, neighbours: &[&Rule], now: DateTime<Utc>) -> Option<String> {
        let mut allowing = neighbours.iter().filter(|other| other.allows_unasked());
        if !rule.is_http() {
            // The reverse case is reported at the HTTP rule.
            let http = allowing.find(|other| other.narrows() && other.hosts() != rule.hosts())?;
            return Some(format!(
                "`{}` admits nothing on the ports of {}: only rules with methods, paths or git do",
                rule.label,
                http.citation()
            ));
        }
        let broader = match allowing.find(|other| !other.is_http() && other.is_live(now)) {
            Some(other) => other.citation(),
            None if self.allows_by_default() => "`default: allow`".into(),
            None if self.mode == Mode::Observe => "`mode: observe`".into(),
            None => return None,
        };
        Some(format!(
            "`{}` narrows {}: only rules with methods, paths or git admit traffic there, despite {broader}",
            rule.label, rule.terms.endpoint
        ))
    }
}

fn shadowed(rule: &Rule, neighbours: &[&Rule]) -> Option<String> {
    let mut covering = neighbours
        .iter()
        .filter(|other| other.expiry() >= rule.expiry() && other.covers(rule));
    if rule.allows()
        && let Some(deny) = covering.clone().find(|other| !other.allows())
    {
        return Some(format!(
            "`{}` is shadowed and never applies: the deny rule {} wins",
            rule.label,
            deny.citation()
        ));
    }
    if rule.allows_unasked()
        && let Some(ask) = covering
            .clone()
            .find(|other| other.asks() && other.depth() < Depth::Operation)
        && rule.is_plain()
    {
        return Some(format!(
            "`{}` is shadowed and always asks: the ask rule {} wins",
            rule.label,
            ask.citation()
        ));
    }
    // Of two rules that say the same, only the later is reported.
    let is_earlier = |other: &Rule| std::ptr::from_ref(other) < std::ptr::from_ref(rule);
    let wider = covering
        .find(|other| replaces(other, rule) && (is_earlier(other) || !replaces(rule, other)))?;
    Some(format!(
        "`{}` is shadowed and adds nothing: {} covers it",
        rule.label,
        wider.citation()
    ))
}

/// Whether `rule` could be deleted as long as `other` stays.
fn replaces(other: &Rule, rule: &Rule) -> bool {
    let as_open = other.is_http() == rule.is_http()
        && other.terms.calls.is_some() == rule.terms.calls.is_some()
        && (other.names_ports() || !rule.names_ports() || other.hosts().is_range())
        && (other.is_internal() || !rule.is_internal())
        && (rule.terms.credential.is_none() || rule.terms.credential == other.terms.credential)
        && rule.terms.withholds_credential == other.terms.withholds_credential
        && rule.terms.aws_actions.is_empty()
        && rule.terms.max_upload.is_none();
    other.terms.action == rule.terms.action
        && other.expiry() >= rule.expiry()
        && other.covers(rule)
        && (as_open || !rule.allows())
}

/// An approved call gets the credentials of the rules that match it, and of no other.
fn asks_without_credential(rule: &Rule, neighbours: &[&Rule]) -> Option<String> {
    let is_bare =
        rule.asks() && rule.terms.stated_credential().is_none() && rule.terms.calls.is_some();
    let with_credential = || {
        neighbours
            .iter()
            .filter(|other| other.terms.credential.is_some())
    };
    if !is_bare || with_credential().any(|other| other.covers(rule)) {
        return None;
    }
    let credential = with_credential()
        .find(|other| other.paths() == rule.paths())?
        .terms
        .credential
        .as_ref()?;
    Some(format!(
        "what `{}` asks about goes out with no credential; add `credential: {credential}`, or `none`",
        rule.label
    ))
}

fn public_suffix(rule: &Rule) -> Option<String> {
    let suffix = shared_suffix(rule.hosts().wildcard_domain()?).filter(|_| rule.allows())?;
    Some(format!(
        "`{}` spans the public suffix {suffix}: anyone can get a name there and receive data",
        rule.hosts()
    ))
}

fn shared_suffix(domain: &Hostname) -> Option<String> {
    let candidates = SHARED_SUBDOMAINS.map(|prefix| format!("{prefix}{domain}"));
    candidates
        .into_iter()
        .find(|candidate| postern_suffixes::is_public(candidate))
}

fn mistaken(rule: &Rule) -> Option<String> {
    match (rule.hosts(), &rule.terms.credential) {
        (HostPattern::Exact(name), _) if Policy::preset_names().contains(&name.as_str()) => Some(
            format!("`{name}` is read as a host name; a preset goes under `include`"),
        ),
        (_, Some(credential)) if (rule.ports.first(), rule.ports.last()) == (80, 80) => {
            Some(format!(
                "the credential `{credential}` is only added over TLS, and this rule is for port 80"
            ))
        }
        (_, Some(credential)) if let Some((port, protocol)) = other_protocol(rule) => {
            Some(format!(
                "the credential `{credential}` is only added to HTTPS, so this rule refuses {protocol} on port {port}"
            ))
        }
        _ => unmeant_path(rule).or_else(|| half_denied(rule)),
    }
}

/// A port that the rule names by itself, and whose usual protocol is not HTTP.
fn other_protocol(rule: &Rule) -> Option<(u16, &'static str)> {
    let is_named = |(port, _): &(u16, _)| rule.ports.ranges().any(|it| it == (*port..=*port));
    OTHER_PROTOCOLS.into_iter().find(is_named)
}

fn unmeant_path(rule: &Rule) -> Option<String> {
    let marks = ["/{", "/:", "/<", "/.*"];
    let mut paths = rule.terms.paths.iter().map(|path| path.as_str());
    let path = paths.find(|path| marks.iter().any(|mark| path.contains(mark)))?;
    Some(format!(
        "`{path}` has no placeholders or regular expressions: `*` is one segment, `**` any number"
    ))
}

/// A pasted URL names one port.
fn half_denied(rule: &Rule) -> Option<String> {
    let is_https_only = (rule.ports.first(), rule.ports.last()) == (443, 443)
        && rule.terms.endpoint.protocol.is_none();
    (!rule.allows() && !rule.is_http() && is_https_only && !rule.hosts().is_range()).then(|| {
        format!(
            "`{}` denies port 443 alone, not plain HTTP; a bare `{}` denies every port",
            rule.label,
            rule.hosts()
        )
    })
}

fn expired(rule: &Rule) -> String {
    let remark = match (rule.allows(), rule.is_http() && !rule.asks()) {
        (true, true) => "; it keeps its host narrowed until it is removed",
        (true, false) => "",
        (false, _) => " and denies nothing",
    };
    let expiry = format_instant(rule.expiry());
    format!("`{}` expired at {expiry}{remark}", rule.label)
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: warning: {}", self.origin, self.message)
    }
}

//! What is valid but probably not meant.

use std::collections::HashSet;
use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::host::Hostname;
use crate::language::{HostPattern, Mode, Origin, Policy, Rule, format_instant};

/// How many rules of one host pattern each rule is compared with, which keeps the check linear.
const MAX_NEIGHBOURS: usize = 32;
/// The list of public suffixes cannot be searched downwards, so these stand for it: they find
/// storage services below a company's own domain.
const SHARED_SUBDOMAINS: [&str; 3] = ["", "s3.", "blob.core."];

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
                warn(WarningKind::NoEffect, origin, mistaken(rule));
            } else {
                warn(WarningKind::Expired, origin, Some(expired(rule)));
            }
            if rule.allows() && (!rule.is_http() || narrowed.insert(&rule.terms.endpoint)) {
                warn(
                    WarningKind::Narrowed,
                    origin,
                    self.narrowing(rule, &neighbours, now),
                );
            }
        }
        let is_plain = |rule: &&Rule| rule.allows() && rule.is_plain() && !rule.is_internal();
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
        let used: HashSet<_> = self
            .rules
            .iter()
            .filter_map(|rule| rule.terms.credential.as_ref())
            .collect();
        for (name, (_, origin)) in self
            .credentials
            .iter()
            .filter(|(name, _)| !used.contains(name))
        {
            warn(
                WarningKind::NoEffect,
                origin,
                Some(format!("no rule uses the credential `{name}`")),
            );
        }
        warnings.sort_by(|a, b| {
            (&a.origin.file, a.origin.position).cmp(&(&b.origin.file, b.origin.position))
        });
        warnings
    }

    /// Other rules for all of this rule's hosts and some of its ports.
    fn neighbours<'a>(&'a self, rule: &'a Rule) -> Vec<&'a Rule> {
        let stem = rule.paths().first().map_or("", |path| path.stem());
        let ids = self.index.covering(rule.hosts()).flat_map(|bucket| {
            let ports = [rule.ports.first(), rule.ports.last()];
            ports
                .into_iter()
                .flat_map(|port| bucket.for_port(port, stem).take(MAX_NEIGHBOURS))
        });
        let others = ids
            .map(|id| &self.rules[id])
            .filter(|other| !std::ptr::eq(*other, rule));
        others
            .filter(|other| other.ports.overlaps(&rule.ports))
            .collect()
    }

    fn narrowing(&self, rule: &Rule, neighbours: &[&Rule], now: DateTime<Utc>) -> Option<String> {
        let mut allowing = neighbours.iter().filter(|other| other.allows());
        if !rule.is_http() {
            // The reverse case is reported at the HTTP rule.
            let http = allowing.find(|other| other.is_http() && other.hosts() != rule.hosts())?;
            return Some(format!(
                "`{}` admits nothing on the ports of `{}` ({}): only rules with methods, paths or git do",
                rule.label, http.label, http.origin
            ));
        }
        let broader = match allowing.find(|other| !other.is_http() && other.is_live(now)) {
            Some(other) => format!("`{}` ({})", other.label, other.origin),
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
            "`{}` is shadowed and never applies: the deny rule `{}` ({}) wins",
            rule.label, deny.label, deny.origin
        ));
    }
    // Of two rules that say the same, only the later is reported.
    let is_earlier = |other: &Rule| std::ptr::from_ref(other) < std::ptr::from_ref(rule);
    let wider = covering
        .find(|other| replaces(other, rule) && (is_earlier(other) || !replaces(rule, other)))?;
    Some(format!(
        "`{}` is shadowed and adds nothing: `{}` ({}) covers it",
        rule.label, wider.label, wider.origin
    ))
}

/// Whether `rule` could be deleted as long as `other` stays.
fn replaces(other: &Rule, rule: &Rule) -> bool {
    let as_open = other.is_http() == rule.is_http()
        && (other.names_ports() || !rule.names_ports() || other.hosts().is_range())
        && (other.is_internal() || !rule.is_internal())
        && (rule.terms.credential.is_none() || rule.terms.credential == other.terms.credential)
        && rule.terms.max_upload.is_none();
    other.terms.action == rule.terms.action
        && other.expiry() >= rule.expiry()
        && other.covers(rule)
        && (as_open || !rule.allows())
}

fn public_suffix(rule: &Rule) -> Option<String> {
    let HostPattern::Below(domain) = rule.hosts() else {
        return None;
    };
    let suffix = shared_suffix(domain).filter(|_| rule.allows())?;
    Some(format!(
        "`*.{domain}` spans the public suffix {suffix}: anyone can get a name there and receive data"
    ))
}

fn shared_suffix(domain: &Hostname) -> Option<String> {
    SHARED_SUBDOMAINS
        .iter()
        .map(|prefix| format!("{prefix}{domain}"))
        .find(|candidate| {
            let name = format!("anyone.{candidate}");
            psl::suffix(name.as_bytes()).is_some_and(|suffix| {
                suffix.is_known() && suffix.as_bytes().len() >= candidate.len()
            })
        })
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
        _ => unmeant_path(rule).or_else(|| half_denied(rule)),
    }
}

fn unmeant_path(rule: &Rule) -> Option<String> {
    let is_foreign = |path: &&str| {
        ["/{", "/:", "/<", "/.*"]
            .iter()
            .any(|mark| path.contains(mark))
    };
    let path = rule
        .terms
        .paths
        .iter()
        .map(|path| path.as_str())
        .find(is_foreign)?;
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
    let remark = match (rule.allows(), rule.is_http()) {
        (true, true) => "; it keeps its host narrowed until it is removed",
        (true, false) => "",
        (false, _) => " and denies nothing",
    };
    format!(
        "`{}` expired at {}{remark}",
        rule.label,
        format_instant(rule.expiry())
    )
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: warning: {}", self.origin, self.message)
    }
}

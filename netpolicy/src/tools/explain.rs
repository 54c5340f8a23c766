//! Follows a target through every decision that it meets on the wire.

use std::fmt;
use std::net::IpAddr;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::Ruling;
use crate::address::HOST_ALIAS;
use crate::decision::{DEFAULT_RULE, Denial, Depth, Permit, Rules};
use crate::host::Host;
use crate::language::{Credential, Login, Origin, Rule, format_instant, format_size};
use crate::network::{GATEWAY_V4, INFO_HOST};
use crate::record::Verdict;
use crate::target::{Protocol, Target, TargetError};
use crate::text::quoted;

const MAX_LISTED_RULES: usize = 5;

#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub target: String,
    pub allowed: bool,
    /// That of the last step.
    #[serde(flatten)]
    pub ruling: Ruling,
    pub steps: Vec<Step>,
    pub notes: Vec<String>,
    /// The `allow` entry that would admit the target.
    pub suggestion: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub stage: Stage,
    pub verdict: Verdict,
    pub reason: String,
    /// Where the deciding rule was written.
    pub origin: Option<Origin>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Lookup,
    Connection,
    Request,
}

pub fn explain(
    rules: &Rules,
    target: &str,
    now: DateTime<Utc>,
) -> Result<Explanation, TargetError> {
    Ok(explain_target(rules, &target.parse()?, now))
}

impl Explanation {
    /// The first step that does not simply pass.
    pub fn obstacle(&self) -> Option<&Step> {
        let is_strict = |step: &&Step| matches!(step.verdict, Verdict::Deny | Verdict::Observe);
        let question = self
            .steps
            .last()
            .filter(|step| step.verdict == Verdict::Ask);
        self.steps.iter().find(is_strict).or(question)
    }
}

/// A target with a name and an address is a client that looks the name up and gets that address.
pub fn explain_target(rules: &Rules, target: &Target, now: DateTime<Utc>) -> Explanation {
    let fixed = |verdict, rule: &str, steps, note| Explanation {
        target: target.to_string(),
        allowed: verdict == Verdict::Allow,
        ruling: Ruling {
            verdict,
            rule: rule.into(),
            credential: None,
        },
        steps,
        notes: vec![note],
        suggestion: None,
    };
    if is_gateway_service(target) {
        let note = "The gateway answers this itself, under every policy.".into();
        return fixed(Verdict::Allow, "gateway", Vec::new(), note);
    }
    if !target.leaves_the_guest() {
        let port = target
            .port()
            .map_or("PORT".into(), |(_, port)| port.to_string());
        let step = Step {
            stage: Stage::Connection,
            verdict: Verdict::Deny,
            reason: "it never leaves the sandbox, under any policy".into(),
            origin: None,
        };
        let note =
            format!("For a server on the gateway's host, allow and use `{HOST_ALIAS}:{port}`.");
        return fixed(Verdict::Deny, "built-in", vec![step], note);
    }
    let mut steps = Vec::new();
    let decision = follow(rules, target, now, |stage, decision| {
        steps.push(Step {
            stage,
            verdict: Verdict::of(decision),
            reason: reason(decision),
            origin: deciding_rule(rules, target, decision).map(|rule| rule.origin.clone()),
        });
    });
    let (notes, suggestion) = match &decision {
        Ok(permit) => (
            notes_on_permit(rules, target, permit, now),
            target.suggested_rule().filter(|_| permit.observed()),
        ),
        Err(denial) => {
            // A denied lookup can hide a denial that no allow entry lifts.
            let direct = rules.decide(target, now).err();
            let suggestion = denial
                .suggestion(target)
                .and(direct.as_ref().unwrap_or(denial).suggestion(target));
            (notes_on_denial(rules, target, denial, now), suggestion)
        }
    };
    Explanation {
        target: target.to_string(),
        allowed: decision.is_ok(),
        ruling: Ruling::of(&decision),
        steps,
        notes,
        suggestion,
    }
}

/// What becomes of a target on the wire, where its lookup and its connection are judged first.
pub fn outcome_of(rules: &Rules, target: &Target, now: DateTime<Utc>) -> Result<Permit, Denial> {
    follow(rules, target, now, |_, _| ())
}

/// Takes each decision in turn, as far as the first denial.
fn follow(
    rules: &Rules,
    target: &Target,
    now: DateTime<Utc>,
    mut observe: impl FnMut(Stage, &Result<Permit, Denial>),
) -> Result<Permit, Denial> {
    let mut take = |stage, asked: &Target| {
        let mut decision = rules.decide(asked, now);
        if asked == target
            && let Ok(Permit {
                asks_later: Some(rule),
                ..
            }) = &decision
        {
            decision = Err(Denial::Ask {
                rule: rule.clone(),
                depth: Depth::Host,
                credential: None,
            });
        }
        observe(stage, &decision);
        decision
    };
    if let (Some(name), Some(_)) = (target.name(), target.port()) {
        // A name that asks gets a stand-in, and the question comes with its traffic.
        match take(Stage::Lookup, &Target::Lookup(name.clone())) {
            Err(denial) if !denial.is_question() => return Err(denial),
            _ => {}
        }
    }
    match target {
        Target::Lookup(_) => take(Stage::Lookup, target),
        Target::Connection { .. } => take(Stage::Connection, target),
        Target::Request {
            host,
            port,
            address,
            ..
        } => {
            let connection = Target::connection(Protocol::Tcp, host.clone(), *port);
            let connection = address.iter().copied().fold(connection, Target::at);
            take(Stage::Connection, &connection)?;
            take(Stage::Request, target)
        }
    }
}

fn is_gateway_service(target: &Target) -> bool {
    let is_info = target.port().is_none_or(|port| port == (Protocol::Tcp, 80));
    match target.host() {
        Some(Host::Name(name)) => name.as_str() == INFO_HOST && is_info,
        Some(Host::Address(ip)) => {
            ip == IpAddr::from(GATEWAY_V4) && (is_info || matches!(target.port(), Some((_, 53))))
        }
        None => false,
    }
}

fn reason(decision: &Result<Permit, Denial>) -> String {
    match decision {
        Ok(permit) if permit.observed() => {
            "no rule allows it, but `mode: observe` lets it pass".into()
        }
        Ok(permit) if permit.asks_later.is_some() => "its requests are judged one by one".into(),
        Ok(permit) if permit.rule() == DEFAULT_RULE => {
            "no rule denies it, and the default is allow".into()
        }
        Ok(permit) => format!("the rule `{}` allows it", permit.rule()),
        Err(denial) => denial.to_string(),
    }
}

/// An allow and a deny rule can share a label, so the verdict tells them apart.
fn deciding_rule<'a>(
    rules: &'a Rules,
    target: &'a Target,
    decision: &Result<Permit, Denial>,
) -> Option<&'a Rule> {
    let (policy, denial) = match decision {
        Ok(permit) => {
            let mut candidates = rules.policy().rules_for_host(target);
            return candidates.find(|rule| rule.allows() && *rule.label == *permit.rule());
        }
        Err(Denial::Ceiling { reason, .. }) => (rules.ceiling()?, &**reason),
        Err(Denial::Narrowing { .. }) => return None,
        Err(denial) => (rules.policy(), denial),
    };
    policy.rules_for_host(target).find(|rule| match denial {
        Denial::Rule { rule: label } => !rule.allows() && rule.label == *label,
        Denial::Narrowed { rule: label }
        | Denial::Operation { rule: label, .. }
        | Denial::Unnamed { rule: label } => rule.allows() && rule.label == *label,
        Denial::Ask { rule: label, .. } => rule.asks() && rule.label == *label,
        Denial::NotHttp { rule: label }
        | Denial::NotPostgres { rule: label }
        | Denial::Unread { rule: label } => rule.label == *label,
        _ => false,
    })
}

fn notes_on_permit(
    rules: &Rules,
    target: &Target,
    permit: &Permit,
    now: DateTime<Utc>,
) -> Vec<String> {
    let mut notes = Vec::new();
    match target {
        Target::Lookup(_) => notes.push(
            "This is the DNS lookup alone. Add a port, or give a URL, to judge traffic.".into(),
        ),
        Target::Connection { .. } if let Some(Login { username, database }) = permit.login() => {
            let secret = permit
                .credential()
                .and_then(Credential::secret)
                .unwrap_or_default();
            notes.push(format!(
                "Only PostgreSQL passes. The gateway logs in as {} to {}, if the secret `{secret}` was set for this host.",
                quoted(username), quoted(database)
            ));
        }
        Target::Connection { port, .. } if permit.restricts_requests() => {
            let http = rules
                .policies()
                .flat_map(|policy| policy.rules_for_host(target));
            let http = http
                .filter(|rule| rule.is_http() && rule.is_live(now) && rule.ports.contains(*port));
            let listed: Vec<_> = (http.take(MAX_LISTED_RULES))
                .map(|rule| format!("{} `{}`", rule.terms.action, rule.terms.scope(3)))
                .collect();
            notes.push(format!(
                "Only HTTP passes, and each request is judged by rules such as: {}.",
                listed.join(", ")
            ));
        }
        Target::Connection { .. } if permit.needs_inspection() => {
            notes.push("Only HTTP passes, and TLS is intercepted to add a credential.".into());
        }
        Target::Connection { .. } => {
            if let Err(denial) = rules.decide(&target.clone().into_opaque(), now) {
                notes.push(format!(
                    "Only TLS and HTTP pass. For other protocols, {denial}."
                ));
            }
        }
        Target::Request { tls: true, .. } => notes.push(match permit.credential() {
            Some(credential) => {
                let terms = match credential.secret() {
                    Some(secret) => format!("if the secret `{secret}` was set for this host"),
                    None => "from the sandbox's identity".into(),
                };
                format!(
                    "TLS is intercepted and the credential `{}` is added, {terms}.",
                    credential.name
                )
            }
            None if permit.needs_inspection() => {
                "TLS is intercepted. No credential is added.".into()
            }
            None => "TLS is not intercepted, so every method and path passes alike.".into(),
        }),
        Target::Request { .. } => {}
    }
    for limit in permit.upload_limits() {
        let key = &limit.key;
        let total = format_size(limit.bytes);
        notes.push(format!("Uploads under `{key}` end at {total} in total."));
    }
    let rule = deciding_rule(rules, target, &Ok(permit.clone()));
    if let Some(until) = rule.and_then(|rule| rule.terms.until) {
        notes.push(format!("The rule expires at {}.", format_instant(until)));
    }
    if target.name().is_some_and(|name| name.peer().is_some()) {
        notes.push(
            "The name exists only while both share a network; `postern networks` lists them."
                .into(),
        );
    } else if target.port().is_some() && target.destination().is_none() {
        let is_open = |rule: &Rule| rule.opens_internal_names() && rule.is_live(now);
        let mut policies = rules.policies();
        let internal = if policies.all(|policy| policy.rules_for_host(target).any(is_open)) {
            "a link-local"
        } else {
            "an internal"
        };
        notes.push(format!(
            "The address is checked too: {internal} one, or one in a denied range, is refused."
        ));
    }
    notes
}

fn notes_on_denial(
    rules: &Rules,
    target: &Target,
    denial: &Denial,
    now: DateTime<Utc>,
) -> Vec<String> {
    let mut notes = Vec::new();
    let policy = rules.policy();
    let port = target.port().map(|(_, port)| port);
    let allowing =
        |rule: &&Rule| rule.allows() && port.is_none_or(|port| rule.ports.contains(port));
    let rules_here = policy.rules_for_host(target).filter(allowing);
    let expired = rules_here.filter(|rule| !rule.is_live(now));
    for rule in expired.take(MAX_LISTED_RULES) {
        let expiry = format_instant(rule.expiry());
        notes.push(format!("The rule {} expired at {expiry}.", rule.citation()));
    }
    if denial.is_malformed() {
        notes.push("The request is answered with 400.".into());
    }
    if denial.is_question() {
        notes.push("It waits until someone runs `postern approve` or `postern reject`. Nothing leaves before that.".into());
    }
    if let Denial::Unread { .. } = denial {
        notes.push(
            "Name what it does: `MCP URL TOOL`, `GRAPHQL URL query FIELD` or `PUSH URL BRANCH`."
                .into(),
        );
    }
    if *denial != Denial::Default {
        return notes;
    }
    let has_rules = |for_ranges| {
        let mut candidates = policy.rules.iter().filter(allowing);
        candidates.any(|rule| rule.hosts().is_range() == for_ranges)
    };
    let lookup = target.name().cloned().map(Target::Lookup);
    let note = match lookup.map(|lookup| rules.decide(&lookup, now)) {
        Some(Err(_)) if has_rules(true) => {
            "The name gets NXDOMAIN. Range rules open no names, whatever they resolve to."
        }
        Some(Err(_)) => "The name gets NXDOMAIN and is never sent upstream.",
        Some(Ok(_)) if target.destination().is_none() && has_rules(true) => {
            "It passes after all if the name resolves into an allowed range; `--address` tries one."
        }
        None if has_rules(false) => {
            "An address that DNS handed out for an allowed name is judged as that name."
        }
        _ => return notes,
    };
    notes.push(note.into());
    notes
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.ruling.verdict {
            Verdict::Allow | Verdict::Observe => "allowed",
            Verdict::Ask => "asks",
            Verdict::Deny => "denied",
        };
        write!(f, "{verdict}: {}", self.target)?;
        for step in &self.steps {
            write!(f, "\n  {step}")?;
        }
        for note in &self.notes {
            write!(f, "\n{note}")?;
        }
        match &self.suggestion {
            Some(entry) => write!(f, "\nTo allow it, add under `allow`:\n  - {entry}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stage = match self.stage {
            Stage::Lookup => "lookup",
            Stage::Connection => "connection",
            Stage::Request => "request",
        };
        write!(f, "{stage:10}  {:7}  {}", self.verdict, self.reason)?;
        match &self.origin {
            Some(origin) => write!(f, " ({origin})"),
            None => Ok(()),
        }
    }
}

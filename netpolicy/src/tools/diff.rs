//! What a change of policy opens and closes.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::probe::{self, Effect, TrafficChange};
use crate::decision::Rules;
use crate::language::{Mode, Policy, Rule, format_size};

#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    /// Found by asking both policies, so a rule that something else overrides is not in it.
    pub traffic: Vec<TrafficChange>,
    /// False if the policies were too large for `traffic` to be searched to the end.
    pub complete: bool,
    /// Settings, credentials and rules, with includes inlined.
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

pub fn diff(old: &Rules, new: &Rules, now: DateTime<Utc>) -> Diff {
    let (before, after) = (old.policy(), new.policy());
    let (removed, added) = (rules_only_in(before, after), rules_only_in(after, before));
    let changed: Vec<Rule> = removed
        .iter()
        .chain(&added)
        .map(|&rule| rule.clone())
        .collect();
    let (traffic, complete) = probe::compare(old, new, &changed, now);
    let lines = |own: &Rules, other: &Rules, rules: &[&Rule]| {
        let settings = &settings(own) - &settings(other);
        let rules = rules
            .iter()
            .map(|rule| format!("{}: {}", rule.terms.action, rule.terms.to_yaml()));
        settings.into_iter().chain(rules).collect()
    };
    Diff {
        traffic,
        complete,
        removed: lines(old, new, &removed),
        added: lines(new, old, &added),
    }
}

fn rules_only_in<'a>(policy: &'a Policy, other: &Policy) -> Vec<&'a Rule> {
    let shared: HashSet<_> = other.rules.iter().map(|rule| &rule.terms).collect();
    policy
        .rules
        .iter()
        .filter(|rule| !shared.contains(&rule.terms))
        .collect()
}

fn settings(rules: &Rules) -> BTreeSet<String> {
    let (policy, limits) = (rules.policy(), rules.limits());
    let mut lines = BTreeSet::from([
        format!(
            "default: {}",
            if policy.allows_by_default() {
                "allow"
            } else {
                "deny"
            }
        ),
        format!(
            "mode: {}",
            if policy.mode == Mode::Observe {
                "observe"
            } else {
                "enforce"
            }
        ),
        format!("connections: {}", limits.connections),
        format!("lookups: {}", rules.lookups_per_second()),
    ]);
    lines.extend(
        limits
            .bandwidth
            .map(|bytes| format!("bandwidth: {}", format_size(bytes))),
    );
    lines.extend(
        policy
            .credentials()
            .map(|each| format!("credential {}: {}", each.name, each.to_yaml())),
    );
    lines
}

impl Diff {
    pub fn is_empty(&self) -> bool {
        self.removed.is_empty() && self.added.is_empty() && self.traffic.is_empty()
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("The policies are the same.");
        }
        for (effect, heading) in [
            (Effect::Opens, "Opens"),
            (Effect::Closes, "Closes"),
            (Effect::Credential, "Changes credentials"),
        ] {
            let mut changes = self
                .traffic
                .iter()
                .filter(|change| change.effect == effect)
                .peekable();
            if changes.peek().is_some() {
                writeln!(f, "{heading}:")?;
            }
            for TrafficChange {
                traffic,
                before,
                after,
                ..
            } in changes
            {
                writeln!(f, "  {traffic}\n      {before} -> {after}")?;
            }
        }
        if !self.complete {
            writeln!(
                f,
                "The policies are too large to compare in full: more may open or close."
            )?;
        } else if self.traffic.is_empty() {
            writeln!(f, "Found nothing that opens or closes today.")?;
        }
        f.write_str("Edits:")?;
        self.removed
            .iter()
            .try_for_each(|line| write!(f, "\n  - {line}"))?;
        self.added
            .iter()
            .try_for_each(|line| write!(f, "\n  + {line}"))
    }
}

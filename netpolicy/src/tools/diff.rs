//! What a change of policy opens and closes.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::Effect;
use super::probe::{self, TrafficChange};
use crate::decision::Rules;
use crate::language::{Policy, Rule, format_instant, format_size};

/// The policies are compared anew at each time when a rule expires.
const MAX_ENDS: usize = 32;

#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    /// Found by asking both policies, so a rule that something else overrides is not in it.
    pub traffic: Vec<TrafficChange>,
    /// False if the policies were too large for `traffic` to be searched to the end.
    pub complete: bool,
    /// What else the new policy lets a sandbox do, such as send more, or go on for longer.
    pub loosened: Vec<String>,
    /// Whether it lets a sandbox do anything more, or may, for all that is known.
    pub opens: bool,
    /// Settings, credentials and rules, with includes inlined.
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

pub fn diff(old: &Rules, new: &Rules, now: DateTime<Utc>) -> Diff {
    let (before, after) = (old.policy(), new.policy());
    let (removed, added) = (rules_only_in(before, after), rules_only_in(after, before));
    let changed = Vec::from_iter(removed.iter().chain(&added).map(|&rule| rule.clone()));
    let (traffic, mut complete) = probe::compare(old, new, &changed, now);
    let mut loosened = loosened_terms(old, new, &removed, &added);
    let ends = BTreeSet::from_iter(
        before
            .rules
            .iter()
            .chain(&after.rules)
            .filter_map(|rule| rule.terms.until),
    );
    let ends = Vec::from_iter(
        ends.into_iter()
            .filter(|end| *end > now && !changed.is_empty()),
    );
    complete &= ends.len() <= MAX_ENDS;
    let mut known = HashSet::<String>::from_iter(
        traffic
            .iter()
            .filter(|it| it.opens())
            .map(|it| it.traffic.clone()),
    );
    for end in ends.into_iter().take(MAX_ENDS) {
        let (later, is_whole) = probe::compare(old, new, &changed, end);
        complete &= is_whole;
        let news = later
            .into_iter()
            .filter(|it| it.opens() && known.insert(it.traffic.clone()));
        loosened.extend(news.map(|it| format!("{}, from {}", it.traffic, format_instant(end))));
    }
    let lines = |own: &Rules, other: &Rules, rules: &[&Rule]| {
        let settings = &settings(own) - &settings(other);
        let line = |rule: &&Rule| format!("{}: {}", rule.terms.action, rule.terms.to_yaml());
        settings.into_iter().chain(rules.iter().map(line)).collect()
    };
    Diff {
        opens: !complete || !loosened.is_empty() || traffic.iter().any(TrafficChange::opens),
        traffic,
        complete,
        loosened,
        removed: lines(old, new, &removed),
        added: lines(new, old, &added),
    }
}

fn loosened_terms(old: &Rules, new: &Rules, removed: &[&Rule], added: &[&Rule]) -> Vec<String> {
    let (before, after) = (old.policy(), new.policy());
    let mut lines = Vec::new();
    for rule in removed {
        let Some(limit) = rule.terms.max_upload else {
            continue;
        };
        let mut successors = after.rules_in(after.index.covering(rule.hosts()));
        let is_kept = successors
            .any(|it| it.covers(rule) && it.terms.max_upload.is_some_and(|own| own <= limit));
        let mut neighbours = after.rules_in(after.index.covering(rule.hosts()));
        let is_open = after.passes_by_default()
            || neighbours.any(Rule::allows)
            || added
                .iter()
                .any(|it| it.allows() && rule.hosts().covers(it.hosts()));
        lines.extend(
            (!is_kept && is_open)
                .then(|| format!("uploads past {} under `{}`", format_size(limit), rule.label)),
        );
    }
    for rule in added {
        let is_new = |action: &&String| {
            let mut predecessors = before.rules_in(before.index.covering(rule.hosts()));
            !predecessors.any(|it| it.covers(rule) && it.terms.aws_actions.contains(action))
        };
        lines.extend(
            rule.terms
                .aws_actions
                .iter()
                .filter(is_new)
                .map(|action| format!("the AWS action {action}")),
        );
    }
    for each in after.credentials() {
        let is_changed = before
            .credentials
            .get(&each.name)
            .is_some_and(|(known, _)| **known != *each);
        lines.extend(is_changed.then(|| format!("the credential {} is defined anew", each.name)));
    }
    let limits = |rules: &Rules| {
        [
            rules.limits().bandwidth.unwrap_or(u64::MAX),
            rules.limits().connections.into(),
            rules.lookups_per_second().into(),
        ]
    };
    let pairs = limits(old).into_iter().zip(limits(new));
    let raised = ["bandwidth", "connections", "lookups"]
        .into_iter()
        .zip(pairs)
        .filter(|(_, (old, new))| new > old);
    lines.extend(raised.map(|(key, _)| format!("a higher limit on {key}")));
    lines
}

impl TrafficChange {
    fn opens(&self) -> bool {
        self.effect == Effect::Opens
            || (self.effect == Effect::Credential && self.after.credential.is_some())
    }
}

fn rules_only_in<'a>(policy: &'a Policy, other: &Policy) -> Vec<&'a Rule> {
    let shared: HashSet<_> = other.rules.iter().map(|rule| &rule.terms).collect();
    let is_own = |rule: &&Rule| !shared.contains(&rule.terms);
    policy.rules.iter().filter(is_own).collect()
}

fn settings(rules: &Rules) -> BTreeSet<String> {
    let (policy, limits) = (rules.policy(), rules.limits());
    let mut lines = BTreeSet::from([
        format!("default: {}", policy.default_action()),
        format!("mode: {}", policy.mode.as_str()),
        format!("connections: {}", limits.connections),
        format!("lookups: {}", rules.lookups_per_second()),
    ]);
    if let Some(bytes) = limits.bandwidth {
        lines.insert(format!("bandwidth: {}", format_size(bytes)));
    }
    for each in policy.credentials() {
        lines.insert(format!("credential {}: {}", each.name, each.to_yaml()));
    }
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
            let changes = Vec::from_iter(self.traffic.iter().filter(|it| it.effect == effect));
            if !changes.is_empty() {
                writeln!(f, "{heading}:")?;
            }
            for change in changes {
                writeln!(f, "  {}", change.traffic)?;
                writeln!(f, "      {} -> {}", change.before, change.after)?;
            }
        }
        if !self.loosened.is_empty() {
            writeln!(f, "Also allows:\n  {}", self.loosened.join("\n  "))?;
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
        for (sign, lines) in [('-', &self.removed), ('+', &self.added)] {
            lines
                .iter()
                .try_for_each(|line| write!(f, "\n  {sign} {line}"))?;
        }
        Ok(())
    }
}

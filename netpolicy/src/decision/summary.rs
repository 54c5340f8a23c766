//! The rules as the guest may read them.

use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use super::Rules;
use crate::language::{Mode, Policy};

/// Of each list. A guest can ask often, and an agent reads no more than this anyway.
const MAX_SHOWN: usize = 500;

impl Rules {
    /// The rules in force, in the policy's own syntax. It names credentials but no secrets.
    pub fn summary(&self, now: DateTime<Utc>) -> Value {
        let mut summary = summarise(&self.policy, now);
        let observing = self.policy.mode == Mode::Observe;
        summary["mode"] = json!(if observing { "observe" } else { "enforce" });
        summary["limits"] = json!(self.limits());
        if let Some(ceiling) = &self.ceiling {
            summary["ceiling"] = summarise(ceiling, now);
        }
        if !self.narrowings.is_empty() {
            let narrowings = self.narrowings.iter();
            summary["narrowings"] = narrowings.map(|policy| summarise(policy, now)).collect();
        }
        summary
    }
}

fn summarise(policy: &Policy, now: DateTime<Utc>) -> Value {
    let mut summary =
        json!({ "default": if policy.allows_by_default() { "allow" } else { "deny" } });
    for (key, allows) in [("allow", true), ("deny", false)] {
        let mut rules = policy
            .rules
            .iter()
            .filter(|rule| rule.allows() == allows && rule.is_live(now));
        summary[key] = rules
            .by_ref()
            .take(MAX_SHOWN)
            .map(|rule| rule.terms.document())
            .collect();
        if let omitted @ 1.. = rules.count() {
            summary[format!("{key}_omitted")] = json!(omitted);
        }
    }
    summary
}

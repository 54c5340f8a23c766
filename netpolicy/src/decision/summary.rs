//! The rules as the guest may read them.

use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use super::Rules;
use crate::language::{Action, Policy};

/// Rules in each list. A guest can ask often, and an agent reads no more than this anyway.
const MAX_SHOWN: usize = 500;

impl Rules {
    /// The rules in force, in the policy's own syntax. It names credentials but no secrets.
    pub fn summary(&self, now: DateTime<Utc>) -> Value {
        let mut summary = summarise(&self.policy, now);
        summary["mode"] = json!(self.policy.mode.as_str());
        summary["limits"] = json!(self.limits());
        if let Some(ceiling) = &self.ceiling {
            summary["ceiling"] = summarise(ceiling, now);
        }
        if let Some(grants) = &self.grants {
            summary["grants"] = summarise(grants, now)["allow"].take();
        }
        if !self.narrowings.is_empty() {
            let narrowings = self.narrowings.iter();
            summary["narrowings"] = narrowings.map(|policy| summarise(policy, now)).collect();
        }
        summary
    }
}

fn summarise(policy: &Policy, now: DateTime<Utc>) -> Value {
    let mut summary = json!({ "default": policy.default_action().to_string() });
    for (key, action) in Action::KEYWORDS {
        let live = policy.rules.iter().filter(|rule| rule.is_live(now));
        let mut rules = live.filter(|rule| rule.terms.action == action);
        let shown = rules.by_ref().take(MAX_SHOWN);
        summary[key] = shown.map(|rule| rule.terms.document()).collect();
        if let omitted @ 1.. = rules.count() {
            summary[format!("{key}_omitted")] = json!(omitted);
        }
    }
    summary
}

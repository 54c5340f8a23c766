//! What `postern policy` prints. Results display for people and serialise for `--json`.

mod diff;
mod explain;
mod learn;
mod probe;
mod replay;
mod run_tests;
mod warnings;

use std::fmt;

use serde::Serialize;

pub use diff::{Diff, diff};
pub use explain::{Explanation, Stage, Step, explain, explain_target};
pub use learn::{learn, learn_from};
pub use probe::{Effect, TrafficChange};
pub use replay::{Replay, Replayed, replay};
pub use run_tests::{TestReport, TestResult, run_tests};
pub use warnings::{Warning, WarningKind};

use crate::decision::{Denial, Permit};
use crate::record::Verdict;

/// A decision, reduced to what two policies are compared by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Ruling {
    pub verdict: Verdict,
    pub rule: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
}

impl Ruling {
    fn of(decision: &Result<Permit, Denial>) -> Ruling {
        let credential = decision.as_ref().ok().and_then(Permit::credential);
        Ruling {
            verdict: Verdict::of(decision),
            rule: decision
                .as_ref()
                .map_or_else(Denial::rule, Permit::rule)
                .into(),
            credential: credential.map(|credential| credential.name.clone()),
        }
    }

    /// What it does to traffic when this ruling gives way to `after`.
    fn effect(&self, after: &Ruling) -> Option<Effect> {
        match (
            self.verdict == Verdict::Deny,
            after.verdict == Verdict::Deny,
        ) {
            (true, false) => Some(Effect::Opens),
            (false, true) => Some(Effect::Closes),
            _ => (self.credential != after.credential).then_some(Effect::Credential),
        }
    }
}

impl fmt::Display for Ruling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.verdict, self.rule)?;
        match &self.credential {
            Some(credential) => write!(f, " with credential {credential}"),
            None => Ok(()),
        }
    }
}

/// `1 rule`, `2 rules`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

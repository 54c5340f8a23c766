//! Decisions in the form that the tools compare and print.

use std::cmp::Ordering;
use std::fmt;

use serde::Serialize;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Closes,
    /// A recorded connection whose requests, which were not recorded, would now be judged.
    Unknown,
    Opens,
    Credential,
    /// Between `allow` and `observe`.
    Logging,
}

impl Ruling {
    pub fn of(decision: &Result<Permit, Denial>) -> Ruling {
        let credential = match decision {
            Ok(permit) => permit
                .credential()
                .map(|credential| credential.name.clone()),
            Err(Denial::Ask { credential, .. }) => credential.clone(),
            Err(_) => None,
        };
        let rule = decision.as_ref().map_or_else(Denial::rule, Permit::rule);
        Ruling {
            verdict: Verdict::of(decision),
            rule: rule.into(),
            credential,
        }
    }

    /// What it does to traffic when this ruling gives way to `after`.
    pub(super) fn effect(&self, after: &Ruling) -> Option<Effect> {
        let openness = |ruling: &Ruling| match ruling.verdict {
            Verdict::Deny => 0,
            Verdict::Ask => 1,
            Verdict::Allow | Verdict::Observe => 2,
        };
        match openness(after).cmp(&openness(self)) {
            Ordering::Greater => Some(Effect::Opens),
            Ordering::Less => Some(Effect::Closes),
            Ordering::Equal => (self.credential != after.credential).then_some(Effect::Credential),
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

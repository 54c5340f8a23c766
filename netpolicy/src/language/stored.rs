//! A policy as text to store, and back. What [`Policy::check_storable`] passes, [`Policy::restore`]
//! reads again, because the first runs the second.

use std::sync::Arc;

use super::Policy;
use super::error::{PolicyError, Problem};
use super::limits::{MAX_BYTES, MAX_COMMAS};
use super::loader::{self, Source};
use super::rule::{Action, Terms};

/// Bounded, because each running sandbox holds a copy of its policy's credentials.
const MAX_CREDENTIALS: usize = 10_000;

impl Policy {
    /// Its [document](Policy::document) on one line.
    pub fn text(&self) -> &Arc<str> {
        self.text.get_or_init(|| self.document().to_string().into())
    }

    /// Refuses a policy whose text, which aliases, includes and escapes can make larger than its
    /// source, is past the limits or does not read back as the same policy.
    pub fn check_storable(&self) -> Result<(), PolicyError> {
        let fail = |problem: Problem| Err(problem.in_file(&self.name, ""));
        if self.credentials.len() > MAX_CREDENTIALS {
            let message = format!("a policy holds at most {MAX_CREDENTIALS} credentials");
            return fail(Problem::new(message).help("split it into several"));
        }
        let text = self.text();
        if text.len() > MAX_BYTES || text.matches(',').nth(MAX_COMMAS).is_some() {
            let message = format!(
                "written out as JSON, with its includes and aliases, the policy has more than {} \
                 MiB or {MAX_COMMAS} commas",
                MAX_BYTES >> 20
            );
            return fail(Problem::new(message).help("merge rules and paths into wildcards"));
        }
        let cause = match Policy::restore(&self.name, text.clone()) {
            Ok(restored) if restored.decides_as(self) => return Ok(()),
            Ok(_) => "it reads differently".into(),
            Err(error) => error.message().to_owned(),
        };
        let message = format!("the policy cannot be read again once it is written out: {cause}");
        fail(Problem::new(message))
    }

    /// Reads the [text](Policy::text) of a policy, however large the release that wrote it let
    /// that be.
    pub fn restore(name: &str, text: Arc<str>) -> Result<Policy, PolicyError> {
        // Someone may have mended a row by hand, in YAML.
        let Ok(root) = serde_json::from_str(&text) else {
            return Policy::parse(name, text.as_bytes());
        };
        let mut policy = loader::load_tree(&Source::document(name, b""), root)?;
        policy.text = text.into();
        Ok(policy)
    }

    /// Stands in for a policy that cannot be read. It denies everything, and says why.
    pub fn damaged(name: &str, cause: String) -> Policy {
        Policy {
            default: Some(Action::Deny),
            damage: Some(cause),
            ..Policy::parse(name, b"").expect("an empty policy is valid")
        }
    }

    /// The cause, if this is a [stand-in](Policy::damaged).
    pub fn damage(&self) -> Option<&str> {
        self.damage.as_deref()
    }

    fn decides_as(&self, other: &Policy) -> bool {
        let has_same_rules = |action| self.terms(action).eq(other.terms(action));
        (self.default, self.mode, self.limits) == (other.default, other.mode, other.limits)
            && Action::KEYWORDS
                .iter()
                .all(|(_, action)| has_same_rules(*action))
            && self.credentials().eq(other.credentials())
    }

    pub(super) fn terms(&self, action: Action) -> impl Iterator<Item = &Terms> {
        let terms = self.rules.iter().map(|rule| &rule.terms);
        terms.filter(move |terms| terms.action == action)
    }
}

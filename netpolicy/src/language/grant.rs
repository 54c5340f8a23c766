//! What a person has granted one sandbox, on top of its policy.

use std::fmt;

use chrono::{DateTime, Utc};

use super::error::{Origin, PolicyError, Problem};
use super::index::Index;
use super::read_rule::read_rule;
use super::rule::{Action, NO_CREDENTIAL, Rule, Terms};
use super::{Policy, yaml};
use crate::text::yaml_scalar;

const SOURCE: &str = "grant";
const MAX_BYTES: usize = 4096;

/// An entry as under `allow`, which does nothing but admit.
#[derive(Clone, Debug)]
pub struct GrantEntry(pub(crate) Rule);

impl GrantEntry {
    pub fn parse(text: &str) -> Result<GrantEntry, PolicyError> {
        // A shell has taken off the quotes that YAML needs around a wildcard.
        let text = match text.trim() {
            mapping if mapping.starts_with(['{', '"', '\'']) => mapping.to_owned(),
            host => yaml_scalar(host),
        };
        GrantEntry::read(&text).map_err(|problem| problem.in_file(SOURCE, &text))
    }

    /// It then admits nothing to which the policy, now or later, would add a credential.
    pub fn without_credentials(mut self) -> GrantEntry {
        self.0.terms.withholds_credential = true;
        self
    }

    fn read(text: &str) -> Result<GrantEntry, Problem> {
        if text.len() > MAX_BYTES {
            let problem = Problem::new(format!("a grant takes at most {MAX_BYTES} bytes"));
            return Err(problem.help("split it into several, or change the policy"));
        }
        let node = yaml::parse(text)?.ok_or_else(|| Problem::new("the grant names no host"))?;
        let origin = Origin {
            file: SOURCE.into(),
            position: node.position,
        };
        let mut terms = read_rule(&node, Action::Allow)?;
        terms.withholds_credential = terms
            .credential
            .take_if(|it| &**it == NO_CREDENTIAL)
            .is_some();
        let rule = Rule::new(terms, origin);
        if rule.terms.internal {
            return Err(node
                .problem("a grant cannot open internal addresses")
                .help("only a policy can"));
        }
        let Terms {
            name,
            credential,
            until,
            max_upload,
            ..
        } = &rule.terms;
        if name.is_some() || credential.is_some() || until.is_some() || max_upload.is_some() {
            let problem =
                node.problem("a grant takes no `name`, `credential`, `until` or `max_upload`");
            return Err(problem
                .help("credentials and limits come from the policy, and `--for` ends a grant"));
        }
        Ok(GrantEntry(rule))
    }
}

impl fmt::Display for GrantEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.terms.to_yaml())
    }
}

impl Policy {
    /// Each entry with its grant's id and end.
    pub(crate) fn of_grants<'a>(
        grants: impl IntoIterator<Item = (&'a str, GrantEntry, Option<DateTime<Utc>>)>,
    ) -> Policy {
        let rule = |(id, GrantEntry(mut rule), until): (&str, _, _)| {
            rule.label = format!("grant: {id}").into();
            rule.terms.until = until;
            rule
        };
        let mut policy = Policy::parse(SOURCE, b"").expect("an empty policy is valid");
        policy.rules = grants.into_iter().map(rule).collect();
        policy.index = Index::new(&policy.rules);
        policy
    }
}

//! A checked policy, and what can be asked of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, OnceLock};

use super::credential::Credential;
use super::error::{Origin, PolicyError, Problem};
use super::file::{StatedLimits, Test};
use super::index::{Bucket, Index};
use super::rule::{Action, Mode, Rule};
use crate::target::Target;

/// A checked policy with its includes inlined and its rules indexed.
pub struct Policy {
    pub(crate) name: Arc<str>,
    pub(crate) default: Option<Action>,
    pub(crate) mode: Mode,
    pub(crate) rules: Vec<Rule>,
    pub(crate) index: Index,
    pub(crate) credentials: BTreeMap<String, (Arc<Credential>, Origin)>,
    /// Whether one of those is a database's.
    pub(crate) has_logins: bool,
    pub(crate) limits: StatedLimits,
    /// The top file's tests only: what a preset denies, its includer may well allow.
    pub(crate) tests: Vec<Test>,
    /// Includes whose `default` or `mode` has no effect.
    pub(crate) overruled_includes: Vec<Origin>,
    /// Its document, once that has been written or read.
    pub(super) text: OnceLock<Arc<str>>,
    /// Why the policy that this one stands in for cannot be read.
    pub(crate) damage: Option<String>,
}

impl Policy {
    /// The hosts that each secret must be set for.
    pub fn hosts_by_secret(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut hosts = BTreeMap::<_, BTreeSet<_>>::new();
        let mut add = |secret: &str, host: &dyn fmt::Display| {
            let known = hosts.entry(secret.to_owned()).or_default();
            known.insert(host.to_string());
        };
        for rule in &self.rules {
            let Some(credential) = self.credential_of(rule) else {
                continue;
            };
            let token_host = credential.kind.token_url().map(|url| &url.host);
            if let Some(name) = credential.secret() {
                add(name, rule.hosts());
                token_host.inspect(|host| add(name, host));
            }
            match (credential.kind.second_secret(), token_host) {
                (Some(name), Some(host)) => add(name, host),
                (Some(name), None) => add(name, rule.hosts()),
                (None, _) => {}
            }
        }
        hosts
    }

    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.credentials
            .values()
            .map(|(credential, _)| &**credential)
    }

    pub(crate) fn credential_of(&self, rule: &Rule) -> Option<&Arc<Credential>> {
        let (credential, _) = self.credentials.get(rule.terms.credential.as_ref()?)?;
        Some(credential)
    }

    /// Whether the gateway logs in to a database under this rule.
    pub(crate) fn logs_in(&self, rule: &Rule) -> bool {
        (self.credential_of(rule)).is_some_and(|credential| credential.login().is_some())
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    /// `allow`, `ask` or `deny`, if it states one.
    pub fn stated_default(&self) -> Option<String> {
        self.default.map(|action| action.to_string())
    }

    /// Whether some of its traffic may wait for a person.
    pub fn asks(&self) -> bool {
        self.default == Some(Action::Ask) || self.rules.iter().any(Rule::asks)
    }

    /// Whether any rule or token URL opens internal addresses.
    pub fn has_internal_rules(&self) -> bool {
        self.rules.iter().any(Rule::is_internal) || self.credentials().any(Credential::is_internal)
    }

    pub fn check_as_ceiling(&self) -> Result<(), PolicyError> {
        let problem = if self.default.is_none() {
            Problem::new("a ceiling must state its `default`")
                .help("add `default: allow` to forbid only what it denies, or `default: deny` to forbid all it does not allow")
        } else if self.mode == Mode::Observe {
            Problem::new("a ceiling is always enforced").help("remove `mode: observe`")
        } else if self.asks() {
            Problem::new("a ceiling cannot ask, since no approval passes it")
                .help("deny here, and ask in the sandboxes' policies")
        } else {
            return Ok(());
        };
        Err(problem.in_file(&self.name, ""))
    }

    /// Every rule, live or not, for the target's name or address.
    pub(crate) fn rules_for_host<'a>(
        &'a self,
        target: &'a Target,
    ) -> impl Iterator<Item = &'a Rule> {
        self.rules_in(self.index.for_target(target))
    }

    pub(crate) fn rules_in<'a>(
        &'a self,
        buckets: impl Iterator<Item = &'a Bucket>,
    ) -> impl Iterator<Item = &'a Rule> {
        buckets.flat_map(Bucket::all).map(|&id| &self.rules[id])
    }

    pub(crate) fn allows_by_default(&self) -> bool {
        self.default_action() == Action::Allow
    }

    /// Whether what no rule speaks of passes, be it only observed.
    pub(crate) fn passes_by_default(&self) -> bool {
        self.allows_by_default() || self.mode == Mode::Observe
    }

    pub(crate) fn default_action(&self) -> Action {
        self.default.unwrap_or(Action::Deny)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Policy({:?}, {} rules)", self.name, self.rules.len())
    }
}

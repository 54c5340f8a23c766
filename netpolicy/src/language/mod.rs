//! The policy language: from a file as someone saved it to a checked [`Policy`].

mod credential;
mod document;
mod encoding;
mod endpoint;
mod error;
mod fields;
mod file;
mod git_access;
mod glob;
mod json;
mod loader;
mod name_glob;
mod overlap;
mod parameters;
mod path;
mod ports;
mod presets;
mod quantity;
mod read_credential;
mod read_rule;
mod rule;
mod stored;
mod write;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use credential::{
    Aws, Credential, CredentialKind, Grant, OAuth2, PLACEHOLDER, SECRET_SLOT, TokenUrl,
};
pub use endpoint::NamePattern;
pub(crate) use endpoint::{Endpoint, HostPattern};
use error::Problem;
pub use error::{Origin, PolicyError, Position};
pub(crate) use file::{StatedLimits, Test};
pub(crate) use git_access::GitAccess;
pub(crate) use glob::prefixes;
use loader::{Kind, Source};
pub(crate) use name_glob::NameGlob;
pub(crate) use path::{PathPattern, Readings};
pub(crate) use ports::Ports;
pub(crate) use quantity::{format_instant, format_size};
pub(crate) use read_credential::RESERVED_HEADERS;
pub(crate) use rule::{Action, Rule, Terms};

use crate::decision::Index;
use crate::target::Target;

const FORMAT_VERSION: u32 = 1;
/// Of a policy together with its includes.
const MAX_BYTES: usize = 32 << 20;
const MAX_RULES: usize = 250_000;
/// Hosts with a `*` within a label, which are tried one by one.
const MAX_GLOBS: usize = 1000;
const MAX_FILES: usize = 256;
const MAX_INCLUDE_DEPTH: usize = 8;
/// Of one YAML file.
const MAX_VALUES: usize = 4_000_000;
const MAX_COMMAS: usize = MAX_VALUES / 2;
/// A repository under `git` stands for up to six.
const MAX_PATHS: usize = 4_000_000;
const MAX_NESTING: usize = 16;
const MAX_ALIASED_BYTES: usize = 4 << 20;
/// Of the paths, or the ports, of one rule.
pub(crate) const MAX_LIST: usize = 256;

/// A closed list, because a misspelt method in a deny rule would deny nothing.
pub(crate) const METHODS: [&str; 21] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "CONNECT",
    "QUERY",
    "PURGE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "MKCALENDAR",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
];

/// A checked policy with its includes inlined and its rules indexed.
pub struct Policy {
    pub(crate) name: Arc<str>,
    pub(crate) default: Option<Action>,
    pub(crate) mode: Mode,
    pub(crate) rules: Vec<Rule>,
    pub(crate) index: Index,
    pub(crate) credentials: BTreeMap<String, (Arc<Credential>, Origin)>,
    pub(crate) limits: StatedLimits,
    /// Those of the top file only: what a preset denies, its includer may well allow.
    pub(crate) tests: Vec<Test>,
    /// Includes whose `default` or `mode` has no effect.
    pub(crate) overruled_includes: Vec<Origin>,
    /// Its document, once that has been written or read.
    text: OnceLock<Arc<str>>,
    /// Why the policy that this one stands in for cannot be read.
    pub(crate) damage: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Enforce,
    Observe,
}

impl Policy {
    /// The most bytes that [`Policy::parse`] accepts.
    pub const MAX_BYTES: usize = MAX_BYTES;

    /// Reads a file, and the presets and files that it includes.
    pub fn load(path: &Path) -> Result<Policy, PolicyError> {
        let source = Source::file(path).map_err(|error| {
            Problem::new(format!("cannot read the policy: {error}"))
                .in_file(&path.to_string_lossy(), "")
        })?;
        loader::load(&source)
    }

    /// Reads YAML or JSON, which may include presets but no files. `name` is for messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Policy, PolicyError> {
        loader::load(&Source::document(name, bytes))
    }

    pub fn preset(name: &str) -> Option<Policy> {
        Policy::built_in(Kind::Preset, name)
    }

    pub fn preset_names() -> &'static [&'static str] {
        presets::PRESETS.names
    }

    /// With the defaults of its parameters.
    pub fn provider(name: &str) -> Option<Policy> {
        Policy::built_in(Kind::Provider, name)
    }

    pub fn provider_names() -> &'static [&'static str] {
        presets::PROVIDERS.names
    }

    fn built_in(kind: Kind, name: &str) -> Option<Policy> {
        let policy = loader::load(&Source::built_in(kind, name)?);
        Some(policy.expect("what is built in is tested"))
    }

    /// The hosts that each secret must be set for.
    pub fn hosts_by_secret(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut hosts = BTreeMap::<_, BTreeSet<_>>::new();
        for rule in &self.rules {
            let name = rule.terms.credential.as_ref();
            let Some((credential, _)) = name.and_then(|name| self.credentials.get(name)) else {
                continue;
            };
            let own = hosts.entry(credential.secret.clone()).or_default();
            own.insert(rule.hosts().to_string());
            match &credential.kind {
                CredentialKind::OAuth2(oauth) => {
                    let issuer = oauth.token_url.host.to_string();
                    own.insert(issuer.clone());
                    if let Grant::RefreshToken {
                        client_secret: Some(name),
                    } = &oauth.grant
                    {
                        hosts.entry(name.clone()).or_default().insert(issuer);
                    }
                }
                CredentialKind::Aws(Aws {
                    session_token: Some(name),
                    ..
                }) => {
                    hosts
                        .entry(name.clone())
                        .or_default()
                        .insert(rule.hosts().to_string());
                }
                _ => {}
            }
        }
        hosts
    }

    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.credentials
            .values()
            .map(|(credential, _)| &**credential)
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    /// `allow` or `deny`, if it states one.
    pub fn stated_default(&self) -> Option<String> {
        self.default.map(|action| action.to_string())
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
        let by_name = target
            .name()
            .into_iter()
            .flat_map(|name| self.index.for_name(name));
        let by_address = target
            .destination()
            .into_iter()
            .flat_map(|at| self.index.for_range(at.ip.into()));
        by_name
            .chain(by_address)
            .flat_map(|bucket| bucket.all())
            .map(|&id| &self.rules[id])
    }

    pub(crate) fn allows_by_default(&self) -> bool {
        self.default == Some(Action::Allow)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Policy({:?}, {} rules)", self.name, self.rules.len())
    }
}

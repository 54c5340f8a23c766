//! Which policy a sandbox is under: its own document, a stored policy or a preset, always
//! together with the gateway's ceiling.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use postern_netpolicy::{Policy, Rules};
use postern_store::{Keys, PolicyRow, Store};
use serde::{Deserialize, Serialize};

use crate::names::{DEFAULT_OWNER, check_name, owner_and_name, qualify};
use crate::{Context, Error, Result, blocking, lock};

/// A sandbox's policy as it is stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PolicyChoice {
    /// A stored policy or a preset. The sandbox follows later changes to it.
    Named(String),
    /// The text of a self-contained policy, parsed only while the sandbox runs. Its secrets are
    /// those of the sandbox's owner.
    Document(Arc<str>),
    /// Likewise, but with the secrets of this other owner, who wrote it.
    Authored(String, Arc<str>),
}

/// The default policy or the ceiling.
#[derive(Clone)]
pub enum GatewayPolicy {
    Named(String),
    Loaded(Arc<Policy>),
}

pub struct PolicyListing {
    pub name: String,
    /// `None` for a preset.
    pub updated_at: Option<DateTime<Utc>>,
}

pub struct Policies {
    store: Arc<Store>,
    current: Mutex<Current>,
    /// Keeps the database and `current` in the same order of changes.
    writing: tokio::sync::Mutex<()>,
}

type Stored = BTreeMap<String, (Arc<Policy>, DateTime<Utc>)>;

struct Current {
    stored: Stored,
    default: GatewayPolicy,
    ceiling: Option<GatewayPolicy>,
}

impl PolicyChoice {
    pub fn document(policy: &Policy) -> PolicyChoice {
        PolicyChoice::Document(policy.document().to_string().into())
    }

    pub(crate) fn encode(&self) -> String {
        serde_json::to_string(self).expect("an enum of strings is JSON")
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            PolicyChoice::Named(name) => Some(name),
            PolicyChoice::Document(_) | PolicyChoice::Authored(..) => None,
        }
    }

    /// Whose secrets it names, in a sandbox of `owner`.
    pub fn author<'a>(&'a self, owner: &'a str) -> &'a str {
        match self {
            PolicyChoice::Named(name) => owner_and_name(name).0,
            PolicyChoice::Document(_) => owner,
            PolicyChoice::Authored(author, _) => author,
        }
    }
}

impl Policies {
    pub(crate) async fn load(
        store: Arc<Store>,
        default: GatewayPolicy,
        ceiling: Option<GatewayPolicy>,
    ) -> Result<Policies> {
        let current = Current {
            stored: parse_all(store.policies().await?)?,
            default,
            ceiling,
        };
        current.check(&current.default, current.ceiling.as_ref())?;
        Ok(Policies {
            store,
            current: Mutex::new(current),
            writing: tokio::sync::Mutex::new(()),
        })
    }

    pub fn list(&self) -> Vec<PolicyListing> {
        let presets = Policy::preset_names().iter().map(|name| PolicyListing {
            name: (*name).to_owned(),
            updated_at: None,
        });
        let current = lock(&self.current);
        let stored = current.stored.iter().map(|(name, (_, at))| PolicyListing {
            name: name.clone(),
            updated_at: Some(*at),
        });
        stored.chain(presets).collect()
    }

    pub fn named(&self, name: &str) -> Result<Arc<Policy>> {
        lock(&self.current).named(name)
    }

    pub async fn resolve(&self, choice: &PolicyChoice) -> Result<Arc<Policy>> {
        match choice.clone() {
            PolicyChoice::Named(name) => self.named(&name),
            PolicyChoice::Document(text) | PolicyChoice::Authored(_, text) => {
                let parsed = blocking(move || Policy::parse("policy", text.as_bytes())).await?;
                Ok(Arc::new(parsed?))
            }
        }
    }

    pub fn ceiling(&self) -> Result<Option<Arc<Policy>>> {
        let current = lock(&self.current);
        let ceiling = current.ceiling.as_ref();
        ceiling.map(|ceiling| current.resolve(ceiling)).transpose()
    }

    /// The same on gateways that have the same default policy and ceiling.
    pub fn fingerprint(&self) -> u32 {
        let current = lock(&self.current);
        let describe = |policy: &GatewayPolicy| match policy {
            GatewayPolicy::Named(name) => name.clone(),
            GatewayPolicy::Loaded(policy) => policy.document().to_string(),
        };
        let ceiling = current.ceiling.as_ref().map(describe).unwrap_or_default();
        crc32fast::hash(format!("{}\n{ceiling}", describe(&current.default)).as_bytes())
    }

    /// The policy with its author's secrets, for something of `owner`. The ceiling is not in it.
    pub async fn rules(&self, choice: &PolicyChoice, owner: &str) -> Result<Rules> {
        let rules = Rules::new(self.resolve(choice).await?, None);
        Ok(rules.with_secrets(|secret| qualify(choice.author(owner), secret)))
    }

    pub(crate) fn under_ceiling(&self, rules: Rules) -> Result<Arc<Rules>> {
        Ok(Arc::new(rules.under(self.ceiling()?)))
    }

    pub fn default_choice(&self) -> PolicyChoice {
        match lock(&self.current).default.clone() {
            GatewayPolicy::Named(name) => PolicyChoice::Named(name),
            GatewayPolicy::Loaded(policy) => {
                PolicyChoice::Authored(DEFAULT_OWNER.into(), policy.document().to_string().into())
            }
        }
    }

    pub fn is_ceiling(&self, name: &str) -> bool {
        let current = lock(&self.current);
        current.ceiling.as_ref().is_some_and(|c| c.is_named(name))
    }

    pub(crate) fn configure(
        &self,
        default: GatewayPolicy,
        ceiling: Option<GatewayPolicy>,
    ) -> Result<()> {
        let mut current = lock(&self.current);
        current.check(&default, ceiling.as_ref())?;
        current.default = default;
        current.ceiling = ceiling;
        Ok(())
    }

    pub(crate) async fn set(&self, name: &str, policy: Policy) -> Result<()> {
        let (_, bare) = owner_and_name(name);
        check_name("policy", bare)?;
        check_not_preset(bare)?;
        if self.is_ceiling(name) {
            policy.check_as_ceiling()?;
        }
        let row = PolicyRow {
            name: name.to_owned(),
            document: policy.document().to_string(),
            updated_at: Utc::now(),
        };
        let _writing = self.writing.lock().await;
        self.store.put_policy(&row).await?;
        let entry = (Arc::new(policy), row.updated_at);
        lock(&self.current).stored.insert(row.name, entry);
        Ok(())
    }

    /// Reads these rows anew, and returns the names of the policies that read otherwise now.
    pub(crate) async fn refresh(&self, names: &Keys) -> Result<Vec<String>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let _writing = self.writing.lock().await;
        let rows = self.store.policies_named(names).await?;
        let mut fresh = blocking(move || parse_all(rows)).await??;
        let stored = &mut lock(&self.current).stored;
        let differs = |name: &&String| {
            stored
                .get(*name)
                .is_none_or(|(known, _)| known.document() != fresh[*name].0.document())
        };
        let changed = fresh.keys().filter(differs).cloned().collect();
        stored.retain(|name, _| !names.contains(name));
        stored.append(&mut fresh);
        Ok(changed)
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<()> {
        check_not_preset(name)?;
        let _writing = self.writing.lock().await;
        self.named(name)?;
        if self.is_ceiling(name) || lock(&self.current).default.is_named(name) {
            return Err(Error::Conflict(format!(
                "policy {name:?} is the gateway's ceiling or default; restart the gateway with \
                 another one first"
            )));
        }
        self.store.delete_policy(name).await?;
        lock(&self.current).stored.remove(name);
        Ok(())
    }
}

impl Current {
    fn named(&self, name: &str) -> Result<Arc<Policy>> {
        let stored = self.stored.get(name).map(|(policy, _)| policy.clone());
        let found = stored.or_else(|| Policy::preset(name).map(Arc::new));
        found.ok_or_else(|| no_policy(name))
    }

    fn resolve(&self, policy: &GatewayPolicy) -> Result<Arc<Policy>> {
        match policy {
            GatewayPolicy::Named(name) => self.named(name),
            GatewayPolicy::Loaded(policy) => Ok(policy.clone()),
        }
    }

    fn check(&self, default: &GatewayPolicy, ceiling: Option<&GatewayPolicy>) -> Result<()> {
        self.resolve(default)?;
        if let Some(ceiling) = ceiling {
            self.resolve(ceiling)?.check_as_ceiling()?;
        }
        Ok(())
    }
}

impl GatewayPolicy {
    fn is_named(&self, wanted: &str) -> bool {
        matches!(self, GatewayPolicy::Named(name) if name == wanted)
    }
}

fn parse_all(rows: Vec<PolicyRow>) -> Result<Stored> {
    let parse = |row: PolicyRow| {
        let policy = Policy::parse(&row.name, row.document.as_bytes());
        let policy = policy.context("a stored policy is damaged")?;
        Ok((row.name, (Arc::new(policy), row.updated_at)))
    };
    rows.into_iter().map(parse).collect()
}

pub fn no_policy(name: &str) -> Error {
    Error::NotFound(format!(
        "{name:?} is not a file, a stored policy or a preset ({}); `postern policy set` stores one",
        Policy::preset_names().join(", ")
    ))
}

fn check_not_preset(name: &str) -> Result<()> {
    if Policy::preset_names().contains(&name) {
        return Err(Error::Conflict(format!(
            "{name:?} is a built-in preset, which cannot be changed; choose another name"
        )));
    }
    Ok(())
}

//! Which policy a sandbox is under: its own document, a stored policy or a preset, always
//! together with the gateway's ceiling.
//!
//! A policy that cannot be read stays where it is. Nothing new can choose it, and what is under it
//! already runs on with all traffic denied.

mod parsing;
mod quota;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use postern_common::names::{DEFAULT_OWNER, Qualified, check_name};
use postern_common::{Error, Result};
use postern_netpolicy::{Policy, Rules, Workload};
use postern_store::{Keys, NewPolicy, Revision, Store, StoreError};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

pub use quota::DocumentReservation;

/// The kind of row, in reports of damage.
const KIND: &str = "policy";
/// No owner has this name, so reading the database never waits behind an owner's requests.
const DATABASE_QUEUE: &str = "/database";

/// A sandbox's policy as it is stored.
#[derive(Clone, Hash, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PolicyChoice {
    /// A stored policy or a preset. The sandbox follows later changes to it.
    Named(Qualified),
    /// The text of a self-contained policy, parsed only while the sandbox runs. Its secrets are
    /// those of the sandbox's owner.
    Document(Arc<str>),
    /// Likewise, but with the secrets of this other owner, who wrote it.
    Authored(String, Arc<str>),
}

/// The default policy or the ceiling.
#[derive(Clone)]
pub enum GatewayPolicy {
    Named(Qualified),
    Loaded(Arc<Policy>),
}

pub struct PolicyListing {
    pub name: Qualified,
    /// `None` for a preset.
    pub revision: Option<Revision>,
}

pub struct PolicyWrite {
    pub policy: Policy,
    /// A key's id.
    pub author: String,
    /// The revision that it must replace; 0 for none.
    pub based_on: Option<i64>,
}

pub struct Policies {
    pub(crate) store: Arc<Store>,
    current: Mutex<Current>,
    /// Keeps the database and `current` in the same order of changes.
    writing: tokio::sync::Mutex<()>,
    documents: parsing::Documents,
    reserved: quota::Reserved,
}

#[derive(Clone)]
struct Stored {
    /// A stand-in, if the row is damaged.
    policy: Arc<Policy>,
    revision: Revision,
    size: usize,
}

struct Current {
    stored: BTreeMap<Qualified, Stored>,
    default: GatewayPolicy,
    ceiling: Option<GatewayPolicy>,
}

impl PolicyChoice {
    /// The preset that denies everything.
    pub fn none() -> PolicyChoice {
        PolicyChoice::Named(Qualified::new(DEFAULT_OWNER, "none"))
    }

    pub fn is_preset(&self, preset: &str) -> bool {
        self.name().is_some_and(|name| **name == *preset)
    }

    pub fn document(policy: &Policy) -> PolicyChoice {
        PolicyChoice::Document(policy.text().clone())
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("an enum of strings is JSON")
    }

    pub fn name(&self) -> Option<&Qualified> {
        match self {
            PolicyChoice::Named(name) => Some(name),
            PolicyChoice::Document(_) | PolicyChoice::Authored(..) => None,
        }
    }

    pub fn text(&self) -> Option<&Arc<str>> {
        match self {
            PolicyChoice::Named(_) => None,
            PolicyChoice::Document(text) | PolicyChoice::Authored(_, text) => Some(text),
        }
    }

    /// Whose secrets it names, in a sandbox of `owner`.
    pub fn author<'a>(&'a self, owner: &'a str) -> &'a str {
        match self {
            PolicyChoice::Named(name) => name.owner(),
            PolicyChoice::Document(_) => owner,
            PolicyChoice::Authored(author, _) => author,
        }
    }
}

impl Policies {
    pub async fn load(
        store: Arc<Store>,
        default: GatewayPolicy,
        ceiling: Option<GatewayPolicy>,
    ) -> Result<Policies> {
        let policies = Policies {
            store,
            current: Mutex::new(Current {
                stored: BTreeMap::new(),
                default: default.clone(),
                ceiling: ceiling.clone(),
            }),
            writing: tokio::sync::Mutex::new(()),
            documents: parsing::Documents::default(),
            reserved: quota::Reserved::default(),
        };
        policies.refresh(&Keys::All).await?;
        policies.configure(default, ceiling)?;
        Ok(policies)
    }

    /// Reads a policy that `owner` sent. What this accepts can be stored and read again.
    pub async fn accept(owner: &str, source: bytes::Bytes) -> Result<Policy> {
        parsing::queued(owner, source.len(), move || -> Result<Policy> {
            let policy = Policy::parse("policy", &source)?;
            policy.check_storable()?;
            Ok(policy)
        })
        .await?
    }

    pub fn list(&self) -> Vec<PolicyListing> {
        let presets = Policy::preset_names().iter().map(|name| PolicyListing {
            name: Qualified::new(DEFAULT_OWNER, name),
            revision: None,
        });
        let current = self.current.lock();
        let stored = current.stored.iter().map(|(name, stored)| PolicyListing {
            name: name.clone(),
            revision: Some(stored.revision.clone()),
        });
        stored.chain(presets).collect()
    }

    /// Whether it is a preset or stored, even if damaged.
    pub fn exists(&self, name: &Qualified) -> bool {
        Policy::preset_names().contains(&&**name) || self.current.lock().stored.contains_key(name)
    }

    pub fn named(&self, name: &Qualified) -> Result<Arc<Policy>> {
        let policy = self.current.lock().named(name)?;
        intact(policy, Some(name))
    }

    /// With the number of its revision, which a preset lacks.
    pub fn named_with_revision(&self, name: &Qualified) -> Result<(Arc<Policy>, Option<i64>)> {
        let current = self.current.lock();
        let revision = current.stored.get(name).map(|it| it.revision.number);
        Ok((intact(current.named(name)?, Some(name))?, revision))
    }

    pub async fn resolve(&self, choice: &PolicyChoice) -> Result<Arc<Policy>> {
        self.resolve_for(choice.author(DEFAULT_OWNER), choice).await
    }

    /// A document is parsed in the queue of `owner`.
    pub async fn resolve_for(&self, owner: &str, choice: &PolicyChoice) -> Result<Arc<Policy>> {
        intact(self.to_enforce(owner, choice).await?, choice.name())
    }

    /// The policy or, if that is damaged, a stand-in that denies everything.
    pub(crate) async fn to_enforce(
        &self,
        owner: &str,
        choice: &PolicyChoice,
    ) -> Result<Arc<Policy>> {
        match choice {
            PolicyChoice::Named(name) => self.current.lock().named(name),
            PolicyChoice::Document(text) | PolicyChoice::Authored(_, text) => {
                self.documents.restore(owner, text.clone()).await
            }
        }
    }

    pub fn ceiling(&self) -> Result<Option<Arc<Policy>>> {
        let current = self.current.lock();
        let ceiling = current.ceiling.as_ref();
        ceiling.map(|ceiling| current.resolve(ceiling)).transpose()
    }

    pub fn configured_ceiling(&self) -> Option<GatewayPolicy> {
        self.current.lock().ceiling.clone()
    }

    /// The same on gateways that have the same default policy and ceiling.
    pub fn fingerprint(&self) -> u32 {
        let current = self.current.lock();
        let describe = |policy: &GatewayPolicy| match policy {
            GatewayPolicy::Named(name) => name.to_string(),
            GatewayPolicy::Loaded(policy) => policy.text().to_string(),
        };
        let ceiling = current.ceiling.as_ref().map(describe).unwrap_or_default();
        crc32fast::hash(format!("{}\n{ceiling}", describe(&current.default)).as_bytes())
    }

    /// The policy with its author's secrets, for something of `owner`. The ceiling is not in it.
    pub async fn rules(&self, choice: &PolicyChoice, owner: &str) -> Result<Rules> {
        let policy = self.to_enforce(owner, choice).await?;
        let has_identity = policy.credentials().any(|it| it.secret().is_none());
        let hash = || hex::encode(digest(&SHA256, policy.text().as_bytes()));
        let workload = Workload {
            owner: owner.into(),
            policy: choice
                .name()
                .map(|name| format!("{}/{}", name.owner(), name.bare())),
            policy_digest: has_identity.then(|| format!("sha256:{}", hash())),
        };
        let rules = Rules::new(policy, None).identified_as(workload);

        Ok(rules.with_secrets(|secret| Qualified::new(choice.author(owner), secret).to_string()))
    }

    /// They allow nothing.
    pub fn closed_rules(&self) -> Result<Rules> {
        let none = self.named(&Qualified::new(DEFAULT_OWNER, "none"))?;
        Ok(Rules::new(none, None))
    }

    pub fn under_ceiling(&self, rules: Rules) -> Result<Arc<Rules>> {
        Ok(Arc::new(rules.under(self.ceiling()?)))
    }

    pub fn default_choice(&self) -> PolicyChoice {
        match self.current.lock().default.clone() {
            GatewayPolicy::Named(name) => PolicyChoice::Named(name),
            GatewayPolicy::Loaded(policy) => {
                PolicyChoice::Authored(DEFAULT_OWNER.into(), policy.text().clone())
            }
        }
    }

    pub fn is_ceiling(&self, name: &Qualified) -> bool {
        let current = self.current.lock();
        current.ceiling.as_ref().is_some_and(|c| c.is_named(name))
    }

    pub fn configure(&self, default: GatewayPolicy, ceiling: Option<GatewayPolicy>) -> Result<()> {
        // Each sandbox under it stores its text.
        if let GatewayPolicy::Loaded(policy) = &default {
            policy.check_storable()?;
        }
        let mut current = self.current.lock();
        current.resolve(&default)?;
        if let Some(ceiling) = &ceiling {
            current.resolve(ceiling)?.check_as_ceiling()?;
        }
        current.default = default;
        current.ceiling = ceiling;
        Ok(())
    }

    /// Returns its revision, which is a new one only if its text is.
    pub async fn set(&self, name: &Qualified, write: PolicyWrite) -> Result<i64> {
        check_name("policy", name.bare())?;
        check_not_preset(name.bare())?;
        if self.is_ceiling(name) {
            write.policy.check_as_ceiling()?;
        }
        let mut stored = Stored::new(write.policy, Revision::default());
        let _writing = self.writing.lock().await;
        self.current.lock().admit(name, stored.size)?;
        let document = stored.policy.text();
        let row = self.store.policy(name).await.ok().flatten();
        let is_base = |revision: &Revision| write.based_on.is_none_or(|it| it == revision.number);
        stored.revision =
            match row.filter(|row| *row.document == **document && is_base(&row.revision)) {
                Some(row) => row.revision,
                None => {
                    let new = NewPolicy {
                        name,
                        document,
                        author: Some(&write.author),
                        based_on: write.based_on,
                    };
                    self.store.put_policy(&new).await?
                }
            };
        let number = stored.revision.number;
        self.store.clear_damage(KIND, name);
        self.current.lock().stored.insert(name.clone(), stored);
        Ok(number)
    }

    /// Reads these rows anew, and returns the names of the policies that read otherwise now.
    pub async fn refresh(&self, names: &Keys) -> Result<Vec<Qualified>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let _writing = self.writing.lock().await;
        let mut fresh = BTreeMap::new();
        let mut changed = Vec::new();
        for name in self.store.policy_names(names).await? {
            let name = Qualified::from_raw(name);
            let known = self.current.lock().stored.get(&name).cloned();
            let Some(stored) = self.read(&name, known.as_ref()).await? else {
                continue;
            };
            if known.is_none_or(|known| !Arc::ptr_eq(&known.policy, &stored.policy)) {
                changed.push(name.clone());
            }
            fresh.insert(name, stored);
        }
        // Only now that nothing can fail, or the next try would not report these as changed.
        let stored = &mut self.current.lock().stored;
        for (name, _) in stored.extract_if(.., |name, _| names.contains(name)) {
            self.store.clear_damage(KIND, &name);
        }
        for (name, Stored { policy, .. }) in &fresh {
            if let Some(cause) = policy.damage() {
                self.store.report_damage(KIND, name, cause);
            }
        }
        stored.append(&mut fresh);
        Ok(changed)
    }

    async fn read(&self, name: &Qualified, known: Option<&Stored>) -> Result<Option<Stored>> {
        let row = match self.store.policy(name).await {
            Ok(Some(row)) => row,
            Ok(None) => return Ok(None),
            Err(StoreError::Damaged(_)) => {
                let policy = Policy::damaged(name, "its row cannot be decoded".into());
                return Ok(Some(Stored::new(policy, Revision::default())));
            }
            Err(error) => return Err(error.into()),
        };
        if let Some(known) = known
            && known.policy.damage().is_none()
            && **known.policy.text() == *row.document
        {
            return Ok(Some(Stored {
                revision: row.revision,
                ..known.clone()
            }));
        }
        parsing::queued(DATABASE_QUEUE, row.document.len(), move || {
            let policy = parsing::restore(&row.name, row.document.into());
            Some(Stored::new(policy, row.revision))
        })
        .await
    }

    pub async fn remove(&self, name: &Qualified) -> Result<()> {
        check_not_preset(name)?;
        let _writing = self.writing.lock().await;
        if !self.exists(name) {
            return Err(no_policy(name));
        }
        if self.is_ceiling(name) || self.current.lock().default.is_named(name) {
            return Err(Error::Conflict(format!(
                "policy {name:?} is the gateway's ceiling or default; restart the gateway with \
                 another one first"
            )));
        }
        self.store.delete_policy(name).await?;
        self.store.clear_damage(KIND, name);
        self.current.lock().stored.remove(name);
        Ok(())
    }
}

impl Stored {
    fn new(policy: Policy, revision: Revision) -> Stored {
        Stored {
            size: quota::size_of(policy.text()),
            policy: Arc::new(policy),
            revision,
        }
    }
}

impl Current {
    fn named(&self, name: &Qualified) -> Result<Arc<Policy>> {
        let stored = self.stored.get(name).map(|stored| stored.policy.clone());
        let found = stored.or_else(|| Policy::preset(name).map(Arc::new));
        found.ok_or_else(|| no_policy(name))
    }

    fn resolve(&self, policy: &GatewayPolicy) -> Result<Arc<Policy>> {
        match policy {
            GatewayPolicy::Named(name) => self.named(name),
            GatewayPolicy::Loaded(policy) => Ok(policy.clone()),
        }
    }
}

impl GatewayPolicy {
    fn is_named(&self, wanted: &Qualified) -> bool {
        matches!(self, GatewayPolicy::Named(name) if name == wanted)
    }
}

fn intact(policy: Arc<Policy>, name: Option<&Qualified>) -> Result<Arc<Policy>> {
    let Some(cause) = policy.damage() else {
        return Ok(policy);
    };
    Err(Error::Conflict(match name {
        Some(name) => format!(
            "the stored policy {name:?} is damaged ({cause}), and denies everything; replace it \
             with `postern policy set`, or delete it"
        ),
        None => format!(
            "the sandbox's policy is damaged ({cause}), and denies everything; replace it with \
             `postern policy apply`"
        ),
    }))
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

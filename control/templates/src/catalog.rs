//! Template names into versions.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_common::KeyedMutex;
use postern_netpolicy::Policy;
use postern_sandboxes::{
    Context, Defaults, Error, Host, Keep, Machine, PolicyChoice, Restrictions, Result, Sandbox,
    check_name, owner_and_name,
};
use postern_store::{StoredTemplate, TemplateRow};
use serde::{Deserialize, Serialize};

use crate::builtin::{self, Builtins};
use crate::cache::Cache;
use crate::launching::Readiness;
use crate::tags::{DEFAULT_TAG, build_id, count_builds, split_tag, with_tag};
use crate::variants::BootSize;

pub(crate) const DEFAULT_MACHINE: Machine = Machine {
    cpus: 2,
    memory_mib: 1024,
};
pub(crate) const DEFAULT_DISK_MIB: u32 = 10 << 10;

/// Of one owner's templates together.
const MAX_DEFINITION_BYTES: usize = 64 << 20;
/// What `doctor` calls its rows.
const KIND: &str = "template";

pub struct Templates {
    pub(crate) host: Arc<Host>,
    pub(crate) builtins: Builtins,
    /// One turn for each variant that is being booted, and each built-in that is imported again.
    pub(crate) locks: KeyedMutex,
    /// Held from the count of an owner's templates until the next one is stored.
    naming: tokio::sync::Mutex<()>,
    /// As last listed, by name.
    listings: tokio::sync::Mutex<HashMap<String, Listing>>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) progress: Progress,
}

/// A name's version, and how to make a sandbox of it.
#[derive(Clone)]
pub(crate) struct Template {
    pub name: String,
    pub fingerprint: String,
    pub version: String,
    pub definition: Definition,
}

/// Stored as JSON under the database's schema version.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Definition {
    /// For people.
    pub source: String,
    pub machine: Machine,
    pub disk_mib: u32,
    pub defaults: Defaults,
    pub ready: Option<Readiness>,
    /// What its start command runs under, whenever it is booted for another size.
    pub policy: PolicyChoice,
    /// The stored policy or preset that its content came about under.
    #[serde(default)]
    pub made_under: Option<String>,
    /// Those of the sandbox that its content came from.
    #[serde(default)]
    pub restrictions: Option<Restrictions>,
}

#[derive(Clone)]
pub struct Listing {
    /// Qualified, and with its tag unless that is the default.
    pub name: String,
    pub build_id: String,
    pub is_builtin: bool,
    /// The sandbox that it is a snapshot of.
    pub snapshot_of: Option<String>,
    pub made_under: Option<String>,
    pub source: String,
    pub machine: Machine,
    pub disk_mib: u32,
    /// `None` for a `base` that has not been used yet.
    pub created_at: Option<DateTime<Utc>>,
    fingerprint: String,
}

/// What the tags of a name meant when work on it began. That work replaces nothing else.
#[derive(Clone)]
pub struct Claim(BTreeMap<String, String>);

/// The step that preparing a template has reached, while a `create` waits for it.
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Mutex<Option<String>>>);

impl Listing {
    fn new(
        name: &str,
        fingerprint: &str,
        definition: Definition,
        created_at: Option<DateTime<Utc>>,
    ) -> Listing {
        Listing {
            name: name.into(),
            build_id: build_id(fingerprint),
            is_builtin: builtin::named(name).is_some(),
            snapshot_of: None,
            made_under: definition.made_under,
            source: definition.source,
            machine: definition.machine,
            disk_mib: definition.disk_mib,
            created_at,
            fingerprint: fingerprint.into(),
        }
    }
}

impl Templates {
    pub fn new(host: Arc<Host>, cache: PathBuf) -> Templates {
        host.set_agent(crate::image::initramfs::agent_entries);
        Templates {
            cache: Cache::start(host.clone()),
            host,
            builtins: Builtins::new(cache),
            locks: KeyedMutex::default(),
            naming: tokio::sync::Mutex::new(()),
            listings: Default::default(),
            progress: Progress::default(),
        }
    }

    /// `None` unless its content came from a sandbox. An early snapshot recorded only a policy.
    pub(crate) fn restrictions_of(&self, template: &Template) -> Option<Restrictions> {
        let definition = &template.definition;
        definition.restrictions.clone().or_else(|| {
            let is_snapshot = self.host.maker(&template.version).is_some();
            is_snapshot.then(|| Restrictions::of_policy(definition.policy.clone()))
        })
    }

    /// The version that stands for a name, if one does yet. Nothing is built or booted.
    pub async fn peek(&self, name: &str) -> Result<Option<String>> {
        let (plain, tag) = split_tag(name);
        let builtin = builtin::named(owner_and_name(plain).1).filter(|_| tag == DEFAULT_TAG);
        let name = builtin.map_or_else(|| with_tag(name, tag), str::to_owned);
        match self.stored(&name).await {
            // The node that gets the request mends it, or says so.
            Err(Error::Damaged(_)) => Ok(None),
            stored => Ok(stored?.map(|template| template.version)),
        }
    }

    /// What a `create` is waiting for, if anything.
    pub fn progress(&self) -> Option<String> {
        self.progress.step().clone()
    }

    /// Reads only the definitions that it has not seen, since one owner's can be very large.
    pub async fn list(&self) -> Result<Vec<Listing>> {
        let mut known = self.listings.lock().await;
        let mut listings = Vec::new();
        for head in self.host.store.template_heads().await? {
            let is_same = |it: &&Listing| {
                it.fingerprint == head.row.fingerprint && it.created_at == Some(head.created_at)
            };
            let listing = match known.get(&head.row.name).filter(is_same) {
                Some(listing) => Some(listing.clone()),
                None => self.read_listing(&head.row).await?,
            };
            listings.extend(listing.map(|listing| Listing {
                snapshot_of: self.host.maker(&head.version),
                ..listing
            }));
        }
        *known = HashMap::from_iter(listings.iter().map(|it| (it.name.clone(), it.clone())));
        for (name, definition) in builtin::definitions().into_iter().rev() {
            if !known.contains_key(name) {
                listings.insert(0, Listing::new(name, name, definition, None));
            }
        }
        Ok(listings)
    }

    async fn read_listing(&self, key: &TemplateRow) -> Result<Option<Listing>> {
        let stored = self.host.store.template_variant(key).await?;
        Ok(stored.map(
            |StoredTemplate {
                 row, created_at, ..
             }| {
                // Listed all the same, so that it can be replaced or removed.
                let definition = self.definition_of(&row).unwrap_or_else(|_| Definition {
                    source: "damaged; build it again, or remove it".into(),
                    ..Definition::of_base()
                });
                Listing::new(&row.name, &row.fingerprint, definition, Some(created_at))
            },
        ))
    }

    /// With every tag, unless the name gives one. Its sandboxes keep the layers that they need.
    pub async fn remove(&self, name: &str) -> Result<()> {
        check_own_name(name)?;
        let mut doomed = self.tags(name).await?;
        if name.contains(':') {
            doomed.retain(|listing| listing.name == with_tag(name, split_tag(name).1));
        }
        if doomed.is_empty() {
            return Err(no_template(name));
        }
        for listing in doomed {
            self.host
                .delete_templates(&listing.name, DateTime::<Utc>::MAX_UTC)
                .await?;
            self.host.store.clear_damage(KIND, &listing.name);
        }
        self.cache.tidy_or_warn().await;
        Ok(())
    }

    /// Takes a snapshot that is a template too, and so outlives its sandbox. Returns the version.
    pub async fn name_snapshot(&self, name: &str, sandbox: &Sandbox, keep: Keep) -> Result<String> {
        let claim = Claim::of(&self.tags(name).await?);
        if claim.0.contains_key(&with_tag(name, split_tag(name).1)) {
            return Err(Error::Conflict(format!(
                "a template named {name:?} already exists; choose another name, or `postern template rm {name}`"
            )));
        }
        self.put_snapshot(name, &claim, sandbox, keep).await
    }

    /// As [`Templates::name_snapshot`], in place of the template that `claim` has under that name.
    pub async fn put_snapshot(
        &self,
        name: &str,
        claim: &Claim,
        sandbox: &Sandbox,
        keep: Keep,
    ) -> Result<String> {
        let name = &with_tag(name, split_tag(name).1);
        self.admit(name).await?;
        let version = sandbox.snapshot(keep).await?;
        let vm = sandbox
            .settings()
            .vm
            .ok_or_else(|| Error::Invalid("it has no VM".into()))?;
        let ready = match self.stored(&vm.template).await {
            Err(Error::Damaged(_)) => None,
            source => source?.and_then(|its| its.definition.ready),
        };
        let restrictions = sandbox.restrictions();
        let policy = sandbox.policy();
        // An admin's exception, with its credentials, is for the one sandbox and can be revoked.
        let is_lent = policy.author(&sandbox.owner) != sandbox.owner
            && policy != self.host.policies.default_choice()
            && (policy.name()).is_none_or(|name| {
                !Policy::preset_names().contains(&name)
                    && restrictions.narrowing.binding.as_deref() != Some(name)
            });
        let policy = if is_lent {
            PolicyChoice::Named("none".into())
        } else {
            policy
        };
        let template = Template {
            name: name.into(),
            fingerprint: version.clone(),
            version: version.clone(),
            definition: Definition {
                source: format!(
                    "a snapshot of {}",
                    sandbox.name.as_ref().unwrap_or(&sandbox.id)
                ),
                machine: vm.machine,
                disk_mib: vm.disk_mib,
                defaults: vm.defaults,
                ready,
                made_under: restrictions.made_under().map(str::to_owned),
                // Its disk must never boot under wider rules than it ran under.
                policy: restrictions.confine(policy),
                restrictions: Some(restrictions),
            },
        };
        self.publish(&template, &[], claim).await?;
        self.cache.tidy_or_warn().await;
        Ok(version)
    }

    pub(crate) async fn find(&self, name: &str) -> Result<Template> {
        let (plain, tag) = split_tag(name);
        if let Some(name) = builtin::named(owner_and_name(plain).1).filter(|_| tag == DEFAULT_TAG) {
            return self.builtin(name).await;
        }
        let mut found = self.stored(&with_tag(name, tag)).await?;
        if found.is_none()
            && let Some(build) = self
                .tags(name)
                .await?
                .iter()
                .find(|listing| listing.build_id == tag)
        {
            found = self.stored(&build.name).await?;
        }
        found.ok_or_else(|| no_template(name))
    }

    /// Whether its owner may store a template under this name.
    pub async fn admit(&self, name: &str) -> Result<()> {
        check_own_name(name)?;
        self.host.accounts.admit_storage(owner_and_name(name).0)?;
        self.check_cap(name).await
    }

    /// Makes it what its name and these further tags mean, unless one was named since `claim`.
    pub(crate) async fn publish(
        &self,
        template: &Template,
        tags: &[String],
        claim: &Claim,
    ) -> Result<()> {
        let mut names = Vec::from_iter(tags.iter().map(|tag| with_tag(&template.name, tag)));
        names.push(template.name.clone());
        names.sort();
        names.dedup();
        let _naming = self.naming.lock().await;
        self.check_cap(&template.name).await?;
        self.check_tag_count(&template.name, names.clone()).await?;
        let row = template.row("")?;
        self.check_definition_bytes(&names, &row).await?;
        let claimed = |name: &String| {
            let row = TemplateRow {
                name: name.clone(),
                ..row.clone()
            };
            (row, claim.0.get(name).cloned())
        };
        let rows = Vec::from_iter(names.iter().map(claimed));
        if !self.host.publish_version(&rows, &template.version).await? {
            return Err(Error::Conflict(format!(
                "the template {:?} was made or replaced meanwhile, and stays as it is; do this \
                 again to replace it",
                owner_and_name(&template.name).1
            )));
        }
        for name in &names {
            self.host.store.clear_damage(KIND, name);
        }
        Ok(())
    }

    /// Whether each of these names of one owner can have the row's definition. That holds its
    /// policy's document.
    pub(crate) async fn check_definition_bytes(
        &self,
        names: &[String],
        row: &TemplateRow,
    ) -> Result<()> {
        let (owner, _) = owner_and_name(&row.name);
        let sizes = self.host.store.template_sizes().await?.into_iter();
        let others = sizes.filter(|(it, _)| !names.contains(it) && owner_and_name(it).0 == owner);
        let present: usize = others.map(|(_, bytes)| bytes).sum();
        if present + names.len() * row.definition.len() <= MAX_DEFINITION_BYTES {
            return Ok(());
        }
        Err(Error::OverLimit {
            code: "cap_reached",
            message: format!(
                "the templates of {owner} would hold more than {} MiB of policy documents and \
                 variables; store the policy with `postern policy set` and give its name, or delete some",
                MAX_DEFINITION_BYTES >> 20
            ),
        })
    }

    async fn check_cap(&self, name: &str) -> Result<()> {
        let (owner, _) = owner_and_name(name);
        let mut others = self.list().await?;
        others.retain(|listing| listing.name != with_tag(name, split_tag(name).1));
        self.host
            .accounts
            .admit_template(owner, count_builds(&others, owner))
    }

    pub(crate) async fn stored(&self, name: &str) -> Result<Option<Template>> {
        let mut rows = self.host.store.templates(Some(name)).await?.into_iter();
        let own = rows.find(|stored| stored.row.name == name && stored.row.variant.is_empty());
        let Some(own) = own else { return Ok(None) };
        self.host.learn(&own.version).await?;
        Ok(Some(Template {
            definition: self.definition_of(&own.row)?,
            name: own.row.name,
            fingerprint: own.row.fingerprint,
            version: own.version,
        }))
    }

    fn definition_of(&self, row: &TemplateRow) -> Result<Definition> {
        let store = &self.host.store;
        let parsed = serde_json::from_str(&row.definition);
        let parsed = parsed.inspect(|_| store.clear_damage(KIND, &row.name));
        parsed.map_err(|error| {
            // The parser's own message could quote a variable's value.
            let cause = format!("its definition is not valid at column {}", error.column());
            store.report_damage(KIND, &row.name, &cause);
            Error::Damaged(format!(
                "the template {0:?} is damaged ({cause}); build it again, or `postern template rm {0}`",
                owner_and_name(&row.name).1
            ))
        })
    }

    /// The version that is stored under this very row, if one is.
    pub(crate) async fn version_of(&self, row: &TemplateRow) -> Result<Option<String>> {
        Ok(self.lookup(row).await?.map(|found| found.version))
    }

    pub(crate) async fn lookup(&self, row: &TemplateRow) -> Result<Option<StoredTemplate>> {
        let Some(found) = self.host.store.template_variant(row).await? else {
            return Ok(None);
        };
        self.host.learn(&found.version).await?;
        // What was lost with its node is made again.
        let is_usable = self.host.is_within_reach(&found.version).await?;
        Ok(is_usable.then_some(found))
    }
}

impl Claim {
    /// From [`Templates::tags`].
    pub fn of(tags: &[Listing]) -> Claim {
        let meaning = |it: &Listing| (it.name.clone(), it.fingerprint.clone());
        Claim(tags.iter().map(meaning).collect())
    }
}

impl Definition {
    pub fn size(&self) -> BootSize {
        BootSize {
            machine: self.machine,
            disk_mib: self.disk_mib,
        }
    }
}

/// For the templates that users make and remove.
pub(crate) fn check_own_name(name: &str) -> Result<()> {
    let (plain, tag) = split_tag(owner_and_name(name).1);
    check_name("template", plain)?;
    check_name("tag", tag)?;
    // The last two are routes of the API.
    match builtin::named(plain).is_some() || matches!(plain, "aliases" | "tags") {
        true => Err(Error::Invalid(format!(
            "the template {plain:?} is built in or reserved; choose another name"
        ))),
        false => Ok(()),
    }
}

pub fn no_template(name: &str) -> Error {
    let name = owner_and_name(name).1;
    Error::NotFound(format!(
        "template {name:?} was not found; `postern template ls` lists the ones that exist"
    ))
}

impl Template {
    pub fn row(&self, variant: &str) -> Result<TemplateRow> {
        Ok(TemplateRow {
            name: self.name.clone(),
            fingerprint: self.fingerprint.clone(),
            variant: variant.into(),
            definition: serde_json::to_string(&self.definition)
                .context("cannot encode the template")?,
        })
    }
}

impl Progress {
    pub fn report(&self, step: &str) {
        tracing::info!("{step}");
        *self.step() = Some(step.to_owned());
    }

    pub async fn during<T>(&self, build: impl Future<Output = T>) -> T {
        let built = build.await;
        *self.step() = None;
        built
    }

    fn step(&self) -> parking_lot::MutexGuard<'_, Option<String>> {
        self.0.lock()
    }
}

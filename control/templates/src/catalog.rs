//! Template names into versions.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_common::names::{Qualified, SandboxId, TemplateRef, VersionId, check_name};
use postern_common::{Error, KeyedMutex, Result};
use postern_netpolicy::Policy;
use postern_sandboxes::Sandbox;
use postern_store::{StoredTemplate, TemplateRow};
use postern_tenants::{PolicyChoice, Restrictions};
use postern_vmm_worker::{Keep, Machine};

use crate::announcements::Announcements;
use crate::builtin::{self, Builtins};
use crate::cache::Cache;
use crate::claim::Claim;
use crate::definition::{AGENT, BASE, CODE_INTERPRETER, Definition, Template, builtin_named};
use crate::services::Services;
use crate::tags::{build_id, count_builds};
use crate::uploads::Uploads;

/// Of one owner's templates together.
const MAX_DEFINITION_BYTES: usize = 64 << 20;
/// What `doctor` calls its rows.
const KIND: &str = "template";

pub struct Templates {
    pub announcements: Announcements,
    pub uploads: Uploads,
    pub(crate) services: Arc<Services>,
    pub(crate) builtins: Builtins,
    /// Held for each variant that is being booted, and each built-in that is imported again.
    pub(crate) locks: KeyedMutex,
    /// Held from the count of an owner's templates until the next one is stored.
    naming: tokio::sync::Mutex<()>,
    /// As last listed, by name.
    listings: tokio::sync::Mutex<HashMap<TemplateRef, Listing>>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) progress: Progress,
}

#[derive(Clone)]
pub struct Listing {
    /// With its tag unless that is the default.
    pub name: TemplateRef,
    pub build_id: String,
    pub is_builtin: bool,
    /// The sandbox that it is a snapshot of.
    pub snapshot_of: Option<SandboxId>,
    pub made_under: Option<Qualified>,
    pub source: String,
    pub machine: Machine,
    pub disk_mib: u32,
    /// `None` for a `base` that has not been used yet.
    pub created_at: Option<DateTime<Utc>>,
    fingerprint: String,
}

/// The step that preparing a template has reached, while a `create` waits for it.
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Mutex<Option<String>>>);

impl Listing {
    fn new(name: &str, fingerprint: &str, definition: Definition) -> Listing {
        Listing {
            name: TemplateRef::from_raw(name),
            build_id: build_id(fingerprint),
            is_builtin: builtin_named(name).is_some(),
            snapshot_of: None,
            made_under: definition.made_under,
            source: definition.source,
            machine: definition.machine,
            disk_mib: definition.disk_mib,
            created_at: None,
            fingerprint: fingerprint.into(),
        }
    }
}

impl Templates {
    pub fn new(services: Services, cache: PathBuf) -> Templates {
        let services = Arc::new(services);
        Templates {
            cache: Cache::start(services.clone()),
            uploads: Uploads::new(services.clone()),
            announcements: Announcements::default(),
            services,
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
            let is_snapshot = self.services.versions.maker(&template.version).is_some();
            is_snapshot.then(|| Restrictions::of_policy(definition.policy.clone()))
        })
    }

    /// The version that stands for a name, if one does yet. Nothing is built or booted.
    pub async fn peek(&self, name: &TemplateRef) -> Result<Option<VersionId>> {
        let name = builtin::meant_by(name).map_or_else(|| name.as_stored(), TemplateRef::from_raw);
        match self.stored(&name).await {
            // The node that gets the request mends it, or says so.
            Err(Error::Damaged(_)) => Ok(None),
            stored => Ok(stored?.map(|template| template.version)),
        }
    }

    /// What a `create` is waiting for, if anything.
    pub fn progress(&self) -> Option<String> {
        self.progress.0.lock().clone()
    }

    /// Reads only the definitions that it has not seen, since one owner's can be very large.
    pub async fn list(&self) -> Result<Vec<Listing>> {
        let mut known = self.listings.lock().await;
        let mut listings = Vec::new();
        for head in self.services.store.template_heads().await? {
            let is_same = |it: &&Listing| {
                it.fingerprint == head.row.fingerprint && it.created_at == Some(head.created_at)
            };
            let listing = match known.get(&*head.row.name).filter(is_same) {
                Some(listing) => Some(listing.clone()),
                None => self.read_listing(&head.row).await?,
            };
            listings.extend(listing.map(|listing| Listing {
                snapshot_of: self.services.versions.maker(&head.version),
                ..listing
            }));
        }
        *known = HashMap::from_iter(listings.iter().map(|it| (it.name.clone(), it.clone())));
        let interpreter = (CODE_INTERPRETER, Definition::of_interpreter());
        let agent = (AGENT, Definition::of_agent());
        for (name, definition) in [agent, interpreter, (BASE, Definition::of_base())] {
            if !known.contains_key(name) {
                listings.insert(0, Listing::new(name, name, definition));
            }
        }
        Ok(listings)
    }

    async fn read_listing(&self, key: &TemplateRow) -> Result<Option<Listing>> {
        let Some(stored) = self.services.store.template_variant(key).await? else {
            return Ok(None);
        };
        let row = &stored.row;
        // Listed all the same, so that it can be replaced or removed.
        let definition = self.definition_of(row).unwrap_or_else(|_| Definition {
            source: "damaged; build it again, or remove it".into(),
            ..Definition::of_base()
        });
        Ok(Some(Listing {
            created_at: Some(stored.created_at),
            ..Listing::new(&row.name, &row.fingerprint, definition)
        }))
    }

    /// With every tag, unless the name gives one. Its sandboxes keep the layers that they need.
    pub async fn remove(&self, name: &TemplateRef) -> Result<()> {
        check_own_name(name)?;
        let mut doomed = self.tags(name).await?;
        if name.stated_tag().is_some() {
            doomed.retain(|listing| listing.name == name.as_stored());
        }
        if doomed.is_empty() {
            return Err(no_template(name));
        }
        let (versions, all) = (&self.services.versions, DateTime::<Utc>::MAX_UTC);
        for listing in doomed {
            versions.delete_templates(&listing.name, all).await?;
            self.services.store.clear_damage(KIND, &listing.name);
        }
        self.cache.tidy_or_warn().await;
        Ok(())
    }

    /// Takes a snapshot that is a template too, and so outlives its sandbox. Returns the version.
    pub async fn name_snapshot(
        &self,
        name: &TemplateRef,
        sandbox: &Sandbox,
        keep: Keep,
    ) -> Result<VersionId> {
        let claim = Claim::of(&self.tags(name).await?);
        if claim.0.contains_key(&name.as_stored()) {
            return Err(Error::Conflict(format!(
                "a template named {name:?} already exists; choose another name, or `postern template rm {name}`"
            )));
        }
        self.put_snapshot(name, &claim, sandbox, keep).await
    }

    /// As [`Templates::name_snapshot`], in place of the template that `claim` has under that name.
    pub async fn put_snapshot(
        &self,
        name: &TemplateRef,
        claim: &Claim,
        sandbox: &Sandbox,
        keep: Keep,
    ) -> Result<VersionId> {
        let name = &name.as_stored();
        self.admit(name).await?;
        let version = sandbox.snapshot(keep).await?;
        let vm = sandbox.settings().vm;
        let vm = vm.ok_or_else(|| Error::Invalid("it has no VM".into()))?;
        let ready = match self.stored(&vm.template).await {
            Err(Error::Damaged(_)) => None,
            source => source?.and_then(|its| its.definition.ready),
        };
        let restrictions = sandbox.restrictions();
        let policy = sandbox.policy();
        // An admin's exception, with its credentials, is for the one sandbox and can be revoked.
        let is_exception = policy.author(&sandbox.owner) != sandbox.owner
            && policy != self.services.policies.default_choice()
            && (policy.name()).is_none_or(|name| {
                !Policy::preset_names().contains(&&**name)
                    && restrictions.narrowing.binding.as_ref() != Some(name)
            });
        let policy = if is_exception {
            PolicyChoice::none()
        } else {
            policy
        };
        let shown = sandbox.name.as_deref().unwrap_or(&sandbox.id);
        let template = Template {
            name: name.clone(),
            fingerprint: version.to_string(),
            version: version.clone(),
            definition: Definition {
                source: format!("a snapshot of {shown}"),
                machine: vm.machine,
                disk_mib: vm.disk_mib,
                defaults: vm.defaults,
                ready,
                made_under: restrictions.made_under().cloned(),
                // Its disk must never boot under wider rules than it ran under.
                policy: restrictions.confine(policy),
                restrictions: Some(restrictions),
            },
        };
        self.publish(&template, &[], claim).await?;
        self.cache.tidy_or_warn().await;
        Ok(version)
    }

    pub(crate) async fn find(&self, name: &TemplateRef) -> Result<Template> {
        if let Some(name) = builtin::meant_by(name) {
            return self.builtin(name).await;
        }
        let mut found = self.stored(&name.as_stored()).await?;
        if found.is_none() {
            let tags = self.tags(name).await?;
            if let Some(build) = tags.iter().find(|it| it.build_id == name.tag()) {
                found = self.stored(&build.name).await?;
            }
        }
        found.ok_or_else(|| no_template(name))
    }

    /// Whether its owner may store a template under this name.
    pub async fn admit(&self, name: &TemplateRef) -> Result<()> {
        check_own_name(name)?;
        self.services.accounts.admit_storage(name.owner())?;
        self.check_cap(name).await
    }

    /// Makes it what its name and these further tags mean, unless one was named since `claim`.
    pub(crate) async fn publish(
        &self,
        template: &Template,
        tags: &[String],
        claim: &Claim,
    ) -> Result<()> {
        let mut names = Vec::from_iter(tags.iter().map(|tag| template.name.with_tag(tag)));
        names.push(template.name.clone());
        names.sort();
        names.dedup();
        let _naming = self.naming.lock().await;
        self.check_cap(&template.name).await?;
        self.check_tag_count(&template.name, names.clone()).await?;
        let row = template.row("")?;
        self.check_definition_bytes(&names, &row).await?;
        let claimed = |name: &TemplateRef| {
            let mut row = row.clone();
            row.name = name.to_string();
            (row, claim.0.get(name).cloned())
        };
        let rows = Vec::from_iter(names.iter().map(claimed));
        let versions = &self.services.versions;
        if !versions.publish_version(&rows, &template.version).await? {
            return Err(Error::Conflict(format!(
                "the template {:?} was made or replaced meanwhile, and stays as it is; do this \
                 again to replace it",
                template.name.bare()
            )));
        }
        for name in &names {
            self.services.store.clear_damage(KIND, name);
        }
        Ok(())
    }

    /// Whether each of these names of one owner can have the row's definition. That holds its
    /// policy's document.
    pub(crate) async fn check_definition_bytes(
        &self,
        names: &[TemplateRef],
        row: &TemplateRow,
    ) -> Result<()> {
        let name = TemplateRef::from_raw(&row.name);
        let owner = name.owner();
        let sizes = self.services.store.template_sizes().await?.into_iter();
        let sizes = sizes.map(|(name, bytes)| (TemplateRef::from_raw(name), bytes));
        let others = sizes.filter(|(it, _)| !names.contains(it) && it.owner() == owner);
        let present: usize = others.map(|(_, bytes)| bytes).sum();
        if present + names.len() * row.definition.len() <= MAX_DEFINITION_BYTES {
            return Ok(());
        }
        Err(Error::CapReached(format!(
            "the templates of {owner} would hold more than {} MiB of policy documents and \
                 variables; store the policy with `postern policy set` and give its name, or delete some",
            MAX_DEFINITION_BYTES >> 20
        )))
    }

    async fn check_cap(&self, name: &TemplateRef) -> Result<()> {
        let owner = name.owner();
        let mut others = self.list().await?;
        others.retain(|listing| listing.name != name.as_stored());
        let count = count_builds(&others, owner);
        self.services.accounts.admit_template(owner, count)
    }

    pub(crate) async fn stored(&self, name: &TemplateRef) -> Result<Option<Template>> {
        let mut rows = self.services.store.templates(Some(name)).await?.into_iter();
        let own = rows.find(|stored| stored.row.name == **name && stored.row.variant.is_empty());
        let Some(own) = own else { return Ok(None) };
        self.services.versions.learn(&own.version).await?;
        Ok(Some(Template {
            definition: self.definition_of(&own.row)?,
            name: name.clone(),
            fingerprint: own.row.fingerprint,
            version: own.version,
        }))
    }

    fn definition_of(&self, row: &TemplateRow) -> Result<Definition> {
        let store = &self.services.store;
        let parsed = serde_json::from_str(&row.definition);
        let parsed = parsed.inspect(|_| store.clear_damage(KIND, &row.name));
        parsed.map_err(|error| {
            // The parser's own message could quote a variable's value.
            let cause = format!("its definition is not valid at column {}", error.column());
            store.report_damage(KIND, &row.name, &cause);
            Error::Damaged(format!(
                "the template {0:?} is damaged ({cause}); build it again, or `postern template rm {0}`",
                TemplateRef::from_raw(&row.name).bare()
            ))
        })
    }

    /// The version that is stored under this very row, if one is.
    pub(crate) async fn version_of(&self, row: &TemplateRow) -> Result<Option<VersionId>> {
        Ok(self.lookup(row).await?.map(|found| found.version))
    }

    pub(crate) async fn lookup(&self, row: &TemplateRow) -> Result<Option<StoredTemplate>> {
        let Some(found) = self.services.store.template_variant(row).await? else {
            return Ok(None);
        };
        let versions = &self.services.versions;
        versions.learn(&found.version).await?;
        // What was lost with its node is made again.
        let is_usable = versions.is_within_reach(&found.version).await?;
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

/// For the templates that users make and remove.
pub(crate) fn check_own_name(name: &TemplateRef) -> Result<()> {
    let plain = name.stem();
    check_name("template", plain)?;
    check_name("tag", name.tag())?;
    // The last two are routes of the API.
    if builtin_named(plain).is_some() || matches!(plain, "aliases" | "tags") {
        return Err(Error::Invalid(format!(
            "the template {plain:?} is built in or reserved; choose another name"
        )));
    }
    Ok(())
}

pub fn no_template(name: &TemplateRef) -> Error {
    let name = name.bare();
    Error::NotFound(format!(
        "template {name:?} was not found; `postern template ls` lists the ones that exist"
    ))
}

impl Progress {
    pub fn report(&self, step: &str) {
        tracing::info!("{step}");
        *self.0.lock() = Some(step.to_owned());
    }

    pub async fn during<T>(&self, build: impl Future<Output = T>) -> T {
        let built = build.await;
        *self.0.lock() = None;
        built
    }
}

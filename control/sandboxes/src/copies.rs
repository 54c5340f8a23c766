//! Sandboxes that start as a copy of another: forks, and what a backup holds.

use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use postern_broker::EgressState;
use postern_store::Holder;
use postern_vmm_worker::{Keep, Saved};
use serde::{Deserialize, Serialize};

use crate::names::{check_name, new_id};
use crate::registry::Seed;
use crate::versions::Origin;
use crate::{
    Chain, Error, Layer, NewSandbox, PolicyChoice, Result, Sandbox, Sandboxes, Settings,
    VersionKind,
};

pub const MAX_FORKS: usize = 100;
/// More would only compete for the host's CPUs.
const STARTED_AT_ONCE: usize = 4;
/// Fewer emulated forks copy their memory for less than it costs to make it shareable.
const SHARE_FROM: usize = 4;

/// A sandbox as another gateway needs to know it. It holds no token and no secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Portable {
    pub name: Option<String>,
    pub settings: Settings,
    /// As a document, since the other gateway may lack a stored policy.
    pub policy: PolicyChoice,
    /// It follows a policy of this name again, if that still reads the same.
    #[serde(default)]
    policy_name: Option<String>,
    egress: EgressState,
    /// Root first.
    pub layers: Vec<Layer>,
}

impl Sandboxes {
    /// Starts one sandbox for each of `children`, or none, from `version` or the source as it is.
    pub async fn fork(
        &self,
        source: &Sandbox,
        version: Option<String>,
        children: Vec<NewSandbox>,
    ) -> Result<Vec<Arc<Sandbox>>> {
        if !(1..=MAX_FORKS).contains(&children.len()) {
            return Err(Error::Invalid(format!(
                "a fork makes 1 to {MAX_FORKS} sandboxes at once"
            )));
        }
        children.iter().try_for_each(|child| self.check(child))?;
        self.host.accounts.admit_storage(&source.owner)?;
        let (version, egress) = match version {
            Some(version) => {
                source.check_version(&self.host, &version)?;
                (version, source.egress_state().await?)
            }
            None => {
                let snapshot = source.take(VersionKind::Fork, Keep::Everything).await?;
                (snapshot.version, snapshot.egress)
            }
        };
        let has_memory = || self.host.versions.memory_worker(&version).is_some();
        let had_memory = has_memory();
        if children.len() >= SHARE_FROM
            && let Err(error) = self.host.versions.prepare_to_share(&version).await
        {
            tracing::warn!("the forks of version {version} each copy some memory: {error}");
        }
        let start = |child| {
            let seed = Seed {
                id: new_id(),
                version: version.clone(),
                egress: egress.clone(),
            };
            self.start(child, seed)
        };
        let starting: Vec<_> = children.into_iter().map(start).collect();
        let mut outcomes: Vec<_> = stream::iter(starting)
            .buffered(STARTED_AT_ONCE)
            .collect()
            .await;
        if had_memory && !has_memory() {
            let expired = "the version's memory has just expired; fork again to boot its disk";
            outcomes.push(Err(Error::Conflict(expired.into())));
        }
        if outcomes.iter().any(Result::is_err) {
            for child in outcomes.iter().flatten() {
                let _ = child.kill().await;
            }
        }
        outcomes.into_iter().collect()
    }

    /// The sandbox as it is now. The files stay while the chain does, even if it is killed.
    pub async fn export(&self, sandbox: &Sandbox) -> Result<(Portable, Chain)> {
        let snapshot = sandbox.take(VersionKind::Backup, Keep::Everything).await?;
        let chain = self.host.versions.chain(&snapshot.version).await?;
        let choice = sandbox.policy();
        let policy = self.host.policies.resolve(&choice).await?;
        let mut settings = sandbox.settings();
        settings.narrowing.headers = None;
        settings.borrowers.clear();
        let text = policy.document().to_string().into();
        let portable = Portable {
            name: sandbox.name.clone(),
            settings,
            policy: match choice.author(&sandbox.owner) {
                author if author == sandbox.owner => PolicyChoice::Document(text),
                author => PolicyChoice::Authored(author.into(), text),
            },
            policy_name: choice.name().map(str::to_owned),
            egress: snapshot.egress,
            layers: chain.layers().map(|(layer, _)| layer.clone()).collect(),
        };
        Ok((portable, chain))
    }

    /// Starts a sandbox from another gateway's. `fill` writes a layer that this host lacks into
    /// an empty folder. Nothing is left of one that fails.
    pub async fn import<F>(
        &self,
        portable: Portable,
        keep: Keep,
        fill: impl Fn(Layer, &Path) -> F,
    ) -> Result<Arc<Sandbox>>
    where
        F: Future<Output = Result<()>>,
    {
        const OFFER: &str = "`postern restore --disk-only` boots its disk afresh";
        let policies = &self.host.policies;
        let document = policies.resolve(&portable.policy).await?.document();
        let is_unchanged = |name: &String| {
            policies
                .named(name)
                .is_ok_and(|stored| stored.document() == document)
        };
        let named = portable
            .policy_name
            .filter(is_unchanged)
            .map(PolicyChoice::Named);
        let new = NewSandbox {
            name: portable.name,
            policy: named.or(Some(portable.policy)),
            settings: portable.settings,
        };
        self.check(&new)?;
        let here = self.host.worker()?;
        if let Some(saver) = portable.layers.last().and_then(|tip| tip.worker)
            && saver != here
            && keep == Keep::Everything
        {
            return Err(Error::Conflict(format!(
                "the backup's memory was saved by the {saver} worker, and this gateway has the {here} worker; {OFFER}"
            )));
        }
        let id = new_id();
        let starting = async {
            let mut version = self.import_layers(&id, portable.layers, fill).await?;
            if keep == Keep::DiskOnly {
                let origin = Origin {
                    parent: Some(&version),
                    sandbox: Some(&id),
                    kind: VersionKind::Reset,
                };
                version = self
                    .host
                    .versions
                    .commit_disk(origin, 0, Holder::List)
                    .await?;
            }
            let beneath = self
                .host
                .versions
                .made_by(&id)
                .into_iter()
                .map(|version| version.id);
            self.host
                .versions
                .unlist(&Vec::from_iter(beneath.filter(|id| *id != version)))
                .await?;
            self.start(
                new,
                Seed {
                    id: id.clone(),
                    version,
                    egress: portable.egress,
                },
            )
            .await
        };
        let started = starting.await;
        if started.is_err() {
            self.host
                .versions
                .unlist_sandboxes(|sandbox| sandbox == id)
                .await?;
        }
        started.map_err(|error| match error {
            Error::Incompatible(why) => Error::Conflict(format!(
                "the backup's memory cannot be resumed here: {why}; {OFFER}"
            )),
            other => other,
        })
    }

    /// Returns the tip. The sandbox's list holds what was fetched.
    async fn import_layers<F>(
        &self,
        sandbox: &str,
        layers: Vec<Layer>,
        fill: impl Fn(Layer, &Path) -> F,
    ) -> Result<String>
    where
        F: Future<Output = Result<()>>,
    {
        let (versions, mut tip) = (&self.host.versions, None::<String>);
        for layer in layers {
            let mut names = layer.files.keys().chain([&layer.folder]);
            names.try_for_each(|name| check_name("layer's file", name))?;
            if let Some(known) = versions.find_layer(&layer.folder, tip.as_deref())
                && versions.chain(&known).await.is_ok()
            {
                tip = Some(known);
                continue;
            }
            self.host.admission.admit_bytes(layer.bytes())?;
            // Under its own name if that is free, so that the next backup finds it in the store.
            let draft = versions.draft_named(layer.folder.clone())?;
            fill(layer.clone(), draft.path()).await?;
            let saved = Saved {
                memory_bytes: layer.memory_bytes,
                disk_bytes: layer.disk_bytes,
                is_memory_base: layer.is_memory_base,
            };
            let fetched = draft.seal(layer.worker, saved).await?;
            if fetched.files != layer.files {
                return Err(Error::Failed(format!(
                    "layer {} of the backup is damaged: it does not match its checksums",
                    layer.folder
                )));
            }
            let origin = Origin {
                parent: tip.as_deref(),
                sandbox: Some(sandbox),
                kind: VersionKind::Backup,
            };
            tip = Some(
                versions
                    .commit(draft, fetched, origin, Holder::List)
                    .await?,
            );
        }
        tip.ok_or_else(|| Error::Invalid("the backup has no layers".into()))
    }
}

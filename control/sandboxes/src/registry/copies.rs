//! Sandboxes that start as a copy of another: forks, and what a backup holds.

use std::sync::Arc;

use chrono::Utc;
use futures_util::{StreamExt, stream};
use postern_broker::EgressState;
use postern_common::names::{Qualified, SandboxId, VersionId, check_name};
use postern_common::{Context, Error, Result};
use postern_store::Holder;
use postern_tenants::PolicyChoice;
use postern_versions::backup::{Backup, Backups, Opened};
use postern_versions::{Layer, Origin, VersionKind};
use postern_vmm_worker::{Keep, Saved};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::sandbox::Request;
use crate::shared::is_of_volume;
use crate::{NewSandbox, Sandbox, Sandboxes, Settings};

pub const MAX_FORKS: usize = 100;
/// More would only compete for the host's CPUs.
const STARTED_AT_ONCE: usize = 4;
/// Fewer emulated forks copy their memory for less than it costs to make it shareable.
const SHARE_FROM: usize = 4;

/// A sandbox as another gateway needs to know it. It holds no token and no secret.
#[derive(Serialize, Deserialize)]
struct Portable {
    name: Option<String>,
    settings: Settings,
    /// As a document, since the other gateway may lack a stored policy.
    policy: PolicyChoice,
    /// It follows a policy of this name again, if that still reads the same.
    #[serde(default)]
    policy_name: Option<Qualified>,
    egress: EgressState,
    /// Root first.
    layers: Vec<Layer>,
}

impl Portable {
    fn parse(json: &RawValue) -> Result<Portable> {
        // The parser's own message could quote a variable's value.
        serde_json::from_str(json.get()).map_err(|_| {
            Error::Failed("the backup's sandbox is damaged, or needs a newer Postern".into())
        })
    }
}

impl Sandboxes {
    /// Starts one sandbox for each of `children`, or none, from `version` or the source as it is.
    pub async fn fork(
        &self,
        source: &Sandbox,
        version: Option<VersionId>,
        children: Vec<NewSandbox>,
    ) -> Result<Vec<Arc<Sandbox>>> {
        if !(1..=MAX_FORKS).contains(&children.len()) {
            return Err(Error::Invalid(format!(
                "a fork makes 1 to {MAX_FORKS} sandboxes at once"
            )));
        }
        children.iter().try_for_each(|child| self.check(child))?;
        self.services.accounts.admit_storage(&source.owner)?;
        let (version, egress) = match version {
            Some(version) => {
                self.services.versions.check_listed(&source.id, &version)?;
                (version, source.ask(Request::EgressState).await?)
            }
            None => source.take(VersionKind::Fork, Keep::Everything).await?,
        };
        let has_memory = || self.services.versions.memory_worker(&version).is_some();
        let had_memory = has_memory();
        if children.len() >= SHARE_FROM
            && let Err(error) = self.services.versions.prepare_to_share(&version).await
        {
            tracing::warn!("the forks of version {version} each copy some memory: {error}");
        }
        let start = |child| self.start(child, SandboxId::random(), version.clone(), egress.clone());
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

    /// The sandbox as it is now. Its files stay while the chain does, even if it is killed.
    pub async fn back_up(&self, backups: &Backups, sandbox: &Sandbox) -> Result<Backup> {
        backups.check_key()?;
        let (version, egress) = sandbox.take(VersionKind::Backup, Keep::Everything).await?;
        // Or it would carry layers that are about to go, and all that the guest has freed.
        drop(sandbox.merge_turn.lock().await);
        let chain = self.services.versions.chain(&version).await?;
        let choice = sandbox.policy();
        let policy = self.services.policies.resolve(&choice).await?;
        let mut settings = sandbox.settings();
        settings.narrowing.headers = None;
        settings.token_holders.clear();
        settings.approvals = Arc::default();
        let text = policy.document().to_string().into();
        let portable = Portable {
            name: sandbox.name.clone(),
            settings,
            policy: match choice.author(&sandbox.owner) {
                author if author == sandbox.owner => PolicyChoice::Document(text),
                author => PolicyChoice::Authored(author.into(), text),
            },
            policy_name: choice.name().cloned(),
            egress,
            layers: chain.layers().map(|(layer, _)| layer.clone()).collect(),
        };
        let portable = to_raw_value(&portable).context("cannot encode the sandbox")?;
        backups
            .save(&sandbox.id, portable, &Vec::from_iter(chain.layers()))
            .await
    }

    pub async fn list_backups(&self, backups: &Backups) -> Result<Vec<Backup>> {
        backups
            .list(|json| {
                if is_of_volume(json) {
                    Ok(())
                } else {
                    Portable::parse(json).map(drop)
                }
            })
            .await
    }

    /// `name` replaces the sandbox's own, which is dropped if it is taken. Nothing is left of a
    /// sandbox that fails to start.
    pub async fn restore(
        &self,
        backup: &Opened,
        name: Option<String>,
        keep: Keep,
        must_be_private: bool,
        key: &str,
    ) -> Result<Arc<Sandbox>> {
        if is_of_volume(&backup.sandbox) {
            return Err(Error::Invalid(
                "that is a volume's backup; use `postern volume restore`".into(),
            ));
        }
        let mut portable = Portable::parse(&backup.sandbox)?;
        let settings = &mut portable.settings;
        let is_free = |own: &String| {
            self.by_name(&Qualified::new(&settings.owner, own))
                .is_none()
        };
        portable.name = name.or(portable.name.filter(is_free));
        settings.public &= !must_be_private;
        settings.key = Some(key.into());
        settings.resume();
        // It would otherwise be killed as it arrives.
        settings
            .deadline
            .take_if(|deadline| deadline.at <= Utc::now());

        const OFFER: &str = "`postern restore --disk-only` boots its disk afresh";
        let policies = &self.services.policies;
        let document = policies.resolve(&portable.policy).await?.document();
        let is_unchanged = |name: &Qualified| {
            policies
                .named(name)
                .is_ok_and(|it| it.document() == document)
        };
        let named = portable.policy_name.filter(is_unchanged);
        let new = NewSandbox {
            name: portable.name,
            policy: Some(named.map_or(portable.policy, PolicyChoice::Named)),
            settings: portable.settings,
        };
        self.check(&new)?;
        let here = self.services.host.worker()?;
        if let Some(saver) = portable.layers.last().and_then(|tip| tip.worker)
            && saver != here
            && keep == Keep::Everything
        {
            return Err(Error::Conflict(format!(
                "the backup's memory was saved by the {saver} worker, and this gateway has the {here} worker; {OFFER}"
            )));
        }
        let id = SandboxId::random();
        let versions = &self.services.versions;
        let starting = async {
            let mut version = self.import_layers(&id, portable.layers, backup).await?;
            if keep == Keep::DiskOnly {
                let origin = Origin {
                    parent: Some(&version),
                    sandbox: Some(&id),
                    kind: VersionKind::Reset,
                };
                version = versions.commit_disk(origin, 0, Holder::List).await?;
            }
            let mut beneath = Vec::from_iter(versions.made_by(&id).into_iter().map(|it| it.id));
            beneath.retain(|id| *id != version);
            versions.unlist(&beneath).await?;
            self.start(new, id.clone(), version, portable.egress).await
        };
        let started = starting.await;
        if started.is_err() {
            versions.unlist_sandboxes(|sandbox| *sandbox == id).await?;
        }
        started.map_err(|error| match error {
            Error::Incompatible(why) => Error::Conflict(format!(
                "the backup's memory cannot be resumed here: {why}; {OFFER}"
            )),
            other => other,
        })
    }

    /// Returns the tip. The sandbox's list holds what was fetched.
    async fn import_layers(
        &self,
        sandbox: &SandboxId,
        layers: Vec<Layer>,
        backup: &Opened,
    ) -> Result<VersionId> {
        let versions = &self.services.versions;
        let mut tip = None;
        for layer in layers {
            let mut names = layer.files.keys().chain([&layer.folder]);
            names.try_for_each(|name| check_name("layer's file", name))?;
            if let Some(known) = versions.find_layer(&layer.folder, tip.as_ref())
                && versions.chain(&known).await.is_ok()
            {
                tip = Some(known);
                continue;
            }
            self.services.host.admit_bytes(layer.bytes())?;
            // Under its own name if that is free, so that the next backup finds it in the store.
            let draft = versions.draft_named(layer.folder.clone())?;
            backup.download(&layer, draft.path()).await?;
            let saved = Saved {
                memory_bytes: layer.memory_bytes,
                disk_bytes: layer.disk_bytes,
                freed_bytes: layer.freed_bytes,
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
                parent: tip.as_ref(),
                sandbox: Some(sandbox),
                kind: VersionKind::Backup,
            };
            let committing = versions.commit(draft, fetched, origin, Holder::List);
            tip = Some(committing.await?);
        }
        tip.ok_or_else(|| Error::Invalid("the backup has no layers".into()))
    }
}

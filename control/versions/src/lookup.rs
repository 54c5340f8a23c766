//! What can be read from the tree, without a query.

use std::collections::HashMap;
use std::io::ErrorKind;

use postern_common::names::{SandboxId, VersionId};
use postern_common::{Error, Result, blocking};
use postern_vmm_worker::WorkerKind;

use crate::chain::Chain;
use crate::tree::{Origin, Versions, no_version};
use crate::version::{ROW, Version};

const DAMAGE_REMEDY: &str = "roll back to one that does not build on it, or restore a backup";

impl Versions {
    pub fn get(&self, id: &VersionId) -> Option<Version> {
        Some(self.tree.lock().by_id.get(id)?.0.clone())
    }

    /// The version that has this layer directly on `parent`.
    pub fn find_layer(&self, folder: &str, parent: Option<&VersionId>) -> Option<VersionId> {
        let has_it =
            |it: &Version| it.details.layer.folder == folder && it.parent.as_ref() == parent;
        self.ids_where(has_it).into_iter().next()
    }

    pub(crate) fn ids_where(&self, is_wanted: impl Fn(&Version) -> bool) -> Vec<VersionId> {
        let tree = self.tree.lock();
        let wanted = tree.by_id.values().filter(|(it, _)| is_wanted(it));
        wanted.map(|(it, _)| it.id.clone()).collect()
    }

    /// All that this sandbox made and something still needs, newest first.
    pub fn made_by(&self, sandbox: &SandboxId) -> Vec<Version> {
        let tree = self.tree.lock();
        let ids = tree.by_sandbox.get(sandbox).into_iter().flatten();
        let mut own: Vec<_> = ids.map(|id| tree.by_id[id].0.clone()).collect();
        own.sort_by_key(|version| std::cmp::Reverse(version.order()));
        own
    }

    pub fn bytes_made_by(&self, sandbox: &SandboxId) -> u64 {
        let own = self.made_by(sandbox);
        own.iter().map(|it| it.details.layer.bytes()).sum()
    }

    /// Those that it can be rolled back to, newest first.
    pub fn listed_for(&self, sandbox: &SandboxId) -> Vec<Version> {
        let mut own = self.made_by(sandbox);
        own.retain(|version| version.listed);
        own
    }

    /// As [`Versions::listed_for`], each with the bytes that it keeps: its own layer, and those of
    /// deleted versions that it is the oldest to build on.
    pub fn listed_with_bytes(&self, sandbox: &SandboxId) -> Vec<(Version, u64)> {
        let (listed, deleted): (Vec<_>, Vec<_>) =
            self.made_by(sandbox).into_iter().partition(|it| it.listed);
        let mut deleted = HashMap::<_, _>::from_iter(deleted.iter().map(|it| (&it.id, it)));
        let mut sized = Vec::new();
        for version in listed.into_iter().rev() {
            let lineage =
                std::iter::successors(Some(&version), |it| deleted.remove(it.parent.as_ref()?));
            let bytes = lineage.map(|it| it.details.layer.bytes()).sum();
            sized.push((version, bytes));
        }
        sized.reverse();
        sized
    }

    pub fn check_listed(&self, sandbox: &SandboxId, id: &VersionId) -> Result<()> {
        match self.get(id) {
            Some(version) if version.listed && version.is_of(sandbox) => Ok(()),
            _ => Err(Error::NotFound(format!(
                "version {id:?} was not found; `postern versions {sandbox}` lists the ones that exist"
            ))),
        }
    }

    /// A sandbox's own versions, and other sandboxes' that lie beneath `head`.
    pub fn charged_to(&self, sandbox: &SandboxId, head: Option<&VersionId>) -> Vec<Version> {
        let chain = head.and_then(|head| self.unchecked_chain(head).ok());
        let beneath = chain.into_iter().flat_map(Chain::into_versions);
        let mut all = self.made_by(sandbox);
        all.extend(beneath.filter(|version| version.sandbox.is_some()));
        all
    }

    pub async fn chain_beneath(&self, origin: Origin<'_>) -> Result<Chain> {
        self.chain(origin.parent.ok_or_else(|| no_version(""))?)
            .await
    }

    pub async fn chain(&self, tip: &VersionId) -> Result<Chain> {
        let chain = self.gather(tip).await?;
        blocking(move || {
            for (version, folder) in &chain.0 {
                let (id, path) = (&version.id, folder.path.display());
                let verified = folder.verify(&version.details.layer.files);
                verified.map_err(|error| match error.kind() {
                    ErrorKind::InvalidData | ErrorKind::NotFound => Error::Damaged(format!(
                        "version {id} is damaged ({error}, in {path}); {DAMAGE_REMEDY}"
                    )),
                    _ => Error::Failed(format!("cannot read version {id} in {path}: {error}")),
                })?;
            }
            Ok(chain)
        })
        .await?
    }

    pub(crate) fn unchecked_chain(&self, tip: &VersionId) -> Result<Chain> {
        let tree = self.tree.lock();
        let tip = tree.by_id.get(tip).ok_or_else(|| self.missing(tip))?;
        let parent = |(version, _): &&(Version, _)| tree.by_id.get(version.parent.as_ref()?);
        let lineage = std::iter::successors(Some(tip), parent).take(tree.by_id.len());
        let mut lineage: Vec<_> = lineage.cloned().collect();
        lineage.reverse();
        // Another node has merged a layer away, and only some of its changes have been read.
        match &lineage[0].0.parent {
            Some(missing) => Err(self.missing(missing)),
            None => Ok(Chain(lineage)),
        }
    }

    fn missing(&self, id: &VersionId) -> Error {
        match self.store.damage_of(ROW, id) {
            Some(cause) => Error::Damaged(format!(
                "version {id} is damaged ({cause}); {DAMAGE_REMEDY}"
            )),
            None => no_version(id),
        }
    }

    /// The worker that can resume this version's memory; `None` if it has only a disk.
    pub fn memory_worker(&self, id: &VersionId) -> Option<WorkerKind> {
        self.tree.lock().by_id.get(id)?.0.details.layer.worker
    }
}

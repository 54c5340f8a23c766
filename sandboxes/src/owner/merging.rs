//! Keeps a sandbox's chain of versions short, so that waking does not slow down with age.

use postern_store::VersionRow;
use postern_vmm_worker::{Saved, merge};
use tokio::task::JoinHandle;

use super::Owner;
use crate::versions::{Draft, Holder, Layer};
use crate::{Context, Result};

/// A template is a root disk and a guest booted from it.
const TEMPLATE_DEPTH: usize = 2;
/// From this many versions of its own, a resting sandbox merges them in the background.
const MERGE_FROM: usize = 3;
/// From this many, a wake waits for the merge, or a sandbox that never rests long would never
/// get one.
const INSIST_FROM: usize = 8;

/// Dropping it abandons the merge, whose draft then deletes itself.
pub(super) struct Merge(JoinHandle<Result<(Draft, Saved)>>);

impl Merge {
    pub async fn finished(&mut self) -> Result<(Draft, Saved)> {
        (&mut self.0).await.context("the merge failed")?
    }
}

impl Owner {
    pub(super) fn own_versions(&self) -> Vec<VersionRow> {
        let lineage = self
            .version
            .iter()
            .flat_map(|tip| self.host.versions.lineage(tip));
        lineage.skip(TEMPLATE_DEPTH).collect()
    }

    pub(super) fn start_merge(&mut self) {
        let Some(tip) = &self.version else { return };
        if self.own_versions().len() < MERGE_FROM || self.host.closing.is_cancelled() {
            return;
        }
        let (draft, chain) = (self.host.versions.draft(), self.host.versions.chain(tip));
        self.merge = Some(Merge(tokio::task::spawn_blocking(move || {
            let draft = draft?;
            let saved = merge(&chain, TEMPLATE_DEPTH, draft.path()).context("the merge failed")?;
            Ok((draft, saved))
        })));
    }

    /// Called before a wake, which must not have its chain changed under it.
    pub(super) async fn conclude_merge(&mut self) {
        if let Some(mut merge) = self.merge.take()
            && self.own_versions().len() >= INSIST_FROM
        {
            self.adopt_merge(merge.finished().await).await;
        }
    }

    pub(super) async fn adopt_merge(&mut self, merged: Result<(Draft, Saved)>) {
        self.merge = None;
        let committed = self.commit_merge(merged).await;
        self.warn("cannot merge its versions", committed);
    }

    async fn commit_merge(&mut self, merged: Result<(Draft, Saved)>) -> Result<()> {
        let (draft, saved) = merged?;
        let (own, versions) = (self.own_versions(), &self.host.versions);
        let layer = Layer {
            parent: own.first().and_then(|oldest| oldest.parent.clone()),
            memory: own.last().and_then(|tip| versions.memory_worker(&tip.id)),
            saved: Some(saved),
        };
        let holder = Holder::Sandbox(&self.sandbox.id);
        let version = versions.commit(draft, layer, holder).await?;
        self.rest_at(version);
        Ok(())
    }
}

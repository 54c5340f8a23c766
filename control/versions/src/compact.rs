//! Rewrites layers without changing what their versions hold, so that waking does not slow down
//! with age, and what a guest has given up does not stay for good.

use std::path::Path;

use postern_common::names::{SandboxId, VersionId};
use postern_common::{Context, Error, Result};
use postern_vmm_worker::{MergedMemory, Saved, WorkerKind, drop_memory, merge};

use crate::chain::Chain;
use crate::tree::Versions;
use crate::version::{Layer, Version};

/// Fewer layers of a similar size are not worth merging.
const MIN_MERGED: usize = 3;
/// Of a sandbox's own layers, however unequal their sizes.
const MAX_OWN: usize = 5;
/// Forks of forks inherit layers. Past this, those are copied too.
const MAX_IN_ALL: usize = 24;
/// An emulated VM copies the memory above the base at every wake.
const MAX_COPIED_AT_WAKE: u64 = 96 << 20;
const MAX_COPIED_PER_FORK: u64 = 4 << 20;

/// Less is not worth rewriting a sandbox's layers for.
const MIN_FREED: u64 = 32 << 20;
/// Linux reports a large release in parts, so a merge can leave a rest. This much of it is worth
/// another, if the layers hold no more than `CHEAP_TO_MERGE`.
const MIN_FREED_REST: u64 = 8 << 20;
const CHEAP_TO_MERGE: u64 = 128 << 20;

/// The layers from `from` up become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    from: usize,
    memory: MergedMemory,
}

impl Versions {
    /// What is due for this sandbox's tip, if anything, and how long the chain is. A merge that only
    /// saves space needs `room` for its result.
    pub fn plan_merge(
        &self,
        tip: &VersionId,
        sandbox: &SandboxId,
        room: u64,
    ) -> Option<(Plan, usize)> {
        let chain = self.unchecked_chain(tip).ok()?;
        let depth = chain.0.len();
        let top_down = chain.0[1..].iter().rev().map(|(version, _)| version);
        let own = top_down.take_while(|version| version.is_of(sandbox));
        let own = Vec::from_iter(own.map(|version| &version.details.layer));
        let sizes = Vec::from_iter(own.iter().map(|layer| layer.bytes()));
        let (base, above) = chain.emulated_memory();
        let is_much_freed = is_much_freed(&own, room);
        // Another node could let a sandbox's memory expire meanwhile, but never a template's.
        let is_on_template =
            chain.0[depth - own.len() - 1].0.sandbox.is_none() && depth <= MAX_IN_ALL;
        let memory = match base {
            // What is left may be little enough to share the template's memory again.
            1.. if is_much_freed && is_on_template => MergedMemory::OnParent,
            _ if above > MAX_COPIED_AT_WAKE.max(base / 2) => MergedMemory::Whole,
            _ => MergedMemory::AsLayered,
        };
        let count = match layers_to_merge(&sizes) {
            _ if sizes.is_empty() => return None,
            _ if depth > MAX_IN_ALL => depth - 1,
            _ if is_much_freed => own.len(),
            0 if memory == MergedMemory::AsLayered => return None,
            count => count.max(1),
        };
        let from = depth - count;
        Some((Plan { from, memory }, depth))
    }

    pub async fn merge(&self, id: &VersionId, plan: Plan) -> Result<()> {
        let Plan { from, memory } = plan;
        let chain = self.chain(id).await?;
        let changed = || Error::Conflict("the chain changed meanwhile".into());
        let parent = chain.0.get(from - 1).ok_or_else(changed)?.0.id.clone();
        let worker = chain.memory_worker();
        let freed_bytes = chain
            .layers()
            .skip(from)
            .map(|(it, _)| it.freed_bytes)
            .sum();
        let write = move |into: &Path| {
            let saved = merge(&chain.folders(), from, memory, into);
            Ok(Saved {
                freed_bytes,
                ..saved.context("the merge failed")?
            })
        };
        let (draft, layer) = self.write_layer(worker, write).await?;
        self.replace_layer(id, draft, &layer, |version, tree| {
            let needs_memory_below = layer.needs_memory_below();
            let is_fit = |(below, _): &(Version, _)| below.has_memory() || !needs_memory_below;
            if version.details.layer.worker != worker
                || !tree.by_id.get(&parent).is_some_and(is_fit)
            {
                return Err(changed());
            }
            version.parent = Some(parent.clone());
            Ok(())
        })
        .await
    }

    /// Merges everything between the root and this version.
    pub async fn flatten(&self, id: &VersionId) -> Result<()> {
        if self.unchecked_chain(id)?.0.len() <= 2 {
            return Ok(());
        }
        let plan = Plan {
            from: 1,
            memory: MergedMemory::AsLayered,
        };
        self.merge(id, plan).await
    }

    /// Lets emulated forks of this version share all of its memory, as KVM's do anyway.
    pub async fn prepare_to_share(&self, id: &VersionId) -> Result<()> {
        let chain = self.unchecked_chain(id)?;
        if chain.emulated_memory().1 <= MAX_COPIED_PER_FORK {
            return Ok(());
        }
        let plan = Plan {
            from: chain.0.len() - 1,
            memory: MergedMemory::Whole,
        };
        self.merge(id, plan).await
    }

    /// Leaves only the disk of this sandbox's automatic versions, and of the forgotten ones
    /// beneath `tip`, but for those whose memory others use.
    pub async fn drop_memory(&self, sandbox: &SandboxId, tip: &VersionId) -> Result<()> {
        let beneath = self.unchecked_chain(tip)?.into_versions().rev();
        let inherited =
            beneath.filter(|it| !it.listed && it.sandbox.is_some() && !it.is_of(sandbox));
        let versions = Vec::from_iter(self.made_by(sandbox).into_iter().chain(inherited));
        let ages = |it: &&Version| it.has_memory() && (it.is_automatic() || !it.listed);
        for version in versions.iter().filter(ages) {
            let id = &version.id;
            let from = self.chain(id).await?.folders().pop().unwrap_or_default();
            let saved = Saved {
                disk_bytes: version.details.layer.disk_bytes,
                ..Saved::default()
            };
            let write = move |into: &Path| {
                drop_memory(&from, into).context("cannot drop memory")?;
                Ok(saved)
            };
            let (draft, layer) = self.write_layer(None, write).await?;
            let dropped = self.replace_layer(id, draft, &layer, |now, tree| {
                let builds_on_it = |(child, _): &(Version, _)| {
                    child.parent.as_ref() == Some(id) && child.details.layer.needs_memory_below()
                };
                if now.details.layer.folder != version.details.layer.folder
                    || tree.by_id.values().any(builds_on_it)
                {
                    return Err(Error::Conflict("its memory is in use".into()));
                }
                Ok(())
            });
            match dropped.await {
                Ok(()) => tracing::info!(
                    "sandbox {sandbox}: deleted the memory of version {id} (--memory-expiry)"
                ),
                Err(Error::Conflict(_)) => {}
                failed => return failed,
            }
        }
        Ok(())
    }
}

impl Chain {
    /// The bytes in the base layer of emulated memory, and in the layers above it.
    fn emulated_memory(&self) -> (u64, u64) {
        let layers: Vec<_> = self.layers().map(|(layer, _)| layer).collect();
        let base = layers.iter().rposition(|layer| layer.is_memory_base);
        let is_emulated = self.memory_worker() == Some(WorkerKind::Emulated);
        let Some(base) = base.filter(|_| is_emulated) else {
            return (0, 0);
        };
        let above = layers[base + 1..].iter().map(|layer| layer.memory_bytes);
        (layers[base].memory_bytes, above.sum())
    }
}

/// Whether enough of a sandbox's layers, given from the top down, is of no more use. What the
/// lowest has freed is not the sandbox's to delete.
fn is_much_freed(own: &[&Layer], room: u64) -> bool {
    let freed: u64 = own
        .iter()
        .rev()
        .skip(1)
        .map(|layer| layer.freed_bytes)
        .sum();
    let stored: u64 = own.iter().map(|layer| layer.bytes()).sum();
    let follows_release = own.last().is_some_and(|it| it.freed_bytes >= MIN_FREED);
    let enough = match stored {
        ..=CHEAP_TO_MERGE if follows_release => MIN_FREED_REST,
        _ => MIN_FREED.max(stored / 4),
    };
    freed >= enough && stored.saturating_sub(freed) <= room
}

/// How many of the top layers to merge, given their sizes from the top down. A layer joins only
/// once those above it have grown comparable, so that a large one is seldom rewritten.
fn layers_to_merge(sizes: &[u64]) -> usize {
    let sum = |count: usize| sizes[..count].iter().sum::<u64>() as f64;
    // The steps between neighbours must span the sizes within the layers allowed.
    let span = sum(sizes.len()) / sum(sizes.len().min(1)).max(1.0);
    let step = span.powf(1.0 / MAX_OWN as f64).max(2.0);
    let is_comparable = |&count: &usize| sizes[count] as f64 <= step * sum(count);
    let count = 1 + (1..sizes.len()).take_while(is_comparable).count();
    match sizes.len() {
        length if length > MAX_OWN => count.max(length - MAX_OWN + 2),
        _ if count >= MIN_MERGED => count,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_a_large_release_is_merged_away_while_that_is_cheap() {
        let layer = |stored: u64, freed: u64| Layer {
            folder: String::new(),
            worker: None,
            is_memory_base: false,
            memory_bytes: stored << 20,
            disk_bytes: 0,
            freed_bytes: freed << 20,
            files: Default::default(),
        };
        let is_due = |lowest| is_much_freed(&[&layer(4, 24), &lowest], u64::MAX);
        assert!(is_due(layer(100, 750)));
        assert!(!is_due(layer(100, 0)) && !is_due(layer(1000, 750)));
    }

    #[test]
    fn chains_stay_short_and_a_large_layer_is_left_alone() {
        let (mut sizes, mut rewritten) = (vec![1_000_000], 0);
        for freeze in 0..1000 {
            sizes.insert(0, 1 + freeze % 7);
            let merged: u64 = sizes.drain(..layers_to_merge(&sizes)).sum();
            sizes.splice(..0, (merged > 0).then_some(merged));
            rewritten += merged;
            assert!(sizes.len() <= MAX_OWN, "{sizes:?}");
        }
        assert!(
            sizes.ends_with(&[1_000_000]) && rewritten < 100_000,
            "{rewritten}"
        );
    }
}

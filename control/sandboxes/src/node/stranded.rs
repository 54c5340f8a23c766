//! What this node still has of sandboxes that were taken from it.

use std::path::Path;
use std::sync::Arc;

use postern_store::{Holder, Keys, Stranding};
use postern_vmm_worker::Vm;

use crate::run::discard;
use crate::versions::Origin;
use crate::{Context, Host, Keep, Result, Sandboxes, VersionKind};

impl Sandboxes {
    /// Call when a sandbox's row is gone or another node's. Its actor halts it and ends.
    pub(super) fn evict(self: &Arc<Self>, id: &str) {
        let Some(sandbox) = self.by_id(id).filter(|known| known.is_here()) else {
            return;
        };
        sandbox.placement.left.cancel();
        self.moves
            .departed
            .lock()
            .insert(id.to_owned(), Some(sandbox));
        let (all, id) = (self.clone(), id.to_owned());
        tokio::spawn(async move { all.try_to_clear(&id).await });
    }

    /// Keeps the state of such sandboxes as versions, and ends their VMs.
    pub async fn keep_stranded(&self) {
        let ids = Vec::from_iter(self.moves.departed.lock().keys().cloned());
        for id in ids {
            self.try_to_clear(&id).await;
        }
    }

    async fn try_to_clear(&self, id: &str) {
        let _turn = self.moves.locks.lock(id).await;
        if let Err(error) = self.clear_departed(id).await {
            tracing::warn!("sandbox {id}: cannot yet keep what this node has of it: {error}");
        }
    }

    /// Call in the sandbox's turn.
    pub(super) async fn clear_departed(&self, id: &str) -> Result<()> {
        let Some(former) = self.moves.departed.lock().get(id).cloned() else {
            return Ok(());
        };
        if let Some(former) = former {
            former.gone().await;
        }
        let run_dir = self.host.runs.join(id);
        let strandings = self.host.store.strandings().await?;
        if let Some(stranding) = strandings.iter().find(|it| it.sandbox == id) {
            self.host.keep(stranding, &run_dir).await?;
        }
        discard(run_dir).await;
        self.moves.departed.lock().remove(id);
        Ok(())
    }
}

impl Host {
    async fn keep(&self, stranding: &Stranding, run_dir: &Path) -> Result<()> {
        let (versions, id, head) = (&self.versions, &stranding.sandbox, &stranding.version);
        versions.refresh_lineage(head).await?;
        let kept = if stranding.was_running && run_dir.exists() {
            self.save_stranded(stranding, run_dir).await?
        } else {
            if versions.get(head).is_some_and(|it| it.is_of(id)) {
                versions.relabel(head, VersionKind::Stranded).await?;
            }
            head.clone()
        };
        let ending = self.store.end_stranding(id, Some(&kept));
        versions.release(ending).await?;
        tracing::info!("sandbox {id}: another node has it; its state here is version {kept}");
        versions.refresh(&Keys::one(&kept)).await
    }

    async fn save_stranded(&self, stranding: &Stranding, run_dir: &Path) -> Result<String> {
        let origin = Origin {
            parent: Some(&stranding.version),
            sandbox: Some(&stranding.sandbox),
            kind: VersionKind::Stranded,
        };
        let chain = self.versions.chain(&stranding.version).await?;
        let draft = self.versions.draft()?;
        // Its network has no gateway, so nobody hears from it in the moment that it runs.
        let Some(vm) = Vm::adopt(run_dir).await.context("cannot adopt the VM")? else {
            return self.keep_disk(run_dir, origin, Holder::List).await;
        };
        let saved = vm
            .save(&chain.folders(), Keep::Everything, draft.path())
            .await;
        if saved.is_err() {
            // The next try keeps its disk.
            vm.kill().await;
        }
        let saved = saved.context("cannot save the VM")?;
        let layer = draft.seal(Some(vm.kind()), saved).await?;
        let committing = self.versions.commit(draft, layer, origin, Holder::List);
        let kept = committing.await?;
        vm.kill().await;
        Ok(kept)
    }
}

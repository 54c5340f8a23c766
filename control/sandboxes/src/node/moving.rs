//! Taking a sandbox, and letting one go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use parking_lot::Mutex;
use postern_common::KeyedMutex;
use postern_store::{Claim, Keys, OwnedSandbox};

use super::{Recovery, unless_database_hangs};
use crate::sandbox::Request;
use crate::{Context, Error, Keep, Result, Sandbox, Sandboxes, VersionKind};

const DATABASE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Moves {
    pub locks: KeyedMutex,
    /// The sandboxes that were taken from this node and may have left a VM, with any actor.
    pub departed: Mutex<HashMap<String, Option<Arc<Sandbox>>>>,
}

impl Sandboxes {
    /// Makes a sandbox this node's, without waking it. False if a node with a lease has it.
    pub async fn take(self: &Arc<Self>, id: &str) -> Result<bool> {
        let (all, id) = (self.clone(), id.to_owned());
        // To its end, even if whoever asked hangs up.
        let taking = tokio::spawn(async move { all.take_in_turn(&id).await });
        taking.await.context("cannot take the sandbox")?
    }

    /// Saves and uploads what can be while the sandbox runs on. Returns the version.
    pub async fn prepare_move(&self, sandbox: &Sandbox) -> Result<String> {
        let saved = sandbox
            .take(VersionKind::Periodic, Keep::Everything)
            .await?;
        self.host.versions.upload_chain(&saved.version).await?;
        Ok(saved.version)
    }

    async fn take_in_turn(self: &Arc<Self>, id: &str) -> Result<bool> {
        let _turn = self.moves.locks.lock(id).await;
        unless_database_hangs(DATABASE_TIMEOUT, self.catch_up()).await?;
        self.clear_departed(id).await?;
        // If this is cut short after the claim, the next reading shows it, and it is taken anew.
        unless_database_hangs(DATABASE_TIMEOUT, self.claim_and_install(id)).await
    }

    async fn claim_and_install(self: &Arc<Self>, id: &str) -> Result<bool> {
        // A reading from before the claim would look like another node's claim.
        let _no_reading = self.progress.lock().await;
        if self.by_id(id).is_some_and(|known| known.is_here()) {
            return Ok(true);
        }
        if self.host.closing.is_cancelled() {
            return Err(Error::shutting_down());
        }
        self.host.check_fencing_deadline()?;
        if !self.claim(self.row_of(id).await?).await? {
            return Ok(false);
        }
        let keys = self.host.store.key_ids().await?;
        let claimed = self.row_of(id).await?;
        let is_ours = self.is_ours(&claimed);
        if is_ours {
            self.install(claimed, |key| keys.iter().any(|it| it == key));
        }
        Ok(is_ours)
    }

    async fn row_of(&self, id: &str) -> Result<OwnedSandbox> {
        let mut rows = self.host.store.owned_sandboxes(&Keys::one(id)).await?;
        let of_vm = rows.pop().filter(|owned| !owned.row.version.is_empty());
        of_vm.ok_or_else(|| Error::no_sandbox(id))
    }

    async fn claim(&self, owned: OwnedSandbox) -> Result<bool> {
        let (versions, head) = (&self.host.versions, &owned.row.version);
        versions.refresh_lineage(head).await?;
        // With nothing uploaded it stays at its head, where it can be killed or wait for its node.
        let safe = owned.node.as_ref().and_then(|_| versions.safe(head));
        let safe = safe.unwrap_or_else(|| head.clone());
        let recovery = Recovery {
            at: Utc::now(),
            lost_node: owned.node.clone().unwrap_or_default(),
            saved_at: versions.get(&safe).map(|it| it.details.created_at),
            version: safe.clone(),
        };
        let claim = Claim {
            sandbox: &owned.row.id,
            head,
            safe: &safe,
            recovery: &serde_json::to_string(&recovery).context("cannot encode a recovery")?,
        };
        let is_claimed = self.host.store.claim(&claim).await?;
        if is_claimed && owned.node.is_some() && (owned.row.running || *head != safe) {
            let id = &owned.row.id;
            tracing::warn!("sandbox {id}: its node is lost; it goes on from version {safe}");
            self.host.metrics.recoveries.inc();
        }
        Ok(is_claimed)
    }
}

impl Sandbox {
    /// Freezes and uploads it, and leaves it to whichever node takes it. Says whether it ran.
    pub async fn let_go(&self) -> Result<bool> {
        self.ask(Request::Leave).await
    }
}

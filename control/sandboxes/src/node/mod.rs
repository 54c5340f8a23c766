//! A gateway as one node of several.
//!
//! Each node knows every sandbox. Those of other nodes are *mirrors*: they can be read, and
//! answer every request with [`Error::Moved`]. A sandbox changes node only through the database.

mod fencing_deadline;
mod mirror;
mod moving;
mod stranded;

use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_store::Cursor;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::accounts::RemoteQuota;
use crate::{Error, Host, Layer, Result, Sandbox};
pub use fencing_deadline::{FencingDeadline, uptime};
pub use mirror::unless_database_hangs;
pub(crate) use mirror::{Progress, recovery_of};
pub(crate) use moving::Moves;

pub struct Membership {
    pub node: String,
    /// Names what a guest sees of this host.
    pub platform: String,
    pub fencing_deadline: Arc<FencingDeadline>,
    pub bucket: Arc<dyn Bucket>,
    /// From before the host read its first row.
    pub cursor: Cursor,
}

/// Where every node finds the layers that the others wrote.
#[async_trait::async_trait]
pub trait Bucket: Send + Sync {
    async fn upload(&self, place: &str, layer: &Layer, folder: &Path) -> Result<()>;
    /// Into an empty folder.
    async fn download(&self, place: &str, layer: &Layer, folder: &Path) -> Result<()>;
    async fn delete(&self, place: &str) -> Result<()>;
}

/// The last time that a sandbox went on from an older state because its node was lost. Stored as
/// JSON under the database's schema version.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recovery {
    pub at: DateTime<Utc>,
    pub lost_node: String,
    pub version: String,
    pub saved_at: Option<DateTime<Utc>>,
}

#[derive(Default)]
pub(crate) struct NodePlacement {
    pub node: Option<String>,
    pub recovery: Option<Recovery>,
    /// Cancelled once it is not this node's, and so from the start for a mirror.
    pub left: CancellationToken,
    pub fencing_deadline: Option<Arc<FencingDeadline>>,
    /// What a mirror counts for in its owner's account.
    pub share: Mutex<Option<RemoteQuota>>,
}

impl NodePlacement {
    pub fn here(host: &Host, recovery: Option<Recovery>) -> NodePlacement {
        let member = host.member.as_ref();
        NodePlacement {
            node: member.map(|member| member.node.clone()),
            fencing_deadline: member.map(|member| member.fencing_deadline.clone()),
            recovery,
            ..NodePlacement::default()
        }
    }

    /// Whether the sandbox may be used here at this moment.
    pub fn check(&self) -> Result<()> {
        match self.left.is_cancelled() {
            true => Err(Error::Moved),
            false => self
                .fencing_deadline
                .as_deref()
                .map_or(Ok(()), FencingDeadline::check),
        }
    }
}

impl Sandbox {
    /// False for a mirror, and once it has left.
    pub fn is_here(&self) -> bool {
        !self.placement.left.is_cancelled()
    }

    /// `None` outside a cluster, and between two nodes.
    pub fn node(&self) -> Option<&str> {
        self.placement.node.as_deref()
    }

    pub fn recovery(&self) -> Option<&Recovery> {
        self.placement.recovery.as_ref()
    }

    /// The newest version on its present course that another node could wake it from.
    pub fn safe_version(&self, host: &Host) -> Option<String> {
        host.versions.safe(&self.current_version()?)
    }
}

impl Host {
    pub fn membership(&self) -> Option<&Membership> {
        self.member.as_ref()
    }

    /// Call with a version from the database, which another node may only just have made.
    pub async fn learn(&self, version: &str) -> Result<()> {
        self.versions.learn(version).await
    }

    /// Returns once this host has all that the version needs.
    pub async fn fetch(&self, version: &str) -> Result<()> {
        self.versions.chain(version).await.map(drop)
    }

    /// Returns once the bucket has all that the version needs.
    pub async fn upload(&self, version: &str) -> Result<()> {
        self.versions.upload_chain(version).await
    }

    /// Whether the bucket has all that the version needs.
    pub fn is_uploaded(&self, version: &str) -> bool {
        self.versions.is_uploaded(version)
    }

    /// False if it needs a layer that only a lost node has.
    pub async fn is_within_reach(&self, version: &str) -> Result<bool> {
        self.versions.is_within_reach(version).await
    }

    /// How much of what the version needs this host lacks.
    pub fn missing_bytes(&self, version: &str) -> u64 {
        self.versions.missing_bytes(version)
    }

    /// The node that saved the version's memory, if it has any.
    pub fn memory_node(&self, version: &str) -> Option<String> {
        self.versions
            .get(version)
            .filter(|it| it.has_memory())?
            .node
    }

    /// How many layers only this host has.
    pub fn unsent_layers(&self) -> usize {
        self.versions.unsent()
    }

    /// What is left once every VM has grown to its full size. It can be negative.
    pub fn free_memory(&self) -> Result<i64> {
        let taken = self.accounts.running_mib().cast_signed() << 20;
        Ok(self.admission.spare_memory()? - taken)
    }

    /// Whether one more VM would be admitted.
    pub fn has_room(&self) -> bool {
        self.worker().is_ok() && !self.closing.is_cancelled() && self.admission.has_room()
    }

    pub(crate) fn check_fencing_deadline(&self) -> Result<()> {
        self.member
            .as_ref()
            .map_or(Ok(()), |it| it.fencing_deadline.check())
    }

    /// Never returns outside a cluster.
    pub(crate) async fn loses_tenure(&self) -> Error {
        match &self.member {
            Some(member) => member.fencing_deadline.lapses().await,
            None => std::future::pending().await,
        }
        fencing_deadline::lapsed()
    }

    pub(crate) async fn has_tenure(&self) {
        if let Some(member) = &self.member {
            member.fencing_deadline.holds_again().await;
        }
    }
}

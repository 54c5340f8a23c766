//! What is known about one version. Its id stands for its content, and never changes; the layer
//! that holds the content does, when chains are merged.

use chrono::{DateTime, Utc};
use postern_common::names::{SandboxId, VersionId, check_name};
use postern_common::{Context, Result};
use postern_store::{Store, StoredVersion, VersionRow};
use postern_vmm_worker::WorkerKind;
use serde::{Deserialize, Serialize};

use crate::folder::Checksums;

/// The kind of row, in reports of damage.
pub(crate) const ROW: &str = "version";

#[derive(Clone, Debug)]
pub struct Version {
    pub id: VersionId,
    pub parent: Option<VersionId>,
    pub sandbox: Option<SandboxId>,
    pub listed: bool,
    /// In a cluster: the node that wrote its layer, and where in the bucket that is.
    pub node: Option<String>,
    pub prefix: Option<String>,
    pub details: Details,
}

/// Stored as JSON, under the database's schema version and a backup's format number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Details {
    pub kind: VersionKind,
    pub created_at: DateTime<Utc>,
    /// Orders a sandbox's versions, whatever the clock did.
    #[serde(default)]
    pub sequence: u64,
    /// When a snapshot took it as it was, or a rollback returned to it.
    pub asked_for_at: Option<DateTime<Utc>>,
    /// The version that its sandbox was at before, which may be gone.
    pub previous: Option<VersionId>,
    /// The bytes by which it differed from that one.
    pub changed_bytes: u64,
    pub layer: Layer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// Names one content for good, on every host.
    pub folder: String,
    /// The worker that saved memory into it, if any did.
    pub worker: Option<WorkerKind>,
    pub is_memory_base: bool,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Of the layers beneath, what the guest had given up when this one was saved.
    #[serde(default)]
    pub freed_bytes: u64,
    pub files: Checksums,
}

/// Why a version was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VersionKind {
    Template,
    Freeze,
    Snapshot,
    Periodic,
    Fork,
    Backup,
    Reset,
    /// The disk of a VM that ended by itself.
    Stop,
    Expiry,
    /// What a lost node had of a sandbox that went on elsewhere.
    Stranded,
}

impl Layer {
    pub fn bytes(&self) -> u64 {
        self.memory_bytes + self.disk_bytes
    }

    /// Whether it has only the pages that changed since its parent's memory was saved.
    pub(crate) fn needs_memory_below(&self) -> bool {
        self.worker.is_some() && !self.is_memory_base
    }
}

impl Version {
    pub fn has_memory(&self) -> bool {
        self.details.layer.worker.is_some()
    }

    /// Whether retention may delete it.
    pub fn is_automatic(&self) -> bool {
        !matches!(
            self.details.kind,
            VersionKind::Snapshot | VersionKind::Stranded
        )
    }

    /// Among its sandbox's versions, oldest first.
    pub(crate) fn order(&self) -> (u64, DateTime<Utc>) {
        (self.details.sequence, self.details.created_at)
    }

    pub fn is_of(&self, sandbox: &SandboxId) -> bool {
        self.sandbox.as_ref() == Some(sandbox)
    }

    /// Leaves out damaged rows, and reports them.
    pub(crate) fn read_all(store: &Store, rows: Vec<StoredVersion>) -> Vec<Version> {
        let read = |stored: StoredVersion| {
            let id = stored.row.id.clone();
            let version = Version::decode(stored);
            match &version {
                Ok(_) => store.clear_damage(ROW, &id),
                Err(error) => store.report_damage(ROW, &id, error),
            }
            version.ok()
        };
        rows.into_iter().filter_map(read).collect()
    }

    pub(crate) fn decode(StoredVersion { row, node, prefix }: StoredVersion) -> Result<Version> {
        let details: Details =
            serde_json::from_str(&row.details).context("its row cannot be read")?;
        // Deleting the version deletes whatever this names.
        check_name("layer", &details.layer.folder)?;
        Ok(Version {
            details,
            id: VersionId::from_raw(row.id),
            parent: row.parent.map(VersionId::from_raw),
            sandbox: row.sandbox.map(SandboxId::from_raw),
            listed: row.listed,
            node,
            prefix,
        })
    }

    pub(crate) fn to_row(&self) -> Result<VersionRow> {
        Ok(VersionRow {
            id: self.id.to_string(),
            parent: self.parent.as_deref().map(str::to_owned),
            sandbox: self.sandbox.as_deref().map(str::to_owned),
            listed: self.listed,
            details: serde_json::to_string(&self.details).context("cannot encode a version")?,
        })
    }
}

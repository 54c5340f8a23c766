//! Copies versions to and from an object store.
//!
//! | Key, under `encrypted/KEY-ID/` | Holds |
//! |---|---|
//! | `backups/ID.json` | The sandbox and the chunks of each of its layers; written last |
//! | `layers/FOLDER.json` | The chunks of one layer, so that a later backup can skip it |
//! | `chunks/NAME` | Blocks of one file, compressed; see `chunks` |
//! | `pending/ID.json`, `locks/` | Backups and removals in progress; see `removal` |
//!
//! Format 1 has the first three at the store's root, in plaintext; it is only read and removed.
//! `cluster/ID/` holds the layers of a cluster's versions; see `layers`.

mod chunks;
mod cipher;
mod entry;
mod folder;
mod layers;
mod location;
mod locks;
mod objects;
mod removal;
mod repository;
mod s3;

use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use futures_util::{StreamExt, stream};
use postern_common::names::{check_name, new_id};
use postern_common::{Error, Result};
use postern_store::MasterKey;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use cipher::Cipher;
use entry::Entry;
pub use folder::Folder;
pub use layers::Layers;
pub use location::Location;
use objects::Objects;
pub use removal::BackupRemoval;
use removal::Needs;
use repository::{BACKUPS, ChunksByLayer, PENDING, Repository, chunk_names, record_key};

use crate::version::Layer;

const ENCRYPTED: &str = "encrypted";
/// Leads the id of every encrypted backup and the name of every new prefix of a cluster, so that
/// whoever can write to the store cannot put a plaintext one in its stead.
const ENCRYPTED_PREFIX: &str = "v2-";
/// The second attempt is protected by the first one's pending record.
const MAX_ATTEMPTS: usize = 4;
const READS_AT_ONCE: usize = 8;

pub struct Backups {
    root: Objects,
    cipher: Arc<Cipher>,
    is_key_kept: Box<dyn Fn() -> bool + Send + Sync>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub id: String,
    /// Or the volume's id. Empty if the backup cannot be read.
    pub sandbox: String,
    pub name: Option<String>,
    /// Whether it is a volume's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub volume: bool,
    pub created_at: DateTime<Utc>,
    /// Compressed, and only of the chunks that the store lacked.
    pub uploaded_bytes: u64,
    #[serde(default)]
    pub encrypted: bool,
    /// Why the backup cannot be read.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    source: String,
    created_at: DateTime<Utc>,
    uploaded_bytes: u64,
    sandbox: Box<RawValue>,
    chunks: ChunksByLayer,
}

/// Whether a backup's description of its sandbox could be restored.
pub type SandboxCheck = fn(&RawValue) -> Result<()>;

/// A backup that has been found and read.
pub struct Opened {
    pub sandbox: Box<RawValue>,
    repository: Repository,
    chunks: ChunksByLayer,
}

impl Backups {
    /// `is_key_kept` says whether the master key has a copy outside this host.
    pub fn new(
        location: Location,
        master_key: &MasterKey,
        is_key_kept: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Backups {
        Backups {
            root: Objects::new(location),
            cipher: Arc::new(Cipher::new(master_key)),
            is_key_kept: Box::new(is_key_kept),
        }
    }

    /// Call before a sandbox is saved for a backup.
    pub fn check_key(&self) -> Result<()> {
        if !(self.is_key_kept)() {
            return Err(Error::Conflict(
                "backups are encrypted under the master key, whose only copy would be lost with \
                 this host; run `sudo postern master-key export` on the sandbox's gateway and \
                 keep the key elsewhere, or start the gateway with POSTERN_MASTER_KEY"
                    .into(),
            ));
        }
        Ok(())
    }

    /// `sandbox` describes it, with its `name`, and with `volume` if it is one. Each layer comes with
    /// the folder of its files.
    pub async fn save(
        &self,
        source: &str,
        sandbox: Box<RawValue>,
        layers: &[(&Layer, &Path)],
    ) -> Result<Backup> {
        let id = format!("{ENCRYPTED_PREFIX}{}", new_id());
        let mut manifest = Manifest {
            source: source.to_string(),
            created_at: Utc::now(),
            uploaded_bytes: 0,
            sandbox,
            chunks: ChunksByLayer::new(),
        };
        let repository = self.own();
        let pending = record_key(PENDING, &id);
        repository.write(&pending, &Needs::default()).await?;
        let saved = manifest.upload(&repository, &id, layers).await;
        if let Err(error) = repository.objects.delete(&[pending]).await {
            tracing::warn!("the pending record of backup {id} is left to expire: {error}");
        }
        saved.map(|()| manifest.describe(id, true))
    }

    pub async fn open(&self, id: &str) -> Result<Opened> {
        let repository = self.find(id).await?;
        let manifest = repository.read(&record_key(BACKUPS, id)).await?;
        let manifest: Manifest = manifest.ok_or_else(|| no_backup(id))?;
        Ok(Opened {
            sandbox: manifest.sandbox,
            repository,
            chunks: manifest.chunks,
        })
    }

    /// Newest first, with those that cannot be read or whose sandbox fails `check`.
    pub async fn list(&self, check: SandboxCheck) -> Result<Vec<Backup>> {
        let mut repositories = self.encrypted().await?;
        repositories.push(self.plaintext());
        let mut reads = Vec::new();
        for repository in &repositories {
            for record in repository.records(BACKUPS).await? {
                if repository.cipher.is_some() == record.name.starts_with(ENCRYPTED_PREFIX) {
                    reads.push(describe(repository, record, check));
                }
            }
        }
        let backups = stream::iter(reads).buffered(READS_AT_ONCE);
        let backups: Vec<_> = backups.collect().await;
        let mut backups = Vec::from_iter(backups.into_iter().flatten());
        backups.sort_by_key(|backup| std::cmp::Reverse(backup.created_at));
        Ok(backups)
    }

    async fn find(&self, id: &str) -> Result<Repository> {
        check_name("backup", id)?;
        let repositories = if id.starts_with(ENCRYPTED_PREFIX) {
            self.encrypted().await?
        } else {
            vec![self.plaintext()]
        };
        for repository in repositories {
            if repository.objects.exists(&record_key(BACKUPS, id)).await? {
                return Ok(repository);
            }
        }
        Err(no_backup(id))
    }

    /// One for each master key that has used the store, this gateway's first.
    async fn encrypted(&self) -> Result<Vec<Repository>> {
        let is_other_key = |id: &String| {
            *id != self.cipher.key_id && id.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let entries = self.root.list(ENCRYPTED).await?;
        let others = entries.into_iter().map(|it| it.name).filter(is_other_key);
        let others = others.map(|key_id| self.of_key(&key_id));
        Ok(std::iter::once(self.own()).chain(others).collect())
    }

    fn own(&self) -> Repository {
        self.of_key(&self.cipher.key_id)
    }

    fn of_key(&self, key_id: &str) -> Repository {
        Repository {
            objects: self.root.under(&format!("{ENCRYPTED}/{key_id}")),
            cipher: Some(self.cipher.clone()),
        }
    }

    fn plaintext(&self) -> Repository {
        Repository {
            objects: self.root.clone(),
            cipher: None,
        }
    }
}

impl Opened {
    /// Into an empty folder.
    pub async fn download(&self, layer: &Layer, folder: &Path) -> Result<()> {
        let chunks = self.chunks.get(&layer.folder);
        self.repository.download_layer(layer, chunks, folder).await
    }
}

impl Manifest {
    /// The order of the steps keeps a concurrent removal from harming the backup; see `removal`.
    async fn upload(
        &mut self,
        repository: &Repository,
        id: &str,
        layers: &[(&Layer, &Path)],
    ) -> Result<()> {
        let pending = record_key(PENDING, id);
        let record = record_key(BACKUPS, id);
        for _ in 0..MAX_ATTEMPTS {
            for (layer, folder) in layers {
                let uploading = repository.upload_layer(layer, folder, &mut self.uploaded_bytes);
                self.chunks.insert(layer.folder.clone(), uploading.await?);
            }
            let chunks = self.chunks.clone();
            repository.write(&pending, &Needs { chunks }).await?;
            locks::wait_for_removals(repository).await?;
            if !chunks::all_exist(repository, chunk_names(self.chunks.values())).await? {
                continue;
            }
            repository.write(&record, self).await?;
            if repository.objects.exists(&pending).await? {
                return Ok(());
            }
            // A removal took this backup for dead, as after a jump of the store's clock.
            let record = std::slice::from_ref(&record);
            repository.objects.delete(record).await?;
        }
        Err(Error::Failed(
            "the backup's objects keep vanishing from the store; check that nothing else deletes \
             or expires them"
                .into(),
        ))
    }

    fn describe(self, id: String, encrypted: bool) -> Backup {
        #[derive(Deserialize)]
        struct Named {
            name: Option<String>,
            volume: Option<IgnoredAny>,
        }
        let named = serde_json::from_str::<Named>(self.sandbox.get()).ok();
        Backup {
            id,
            sandbox: self.source,
            volume: named.as_ref().is_some_and(|it| it.volume.is_some()),
            name: named.and_then(|it| it.name),
            created_at: self.created_at,
            uploaded_bytes: self.uploaded_bytes,
            encrypted,
            error: None,
        }
    }
}

/// `None` if it has been removed since it was listed.
async fn describe(repository: &Repository, record: Entry, check: SandboxCheck) -> Option<Backup> {
    let encrypted = repository.cipher.is_some();
    let key = record_key(BACKUPS, &record.name);
    let manifest = repository.read::<Manifest>(&key).await.transpose()?;
    match manifest.and_then(|it| check(&it.sandbox).map(|()| it)) {
        Ok(manifest) => Some(manifest.describe(record.name, encrypted)),
        Err(error) => Some(Backup {
            id: record.name,
            sandbox: String::new(),
            name: None,
            volume: false,
            created_at: record.modified.unwrap_or_default(),
            uploaded_bytes: 0,
            encrypted,
            error: Some(error.to_string()),
        }),
    }
}

fn no_backup(id: &str) -> Error {
    Error::NotFound(format!(
        "backup {id:?} was not found; `postern backups` lists the ones that exist"
    ))
}

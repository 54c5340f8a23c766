//! Copies versions to and from an object store.
//!
//! | Key | Holds |
//! |---|---|
//! | `backups/ID.json` | The sandbox and the chunks of each of its layers; written last |
//! | `layers/FOLDER.json` | The chunks of one layer, so that a later backup can skip it |
//! | `chunks/SHA256` | Blocks of one file, compressed; see `chunks` |
//! | `cluster/ID/` | The layers of a cluster's versions; see `layers` |

mod chunks;
mod layers;
mod location;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};
use postern_sandboxes::{
    Context, Error, Keep, Layer, Portable, Result, Sandbox, Sandboxes, check_name, new_id,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use layers::Layers;

const FORMAT: u32 = 1;
const STEP: &str = "the backup store failed";

pub struct Backups {
    store: Arc<dyn ObjectStore>,
}

pub struct Listing {
    pub id: String,
    pub sandbox: String,
    pub name: Option<String>,
    pub created_at: DateTime<Utc>,
    /// Compressed, and only of the chunks that the store lacked.
    pub uploaded_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    source: String,
    created_at: DateTime<Utc>,
    uploaded_bytes: u64,
    sandbox: Portable,
    /// By the layer's folder.
    chunks: BTreeMap<String, LayerChunks>,
}

/// The hashes of each file's chunks.
#[derive(Clone, Serialize, Deserialize)]
struct LayerChunks {
    files: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct Numbered<T> {
    format: u32,
    content: T,
}

impl Backups {
    pub async fn back_up(&self, sandboxes: &Sandboxes, sandbox: &Sandbox) -> Result<Listing> {
        let (portable, chain) = sandboxes.export(sandbox).await?;
        let mut manifest = Manifest {
            source: sandbox.id.clone(),
            created_at: Utc::now(),
            uploaded_bytes: 0,
            sandbox: portable,
            chunks: BTreeMap::new(),
        };
        for (layer, folder) in Vec::from_iter(chain.layers()) {
            let chunks = self
                .upload_layer(layer, folder, &mut manifest.uploaded_bytes)
                .await?;
            manifest.chunks.insert(layer.folder.clone(), chunks);
        }
        let id = new_id();
        self.write(&format!("backups/{id}.json"), &manifest).await?;
        Ok(manifest.listing(id))
    }

    /// `name` replaces the sandbox's own, which is dropped if it is taken.
    pub async fn restore(
        &self,
        sandboxes: &Sandboxes,
        id: &str,
        name: Option<String>,
        keep: Keep,
        must_be_private: bool,
    ) -> Result<Arc<Sandbox>> {
        let Manifest {
            mut sandbox,
            chunks,
            ..
        } = self.manifest(id).await?;
        let is_free = |own: &String| {
            sandboxes
                .find(&postern_sandboxes::qualify(&sandbox.settings.owner, own))
                .is_err()
        };
        sandbox.name = name.or(sandbox.name.filter(is_free));
        sandbox.settings.public &= !must_be_private;
        sandbox.settings.resume();
        // It would otherwise be killed as it arrives.
        sandbox
            .settings
            .deadline
            .take_if(|deadline| deadline.at <= Utc::now());
        let fill = |layer: Layer, folder: &Path| {
            let (folder, chunks) = (folder.to_owned(), chunks.get(&layer.folder));
            async move { self.download_layer(&layer, chunks, &folder).await }
        };
        sandboxes.import(sandbox, keep, fill).await
    }

    /// Newest first.
    pub async fn list(&self) -> Result<Vec<Listing>> {
        let objects: Vec<_> = self
            .store
            .list(Some(&"backups".into()))
            .try_collect()
            .await
            .context(STEP)?;
        let mut listings = Vec::new();
        for object in objects {
            if let Some(id) = object
                .location
                .filename()
                .and_then(|name| name.strip_suffix(".json"))
            {
                listings.push(self.manifest(id).await?.listing(id.to_owned()));
            }
        }
        listings.sort_by_key(|listing| std::cmp::Reverse(listing.created_at));
        Ok(listings)
    }

    async fn upload_layer(
        &self,
        layer: &Layer,
        folder: &Path,
        uploaded: &mut u64,
    ) -> Result<LayerChunks> {
        let key = index_key(layer);
        if let Some(known) = self.read::<LayerChunks>(&key).await?
            && chunks::all_exist(
                &self.store,
                known.files.values().flatten().cloned().collect(),
            )
            .await?
        {
            return Ok(known);
        }
        let mut files = BTreeMap::new();
        for name in layer.files.keys() {
            files.insert(
                name.clone(),
                chunks::upload(&self.store, &folder.join(name), uploaded).await?,
            );
        }
        let chunks = LayerChunks { files };
        self.write(&key, &chunks).await.map(|()| chunks)
    }

    async fn download_layer(
        &self,
        layer: &Layer,
        chunks: Option<&LayerChunks>,
        folder: &Path,
    ) -> Result<()> {
        for (name, file) in &layer.files {
            let hashes = chunks.and_then(|chunks| chunks.files.get(name));
            let hashes = hashes
                .ok_or_else(|| Error::Failed(format!("the backup is damaged: it lacks {name}")))?;
            chunks::download(&self.store, hashes, &folder.join(name), file.size).await?;
        }
        Ok(())
    }

    async fn manifest(&self, id: &str) -> Result<Manifest> {
        check_name("backup", id)?;
        let missing = || {
            Error::NotFound(format!(
                "backup {id:?} was not found; `postern backups` lists the ones that exist"
            ))
        };
        self.read(&format!("backups/{id}.json"))
            .await?
            .ok_or_else(missing)
    }

    async fn write(&self, key: &str, content: &(impl Serialize + Sync)) -> Result<()> {
        let json = serde_json::to_vec(&Numbered {
            format: FORMAT,
            content,
        })
        .context(STEP)?;
        self.store
            .put(&key.into(), json.into())
            .await
            .map(drop)
            .context(STEP)
    }

    async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let bytes = match self.store.get(&key.into()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found.context(STEP)?.bytes().await.context(STEP)?,
        };
        let damaged = format!("{key} in the backup store is damaged");
        let Numbered { format, content } = serde_json::from_slice(&bytes).context(&damaged)?;
        if format != FORMAT {
            return Err(Error::Invalid(format!(
                "{key} has format {format} and this Postern reads format {FORMAT}; use a newer release"
            )));
        }
        serde_json::from_value(content).context(&damaged)
    }
}

fn index_key(layer: &Layer) -> String {
    format!("layers/{}.json", layer.folder)
}

impl Manifest {
    fn listing(self, id: String) -> Listing {
        Listing {
            id,
            sandbox: self.source,
            name: self.sandbox.name,
            created_at: self.created_at,
            uploaded_bytes: self.uploaded_bytes,
        }
    }
}

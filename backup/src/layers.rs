//! The layers of a cluster's versions.
//!
//! | Key, under `cluster/ID/` | Holds |
//! |---|---|
//! | `marker.json` | The cluster's id, by which a node knows that it has the right bucket |
//! | `PLACE/layers/`, `PLACE/chunks/` | One layer, as in a backup |
//!
//! Places share no chunks, so deleting one cannot harm another.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{StreamExt, TryStreamExt};
use object_store::prefix::PrefixStore;
use postern_sandboxes::{Bucket, Context, Error, Layer, Result};

use crate::{Backups, LayerChunks, STEP, index_key};

const MARKER: &str = "marker.json";

pub struct Layers {
    cluster: String,
    root: Backups,
    is_verified: AtomicBool,
}

impl Backups {
    pub fn layers_of(&self, cluster: &str) -> Layers {
        Layers {
            cluster: cluster.into(),
            root: self.under(&format!("cluster/{cluster}")),
            is_verified: AtomicBool::new(false),
        }
    }

    fn under(&self, prefix: &str) -> Backups {
        let store = Arc::new(PrefixStore::new(self.store.clone(), prefix));
        Backups { store }
    }
}

impl Layers {
    /// Call once, before the cluster is founded.
    pub async fn mark(&self) -> Result<()> {
        self.root.write(MARKER, &self.cluster).await
    }

    /// [`Error::Invalid`] if this is not the store that the cluster was founded with.
    pub async fn verify(&self) -> Result<()> {
        if !self.is_verified.load(Ordering::Relaxed) {
            self.root.read::<String>(MARKER).await?.ok_or_else(|| {
                Error::Invalid(format!(
                    "--backup-store has no cluster/{}/{MARKER}; give every node the same store",
                    self.cluster
                ))
            })?;
            self.is_verified.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl Bucket for Layers {
    async fn upload(&self, place: &str, layer: &Layer, folder: &Path) -> Result<()> {
        self.verify().await?;
        let place = self.root.under(place);
        place.upload_layer(layer, folder, &mut 0).await.map(drop)
    }

    async fn download(&self, place: &str, layer: &Layer, folder: &Path) -> Result<()> {
        let place = self.root.under(place);
        let chunks: Option<LayerChunks> = place.read(&index_key(layer)).await?;
        let lost = || Error::Failed(format!("the backup store lacks layer {}", layer.folder));
        let chunks = chunks.ok_or_else(lost)?;
        place.download_layer(layer, Some(&chunks), folder).await
    }

    async fn delete(&self, place: &str) -> Result<()> {
        self.verify().await?;
        let store = &self.root.store;
        let keys = store.list(Some(&place.into())).map_ok(|it| it.location);
        let mut deleted = store.delete_stream(keys.boxed());
        while let Some(outcome) = deleted.next().await {
            if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                outcome.context(STEP)?;
            }
        }
        Ok(())
    }
}

//! Layers in use: a chain that is read, and a draft that is written.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use postern_common::{Context, Result, blocking};
use postern_vmm_worker::{Saved, WorkerKind};

use crate::folder::Folder;
use crate::version::{Layer, Version};

/// A folder being filled. Dropping it deletes the folder.
pub struct Draft {
    pub(crate) name: String,
    pub(crate) folder: Arc<Folder>,
}

/// A version and its ancestors, root first, checked whole. Their folders stay while this does.
#[derive(Clone)]
pub struct Chain(pub(crate) Vec<(Version, Arc<Folder>)>);

impl Chain {
    pub fn folders(&self) -> Vec<PathBuf> {
        self.layers().map(|(_, path)| path.to_owned()).collect()
    }

    pub fn layers(&self) -> impl Iterator<Item = (&Layer, &Path)> {
        let all = self.0.iter();
        all.map(|(version, folder)| (&version.details.layer, &*folder.path))
    }

    pub(crate) fn into_versions(self) -> impl DoubleEndedIterator<Item = Version> {
        self.0.into_iter().map(|(version, _)| version)
    }

    pub fn memory_worker(&self) -> Option<WorkerKind> {
        self.0.last()?.0.details.layer.worker
    }
}

impl Draft {
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Call once it is filled. `worker` saved its memory, if it has any.
    pub async fn seal(&self, worker: Option<WorkerKind>, saved: Saved) -> Result<Layer> {
        let folder = self.folder.clone();
        let files = blocking(move || folder.seal()).await?;
        Ok(Layer {
            folder: self.name.clone(),
            worker,
            is_memory_base: saved.is_memory_base,
            memory_bytes: saved.memory_bytes,
            disk_bytes: saved.disk_bytes,
            freed_bytes: saved.freed_bytes,
            files: files.context("cannot sync a version")?,
        })
    }
}

//! Version folders on disk. A version exists once its files are synced and its row is
//! committed; a folder without a row is a draft, and is deleted.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use postern_store::{Store, TemplateRow, VersionRow};
use postern_vmm_worker::{Saved, WorkerKind};

use crate::names::new_id;
use crate::{Context, Error, Result, blocking, lock};

pub(crate) struct Versions {
    root: PathBuf,
    store: Arc<Store>,
    /// A copy of the table, so that a wake reads no rows.
    rows: Mutex<HashMap<String, VersionRow>>,
}

/// A folder being filled. Dropping it deletes the folder.
pub(crate) struct Draft {
    id: String,
    path: PathBuf,
    committed: bool,
}

/// What a filled draft holds.
pub(crate) struct Layer {
    pub parent: Option<String>,
    /// The worker that saved memory into it, if any did.
    pub memory: Option<WorkerKind>,
    pub saved: Option<Saved>,
}

/// What will point at a new version.
pub(crate) enum Holder<'a> {
    Sandbox(&'a str),
    Template(&'a TemplateRow),
}

impl Versions {
    pub async fn open(root: PathBuf, store: Arc<Store>) -> Result<Versions> {
        let rows = store.versions().await?;
        let rows: HashMap<_, _> = rows.into_iter().map(|row| (row.id.clone(), row)).collect();
        let step = format!("cannot use {}", root.display());
        fs::create_dir_all(&root).context(&step)?;
        let mut drafts = Vec::new();
        for entry in fs::read_dir(&root).context(&step)? {
            let entry = entry.context(&step)?;
            if !rows.contains_key(&*entry.file_name().to_string_lossy()) {
                drafts.push(entry.path());
            }
        }
        // One interrupted import is the most that a database without versions can explain.
        if rows.is_empty() && drafts.len() > 1 {
            return Err(Error::Failed(format!(
                "{} holds saved VMs that the database does not know; start with the database \
                 that belongs to this home, or delete that folder",
                root.display()
            )));
        }
        drafts.iter().for_each(|draft| remove_folder(draft));
        let rows = Mutex::new(rows);
        Ok(Versions { root, store, rows })
    }

    pub fn draft(&self) -> Result<Draft> {
        let id = new_id();
        let path = self.root.join(&id);
        fs::create_dir(&path).context("cannot make a folder for a version")?;
        Ok(Draft {
            id,
            path,
            committed: false,
        })
    }

    /// Makes the draft a version, points `holder` at it and deletes what that leaves unneeded.
    pub async fn commit(
        &self,
        mut draft: Draft,
        layer: Layer,
        holder: Holder<'_>,
    ) -> Result<String> {
        let folders = [draft.path.clone(), self.root.clone()];
        blocking(move || {
            folders
                .iter()
                .try_for_each(|f| fs::File::open(f)?.sync_all())
        })
        .await?
        .context("cannot sync a version")?;
        let bytes = layer.saved.map_or(0, |s| s.memory_bytes + s.disk_bytes);
        let row = VersionRow {
            id: draft.id.clone(),
            parent: layer.parent,
            worker: layer.memory.map(|worker| worker.to_string()),
            bytes: i64::try_from(bytes).unwrap_or(i64::MAX),
        };
        let released = match holder {
            Holder::Sandbox(id) => self.store.advance_sandbox(id, &row).await?,
            Holder::Template(template) => self.store.put_template(template, &row).await?,
        };
        draft.committed = true;
        lock(&self.rows).insert(row.id.clone(), row);
        self.delete(released).await;
        Ok(draft.id.clone())
    }

    /// Deletes the folders of versions whose rows are gone.
    pub async fn delete(&self, released: Vec<String>) {
        for id in released {
            lock(&self.rows).remove(&id);
            let path = self.root.join(id);
            let _ = blocking(move || remove_folder(&path)).await;
        }
    }

    /// `tip` and its ancestors, root first.
    pub fn lineage(&self, tip: &str) -> Vec<VersionRow> {
        let rows = lock(&self.rows);
        let parent = |row: &&VersionRow| rows.get(row.parent.as_ref()?);
        let mut lineage: Vec<_> = std::iter::successors(rows.get(tip), parent)
            .take(rows.len())
            .cloned()
            .collect();
        lineage.reverse();
        lineage
    }

    pub fn chain(&self, tip: &str) -> Vec<PathBuf> {
        let folder = |row: &VersionRow| self.root.join(&row.id);
        self.lineage(tip).iter().map(folder).collect()
    }

    /// The worker that can resume this version's memory; `None` if it has only a disk.
    pub fn memory_worker(&self, id: &str) -> Option<WorkerKind> {
        lock(&self.rows).get(id)?.worker.as_ref()?.parse().ok()
    }
}

impl Draft {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.committed {
            remove_folder(&self.path);
        }
    }
}

/// A folder that cannot be removed only wastes space, and the next start tries again.
pub(crate) fn remove_folder(path: &Path) {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
        _ => {}
    }
}

//! The tree of versions. A version exists once its files are synced and its row is committed.

mod compact;
mod folder;
mod shared;
mod sweep;
mod version;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::Utc;
use parking_lot::Mutex;
use postern_store::{Holder, Keys, Store, StoreError};
use postern_vmm_worker::{Saved, WorkerKind, keep_disk};
use tokio::sync::mpsc;

use crate::accounts::Size;
use crate::names::new_id;
use crate::{Context, Error, Membership, Result, blocking};
use folder::Folder;
pub(crate) use folder::remove_folder;
pub use folder::{Checksum, Checksums, for_each_block};
use shared::Shared;
pub use version::{Details, Layer, Version, VersionKind};

/// As the record of damage calls a row.
const ROW: &str = "version";
const DAMAGE_REMEDY: &str = "roll back to one that does not build on it, or restore a backup";

pub(crate) struct Versions {
    root: PathBuf,
    store: Arc<Store>,
    /// A copy of the table, so that a wake reads no rows.
    tree: Mutex<Tree>,
    /// Keeps the database and `tree` in the same order of changes.
    pub writing: tokio::sync::Mutex<()>,
    shared: Option<Shared>,
}

#[derive(Default)]
struct Tree {
    by_id: HashMap<String, (Version, Arc<Folder>)>,
    by_sandbox: HashMap<String, HashSet<String>>,
    /// In a cluster: this node, and the queue for each version that joins `unsent`.
    uploader: Option<(String, mpsc::UnboundedSender<String>)>,
    unsent: HashSet<String>,
}

/// A folder being filled. Dropping it deletes the folder.
pub(crate) struct Draft {
    name: String,
    folder: Arc<Folder>,
}

/// A version and its ancestors, root first, checked whole. Their folders stay while this does.
#[derive(Clone)]
pub struct Chain(Vec<(Version, Arc<Folder>)>);

/// Where a new version comes from.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub parent: Option<&'a str>,
    /// It is listed among this sandbox's versions.
    pub sandbox: Option<&'a str>,
    pub kind: VersionKind,
}

impl Versions {
    pub async fn open(
        root: PathBuf,
        store: Arc<Store>,
        member: Option<&Membership>,
    ) -> Result<Versions> {
        let (queue, to_upload) = mpsc::unbounded_channel();
        let mut tree = Tree {
            uploader: member.map(|member| (member.node.clone(), queue)),
            ..Tree::default()
        };
        let rows = store.placed_versions(&Keys::All).await?;
        for version in rows
            .into_iter()
            .filter_map(|row| Version::read(&store, row))
        {
            let folder = Folder::new(root.join(&version.details.layer.folder), true);
            tree.insert(version, folder.into());
        }
        fs::create_dir_all(&root).context(&format!("cannot use {}", root.display()))?;
        Ok(Versions {
            root,
            store,
            tree: Mutex::new(tree),
            writing: tokio::sync::Mutex::new(()),
            shared: member.map(|member| Shared {
                node: member.node.clone(),
                bucket: member.bucket.clone(),
                to_upload: to_upload.into(),
            }),
        })
    }

    pub fn draft(&self) -> Result<Draft> {
        self.draft_in(new_id())
    }

    /// Under this name, unless a version has it, even one whose folder is lost.
    pub fn draft_named(&self, name: String) -> Result<Draft> {
        let has_it = |(version, _): &(Version, _)| version.details.layer.folder == name;
        let is_taken = self.tree.lock().by_id.values().any(has_it);
        match is_taken {
            true => self.draft(),
            false => self.draft_in(name).or_else(|_| self.draft()),
        }
    }

    fn draft_in(&self, name: String) -> Result<Draft> {
        let path = self.root.join(&name);
        fs::create_dir(&path).context("cannot make a folder for a version")?;
        let folder = Folder::new(path, false).into();
        Ok(Draft { name, folder })
    }

    /// Makes the layer a version, points `holder` at it and deletes what that leaves unneeded.
    pub async fn commit(
        &self,
        draft: Draft,
        layer: Layer,
        origin: Origin<'_>,
        holder: Holder<'_>,
    ) -> Result<String> {
        let newest = origin
            .sandbox
            .and_then(|it| self.made_by(it).into_iter().next());
        let version = Version {
            id: new_id(),
            parent: origin.parent.map(str::to_owned),
            sandbox: origin.sandbox.map(str::to_owned),
            listed: origin.sandbox.is_some(),
            node: self.node(),
            place: None,
            details: Details {
                kind: origin.kind,
                created_at: Utc::now(),
                sequence: newest.map_or(0, |it| it.details.sequence) + 1,
                asked_for_at: None,
                previous: origin.parent.map(str::to_owned),
                changed_bytes: layer.bytes(),
                layer,
            },
        };
        let (row, id) = (version.to_row()?, version.id.clone());
        self.change(self.store.add_version(&row, holder), |tree| {
            draft.folder.keep(true);
            tree.insert(version, draft.folder);
        })
        .await?;
        Ok(id)
    }

    /// Adds a version with its parent's disk, at least `least_size` large, and no memory.
    pub async fn commit_disk(
        &self,
        origin: Origin<'_>,
        least_size: u64,
        holder: Holder<'_>,
    ) -> Result<String> {
        let (chain, draft) = (
            self.chain(origin.parent.unwrap_or_default()).await?,
            self.draft()?,
        );
        let into = draft.path().to_owned();
        let kept = blocking(move || keep_disk(&chain.folders(), least_size, &into)).await?;
        kept.context("cannot add a disk layer")?;
        let layer = draft.seal(None, Saved::default()).await?;
        self.commit(draft, layer, origin, holder).await
    }

    pub async fn hold(&self, id: &str, holder: Holder<'_>) -> Result<()> {
        self.release(self.store.hold_version(id, holder)).await
    }

    pub async fn unlist(&self, ids: &[String]) -> Result<()> {
        let unlisted = |tree: &mut Tree| {
            for id in ids {
                tree.by_id
                    .entry(id.clone())
                    .and_modify(|(version, _)| version.listed = false);
            }
        };
        self.change(self.store.unlist_versions(ids), unlisted).await
    }

    /// Unlists what this node has written for the sandboxes for which `has_ended` holds.
    pub async fn unlist_sandboxes(&self, has_ended: impl Fn(&str) -> bool) -> Result<()> {
        let node = self.node();
        let is_orphan = |version: &&Version| {
            version.listed
                && version.node == node
                && version.sandbox.as_deref().is_some_and(&has_ended)
        };
        let orphans: Vec<_> = {
            let tree = self.tree.lock();
            let all = tree.by_id.values().map(|(version, _)| version);
            all.filter(is_orphan)
                .map(|version| version.id.clone())
                .collect()
        };
        self.unlist(&orphans).await
    }

    /// Marks a version as one that somebody asked for.
    pub async fn relabel(&self, id: &str, kind: VersionKind) -> Result<()> {
        self.rewrite(id, None, None, |version, _| {
            version.details.kind = kind;
            version.details.asked_for_at = Some(Utc::now());
            Ok(())
        })
        .await
    }

    /// Starts its retention periods again.
    pub async fn renew(&self, id: &str) -> Result<()> {
        self.rewrite(id, None, None, |version, _| {
            version.details.asked_for_at = Some(Utc::now());
            Ok(())
        })
        .await
    }

    /// Runs a change to the database that returns the versions which are no longer needed.
    pub async fn release(
        &self,
        change: impl Future<Output = std::result::Result<Vec<String>, StoreError>>,
    ) -> Result<()> {
        self.change(change, |_| ()).await
    }

    async fn change(
        &self,
        in_store: impl Future<Output = std::result::Result<Vec<String>, StoreError>>,
        in_tree: impl FnOnce(&mut Tree),
    ) -> Result<()> {
        let writing = self.writing.lock().await;
        let released = in_store.await?;
        released
            .iter()
            .for_each(|id| self.store.clear_damage(ROW, id));
        let doomed = self.tree.lock().apply(in_tree, &released);
        drop(writing);
        blocking(move || drop(doomed)).await
    }

    /// Gives a version the draft's files. What is uploaded stays so: they are uploaded first.
    async fn replace_layer(
        &self,
        id: &str,
        draft: Draft,
        layer: &Layer,
        edit: impl Fn(&mut Version, &Tree) -> Result<()>,
    ) -> Result<()> {
        let edit = |version: &mut Version, tree: &Tree| {
            edit(version, tree)?;
            version.details.layer = layer.clone();
            Ok(())
        };
        let rewritten = self.rewrite(id, Some(&draft), None, edit).await;
        let (Some(shared), Err(Error::Conflict(_))) = (&self.shared, &rewritten) else {
            return rewritten;
        };
        self.refresh(&Keys::one(id)).await?;
        if self.get(id).is_none_or(|version| version.place.is_none()) {
            return rewritten;
        }
        let place = self.send(shared, layer, &draft.folder).await?;
        let rewritten = self.rewrite(id, Some(&draft), Some(&place), edit).await;
        if rewritten.is_err() {
            self.store.abandon_upload(&place).await?;
        }
        rewritten
    }

    /// Edits a version as it is at the moment of the change, and gives it the draft's files,
    /// which are uploaded if they have a `place`.
    async fn rewrite(
        &self,
        id: &str,
        draft: Option<&Draft>,
        place: Option<&str>,
        edit: impl FnOnce(&mut Version, &Tree) -> Result<()>,
    ) -> Result<()> {
        let writing = self.writing.lock().await;
        let had_memory = self.memory_worker(id).is_some();
        let (mut version, old_layer, old) = {
            let tree = self.tree.lock();
            let (mut version, folder) =
                tree.by_id.get(id).cloned().ok_or_else(|| no_version(id))?;
            let layer = version.details.layer.clone();
            edit(&mut version, &tree)?;
            (version, layer, folder)
        };
        // New sandboxes take `writing` too, so none can slip in after this check.
        let maker = version.sandbox.as_deref().unwrap_or_default();
        if had_memory
            && !version.has_memory()
            && (self.store.is_version_shared(id, maker).await?
                || self.is_built_on_elsewhere(id).await?)
        {
            return Err(Error::Conflict("its memory is in use".into()));
        }
        let released = self
            .store_rewritten(&mut version, &old_layer, place)
            .await?;
        let new = draft.map_or(old.clone(), |draft| draft.folder.clone());
        old.keep(false);
        new.keep(true);
        let doomed = self
            .tree
            .lock()
            .apply(|tree| tree.insert(version, new), &released);
        drop(writing);
        blocking(move || drop((old, doomed))).await
    }

    fn node(&self) -> Option<String> {
        self.shared.as_ref().map(|shared| shared.node.clone())
    }

    pub fn get(&self, id: &str) -> Option<Version> {
        Some(self.tree.lock().by_id.get(id)?.0.clone())
    }

    /// The version that has this layer directly on `parent`.
    pub fn find_layer(&self, folder: &str, parent: Option<&str>) -> Option<String> {
        let tree = self.tree.lock();
        let mut all = tree.by_id.values().map(|(version, _)| version);
        let found = all.find(|version| {
            version.details.layer.folder == folder && version.parent.as_deref() == parent
        });
        found.map(|version| version.id.clone())
    }

    /// All that this sandbox made and something still needs, newest first.
    pub fn made_by(&self, sandbox: &str) -> Vec<Version> {
        let tree = self.tree.lock();
        let ids = tree.by_sandbox.get(sandbox).into_iter().flatten();
        let mut own: Vec<_> = ids.map(|id| tree.by_id[id].0.clone()).collect();
        own.sort_by_key(|version| std::cmp::Reverse(version.order()));
        own
    }

    pub fn bytes_made_by(&self, sandbox: &str) -> u64 {
        let own = self.made_by(sandbox);
        own.iter().map(|it| it.details.layer.bytes()).sum()
    }

    /// The sizes of a sandbox's own versions, and of other sandboxes' that lie beneath `head`.
    pub fn charged_to(&self, sandbox: &str, head: Option<&str>) -> BTreeMap<String, Size> {
        let beneath = head
            .and_then(|head| self.unchecked_chain(head).ok())
            .into_iter();
        let beneath = beneath
            .flat_map(|chain| chain.0)
            .map(|(version, _)| version);
        let all = self
            .made_by(sandbox)
            .into_iter()
            .chain(beneath.filter(|version| version.sandbox.is_some()));
        all.map(|version| (version.id, Size::from(&version.details.layer)))
            .collect()
    }

    pub async fn chain(&self, tip: &str) -> Result<Chain> {
        let chain = self.gather(tip).await?;
        blocking(move || {
            for (version, folder) in &chain.0 {
                let (id, path) = (&version.id, folder.path.display());
                folder
                    .verify(&version.details.layer.files)
                    .map_err(|error| match error.kind() {
                        ErrorKind::InvalidData | ErrorKind::NotFound => Error::Damaged(format!(
                            "version {id} is damaged ({error}, in {path}); {DAMAGE_REMEDY}"
                        )),
                        _ => Error::Failed(format!("cannot read version {id} in {path}: {error}")),
                    })?;
            }
            Ok(chain)
        })
        .await?
    }

    fn unchecked_chain(&self, tip: &str) -> Result<Chain> {
        let tree = self.tree.lock();
        let tip = tree.by_id.get(tip).ok_or_else(|| self.missing(tip))?;
        let parent = |(version, _): &&(Version, _)| tree.by_id.get(version.parent.as_ref()?);
        let lineage = std::iter::successors(Some(tip), parent).take(tree.by_id.len());
        let mut lineage: Vec<_> = lineage.cloned().collect();
        lineage.reverse();
        // Another node has merged a layer away, and its news is half read.
        match &lineage[0].0.parent {
            Some(missing) => Err(self.missing(missing)),
            None => Ok(Chain(lineage)),
        }
    }

    fn missing(&self, id: &str) -> Error {
        match self.store.damage_of(ROW, id) {
            Some(cause) => Error::Damaged(format!(
                "version {id} is damaged ({cause}); {DAMAGE_REMEDY}"
            )),
            None => no_version(id),
        }
    }

    /// The worker that can resume this version's memory; `None` if it has only a disk.
    pub fn memory_worker(&self, id: &str) -> Option<WorkerKind> {
        self.tree.lock().by_id.get(id)?.0.details.layer.worker
    }
}

impl Tree {
    fn insert(&mut self, version: Version, folder: Arc<Folder>) {
        match &self.uploader {
            Some((node, queue))
                if version.place.is_none() && version.node.as_ref() == Some(node) =>
            {
                if self.unsent.insert(version.id.clone()) {
                    let _ = queue.send(version.id.clone());
                }
            }
            _ => drop(self.unsent.remove(&version.id)),
        }
        if let Some(sandbox) = &version.sandbox {
            self.by_sandbox
                .entry(sandbox.clone())
                .or_default()
                .insert(version.id.clone());
        }
        self.by_id.insert(version.id.clone(), (version, folder));
    }

    /// Returns the folders of the released versions, which vanish once nothing reads them.
    fn apply(&mut self, change: impl FnOnce(&mut Tree), released: &[String]) -> Vec<Arc<Folder>> {
        change(self);
        let mut doomed = Vec::new();
        for (version, folder) in released.iter().filter_map(|id| self.by_id.remove(id)) {
            self.unsent.remove(&version.id);
            let sandbox = version.sandbox.unwrap_or_default();
            if self
                .by_sandbox
                .get_mut(&sandbox)
                .is_some_and(|ids| ids.remove(&version.id) && ids.is_empty())
            {
                self.by_sandbox.remove(&sandbox);
            }
            folder.keep(false);
            doomed.push(folder);
        }
        doomed
    }
}

impl Chain {
    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        self.layers().map(|(_, path)| path.to_owned()).collect()
    }

    pub fn layers(&self) -> impl Iterator<Item = (&Layer, &Path)> {
        self.0
            .iter()
            .map(|(version, folder)| (&version.details.layer, &*folder.path))
    }

    pub(crate) fn memory_worker(&self) -> Option<WorkerKind> {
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
            files: files.context("cannot sync a version")?,
        })
    }
}

fn no_version(id: &str) -> Error {
    Error::NotFound(format!(
        "version {id:?} was not found; it may just have been deleted"
    ))
}

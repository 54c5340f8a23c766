//! The versions that templates are made of, and what a build may ask of the host.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use postern_store::{Holder, StoreError, StoredTemplate, TemplateRow};
use postern_vmm_worker::{Saved, Start, WorkerKind, import_disk};
use tempfile::TempDir;

use crate::accounts::RemoteQuota;
use crate::versions::Origin;
use crate::{Amounts, Checksum, Context, Error, Host, Result, VersionKind, blocking};

const VMLINUX: &str = "vmlinux";
const VMLINUZ: &str = "vmlinuz";
const INITRAMFS: &str = "initramfs";

/// Kept in the root version, so that its sandboxes can boot whatever becomes of the cache.
pub struct BootFiles {
    pub disk: PathBuf,
    pub vmlinux: PathBuf,
    pub vmlinuz: PathBuf,
    pub initramfs: Vec<u8>,
}

/// Counts among an owner's stored bytes until it is dropped.
pub struct Charge {
    _share: RemoteQuota,
}

impl Host {
    /// `entries` gives the cpio entries with which this release's initramfs starts.
    pub fn set_agent(&self, entries: fn() -> Vec<u8>) {
        self.agent.get_or_init(|| entries);
    }

    /// Makes a root version and names it `template`.
    pub async fn import_root(&self, template: &TemplateRow, files: BootFiles) -> Result<String> {
        let draft = self.versions.draft()?;
        let folder = draft.path().to_owned();
        blocking(move || {
            import_disk(&files.disk, &folder).context("cannot import the disk")?;
            let copy = || -> io::Result<()> {
                fs::copy(&files.vmlinux, folder.join(VMLINUX))?;
                fs::copy(&files.vmlinuz, folder.join(VMLINUZ))?;
                fs::write(folder.join(INITRAMFS), &files.initramfs)
            };
            copy().context("cannot copy the kernel")
        })
        .await??;
        let layer = draft.seal(None, Saved::default()).await?;
        (self
            .versions
            .commit(draft, layer, of_template(None), Holder::Template(template)))
        .await
    }

    /// Names `template` a version with the disk of `version`, at least this large, and no memory.
    pub async fn derive_disk(
        &self,
        template: &TemplateRow,
        version: &str,
        size: u64,
    ) -> Result<String> {
        (self
            .versions
            .commit_disk(of_template(Some(version)), size, Holder::Template(template)))
        .await
    }

    pub async fn name_version(&self, template: &TemplateRow, version: &str) -> Result<()> {
        self.versions
            .hold(version, Holder::Template(template))
            .await
    }

    /// Gives a version all of these names or none. Each comes with the fingerprint that it had when
    /// the work began; false if one has been given to something else since.
    pub async fn publish_version(
        &self,
        names: &[(TemplateRow, Option<String>)],
        version: &str,
    ) -> Result<bool> {
        let mut is_published = false;
        let publishing = async {
            let released = self.store.publish_template(names, version).await?;
            is_published = released.is_some();
            Ok::<_, StoreError>(released.unwrap_or_default())
        };
        self.versions.release(publishing).await?;
        Ok(is_published)
    }

    /// Merges the steps that led to this version into one layer.
    pub async fn flatten(&self, version: &str) -> Result<()> {
        self.versions.flatten(version).await
    }

    /// Deletes the variants of a name that were stored up to `until`, and what only they needed.
    pub async fn delete_templates(&self, name: &str, until: DateTime<Utc>) -> Result<()> {
        self.versions
            .release(self.store.delete_templates(name, until))
            .await
    }

    /// Deletes the variants that one build stored under a name.
    pub async fn delete_build(&self, name: &str, fingerprint: &str) -> Result<()> {
        self.versions
            .release(self.store.delete_build(name, fingerprint))
            .await
    }

    /// Deletes those of these rows that still point at the same version.
    pub async fn delete_variants(&self, rows: &[StoredTemplate]) -> Result<()> {
        self.versions
            .release(self.store.delete_variants(rows))
            .await
    }

    /// The size of a version's own layer, and the version beneath it.
    pub fn layer_of(&self, version: &str) -> Option<(u64, Option<String>)> {
        let version = self.versions.get(version)?;
        Some((version.details.layer.bytes(), version.parent))
    }

    /// Whether `disk`, which the root of `version` was imported from, may be a hard link to the
    /// root's own and has changed since. Importing it again would take the damage for content.
    pub async fn shares_damage(&self, version: &str, disk: &Path) -> Result<bool> {
        let parent = |it: &crate::Version| self.versions.get(it.parent.as_ref()?);
        let Some(root) = std::iter::successors(self.versions.get(version), parent).last() else {
            return Ok(false);
        };
        let disk = disk.to_owned();
        let compare = move || -> io::Result<bool> {
            let file = fs::File::open(disk)?;
            if file.metadata()?.nlink() == 1 {
                return Ok(false);
            }
            let now = Checksum::of(&file)?;
            Ok(!root.details.layer.files.values().any(|it| *it == now))
        };
        blocking(compare).await?.context("cannot read the image")
    }

    /// Whatever the owner's cap is.
    pub fn charge(&self, owner: &str, stored_bytes: u64) -> Charge {
        let amounts = Amounts {
            stored_bytes,
            ..Amounts::default()
        };
        Charge {
            _share: self.accounts.of(owner).remote_quota(amounts, 0),
        }
    }

    /// How many more bytes the owner may store, if it has a cap.
    pub fn room_of(&self, owner: &str) -> Option<u64> {
        let statement = self.accounts.statement(owner);
        let cap = statement.caps.stored_bytes?;
        Some(cap.saturating_sub(statement.current.stored_bytes))
    }

    /// The worker that can resume this version's memory; `None` if it has only a disk.
    pub fn memory_worker(&self, version: &str) -> Option<WorkerKind> {
        self.versions.memory_worker(version)
    }

    /// The sandbox that this version is a snapshot of, if any.
    pub fn maker(&self, version: &str) -> Option<String> {
        self.versions.get(version)?.sandbox
    }

    /// A folder on the home's volume, if there is room for `bytes` in it. A restart clears it too.
    pub fn scratch(&self, bytes: u64) -> Result<TempDir> {
        self.admission.admit_bytes(bytes)?;
        TempDir::new_in(&self.scratch).context("cannot make a temporary folder")
    }

    /// How many bytes can be written to the home before its reserve is touched.
    pub fn room(&self) -> Result<u64> {
        self.admission.room()
    }
}

pub(crate) fn of_template(parent: Option<&str>) -> Origin<'_> {
    Origin {
        parent,
        sandbox: None,
        kind: VersionKind::Template,
    }
}

/// Boots the kernel of the chain's root with today's agent, whichever release made the root. An
/// initramfs that has to be amended is kept in the returned folder.
pub(crate) async fn boot_from(host: &Host, chain: &[PathBuf]) -> Result<(Start, TempDir)> {
    let missing = || Error::Failed("the sandbox's version is missing from the database".into());
    let root = chain.first().ok_or_else(missing)?;
    let folder = TempDir::new_in(&host.scratch).context("cannot make a scratch folder")?;
    let (own, amended) = (root.join(INITRAMFS), folder.path().join(INITRAMFS));
    let agent = host.agent.get().copied().unwrap_or(Vec::new);
    let choose = move || -> io::Result<PathBuf> {
        let (archive, agent) = (fs::read(&own)?, agent());
        match archive.starts_with(&agent) {
            true => Ok(own),
            false => fs::write(&amended, [archive, agent].concat()).map(|()| amended),
        }
    };
    let start = Start::Boot {
        vmlinux: root.join(VMLINUX),
        vmlinuz: root.join(VMLINUZ),
        initramfs: blocking(choose)
            .await?
            .context("cannot prepare the initramfs")?,
        arguments: String::new(),
    };
    Ok((start, folder))
}

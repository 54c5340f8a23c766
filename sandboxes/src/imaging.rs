//! The versions that templates are made of, and what a build may ask of the host.

use std::fs;
use std::io;
use std::path::PathBuf;

use chrono::{DateTime, Utc};
use http::{Response, request};
use hyper::body::Incoming;
use postern_broker::Secret;
use postern_netpolicy::Rules;
use postern_store::{Holder, TemplateRow};
use postern_vmm_worker::{Saved, Start, WorkerKind, import_disk};
use tempfile::TempDir;

use crate::versions::Origin;
use crate::{Context, Error, Host, Result, VersionKind, blocking};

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

    /// A request to an image registry. Internal addresses are closed unless `rules` open them.
    pub async fn ask_registry(
        &self,
        request: request::Builder,
        rules: Rules,
    ) -> Result<Response<Incoming>> {
        let url = request.uri_ref().cloned().unwrap_or_default();
        let name = url.host().unwrap_or_default();
        let host: postern_netpolicy::Host =
            name.parse().context("the registry's URL is not valid")?;
        let port = url
            .port_u16()
            .unwrap_or(if url.scheme_str() == Some("http") {
                80
            } else {
                443
            });
        let rules = self.policies.under_ceiling(rules)?;
        let may_dial = |address| rules.opens_registry(host.clone(), port, address, Utc::now());
        let fetched = self
            .broker
            .fetch(request, Secret::new(Vec::new().into()), may_dial)
            .await;
        fetched.context(&format!("cannot reach {name}"))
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

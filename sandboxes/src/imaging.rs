//! The versions that templates are made of: a root disk, and a guest booted from it.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::PathBuf;

use postern_broker::EgressState;
use postern_store::TemplateRow;
use postern_vmm_worker::{Machine, Start, import_disk};

use crate::names::new_id;
use crate::run::{Plan, Run, discard};
use crate::versions::{Holder, Layer};
use crate::{Context, Error, Host, Result, blocking};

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
    /// Makes a root version and names it `template`.
    pub async fn import_root(&self, template: &TemplateRow, files: BootFiles) -> Result<String> {
        let draft = self.versions.draft()?;
        let folder = draft.path().to_owned();
        blocking(move || {
            import_disk(&files.disk, &folder).context("cannot import the disk")?;
            let copy = || -> io::Result<()> {
                fs::copy(&files.vmlinux, folder.join(VMLINUX))?;
                fs::copy(&files.vmlinuz, folder.join(VMLINUZ))?;
                fs::write(folder.join(INITRAMFS), &files.initramfs)?;
                let sync = |name| fs::File::open(folder.join(name))?.sync_all();
                [VMLINUX, VMLINUZ, INITRAMFS].into_iter().try_for_each(sync)
            };
            copy().context("cannot copy the kernel")
        })
        .await??;
        let layer = Layer {
            parent: None,
            memory: None,
            saved: None,
        };
        let holder = Holder::Template(template);
        self.versions.commit(draft, layer, holder).await
    }

    /// Boots `root` with no network access, saves the running guest and names it `template`.
    pub async fn boot_and_save(
        &self,
        template: &TemplateRow,
        root: &str,
        machine: Machine,
    ) -> Result<String> {
        let id = new_id();
        let plan = Plan {
            id: &id,
            policy: self.policies.named("none")?,
            egress: EgressState::default(),
            env: &BTreeMap::new(),
        };
        let run = Run::launch(self, &plan, root, machine).await?;
        let version = self.save(&run, root, Holder::Template(template)).await;
        run.end().await;
        discard(self.runs.join(&id)).await;
        version
    }

    /// Saves the run's VM as a child of `parent`. It stays paused on success and runs on after
    /// any failure.
    pub(crate) async fn save(&self, run: &Run, parent: &str, holder: Holder<'_>) -> Result<String> {
        let vm = run.vm.as_ref().ok_or_else(Error::guarded_cannot_freeze)?;
        let draft = self.versions.draft()?;
        let saved = vm.save(draft.path()).await.context("cannot save the VM")?;
        let layer = Layer {
            parent: Some(parent.to_owned()),
            memory: Some(vm.kind()),
            saved: Some(saved),
        };
        let committed = self.versions.commit(draft, layer, holder).await;
        if committed.is_err() {
            vm.resume().await.context("cannot resume the VM")?;
        }
        committed
    }
}

pub(crate) fn boot_from(chain: &[PathBuf]) -> Result<Start> {
    let missing = || Error::Failed("the sandbox's version is missing from the database".into());
    let root = chain.first().ok_or_else(missing)?;
    Ok(Start::Boot {
        vmlinux: root.join(VMLINUX),
        vmlinuz: root.join(VMLINUZ),
        initramfs: root.join(INITRAMFS),
        arguments: String::new(),
    })
}

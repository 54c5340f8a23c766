//! From a running VM to a committed version.

use std::time::Duration;

use postern_common::names::VersionId;
use postern_common::{Context, Error, Result};
use postern_store::Holder;
use postern_versions::Origin;
use postern_vmm_worker::Keep;

use super::{Run, has_no_vm};

/// A guest must not be able to hold off its own freeze. Both are beside the time to write its cache.
const FLUSH_BEFORE_FULL_SAVE: Duration = Duration::from_secs(10);
const FLUSH_BEFORE_DISK_SAVE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Afterwards {
    StayPaused,
    Resume,
}

impl Run {
    /// Has the guest sync. Also before a save with memory, so that the disk is whole by itself
    /// once that has expired.
    pub async fn flush_guest(&self, keep: Keep) -> Result<()> {
        let time_limit = match keep {
            Keep::Everything => FLUSH_BEFORE_FULL_SAVE,
            Keep::DiskOnly => FLUSH_BEFORE_DISK_SAVE,
        };
        // Linux lets a fifth of its memory be unwritten.
        let cached = self
            .vm
            .as_ref()
            .map_or(0, |vm| u64::from(vm.machine().memory_mib) << 18);
        let time_limit =
            time_limit + Duration::from_secs(cached / self.services.disk_rates.written_bytes);
        let flushing = async { self.agent().await?.flush(false).await };
        tokio::select! {
            _ = tokio::time::timeout(time_limit, flushing) => {}
            () = self.worker_exited() => {}
            () = self.hold_differs_from(None) => {}
        }
        match (keep, self.held()) {
            (Keep::DiskOnly, Some(cause)) => Err(Error::Unavailable(format!(
                "only its memory has its latest writes, since {cause}"
            ))),
            _ => Ok(()),
        }
    }

    /// Saves the VM as a child of `origin.parent`. It runs on after any failure.
    pub async fn save(
        &self,
        origin: Origin<'_>,
        holder: Holder<'_>,
        keep: Keep,
        afterwards: Afterwards,
    ) -> Result<VersionId> {
        let vm = self.vm.as_ref().ok_or_else(has_no_vm)?;
        let versions = &self.services.versions;
        let parent = versions.chain_beneath(origin).await?;
        let draft = versions.draft()?;
        let folders = parent.folders();
        let mut precopy = None;
        if keep == Keep::Everything && afterwards == Afterwards::Resume {
            let copying = vm.precopy(&folders, draft.path());
            precopy = copying.await.context("cannot save the VM")?;
        }
        self.flush_guest(keep).await?;
        let saved = match precopy {
            Some(precopy) => self.save_vm(vm, vm.save_rest(precopy)).await?,
            None => {
                self.save_vm(vm, vm.save(&folders, keep, draft.path()))
                    .await?
            }
        };
        if afterwards == Afterwards::Resume {
            self.resume_vm(vm).await?;
        }
        let commit = async {
            let worker = (keep == Keep::Everything).then(|| vm.kind());
            let layer = draft.seal(worker, saved).await?;
            versions.commit(draft, layer, origin, holder).await
        };
        let committed = commit.await;
        if committed.is_err() {
            self.resume_vm(vm).await?;
        }
        committed
    }
}

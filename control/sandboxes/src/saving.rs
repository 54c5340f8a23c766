//! From a running VM to a committed version.

use std::path::Path;
use std::time::Duration;

use postern_store::Holder;
use postern_vmm_worker::{Keep, salvage};

use crate::run::Run;
use crate::versions::Origin;
use crate::{Context, Error, Host, Result, agent, blocking};

/// A guest must not be able to hold off its own freeze.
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
        tokio::select! {
            _ = tokio::time::timeout(time_limit, agent::settle(self.egress.network(), false)) => {}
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
}

impl Host {
    /// Saves the run's VM as a child of `origin.parent`. It runs on after any failure.
    pub(crate) async fn save(
        &self,
        run: &Run,
        origin: Origin<'_>,
        holder: Holder<'_>,
        keep: Keep,
        afterwards: Afterwards,
    ) -> Result<String> {
        let vm = run.vm.as_ref().ok_or_else(Error::guarded_cannot_freeze)?;
        let parent = self
            .versions
            .chain(origin.parent.unwrap_or_default())
            .await?;
        let draft = self.versions.draft()?;
        run.flush_guest(keep).await?;
        let saved = run
            .save_vm(vm, &parent.folders(), keep, draft.path())
            .await?;
        if afterwards == Afterwards::Resume {
            run.resume_vm(vm).await?;
        }
        let commit = async {
            let layer = draft
                .seal((keep == Keep::Everything).then(|| vm.kind()), saved)
                .await?;
            self.versions.commit(draft, layer, origin, holder).await
        };
        let committed = commit.await;
        if committed.is_err() {
            run.resume_vm(vm).await?;
        }
        committed
    }

    /// Makes a version of the disk that a worker has left in `run_dir`.
    pub(crate) async fn keep_disk(
        &self,
        run_dir: &Path,
        origin: Origin<'_>,
        holder: Holder<'_>,
    ) -> Result<String> {
        let chain = self
            .versions
            .chain(origin.parent.unwrap_or_default())
            .await?;
        let draft = self.versions.draft()?;
        let (from, into) = (run_dir.to_owned(), draft.path().to_owned());
        let saved = blocking(move || salvage(&from, &chain.folders(), &into)).await?;
        let saved = saved.context("cannot keep the disk of a VM that ended")?;
        let layer = draft.seal(None, saved).await?;
        self.versions.commit(draft, layer, origin, holder).await
    }
}

//! Stopping a run from outside: a *halt* when its gateway may have lost it, and a *hold* while it may
//! not grow. Tasks of their own do that, since the run's actor may be waiting for the very
//! database or disk that is gone.

use std::sync::Arc;

use postern_common::{Context, Result};
use postern_netpolicy::Rules;
use postern_vmm_worker::{Saved, Vm};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::{Run, watcher};
use crate::waiting::WaitCause;

/// Separate locks for the network and the VM, so that closing the network never waits behind a save.
#[derive(Default)]
pub(crate) struct Fence {
    halted: watch::Sender<bool>,
    held: watch::Sender<Option<WaitCause>>,
    network: Mutex<()>,
    /// True from a save until the resume after it, when nothing else may touch the VM.
    machine: Mutex<bool>,
    pub lifted: CancellationToken,
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.lifted.cancel();
    }
}

impl Run {
    pub fn fenced(self) -> Arc<Run> {
        let run = Arc::new(self);
        let watching = watcher::watch(Arc::downgrade(&run));
        tokio::spawn(run.fence.lifted.clone().run_until_cancelled_owned(watching));
        let (services, watched) = (run.services.clone(), Arc::downgrade(&run));
        let mut halted = run.fence.halted.subscribe();
        let watching = async move {
            while halted.wait_for(|halted| !halted).await.is_ok() {
                services.ownership.lapses().await;
                match watched.upgrade() {
                    Some(run) => run.halt().await,
                    None => return,
                }
            }
        };
        tokio::spawn(run.fence.lifted.clone().run_until_cancelled_owned(watching));
        run
    }

    pub fn is_halted(&self) -> bool {
        *self.fence.halted.borrow()
    }

    /// Returns once it is halted, and this gateway owns its sandboxes again.
    pub async fn may_go_on(&self) {
        let _ = self.fence.halted.subscribe().wait_for(|it| *it).await;
        self.services.ownership.holds().await;
    }

    pub fn held(&self) -> Option<WaitCause> {
        *self.fence.held.borrow()
    }

    /// Returns once [`Run::held`] is something else.
    pub async fn hold_differs_from(&self, known: Option<WaitCause>) {
        let mut held = self.fence.held.subscribe();
        let _ = held.wait_for(|it| *it != known).await;
    }

    /// Pauses its VM, or with `None` lets it go on.
    pub async fn hold(&self, cause: Option<WaitCause>) {
        let is_saved = self.fence.machine.lock().await;
        let before = self.fence.held.send_replace(cause);
        let Some(vm) = self.vm.as_ref().filter(|_| !*is_saved && !self.is_halted()) else {
            return;
        };
        match cause {
            Some(cause) => tracing::warn!("sandbox {}: paused, since {cause}", self.id),
            None => tracing::info!("sandbox {}: there is room again, and it goes on", self.id),
        }
        let outcome = match cause {
            Some(_) if before.is_some() => Ok(()),
            Some(_) => vm.pause().await,
            None => vm.resume().await,
        };
        // On a full disk the guest is paused all the same, and only the flush fails.
        if let Err(error) = outcome {
            tracing::warn!("sandbox {}: {error}", self.id);
        }
    }

    /// Stops its traffic both ways and pauses its VM. What cannot be stopped is ended.
    pub async fn halt(&self) {
        self.fence.halted.send_replace(true);
        self.end_leases();
        let close = async {
            let _lock = self.fence.network.lock().await;
            let is_closed = match self.services.policies.closed_rules() {
                _ if !self.is_halted() => true,
                Ok(nothing) => self.egress.apply(nothing.into()).await.is_ok(),
                Err(_) => false,
            };
            if !is_closed {
                self.egress.close().await;
            }
        };
        let pause = async {
            let _lock = self.fence.machine.lock().await;
            if let Some(vm) = self.vm.as_ref().filter(|_| self.is_halted()) {
                pause_or_kill(vm).await;
            }
        };
        tokio::join!(close, pause);
    }

    /// Ends a halt.
    pub async fn go_on(&self, rules: Arc<Rules>) -> Result<()> {
        let _network = self.fence.network.lock().await;
        let mut is_saved = self.fence.machine.lock().await;
        let applied = self.egress.apply(rules).await;
        applied.context("cannot open the sandbox's network")?;
        if let Some(vm) = &self.vm {
            *is_saved = false;
            self.resume_unless_held(vm).await?;
        }
        self.fence.halted.send_replace(false);
        Ok(())
    }

    /// A halted run gets its rules when it goes on.
    pub async fn apply(&self, rules: Arc<Rules>) -> Result<()> {
        let _lock = self.fence.network.lock().await;
        if self.is_halted() {
            return Ok(());
        }
        let applied = self.egress.apply(rules).await;
        applied.context("cannot change the sandbox's network")
    }

    /// Runs a [`Vm::save`], after which a halted or held VM never runs on.
    pub async fn save_vm(
        &self,
        vm: &Vm,
        saving: impl Future<Output = std::result::Result<Saved, postern_vmm_worker::Error>>,
    ) -> Result<Saved> {
        let mut is_saved = self.fence.machine.lock().await;
        let _balloon = self.empty_balloon(vm).await;
        let saved = saving.await;
        *is_saved = saved.is_ok();
        if saved.is_err() && self.is_halted() {
            pause_or_kill(vm).await;
        } else if saved.is_err() && self.held().is_some() {
            let _ = vm.pause().await;
        }
        saved.context("cannot save the VM")
    }

    /// After a save, unless it has been halted since.
    pub async fn resume_vm(&self, vm: &Vm) -> Result<()> {
        let mut is_saved = self.fence.machine.lock().await;
        *is_saved = false;
        if self.is_halted() {
            return Ok(());
        }
        self.resume_unless_held(vm).await
    }

    /// A held VM runs for a moment too, since QEMU cannot be saved twice without that.
    async fn resume_unless_held(&self, vm: &Vm) -> Result<()> {
        vm.resume().await.context("cannot resume the VM")?;
        if self.held().is_some() {
            let _ = vm.pause().await;
        }
        Ok(())
    }
}

async fn pause_or_kill(vm: &Vm) {
    if let Err(error) = vm.pause().await {
        tracing::warn!("ending a VM that cannot be paused: {error}");
        vm.kill().await;
    }
}

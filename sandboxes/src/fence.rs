//! Halting a run when its node's tenure lapses. A task of its own does that, since the run's
//! owner may be waiting for the very database that is gone.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use postern_netpolicy::Rules;
use postern_vmm_worker::{Keep, Saved, Vm};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use crate::run::Run;
use crate::{Context, Host, Result};

/// Two turns, so that a long save does not keep the network open.
#[derive(Default)]
pub(crate) struct Fence {
    halted: watch::Sender<bool>,
    network: Mutex<()>,
    machine: Mutex<()>,
    pub lifted: CancellationToken,
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.lifted.cancel();
    }
}

impl Run {
    pub fn fenced(self, host: &Arc<Host>) -> Arc<Run> {
        let run = Arc::new(self);
        if host.member.is_none() {
            return run;
        }
        let (host, watched) = (host.clone(), Arc::downgrade(&run));
        let mut halted = run.fence.halted.subscribe();
        let watching = async move {
            while halted.wait_for(|halted| !halted).await.is_ok() {
                host.loses_tenure().await;
                match watched.upgrade() {
                    Some(run) => run.halt(&host).await,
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

    pub async fn halts(&self) {
        let _ = self.fence.halted.subscribe().wait_for(|it| *it).await;
    }

    /// Stops its traffic both ways and pauses its VM. What cannot be stopped is ended.
    pub async fn halt(&self, host: &Host) {
        self.fence.halted.send_replace(true);
        self.end_leases();
        let close = async {
            let _turn = self.fence.network.lock().await;
            let nothing = host.policies.named("none").map(|it| Rules::new(it, None));
            let is_closed = match nothing {
                _ if !self.is_halted() => true,
                Ok(nothing) => self.egress.apply(nothing.into()).await.is_ok(),
                Err(_) => false,
            };
            if !is_closed {
                self.egress.close().await;
            }
        };
        let pause = async {
            let _turn = self.fence.machine.lock().await;
            if let Some(vm) = self.vm.as_ref().filter(|_| self.is_halted()) {
                pause_or_kill(vm).await;
            }
        };
        tokio::join!(close, pause);
    }

    /// Ends a halt.
    pub async fn go_on(&self, rules: Arc<Rules>) -> Result<()> {
        let _turns = (
            self.fence.network.lock().await,
            self.fence.machine.lock().await,
        );
        let applied = self.egress.apply(rules).await;
        applied.context("cannot open the sandbox's network")?;
        if let Some(vm) = &self.vm {
            vm.resume().await.context("cannot resume the VM")?;
        }
        self.fence.halted.send_replace(false);
        Ok(())
    }

    /// A halted run gets its rules when it goes on.
    pub async fn apply(&self, rules: Arc<Rules>) -> Result<()> {
        let _turn = self.fence.network.lock().await;
        match self.is_halted() {
            true => Ok(()),
            false => {
                let applied = self.egress.apply(rules).await;
                applied.context("cannot change the sandbox's network")
            }
        }
    }

    /// As [`Vm::save`], but a halted VM never runs on.
    pub async fn save_vm(
        &self,
        vm: &Vm,
        parent: &[PathBuf],
        keep: Keep,
        into: &Path,
    ) -> Result<Saved> {
        let _turn = self.fence.machine.lock().await;
        let saved = vm.save(parent, keep, into).await;
        if saved.is_err() && self.is_halted() {
            pause_or_kill(vm).await;
        }
        saved.context("cannot save the VM")
    }

    /// After a save, unless it has been halted since.
    pub async fn resume_vm(&self, vm: &Vm) -> Result<()> {
        let _turn = self.fence.machine.lock().await;
        match self.is_halted() {
            true => Ok(()),
            false => vm.resume().await.context("cannot resume the VM"),
        }
    }
}

async fn pause_or_kill(vm: &Vm) {
    if let Err(error) = vm.pause().await {
        tracing::warn!("ending a VM that cannot be paused: {error}");
        vm.kill().await;
    }
}

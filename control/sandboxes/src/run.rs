//! One stretch of a sandbox's life, from a wake to the next freeze: a network and, but for a
//! guarded command, a worker.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use chrono::Utc;
use nix::time::ClockId;
use nix::unistd::Pid;
use parking_lot::Mutex;
use postern_broker::{Egress, EgressState};
use postern_netpolicy::{GUEST_MAC, Link, Namespace, Rules};
use postern_vmm_worker::{Launch, Machine, Start, Vm};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::accounts::VmQuota;
use crate::agent::{self, Command, InitRequest};
use crate::console::last_console_lines;
use crate::fence::Fence;
use crate::imaging::boot_from;
use crate::pressure::WaitCause;
use crate::set_aside::note_base;
use crate::versions::remove_folder;
use crate::{Context, Defaults, Error, Host, Result, blocking};

/// Generous, because a loaded host may emulate the guest's CPU.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const WAKE_TIMEOUT: Duration = Duration::from_secs(60);

const VM_ENDED: &str = "the VM ended";

/// What a run starts from.
pub(crate) struct Plan<'a> {
    pub id: &'a str,
    /// Whose account it runs on.
    pub owner: &'a str,
    pub rules: Rules,
    pub egress: EgressState,
    pub env: &'a BTreeMap<String, String>,
    pub defaults: &'a Defaults,
}

pub(crate) struct Run {
    /// Its sandbox's, or its build's.
    pub id: String,
    pub egress: Egress,
    pub vm: Option<Vm>,
    pub number: u64,
    pub fence: Fence,
    vm_quota: Mutex<Option<VmQuota>>,
    usage: Mutex<Usage>,
    released: Notify,
}

struct Usage {
    leases: usize,
    /// When a lease last ended.
    last: Instant,
    /// When the guest was last seen at work.
    worked: Instant,
    /// Shared by the leases given out so far.
    ended: CancellationToken,
}

/// Holds off the idle freeze until dropped.
pub(crate) struct Lease {
    pub run: Arc<Run>,
    pub ended: CancellationToken,
    /// Whether its end leaves the idle time as it was.
    pub is_quiet: bool,
}

impl Run {
    pub async fn guarded(host: &Host, plan: &Plan<'_>, link: Link) -> Result<Run> {
        Ok(Run::new(
            plan.id,
            plan.attach(host, link).await?,
            None,
            None,
        ))
    }

    /// Resumes `version`, or boots it if it has only a disk. The policy is in force before the
    /// guest's first instruction.
    pub async fn launch(
        host: &Host,
        plan: &Plan<'_>,
        version: &str,
        machine: Machine,
    ) -> Result<Run> {
        match Run::launch_once(host, plan, version, machine).await {
            // On several software CPUs, nested ones too, a kernel now and then dies as it starts
            // or resumes. No request has reached it yet, and the version is as it was.
            Err(Error::Failed(cause)) if cause.starts_with(VM_ENDED) => {
                tracing::warn!("sandbox {}: starting again, since {cause}", plan.id);
                Run::launch_once(host, plan, version, machine).await
            }
            launched => launched,
        }
    }

    async fn launch_once(
        host: &Host,
        plan: &Plan<'_>,
        version: &str,
        machine: Machine,
    ) -> Result<Run> {
        let kind = host.worker()?;
        let vm_quota = host.accounts.of(plan.owner).new_vm_quota(machine)?;
        let _room = host.admission.admit_vm(machine)?;
        let pinned = host.versions.chain(version).await?;
        host.check_fencing_deadline()?;
        let chain = pinned.folders();
        let (start, time_limit, _boot_files) = match pinned.memory_worker() {
            None => {
                let (start, files) = boot_from(host, &chain).await?;
                (start, BOOT_TIMEOUT, Some(files))
            }
            Some(_) => (Start::Restore, WAKE_TIMEOUT, None),
        };
        let start_command = plan
            .defaults
            .start
            .clone()
            .filter(|_| pinned.memory_worker().is_none());
        let run_dir = host.runs.join(plan.id);
        let began = Instant::now();
        let egress = plan.attach(host, Link::Tap).await?;
        let network_time = began.elapsed();
        let launched = async {
            std::fs::create_dir(&run_dir).context("cannot make the VM's folder")?;
            note_base(&run_dir, version);
            let network = egress.network();
            let namespace = network.namespace().as_fd().try_clone_to_owned();
            let no_tap = || Error::Failed("the sandbox's network has no tap".into());
            let launch = Launch {
                kind,
                name: plan.id.to_owned(),
                machine,
                chain,
                start,
                run_dir: run_dir.clone(),
                namespace: namespace.context("cannot share the namespace")?,
                tap: network.take_tap().ok_or_else(no_tap)?,
                mac: GUEST_MAC,
            };
            match Vm::launch(launch).await {
                Err(postern_vmm_worker::Error::Incompatible(why)) => Err(Error::Incompatible(why)),
                launched => launched.context("cannot start the VM"),
            }
        };
        let (run, outcome) = match launched.await {
            Ok(vm) => {
                let run = Run::new(plan.id, egress, Some(vm), Some(vm_quota));
                let worker_time = began.elapsed() - network_time;
                let initialised = run.send_init(host, plan, true, time_limit).await;
                tracing::debug!(
                    "sandbox {}: network {network_time:.1?}, worker {worker_time:.1?}, greeting {:.1?}",
                    plan.id,
                    began.elapsed() - network_time - worker_time
                );
                (run, initialised)
            }
            Err(error) => (Run::new(plan.id, egress, None, None), Err(error)),
        };
        if let Err(error) = outcome {
            run.end().await;
            let console = last_console_lines(&run_dir);
            discard(run_dir).await;
            return Err(match error {
                Error::Failed(cause) => Error::Failed(cause + &console),
                other => other,
            });
        }
        if let Some(words) = start_command {
            let command = Command {
                words,
                ..Command::default()
            };
            let starting = async {
                agent::start(run.egress.network(), &command)
                    .await?
                    .next()
                    .await
            };
            // A sandbox whose app is broken must still boot, so that someone can mend it.
            if !matches!(
                run.ask(host, WAKE_TIMEOUT, starting).await,
                Ok(crate::Event::Start { .. })
            ) {
                tracing::warn!("sandbox {}: its start command did not start", plan.id);
            }
        }
        Ok(run)
    }

    /// Takes over a worker that outlived the last gateway. If that fails the worker is killed,
    /// since nobody could reach it.
    pub async fn adopt(host: &Host, plan: &Plan<'_>, vm: Vm, machine: Machine) -> Result<Run> {
        let attached = match Namespace::of_process(vm.pid()).context("cannot find its network") {
            Ok(namespace) => plan.attach(host, Link::Adopt(namespace)).await,
            Err(error) => Err(error),
        };
        let egress = match attached {
            Ok(egress) => egress,
            Err(error) => {
                vm.kill().await;
                return Err(error);
            }
        };
        let vm_quota = host
            .accounts
            .of(plan.owner)
            .vm_quota(machine, cpu_time(&vm));
        let run = Run::new(plan.id, egress, Some(vm), Some(vm_quota));
        // A guest too busy to answer keeps its memory; it got an init request when it woke.
        if let Err(error) = run.send_init(host, plan, true, WAKE_TIMEOUT).await {
            tracing::warn!("sandbox {}: {error}", plan.id);
        }
        Ok(run)
    }

    fn new(id: &str, egress: Egress, vm: Option<Vm>, vm_quota: Option<VmQuota>) -> Run {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        Run {
            id: id.to_owned(),
            egress,
            vm,
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            fence: Fence::default(),
            vm_quota: Mutex::new(vm_quota),
            usage: Mutex::new(Usage {
                leases: 0,
                last: Instant::now(),
                worked: Instant::now(),
                ended: CancellationToken::new(),
            }),
            released: Notify::new(),
        }
    }

    pub async fn send_init(
        &self,
        host: &Host,
        plan: &Plan<'_>,
        drop_connections: bool,
        time_limit: Duration,
    ) -> Result<()> {
        let init_request = InitRequest {
            hostname: plan.id,
            env: plan.environment(),
            defaults: plan.defaults,
            trusted_pem: host.broker.trusted_pem(),
            drop_connections,
        };
        self.ask(
            host,
            time_limit,
            init_request.deliver(self.egress.network()),
        )
        .await
    }

    /// Waits for a call to the agent, for as long as an answer can come and is of use.
    pub async fn ask<T>(
        &self,
        host: &Host,
        time_limit: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let silent = |_| {
            Error::Failed(format!(
                "the guest's agent did not answer within {} s",
                time_limit.as_secs()
            ))
        };
        tokio::select! {
            answer = tokio::time::timeout(time_limit, call) => answer.map_err(silent)?,
            () = self.worker_exited() => Err(Error::Failed(VM_ENDED.into())),
            () = host.closing.cancelled() => Err(Error::shutting_down()),
            lapsed = host.loses_tenure() => Err(lapsed),
        }
    }

    pub async fn worker_exited(&self) {
        match &self.vm {
            Some(vm) => vm.exited().await,
            None => std::future::pending().await,
        }
    }

    pub fn lease(self: &Arc<Run>) -> Lease {
        let mut usage = self.usage.lock();
        usage.leases += 1;
        Lease {
            run: self.clone(),
            ended: usage.ended.clone(),
            is_quiet: false,
        }
    }

    /// Closes the streams of every lease so far. Later leases work, in case the run goes on.
    pub fn end_leases(&self) {
        std::mem::take(&mut self.usage.lock().ended).cancel();
    }

    /// `None` while a request, command or outbound connection is open.
    pub fn used_at(&self) -> Option<Instant> {
        let outbound = self.egress.idle_since()?;
        let usage = self.usage.lock();
        (usage.leases == 0).then(|| usage.last.max(outbound))
    }

    /// As [`Run::used_at`], but the guest's own work counts too.
    pub fn idle_since(&self) -> Option<Instant> {
        Some(self.used_at()?.max(self.usage.lock().worked))
    }

    pub fn note_work(&self) {
        self.usage.lock().worked = Instant::now();
    }

    /// Charges the live disk. Returns how much more its owner's cap allows, which can be negative.
    pub fn count_live_disk(&self, bytes: u64) -> i64 {
        let mut vm_quota = self.vm_quota.lock();
        vm_quota
            .as_mut()
            .map_or(i64::MAX, |it| it.count_live_disk(bytes))
    }

    pub async fn all_leases_released(&self) {
        loop {
            let released = self.released.notified();
            if self.usage.lock().leases == 0 {
                return;
            }
            released.await;
        }
    }

    /// Charges the worker's CPU time. Fails once its owner's budget is used up, or it is held at
    /// its owner's cap on stored bytes.
    pub fn meter(&self) -> Result<()> {
        let (Some(vm), Some(vm_quota)) = (&self.vm, &mut *self.vm_quota.lock()) else {
            return Ok(());
        };
        vm_quota.meter(cpu_time(vm))?;
        match self.held() {
            Some(cause @ WaitCause::StoredCap) => Err(Error::OverLimit {
                code: "cap_reached",
                message: cause.to_string(),
            }),
            _ => Ok(()),
        }
    }

    /// Closes streams, then the worker, then the network. The run's folder stays.
    pub async fn end(&self) {
        self.fence.lifted.cancel();
        self.end_leases();
        let _ = self.meter();
        if let Some(vm) = &self.vm {
            vm.kill().await;
        }
        self.detach().await;
    }

    /// Closes the network and leaves the worker as it is.
    pub async fn detach(&self) {
        self.fence.lifted.cancel();
        self.vm_quota.lock().take();
        self.egress.close().await;
    }
}

impl Plan<'_> {
    async fn attach(&self, host: &Host, link: Link) -> Result<Egress> {
        host.log.set_owner(self.id, self.owner);
        let rules = host.policies.under_ceiling(self.rules.clone())?;
        let egress = host
            .broker
            .attach(self.id, link, rules, self.egress.clone());
        egress.await.context("cannot set up the sandbox's network")
    }

    /// The sandbox's variables, with a placeholder for each credential that asks for one.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let mut env = self.defaults.env.clone();
        env.extend(self.env.clone());
        env.insert("POSTERN_SANDBOX".into(), self.id.into());
        self.rules.add_variables(&mut env, Utc::now());
        env
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = self.run.usage.lock();
        usage.leases -= 1;
        if !self.is_quiet {
            usage.last = Instant::now();
        }
        if usage.leases == 0 {
            self.run.released.notify_waiters();
        }
    }
}

/// As the host counts it, so that a guest cannot understate it. Zero once the worker is gone.
pub(crate) fn cpu_time(vm: &Vm) -> Duration {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(vm.pid().cast_signed()));
    clock
        .and_then(ClockId::now)
        .map(Duration::from)
        .unwrap_or_default()
}

/// Deletes a run's folder, after killing its worker if one is still there.
pub(crate) async fn discard(run_dir: PathBuf) {
    if let Ok(Some(vm)) = Vm::adopt(&run_dir).await {
        vm.kill().await;
    }
    let _ = blocking(move || remove_folder(&run_dir)).await;
}

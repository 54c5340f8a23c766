//! One stretch of a sandbox's life, from a wake to the next freeze: a network and, but for a
//! guarded command, a worker.

mod agent;
mod boot;
mod burst;
mod console;
mod fence;
mod folder;
mod lease;
mod listening;
mod saving;
mod watcher;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use chrono::Utc;
use nix::time::ClockId;
use nix::unistd::Pid;
use parking_lot::Mutex;
use postern_broker::{Approver, Egress, EgressState};
use postern_common::names::{SandboxId, VersionId};
use postern_common::{Context, Error, Result};
use postern_netpolicy::{Attribution, GUEST_MAC, Link, Namespace, Rules};
use postern_protocol::process::{self, ProcessConfig};
use postern_protocol::volumes::VolumeMount;
use postern_tenants::VmQuota;
use postern_vmm_worker::{Launch, Start, Vm};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::services::Services;
use crate::settings::Defaults;
use crate::waiting::WaitCause;
use boot::boot_from;
use burst::Burst;
pub(crate) use burst::{LOW_SHARE, Size};
pub use console::last_console_lines;
use fence::Fence;
pub use folder::discard;
pub(crate) use folder::{match_run, note_base, set_run_aside};
pub use lease::Lease;
pub(crate) use saving::Afterwards;

/// Generous, because a loaded host may emulate the guest's CPU.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const WAKE_TIMEOUT: Duration = Duration::from_secs(60);

/// What a run starts from.
pub(crate) struct Plan<'a> {
    pub id: &'a SandboxId,
    /// It runs on this owner's account.
    pub attribution: Arc<Attribution>,
    pub approver: Option<Arc<dyn Approver>>,
    pub rules: Rules,
    pub egress: EgressState,
    pub env: &'a BTreeMap<String, String>,
    pub defaults: &'a Defaults,
    pub volumes: &'a [VolumeMount],
}

pub(crate) struct Run {
    /// Its sandbox's, or its build's.
    pub id: SandboxId,
    pub egress: Egress,
    pub vm: Option<Vm>,
    pub number: u64,
    pub fence: Fence,
    burst: Option<Burst>,
    /// The log has it for as long as this does.
    _attribution: Arc<Attribution>,
    services: Arc<Services>,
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

impl Run {
    pub async fn guarded(services: &Arc<Services>, plan: &Plan<'_>, link: Link) -> Result<Run> {
        let egress = plan.attach(services, link).await?;
        Ok(Run::new(services, plan, egress, None))
    }

    /// Resumes `version`, or boots it if it has only a disk. The policy is in force before the
    /// guest's first instruction.
    pub async fn launch(
        services: &Arc<Services>,
        plan: &Plan<'_>,
        version: &VersionId,
        size: Size,
    ) -> Result<Run> {
        match Run::launch_once(services, plan, version, size).await {
            // Nested in an emulator, a kernel now and then dies as it starts or resumes.
            // No request has reached it yet, and the version is as it was.
            Err(cause @ Error::VmEnded(_)) => {
                tracing::warn!("sandbox {}: starting again, since {cause}", plan.id);
                Run::launch_once(services, plan, version, size).await
            }
            launched => launched,
        }
    }

    async fn launch_once(
        services: &Arc<Services>,
        plan: &Plan<'_>,
        version: &VersionId,
        size: Size,
    ) -> Result<Run> {
        let kind = services.host.worker()?;
        let account = services.accounts.of(&plan.attribution.owner);
        let vm_quota = account.new_vm_quota(size.base)?;
        let _room = services.host.admit_vm(size.machine)?;
        let pinned = services.versions.chain(version).await?;
        services.ownership.check()?;
        let chain = pinned.folders();
        let (start, time_limit, start_command, _boot_files) = match pinned.memory_worker() {
            None => {
                let (start, files) = boot_from(services, &chain).await?;
                (
                    start,
                    BOOT_TIMEOUT,
                    plan.defaults.start.as_ref(),
                    Some(files),
                )
            }
            Some(_) => (Start::Restore, WAKE_TIMEOUT, None, None),
        };
        let run_dir = services.host.run_dir(plan.id);
        let began = Instant::now();
        let egress = plan.attach(services, Link::Tap).await?;
        let network_time = began.elapsed();
        let launched = async {
            std::fs::create_dir(&run_dir).context("cannot make the VM's folder")?;
            note_base(&run_dir, version);
            let network = egress.network();
            let namespace = network.namespace().as_fd().try_clone_to_owned();
            let no_tap = || Error::Failed("the sandbox's network has no tap".into());
            let launch = Launch {
                kind,
                name: plan.id.to_string(),
                machine: size.machine,
                base_cpus: size.base.cpus,
                disk_rates: services.disk_rates,
                chain,
                start,
                run_dir: run_dir.clone(),
                namespace: namespace.context("cannot share the namespace")?,
                tap: network.take_tap().ok_or_else(no_tap)?,
                mac: GUEST_MAC,
                spare: services.host.take_spare_worker(),
            };
            match Vm::launch(launch).await {
                Err(postern_vmm_worker::Error::Incompatible(why)) => Err(Error::Incompatible(why)),
                launched => launched.context("cannot start the VM"),
            }
        };
        let (run, outcome) = match launched.await {
            Ok(vm) => {
                let run = Run::new(services, plan, egress, Some((vm, vm_quota, size)));
                let worker_time = began.elapsed() - network_time;
                let initialised = run.send_init(plan, true, time_limit).await;
                tracing::debug!(
                    "sandbox {}: network {network_time:.1?}, worker {worker_time:.1?}, init request {:.1?}",
                    plan.id,
                    began.elapsed() - network_time - worker_time
                );
                (run, initialised)
            }
            Err(error) => (Run::new(services, plan, egress, None), Err(error)),
        };
        if let Err(error) = outcome {
            run.end().await;
            let console = last_console_lines(&run_dir);
            discard(run_dir).await;
            return Err(match error {
                Error::Failed(cause) => Error::Failed(cause + &console),
                Error::VmEnded(_) => Error::VmEnded(console),
                other => other,
            });
        }
        if let Some(words) = start_command {
            let start = process::Start {
                process: ProcessConfig::new(words),
                stdin: Some(false),
                ..process::Start::default()
            };
            let starting = async { Ok(run.agent().await?.start(&start, None).await?) };
            // A sandbox whose app is broken must still boot, so that someone can mend it.
            if run.ask(WAKE_TIMEOUT, starting).await.is_err() {
                tracing::warn!("sandbox {}: its start command did not start", plan.id);
            }
        }
        Ok(run)
    }

    /// Takes over a worker that outlived the last gateway. If that fails the worker is killed,
    /// since nobody could reach it.
    pub async fn adopt(
        services: &Arc<Services>,
        plan: &Plan<'_>,
        vm: Vm,
        size: Size,
    ) -> Result<Run> {
        let attaching = async {
            let namespace = Namespace::of_process(vm.pid()).context("cannot find its network")?;
            plan.attach(services, Link::Adopt(namespace)).await
        };
        let egress = match attaching.await {
            Ok(egress) => egress,
            Err(error) => {
                vm.kill().await;
                return Err(error);
            }
        };
        let account = services.accounts.of(&plan.attribution.owner);
        let vm_quota = account.vm_quota(size.base, cpu_time(&vm));
        let run = Run::new(services, plan, egress, Some((vm, vm_quota, size)));
        // A guest too busy to answer keeps its memory; it got an init request when it woke.
        if let Err(error) = run.send_init(plan, true, WAKE_TIMEOUT).await {
            tracing::warn!("sandbox {}: {error}", plan.id);
        }
        Ok(run)
    }

    fn new(
        services: &Arc<Services>,
        plan: &Plan<'_>,
        egress: Egress,
        vm: Option<(Vm, VmQuota, Size)>,
    ) -> Run {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let burst = vm.as_ref().and_then(|(_, _, size)| Burst::of(*size));
        let (vm, vm_quota) = vm.map(|(vm, vm_quota, _)| (vm, vm_quota)).unzip();
        Run {
            id: plan.id.clone(),
            _attribution: plan.attribution.clone(),
            egress,
            vm,
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            fence: Fence::default(),
            burst,
            services: services.clone(),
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
            Some(cause @ WaitCause::StoredCap) => Err(Error::CapReached(cause.to_string())),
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
        if self.vm.is_some() && !self.services.closing.is_cancelled() {
            let host = self.services.host.clone();
            tokio::task::spawn_blocking(move || host.start_spare_worker());
        }
    }

    /// Closes the network and leaves the worker as it is.
    pub async fn detach(&self) {
        self.fence.lifted.cancel();
        self.vm_quota.lock().take();
        self.egress.close().await;
    }
}

impl Plan<'_> {
    async fn attach(&self, services: &Services, link: Link) -> Result<Egress> {
        services.log.attribute(self.id, &self.attribution);
        let rules = services.policies.under_ceiling(self.rules.clone())?;
        let egress = services.broker.attach(
            self.id,
            link,
            rules,
            self.egress.clone(),
            self.approver.clone(),
        );
        egress.await.context("cannot set up the sandbox's network")
    }

    /// The sandbox's variables, with a placeholder for each credential that asks for one.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let mut env = self.defaults.env.clone();
        env.extend(self.env.clone());
        env.insert("POSTERN_SANDBOX".into(), self.id.to_string());
        self.rules.add_variables(&mut env, Utc::now());
        env
    }
}

/// As the host counts it, so that a guest cannot understate it. Zero once the worker is gone.
pub(crate) fn cpu_time(vm: &Vm) -> Duration {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(vm.pid().cast_signed()));
    let used = clock.and_then(ClockId::now);
    used.map_or(Duration::ZERO, Duration::from)
}

pub(crate) fn has_no_vm() -> Error {
    Error::Conflict(
        "a guarded command has no VM, so it has no versions and cannot be frozen".into(),
    )
}

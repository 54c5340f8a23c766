//! A real VM and its network, made without a gateway and taken down again.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use postern_netpolicy::{
    DecisionLog, GUEST_MAC, HostAddresses, Link, LogConfig, Network, Policy, Resolver, Rules,
    SavedNames, Services,
};
use postern_protocol::AGENT_PORT;
use postern_protocol::client::{Client, Connection};
use postern_sandboxes::last_console_lines;
use postern_templates::BaseImage;
use postern_vmm_worker::{
    DiskRates, Keep, Launch, Machine, Platform, Start, Vm, WorkerKind, import_disk,
};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

const MACHINE: Machine = Machine {
    cpus: 1,
    memory_mib: 256,
};
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
const CONNECT_ATTEMPT: Duration = Duration::from_millis(200);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(10);

/// One that allows nothing, with its log in `folder`.
pub async fn closed_network(folder: &Path, link: Link) -> Result<Network> {
    let services = Services {
        resolver: Resolver::new(&[]).context("give `postern up` a --resolver")?,
        log: DecisionLog::open(folder, LogConfig::default(), &Default::default())?,
        host: Arc::new(HostAddresses::new()?),
        spares: Default::default(),
        peers: Default::default(),
    };
    let rules = Arc::new(Rules::from(Policy::parse("doctor", b"allow: []")?));
    Ok(Network::start("doctor", link, rules, SavedNames::default(), services).await?)
}

/// Returns what to put in a report. It works in `cache`, where the disk needs no copy.
pub async fn boot_save_and_restore(
    kind: WorkerKind,
    image: &BaseImage,
    cache: &Path,
) -> Result<String> {
    let scratch = TempDir::with_prefix_in("doctor-", cache)
        .with_context(|| format!("cannot write to {}", cache.display()))?;
    let trial = Trial { kind, scratch };
    let chain = [trial.folder()?, trial.folder()?];
    import_disk(&image.disk, &chain[0])?;
    let initramfs = trial.scratch.path().join("initramfs");
    fs::write(&initramfs, image.initramfs()?)?;
    let boot = Start::Boot {
        vmlinux: image.vmlinux.clone(),
        vmlinuz: image.vmlinuz.clone(),
        initramfs,
        arguments: String::new(),
    };
    let save = async |vm: &Vm| {
        let began = Instant::now();
        let saved = vm.save(&chain[..1], Keep::Everything, &chain[1]).await;
        saved
            .context("the VM booted, but cannot be saved")
            .map(|_| began.elapsed())
    };
    let (booting, saving) = trial.run(&chain[..1], boot, save).await?;
    let restored = trial.run(&chain, Start::Restore, async |_| Ok(())).await;
    let (restoring, ()) =
        restored.context("the VM booted and was saved, but cannot be restored")?;
    let Platform {
        vmm,
        cpu_vendor,
        host_kernel,
        ..
    } = Platform::here(kind)?;
    Ok(format!(
        "booted in {booting:.1?}, saved in {saving:.1?} and restored in {restoring:.1?} \
         ({vmm}, {cpu_vendor} CPU, Linux {host_kernel})"
    ))
}

struct Trial {
    kind: WorkerKind,
    scratch: TempDir,
}

impl Trial {
    fn folder(&self) -> Result<PathBuf> {
        Ok(TempDir::new_in(&self.scratch)?.keep())
    }

    /// Does `work` once the agent has answered, and also returns how long that took.
    async fn run<T>(
        &self,
        chain: &[PathBuf],
        start: Start,
        work: impl AsyncFnOnce(&Vm) -> Result<T>,
    ) -> Result<(Duration, T)> {
        let (network, run_dir) = (
            closed_network(&self.folder()?, Link::Tap).await?,
            self.folder()?,
        );
        let began = Instant::now();
        let vm = Vm::launch(Launch {
            kind: self.kind,
            name: "doctor".into(),
            machine: MACHINE,
            base_cpus: MACHINE.cpus,
            disk_rates: DiskRates::default(),
            chain: chain.into(),
            start,
            run_dir: run_dir.clone(),
            namespace: network.namespace().as_fd().try_clone_to_owned()?,
            tap: network.take_tap().context("its network has no tap")?,
            mac: GUEST_MAC,
            spare: None,
        })
        .await?;
        let working = async {
            let answer = timeout(ANSWER_TIMEOUT, ask_agent(&network)).await;
            answer.context("the guest's agent does not answer")??;
            Ok((began.elapsed(), work(&vm).await?))
        };
        // A worker outlives its parent, so an interruption must end it too.
        let outcome = tokio::select! {
            outcome = working => outcome,
            () = vm.exited() => Err(anyhow!("the VM ended{}", last_console_lines(&run_dir))),
            _ = tokio::signal::ctrl_c() => Err(anyhow!("it was interrupted")),
        };
        vm.kill().await;
        network.close().await;
        outcome
    }
}

async fn ask_agent(network: &Network) -> Result<()> {
    loop {
        if let Ok(Ok(stream)) = timeout(CONNECT_ATTEMPT, network.connect(AGENT_PORT)).await {
            Client::new(Connection::over(stream).await?).ports().await?;
            return Ok(());
        }
        sleep(BETWEEN_ATTEMPTS).await;
    }
}

//! From a request to a running worker.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use crate::console::Console;
use crate::disk::{DiskRates, qcow2};
use crate::error::{Result, Step};
use crate::file::create_private;
use crate::jail::{self, Cgroup, Descriptors, Jail, PendingWorker, Program, Setup};
use crate::process::{Identity, Process};
use crate::record::{self, Guest, LIVE_DISK, Record};
use crate::start::{Start, WorkerInputs};
use crate::version::{Chain, Platform};
use crate::{Error, Machine, WorkerKind, control, emulated, kvm};

/// The kernel reads 2048 bytes, and the workers add their own.
const MAX_ARGUMENTS: usize = 1536;

#[derive(Debug)]
pub struct Launch {
    pub kind: WorkerKind,
    /// Shown in the process list and the cgroup's name: up to 64 letters, digits, `-` and `_`.
    pub name: String,
    pub machine: Machine,
    /// The CPUs that it can count on. It has the machine's others while the host has room.
    pub base_cpus: u32,
    pub disk_rates: DiskRates,
    /// These folders must stay until the launch is over. The worker then has its files open.
    pub chain: Vec<PathBuf>,
    pub start: Start,
    /// An empty folder for the live disk, `serial.log` and the control socket.
    pub run_dir: PathBuf,
    /// The network namespace that the worker runs in.
    pub namespace: OwnedFd,
    /// Opened with `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`, non-blocking.
    pub tap: OwnedFd,
    pub mac: [u8; 6],
    /// A process that was started ahead, which shortens the launch.
    pub spare: Option<PendingWorker>,
}

/// A worker that is ended if it is dropped before someone takes charge of it.
pub(crate) struct Unclaimed(Option<(Record, Process)>);

impl Unclaimed {
    pub fn claim(mut self) -> (Record, Process) {
        self.0.take().expect("only `claim` and `drop` empty it")
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some((record, process)) = &self.0 {
            process.end();
            record.cgroup.remove();
        }
    }
}

impl Launch {
    /// Blocks until the guest runs.
    pub(crate) fn run(self) -> Result<(Unclaimed, Console)> {
        self.validate()?;
        let chain = Chain::open(&self.chain)?;
        if let Start::Restore = self.start {
            chain.memory()?.check_request(self.kind, self.machine)?;
            preload(self.chain.clone());
        }
        let (console, worker_end) = Console::create(&self.run_dir)?;
        match self.start_worker(&chain, worker_end) {
            Ok(worker) => Ok((worker, console)),
            Err(error @ Error::Incompatible(_)) => Err(error),
            Err(error) => match console.startup_output() {
                output if output.is_empty() => Err(error),
                // The worker's own refusal of saved state arrives as text.
                output => Err(
                    match output.strip_prefix(&Error::Incompatible(String::new()).to_string()) {
                        Some(why) => Error::Incompatible(why.into()),
                        None => Error::Worker(output),
                    },
                ),
            },
        }
    }

    fn validate(&self) -> Result<()> {
        self.machine.validate()?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !(1..=jail::MAX_NAME).contains(&self.name.len()) || !self.name.chars().all(allowed) {
            return Err(Error::Invalid(
                "a VM's name takes 1 to 64 letters, digits, - and _".into(),
            ));
        }
        if let Start::Boot { arguments, .. } = &self.start
            && (arguments.len() > MAX_ARGUMENTS || arguments.contains(char::is_control))
        {
            return Err(Error::Invalid(format!(
                "kernel arguments take up to {MAX_ARGUMENTS} bytes, without control characters"
            )));
        }
        Ok(())
    }

    fn start_worker(self, chain: &Chain, console: File) -> Result<Unclaimed> {
        // First, so that it loads while the rest is prepared.
        let spare = self.spare.and_then(PendingWorker::if_usable);
        let pending = spare
            .map_or_else(PendingWorker::spawn, Ok)
            .step("start the worker")?;
        let pid = pending.pid;
        let run_dir = &std::path::absolute(&self.run_dir).step_on("find", &self.run_dir)?;
        let live_path = run_dir.join(LIVE_DISK);
        let restored = matches!(self.start, Start::Restore);

        let mut descriptors = Descriptors::default();
        let network = descriptors.add(self.namespace);
        let inputs = WorkerInputs {
            machine: self.machine,
            chain,
            start: &self.start,
            mac: self.mac,
            disk_rates: self.disk_rates,
            tap: descriptors.add(self.tap),
            control: descriptors.add(control::listen(run_dir)?),
            live_disk: create_live_disk(&live_path, chain).step_on("create", &live_path)?,
            console: &console,
        };
        let (program, contents, feed) = match self.kind {
            WorkerKind::Kvm => {
                let config = kvm::prepare(inputs, &mut descriptors)?;
                (Program::Kvm(config), <_>::default(), None)
            }
            WorkerKind::Emulated => {
                let (invocation, contents, feed) = emulated::prepare(inputs, &mut descriptors)?;
                (Program::Emulated(invocation), contents, feed)
            }
        };

        let (identity, process, cgroup) = identify(&self.name, pid)?;
        let mut worker = Unclaimed(None);
        let record = Record {
            format: record::FORMAT,
            kind: self.kind,
            machine: self.machine,
            process: identity,
            cgroup: cgroup.clone(),
            restored,
            guest: None,
        };
        let (record, _) = worker.0.insert((record, process));
        record.write(run_dir)?;
        cgroup.create(self.machine, self.base_cpus)?;

        let jail = Jail {
            cgroup,
            network,
            user: pending.user,
            mount_point: run_dir.clone(),
            // A full disk with its qcow2 tables, or the device state.
            max_file_size: chain.disk_size() + chain.disk_size() / 64 + jail::MAX_STATE_BYTES,
            contents,
        };
        let setup = Setup {
            name: self.name,
            console: descriptors.add(console),
            jail,
            program,
        };
        pending
            .release(descriptors, &setup)
            .step("set up the worker")?;
        let mut guest: Guest = match self.kind {
            WorkerKind::Kvm => kvm::start(run_dir)?,
            WorkerKind::Emulated => emulated::start(run_dir, pid, chain, feed, self.disk_rates)?,
        };
        if restored {
            // The guest keeps the CPU that it booted on, even on a host that offers more.
            guest.platform = Platform {
                host_kernel: guest.platform.host_kernel,
                ..chain.memory()?.platform.clone()
            };
        }
        record.guest = Some(guest);
        record.write(run_dir)?;
        Ok(worker)
    }
}

/// Beside the launch, which it must neither delay nor fail.
fn preload(folders: Vec<PathBuf>) {
    let preload = move || {
        let chain = Chain::open(&folders)?;
        let snapshot = chain.snapshot();
        snapshot.map(|snapshot| chain.hot_set().preload(&snapshot))
    };
    let _ = std::thread::Builder::new().spawn(preload);
}

fn create_live_disk(path: &Path, chain: &Chain) -> std::io::Result<File> {
    let file = create_private(path)?;
    qcow2::Writer::create(file.try_clone()?, chain.disk_size())?;
    Ok(file)
}

fn identify(name: &str, child: u32) -> Result<(Identity, Process, Cgroup)> {
    Ok((
        Identity::of(child).step("identify the worker")?,
        Process::open(child).step("identify the worker")?,
        Cgroup::plan(&format!("{name}-{child}"))?,
    ))
}

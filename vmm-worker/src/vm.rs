//! The gateway's handle on a running VM.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::poll::PollTimeout;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use crate::console::Console;
use crate::error::{Result, Step};
use crate::memory::HotSet;
use crate::process::Process;
use crate::record::{Guest, LIVE_DISK, Record};
use crate::version::Chain;
use crate::{Error, Keep, Launch, Machine, Precopy, Saved, WorkerKind, emulated, kvm, writeback};

/// What a guest touches this soon after a wake is preloaded at the next.
const HOT_PERIOD: Duration = Duration::from_secs(2);
/// Less is saved in about the time that the guest would lose to the tracking of its writes.
const MIN_PRECOPY_MIB: u32 = 32;

/// Dropping a `Vm` leaves its worker running, to be adopted.
///
/// Run one `save`, `pause` or `resume` at a time, and each to its end. `kill` may come at any moment.
pub struct Vm {
    worker: Arc<Worker>,
    /// Follows the console and the live disk.
    task: AbortHandle,
}

pub(crate) struct Worker {
    pub run_dir: PathBuf,
    pub record: Record,
    pub guest: Guest,
    pub process: AsyncFd<Process>,
    console: Console,
    pub hot: OnceLock<HotSet>,
}

impl Vm {
    /// The guest runs on return. After an error or a cancellation no process is left.
    pub async fn launch(launch: Launch) -> Result<Self, Error> {
        let run_dir = launch.run_dir.clone();
        let (worker, console) = blocking(move || launch.run()).await?;
        let (record, process) = worker.claim();
        let vm = Self::new(run_dir.clone(), record, process, console)?;
        let worker = Arc::downgrade(&vm.worker);
        tokio::spawn(async move {
            tokio::time::sleep(HOT_PERIOD).await;
            tokio::task::spawn_blocking(move || {
                worker.upgrade().map(|worker| worker.hot_set().clone())
            });
        });
        // Off the wake path: after a power cut, `salvage` must find the live disk.
        tokio::task::spawn_blocking(move || {
            for path in [run_dir.join(LIVE_DISK), run_dir.join(".."), run_dir] {
                let _ = File::open(path).and_then(|file| file.sync_all());
            }
        });
        Ok(vm)
    }

    /// Takes charge of a worker that an earlier gateway launched, and resumes it if it was paused.
    /// `None` if it has ended. One that was never fully launched, or does not answer, is ended.
    pub async fn adopt(run_dir: &Path) -> Result<Option<Self>, Error> {
        let run_dir = run_dir.to_owned();
        blocking(move || {
            let Some(record) = Record::read(&run_dir)? else {
                return Ok(None);
            };
            if let Some(process) = Process::find(&record.process).step("find the worker")? {
                if record.guest.is_some() {
                    let console = Console::open(&run_dir)?;
                    match resume(record.kind, &run_dir) {
                        Ok(()) => return Self::new(run_dir, record, process, console).map(Some),
                        Err(error) => tracing::warn!(%error, "ending a worker that cannot resume"),
                    }
                }
                process.end();
            }
            record.cgroup.remove();
            Ok(None)
        })
        .await
    }

    pub fn kind(&self) -> WorkerKind {
        self.worker.record.kind
    }

    pub fn machine(&self) -> Machine {
        self.worker.record.machine
    }

    pub fn pid(&self) -> u32 {
        self.worker.record.process.pid
    }

    /// Pauses the guest and writes what differs from `parent` into the empty folder `into`, unsynced.
    /// The guest stays paused; after an error it runs on.
    ///
    /// `parent` holds what the VM was launched on, or what an earlier save of it kept. The version
    /// shares no file with the VM, so neither is harmed by what happens to the other.
    pub async fn save(&self, parent: &[PathBuf], keep: Keep, into: &Path) -> Result<Saved, Error> {
        let (parent, into) = (parent.to_owned(), into.to_owned());
        self.resume_on_error(move |worker| worker.save(Chain::open(&parent)?, keep, &into))
            .await
    }

    /// Does most of a save with memory while the guest runs, for [`Vm::save_rest`] to finish.
    /// `None`, with `into` still empty, where that would not shorten the pause.
    ///
    /// No other save may come between the two.
    pub async fn precopy(&self, parent: &[PathBuf], into: &Path) -> Result<Option<Precopy>, Error> {
        if self.kind() != WorkerKind::Kvm || self.private_mib() < MIN_PRECOPY_MIB {
            return Ok(None);
        }
        let (worker, parent, into) = (self.worker.clone(), parent.to_owned(), into.to_owned());
        blocking(move || worker.precopy(Chain::open(&parent)?, &into)).await
    }

    /// As [`Vm::save`], with only the memory that the guest has written since.
    pub async fn save_rest(&self, precopy: Precopy) -> Result<Saved, Error> {
        self.resume_on_error(|worker| worker.save_rest(precopy))
            .await
    }

    async fn resume_on_error(
        &self,
        save: impl FnOnce(&Worker) -> Result<Saved> + Send + 'static,
    ) -> Result<Saved> {
        let worker = self.worker.clone();
        blocking(move || {
            save(&worker).inspect_err(|_| {
                if let Err(error) = resume(worker.record.kind, &worker.run_dir) {
                    tracing::warn!(%error, "cannot resume a guest after a failed save");
                }
            })
        })
        .await
    }

    /// Does nothing to a guest that is paused.
    pub async fn pause(&self) -> Result<(), Error> {
        let worker = self.worker.clone();
        blocking(move || match worker.record.kind {
            // An adopted worker of an earlier release has no request that only pauses.
            WorkerKind::Kvm => kvm::pause_and_save(&worker.run_dir),
            WorkerKind::Emulated => emulated::pause(&worker.run_dir),
        })
        .await
    }

    /// Lets a saved or paused guest run on.
    pub async fn resume(&self) -> Result<(), Error> {
        let worker = self.worker.clone();
        blocking(move || resume(worker.record.kind, &worker.run_dir)).await
    }

    /// Whether a write of the guest waits for room on the host's disk. [`Vm::resume`] repeats it.
    pub async fn is_stalled(&self) -> Result<bool, Error> {
        let worker = self.worker.clone();
        blocking(move || match worker.record.kind {
            WorkerKind::Kvm => kvm::is_stalled(&worker.run_dir),
            WorkerKind::Emulated => emulated::is_stalled(&worker.run_dir),
        })
        .await
    }

    /// Asks the guest to do without this much of its memory, unless it would have to kill a program.
    /// Set it to zero before a save.
    pub async fn set_balloon(&self, mib: u32) -> Result<(), Error> {
        let worker = self.worker.clone();
        let bytes = u64::from(mib) << 20;
        let left = worker.record.machine.memory_bytes().saturating_sub(bytes);
        blocking(move || match worker.record.kind {
            _ if !worker.guest.platform.balloon => Ok(()),
            WorkerKind::Kvm => kvm::set_balloon(&worker.run_dir, bytes),
            WorkerKind::Emulated => emulated::set_balloon(&worker.run_dir, left),
        })
        .await
    }

    /// The memory that the host can get back only from this worker.
    pub fn private_mib(&self) -> u32 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()));
        let kib = |line: &str| -> Option<u64> {
            let value = line
                .strip_prefix("RssAnon:")
                .or(line.strip_prefix("VmSwap:"))?;
            value.trim().strip_suffix(" kB")?.parse().ok()
        };
        (status
            .unwrap_or_default()
            .lines()
            .filter_map(kib)
            .sum::<u64>()
            >> 10) as u32
    }

    /// What the guest's writes since its launch take of the host's disk.
    pub fn live_disk_bytes(&self) -> u64 {
        let file = self.worker.run_dir.join(LIVE_DISK).metadata();
        file.map_or(0, |file| file.blocks() * 512)
    }

    /// Returns once the process and its cgroup are gone.
    pub async fn kill(&self) {
        self.worker.process.get_ref().kill();
        self.exited().await;
    }

    /// Waits until the guest has powered off, rebooted, crashed or been killed. Cancel-safe.
    pub async fn exited(&self) {
        // Both fail only while the runtime shuts down.
        let _ = self.worker.process.readable().await;
        let worker = self.worker.clone();
        let _ = tokio::task::spawn_blocking(move || {
            worker.process.get_ref().wait(PollTimeout::ZERO);
            worker.console.drain();
            worker.record.cgroup.remove();
        })
        .await;
    }

    fn new(run_dir: PathBuf, record: Record, process: Process, console: Console) -> Result<Self> {
        let guest = record.guest.clone().ok_or("its launch is incomplete");
        // SAFETY: a `Process` owns its descriptor and never changes it.
        let process = unsafe { AsyncFd::register_with_interest(process, Interest::READABLE) };
        let process = process.map_err(|error| {
            let (process, cause) = error.into_parts();
            process.kill();
            cause
        });
        let worker = Arc::new(Worker {
            run_dir,
            record,
            guest: guest.step("watch the worker")?,
            process: process.step("watch the worker")?,
            console,
            hot: OnceLock::new(),
        });
        let followed = worker.clone();
        let task = tokio::spawn(async move {
            let live_disk = followed.run_dir.join(LIVE_DISK);
            tokio::join!(followed.console.follow(), writeback::follow(live_disk))
        });
        let task = task.abort_handle();
        Ok(Self { worker, task })
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl std::fmt::Debug for Vm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Vm").field("pid", &self.pid()).finish()
    }
}

/// Does nothing to a guest that runs.
fn resume(kind: WorkerKind, run_dir: &Path) -> Result<()> {
    match kind {
        WorkerKind::Kvm => kvm::resume(run_dir),
        WorkerKind::Emulated => emulated::resume(run_dir),
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    // Boxed, so that tokio's task code is compiled once for each `T`, not for each caller.
    let work: Box<dyn FnOnce() -> Result<T> + Send> = Box::new(work);
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.step("finish a VM operation")?
}

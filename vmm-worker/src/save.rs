//! From a worker, or from the disk that it has left, to the files of a version.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::poll::PollTimeout;

use crate::disk::Format;
use crate::error::{Result, Step};
use crate::jail::{FREED_PATH, MAX_FREED_BYTES, MAX_STATE_BYTES, STATE_PATH};
use crate::memory::{HotSet, Snapshot, WorkerMemory};
use crate::process::Process;
use crate::record::{LIVE_DISK, Record};
use crate::version::{self, Chain, Manifest, MemoryLayer};
use crate::vm::Worker;
use crate::{Error, Saved, WorkerKind, emulated, kvm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Everything,
    DiskOnly,
}

impl Worker {
    /// A booted guest has touched everything, which says nothing about its next wake.
    pub fn hot_set(&self) -> &HotSet {
        self.hot.get_or_init(|| match self.memory() {
            Ok(memory) if self.record.restored => memory.touched().unwrap_or_default(),
            _ => HotSet::default(),
        })
    }

    pub fn save(&self, chain: &Chain, keep: Keep, into: &Path) -> Result<Saved> {
        let Self { record, guest, .. } = self;
        let is_memory_base = !record.restored && chain.memory().is_err();
        let parent = if keep == Keep::DiskOnly || is_memory_base {
            Snapshot::default()
        } else {
            chain.snapshot()?
        };
        let hot = self.hot_set().after(&chain.hot_set());

        let memory = self.memory();
        let [state, freed] = [STATE_PATH, FREED_PATH].map(|path| self.open_in_jail(path));
        // Still running after these were opened, so they are not those of a later process.
        if self.process.get_ref().wait(PollTimeout::ZERO) {
            return Err(Error::Worker("it has ended".into()));
        }
        let memory = memory.step("open the worker's memory")?;
        let state = state.step("open the worker's device state")?;

        match record.kind {
            WorkerKind::Kvm => kvm::pause_and_save(&self.run_dir)?,
            WorkerKind::Emulated => emulated::pause_and_save(&self.run_dir)?,
        }
        if keep == Keep::DiskOnly {
            return save_disk(&self.run_dir, chain, into);
        }
        let layer = MemoryLayer {
            base: is_memory_base,
            machine: record.machine,
            platform: guest.platform.clone(),
        };
        let mut saved = write_live_disk(&self.run_dir, chain, into)?;
        hot.write(into).step_on("write to", into)?;
        let freed = freed.and_then(|list| self.freed_pages(list));
        let state = state.take(MAX_STATE_BYTES);
        let memory_bytes = version::write_memory(&layer, state, into, |pages| {
            saved.freed_bytes += memory.capture(&parent, freed.unwrap_or_default(), pages)?;
            Ok(())
        })?;
        Manifest::new(Format::Qcow2, chain.disk_size(), Some(layer)).write(into)?;
        Ok(Saved {
            memory_bytes,
            is_memory_base,
            ..saved
        })
    }

    fn memory(&self) -> io::Result<WorkerMemory> {
        let pages = self.record.machine.pages();
        WorkerMemory::open(self.record.process.pid, self.guest.memory_address, pages)
    }

    fn open_in_jail(&self, path: &str) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOFOLLOW);
        options.open(format!("/proc/{}/root{path}", self.record.process.pid))
    }

    fn freed_pages(&self, list: File) -> io::Result<Vec<Range<usize>>> {
        let mut bytes = Vec::new();
        list.take(MAX_FREED_BYTES).read_to_end(&mut bytes)?;
        Ok(match self.record.kind {
            WorkerKind::Kvm => kvm::freed_pages(&bytes, self.record.machine.pages()),
            WorkerKind::Emulated => emulated::freed_pages(&bytes, self.guest.memory_address),
        })
    }
}

/// Writes the disk of a worker that has ended into the empty folder `into`, as a version without
/// memory on top of `parent`, as in [`crate::Vm::save`]. It holds every write that the guest flushed.
pub fn salvage(run_dir: &Path, parent: &[PathBuf], into: &Path) -> Result<Saved, Error> {
    if let Some(record) = Record::read(run_dir)? {
        let process = Process::find(&record.process).step("find the worker")?;
        if process.is_some() {
            return Err(Error::Invalid(format!(
                "the worker of {} still runs; adopt it or kill it",
                run_dir.display()
            )));
        }
        record.cgroup.remove();
    }
    save_disk(run_dir, &Chain::open(parent)?, into)
}

fn save_disk(run_dir: &Path, parent: &Chain, into: &Path) -> Result<Saved> {
    let saved = write_live_disk(run_dir, parent, into)?;
    Manifest::new(Format::Qcow2, parent.disk_size(), None).write(into)?;
    Ok(saved)
}

fn write_live_disk(run_dir: &Path, parent: &Chain, into: &Path) -> Result<Saved> {
    let path = run_dir.join(LIVE_DISK);
    let live = vec![(Format::Qcow2, File::open(&path).step_on("open", &path)?)];
    version::write_disk(live, parent.disk_size(), Some(parent.disk()?), into)
}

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
use crate::memory::{HotSet, LayerWriter, Snapshot, WorkerMemory, WriteTracker};
use crate::process::Process;
use crate::record::{LIVE_DISK, Record};
use crate::version::{self, Chain, Manifest, MemoryLayer, SAVE_MEMORY};
use crate::vm::Worker;
use crate::{Error, Saved, WorkerKind, emulated, kvm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Everything,
    DiskOnly,
}

/// The memory of a version, as it was copied while the guest ran. See [`crate::Vm::precopy`].
pub struct Precopy(Draft);

/// A version with memory, while it is written.
struct Draft {
    chain: Chain,
    parent: Snapshot,
    layer: MemoryLayer,
    into: PathBuf,
    writer: LayerWriter,
    freed_bytes: u64,
    memory: WorkerMemory,
    state: File,
    freed: Option<File>,
}

impl Worker {
    /// A booted guest has touched everything, which says nothing about its next wake.
    pub fn hot_set(&self) -> &HotSet {
        self.hot.get_or_init(|| match self.memory() {
            Ok(memory) if self.record.restored => memory.touched().unwrap_or_default(),
            _ => HotSet::default(),
        })
    }

    /// `None` on a host that cannot track writes.
    pub fn precopy(&self, chain: Chain, into: &Path) -> Result<Option<Precopy>> {
        let tracker = WriteTracker::open(self.record.process.pid);
        let Some(tracker) = tracker.step("track the worker's writes")? else {
            return Ok(None);
        };
        let mut draft = self.start_draft(chain, into)?;
        tracker.start().step("track the worker's writes")?;
        self.capture(&mut draft)?;
        Ok(Some(Precopy(draft)))
    }

    pub fn save_rest(&self, Precopy(draft): Precopy) -> Result<Saved> {
        self.finish_draft(draft, |draft| {
            let captured = (draft.memory).capture_rewritten(&draft.parent, &mut draft.writer);
            captured.step_on(SAVE_MEMORY, &draft.into)
        })
    }

    pub fn save(&self, chain: Chain, keep: Keep, into: &Path) -> Result<Saved> {
        if keep == Keep::DiskOnly {
            self.check_alive()?;
            self.pause_and_save()?;
            return save_disk(&self.run_dir, &chain, into);
        }
        self.finish_draft(self.start_draft(chain, into)?, |draft| self.capture(draft))
    }

    fn start_draft(&self, chain: Chain, into: &Path) -> Result<Draft> {
        let layer = MemoryLayer {
            base: !self.record.restored && chain.memory().is_err(),
            machine: self.record.machine,
            platform: self.guest.platform.clone(),
        };
        let parent = if layer.base {
            Snapshot::default()
        } else {
            chain.snapshot()?
        };
        let hot = self.hot_set().after(&chain.hot_set());
        hot.write(into).step_on("write to", into)?;

        let memory = self.memory();
        let [state, freed] = [STATE_PATH, FREED_PATH].map(|path| self.open_in_jail(path));
        // Still running after these were opened, so they are not those of a later process.
        self.check_alive()?;
        Ok(Draft {
            memory: memory.step("open the worker's memory")?,
            state: state.step("open the worker's device state")?,
            freed: freed.ok(),
            writer: version::start_memory(&layer, into)?,
            freed_bytes: 0,
            into: into.into(),
            chain,
            parent,
            layer,
        })
    }

    fn capture(&self, draft: &mut Draft) -> Result<()> {
        let freed = draft
            .freed
            .take()
            .and_then(|list| self.freed_pages(list).ok());
        let (parent, writer) = (&draft.parent, &mut draft.writer);
        let captured = draft
            .memory
            .capture(parent, freed.unwrap_or_default(), writer);
        draft.freed_bytes = captured.step_on(SAVE_MEMORY, &draft.into)?;
        Ok(())
    }

    fn finish_draft(
        &self,
        mut draft: Draft,
        capture: impl FnOnce(&mut Draft) -> Result<()>,
    ) -> Result<Saved> {
        self.pause_and_save()?;
        let disk = write_live_disk(&self.run_dir, &draft.chain, &draft.into)?;
        capture(&mut draft)?;
        let (state, into) = (draft.state.take(MAX_STATE_BYTES), &draft.into);
        let saved = Saved {
            memory_bytes: version::finish_memory(draft.writer, state, into)?,
            is_memory_base: draft.layer.base,
            freed_bytes: disk.freed_bytes + draft.freed_bytes,
            disk_bytes: disk.disk_bytes,
        };
        Manifest::new(Format::Qcow2, draft.chain.disk_size(), Some(draft.layer)).write(into)?;
        Ok(saved)
    }

    fn pause_and_save(&self) -> Result<()> {
        match self.record.kind {
            WorkerKind::Kvm => kvm::pause_and_save(&self.run_dir),
            WorkerKind::Emulated => emulated::pause_and_save(&self.run_dir),
        }
    }

    fn check_alive(&self) -> Result<()> {
        if self.process.get_ref().wait(PollTimeout::ZERO) {
            return Err(Error::Worker("it has ended".into()));
        }
        Ok(())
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

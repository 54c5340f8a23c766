//! What a later gateway needs in order to adopt a worker or clean up after it.

use std::fs;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Result, Step};
use crate::jail::Cgroup;
use crate::process::{Identity, Process};
use crate::version::Platform;
use crate::{Error, Machine, WorkerKind};

const FILE: &str = "worker.json";
pub const FORMAT: u32 = 1;
pub const LIVE_DISK: &str = "live.qcow2";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub kind: WorkerKind,
    pub machine: Machine,
    pub process: Identity,
    pub cgroup: Cgroup,
    pub restored: bool,
    /// Absent until the launch is complete.
    pub guest: Option<Guest>,
}

/// Learnt from the worker before its guest runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Guest {
    pub memory_address: u64,
    pub platform: Platform,
}

/// The process id of the worker of a run, while that runs.
pub fn worker_pid(run_dir: &Path) -> Option<u32> {
    let identity = Record::read(run_dir).ok()??.process;
    Process::find(&identity).ok()?.map(|_| identity.pid)
}

impl Record {
    pub fn read(run_dir: &Path) -> Result<Option<Self>> {
        let path = run_dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.step_on("read", &path)?,
        };
        // The record is not synced. A power cut may leave it blank, but leaves no worker either.
        if bytes.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let record: Self = serde_json::from_slice(&bytes).step_on("read", &path)?;
        if record.format != FORMAT {
            return Err(Error::Invalid(format!(
                "{} has format {} and this Postern reads format {FORMAT}; \
                 stop the sandbox with the release that started it",
                path.display(),
                record.format
            )));
        }
        Ok(Some(record))
    }

    pub fn write(&self, run_dir: &Path) -> Result<()> {
        let (path, draft) = (run_dir.join(FILE), run_dir.join("worker.json.new"));
        let write = || {
            fs::write(&draft, serde_json::to_vec(self)?)?;
            fs::rename(&draft, &path)
        };
        write().step_on("write", &path)
    }
}

//! What a version holds, and what a host needs in order to restore it.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Result, Step, damaged};
use crate::file::create_private;
use crate::{Error, Machine, WorkerKind, disk};

pub(super) const STATE: &str = "devices.state";
const FILE: &str = "manifest.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub disk: DiskLayer,
    pub memory: Option<MemoryLayer>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DiskLayer {
    pub format: disk::Format,
    pub size: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryLayer {
    /// Whether the layer holds all of memory, rather than the changes to its parent's.
    pub base: bool,
    pub machine: Machine,
    pub platform: Platform,
}

/// What a guest has seen of its host, and so must find again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Platform {
    pub worker: WorkerKind,
    /// Names the virtual hardware and the format of its state.
    pub vmm: String,
    pub cpu_vendor: String,
    pub cpu_features: BTreeSet<String>,
    pub host_kernel: String,
    /// Whether it has the device that gives memory back. A guest keeps the devices of its boot.
    #[serde(default)]
    pub balloon: bool,
}

impl Manifest {
    pub fn new(format: disk::Format, size: u64, memory: Option<MemoryLayer>) -> Self {
        Self {
            format: FORMAT,
            disk: DiskLayer { format, size },
            memory,
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Numbered {
            format: u32,
        }

        let path = folder.join(FILE);
        let bytes = fs::read(&path).step_on("read", &path)?;
        let Numbered { format } = serde_json::from_slice(&bytes).step_on("read", &path)?;
        if format != FORMAT {
            return Err(Error::Invalid(format!(
                "{} has format {format} and this Postern reads format {FORMAT}; \
                 use the release that wrote it, or a newer one",
                path.display()
            )));
        }
        let manifest: Self = serde_json::from_slice(&bytes).step_on("read", &path)?;
        if manifest.disk.size > disk::MAX_SIZE {
            return Err(damaged("the disk's size is out of range")).step_on("read", &path);
        }
        if let Some(memory) = &manifest.memory {
            memory.machine.validate().step_on("read", &path)?;
        }
        Ok(manifest)
    }

    /// The last step in writing a version.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let write = || {
            let mut file = create_private(&folder.join(FILE))?;
            file.write_all(&serde_json::to_vec_pretty(self)?)
        };
        write().step_on("write the manifest in", folder)
    }
}

impl MemoryLayer {
    pub fn check_request(&self, worker: WorkerKind, machine: Machine) -> Result<()> {
        if self.platform.worker != worker {
            return Err(Error::Incompatible(format!(
                "it was saved by the {} worker and this is the {worker} worker",
                self.platform.worker
            )));
        }
        if self.machine != machine {
            return Err(Error::Incompatible(format!(
                "it was saved with {}, not {machine}",
                self.machine
            )));
        }
        Ok(())
    }
}

impl Platform {
    /// The same for hosts that can resume each other's guests.
    pub fn label(&self) -> String {
        let mut parts = vec![&*self.vmm, &*self.cpu_vendor];
        parts.extend(self.cpu_features.iter().map(String::as_str));
        parts.extend(self.balloon.then_some("balloon"));
        let digest = crc32fast::hash(parts.join(" ").as_bytes());
        format!("{}-{digest:08x}", self.worker)
    }

    pub fn can_resume(&self, saved: &Self) -> bool {
        saved.check_fit(self).is_ok()
    }

    pub fn host_kernel() -> String {
        let names = nix::sys::utsname::uname();
        names.map_or_else(|_| String::new(), |n| n.release().to_string_lossy().into())
    }

    /// Checks that a guest which ran on `self` can go on running on `host`.
    pub fn check_host(&self, host: &Self) -> Result<()> {
        self.check_fit(host)?;
        if self.host_kernel != host.host_kernel {
            tracing::warn!(
                saved = self.host_kernel,
                now = host.host_kernel,
                "restoring a VM that was saved under another host kernel"
            );
        }
        Ok(())
    }

    fn check_fit(&self, host: &Self) -> Result<()> {
        for (what, saved, here) in [
            ("VMM", &self.vmm, &host.vmm),
            ("CPU vendor", &self.cpu_vendor, &host.cpu_vendor),
        ] {
            if saved != here {
                return Err(Error::Incompatible(format!(
                    "its {what} was {saved} and this host's is {here}"
                )));
            }
        }
        let missing = self.cpu_features.difference(&host.cpu_features);
        let missing: Vec<_> = missing.map(String::as_str).collect();
        if !missing.is_empty() {
            return Err(Error::Incompatible(format!(
                "it uses CPU features that this host lacks: {}",
                missing.join(", ")
            )));
        }
        Ok(())
    }
}

pub(super) fn disk_file(folder: &Path, format: disk::Format) -> PathBuf {
    folder.join(match format {
        disk::Format::Raw => "disk.raw",
        disk::Format::Qcow2 => "disk.qcow2",
    })
}

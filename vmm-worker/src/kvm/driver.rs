//! The gateway's side of the `kvm` worker, and what the two say to each other.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::host;
use crate::control::Channel;
use crate::disk::Format;
use crate::error::{Result, Step, printable};
use crate::jail::{Descriptors, Program, Slot};
use crate::launch::{Parts, kernel_arguments};
use crate::record::Guest;
use crate::{Error, Machine, Start};

#[derive(Serialize, Deserialize)]
pub struct Config {
    pub(super) machine: Machine,
    pub(super) kvm: Slot,
    pub(super) control: Slot,
    pub(super) devices: DeviceConfig,
    pub(super) origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(super) struct DeviceConfig {
    pub disk_size: u64,
    pub disk_layers: Vec<(Format, Slot)>,
    pub live_disk: Slot,
    pub tap: Slot,
    pub mac: [u8; 6],
}

#[derive(Serialize, Deserialize)]
pub(super) enum Origin {
    Boot {
        kernel: Slot,
        initramfs: Slot,
        arguments: String,
    },
    Restore {
        /// Each layer's index and pages, base first.
        memory: Vec<(Slot, Slot)>,
        state: Slot,
    },
}

/// The only message on a connection. The answer is a [`Reply`].
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Describe,
    /// Lets the vCPUs run, also for the first time.
    Resume,
    PauseAndSave,
    IsStalled,
}

pub(super) type Reply<T> = Result<T, String>;

pub fn prepare(parts: Parts, descriptors: &mut Descriptors) -> Result<Program> {
    let kvm = host::open()?;
    let origin = match parts.start {
        Start::Boot {
            vmlinux,
            initramfs,
            arguments,
            ..
        } => Origin::Boot {
            kernel: descriptors.add(File::open(vmlinux).step_on("open", vmlinux)?),
            initramfs: descriptors.add(File::open(initramfs).step_on("open", initramfs)?),
            arguments: kernel_arguments("reboot=acpi", arguments),
        },
        Start::Restore => {
            let saved = &parts.chain.memory()?.platform;
            saved.check_host(&host::platform(&kvm)?)?;
            let layers = parts.chain.memory_files()?.into_iter();
            Origin::Restore {
                memory: layers
                    .map(|layer| (descriptors.add(layer.index), descriptors.add(layer.pages)))
                    .collect(),
                state: descriptors.add(parts.chain.device_state()?),
            }
        }
    };
    let layers = parts.chain.disk_files(0)?.into_iter();
    let devices = DeviceConfig {
        disk_size: parts.chain.disk_size(),
        disk_layers: layers
            .map(|(format, file)| (format, descriptors.add(file)))
            .collect(),
        live_disk: descriptors.add(parts.live_disk),
        tap: parts.tap,
        mac: parts.mac,
    };
    // SAFETY: `kvm` keeps the descriptor open for longer than this borrow.
    let kvm_fd = unsafe { BorrowedFd::borrow_raw(kvm.as_raw_fd()) }.try_clone_to_owned();
    Ok(Program::Kvm(Config {
        machine: parts.machine,
        kvm: descriptors.add(kvm_fd.step("share /dev/kvm")?),
        control: parts.control,
        devices,
        origin,
    }))
}

pub fn start(run_dir: &Path) -> Result<Guest> {
    let guest = ask(run_dir, &Request::Describe)?;
    resume(run_dir).map(|()| guest)
}

pub fn pause_and_save(run_dir: &Path) -> Result<()> {
    ask(run_dir, &Request::PauseAndSave)
}

pub fn resume(run_dir: &Path) -> Result<()> {
    ask(run_dir, &Request::Resume)
}

pub fn is_stalled(run_dir: &Path) -> Result<bool> {
    ask(run_dir, &Request::IsStalled)
}

fn ask<T: serde::de::DeserializeOwned>(run_dir: &Path, request: &Request) -> Result<T> {
    let mut channel = Channel::connect(run_dir)?;
    channel.send(request)?;
    let reply: Reply<T> = channel.receive()?;
    reply.map_err(|cause| Error::Worker(printable(&cause)))
}

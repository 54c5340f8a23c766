//! The gateway's side of the `kvm` worker.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use super::host;
use super::protocol::{Config, DeviceConfig, FREED_BLOCK, Origin, Reply, Request};
use crate::Error;
use crate::control::Channel;
use crate::error::{Result, Step, printable};
use crate::jail::Descriptors;
use crate::memory::PAGE;
use crate::record::Guest;
use crate::start::{Start, WorkerInputs, kernel_arguments};

pub fn prepare(inputs: WorkerInputs, descriptors: &mut Descriptors) -> Result<Config> {
    let kvm = host::open()?;
    let origin = match inputs.start {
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
            let saved = &inputs.chain.memory()?.platform;
            saved.check_host(&host::platform(&kvm)?)?;
            let layers = inputs.chain.memory_files()?.into_iter();
            Origin::Restore {
                memory: layers
                    .map(|layer| (descriptors.add(layer.index), descriptors.add(layer.pages)))
                    .collect(),
                state: descriptors.add(inputs.chain.device_state()?),
                hot: inputs.chain.hot_set(),
            }
        }
    };
    let layers = inputs.chain.disk_files(0)?.into_iter();
    let devices = DeviceConfig {
        disk_size: inputs.chain.disk_size(),
        disk_layers: layers
            .map(|(format, file)| (format, descriptors.add(file)))
            .collect(),
        live_disk: descriptors.add(inputs.live_disk),
        disk_rates: inputs.disk_rates,
        tap: inputs.tap,
        mac: inputs.mac,
    };
    // SAFETY: `kvm` keeps the descriptor open for longer than this borrow.
    let kvm_fd = unsafe { BorrowedFd::borrow_raw(kvm.as_raw_fd()) }.try_clone_to_owned();
    Ok(Config {
        machine: inputs.machine,
        kvm: descriptors.add(kvm_fd.step("share /dev/kvm")?),
        control: inputs.control,
        devices,
        origin,
    })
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

pub fn set_balloon(run_dir: &Path, bytes: u64) -> Result<()> {
    ask(run_dir, &Request::SetBalloon((bytes / PAGE as u64) as u32))
}

pub fn freed_pages(list: &[u8], pages: usize) -> Vec<Range<usize>> {
    const PAGES: usize = FREED_BLOCK as usize / PAGE;
    let blocks = (0..pages).step_by(PAGES).zip(list);
    let freed = blocks.filter(|(_, mark)| **mark != 0);
    freed.map(|(first, _)| first..first + PAGES).collect()
}

fn ask<T: serde::de::DeserializeOwned>(run_dir: &Path, request: &Request) -> Result<T> {
    let mut channel = Channel::connect(run_dir)?;
    channel.send(request)?;
    let reply: Reply<T> = channel.receive()?;
    reply.map_err(|cause| Error::Worker(printable(&cause)))
}

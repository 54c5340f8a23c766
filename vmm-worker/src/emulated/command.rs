//! QEMU's command line. Every file reaches QEMU as a descriptor.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::exec::Invocation;
use super::installed::{accelerator, find_qemu};
use crate::disk::Format;
use crate::error::{Result, Step};
use crate::jail::{Contents, Descriptors, FREED_PATH, Slot};
use crate::start::{Start, WorkerInputs, kernel_arguments};

/// Five-level paging slows the software MMU, and a guest has no use for nested VMs.
pub const CPU_MODEL: &str = "max,la57=off,svm=off";

const MACHINE: &str = "microvm,memory-backend=ram,acpi=on,pcie=off,usb=off,rtc=on,\
                       auto-kernel-cmdline=off,suppress-vmdesc=on";
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// What QEMU needs of the host: itself, its libraries and its firmware.
const SYSTEM_PATHS: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];

/// The id of the disk's device.
pub const DISK: &str = "disk";
/// QEMU tells which pages a guest gives back only in its trace.
pub const FREED_EVENT: &str = "ram_block_discard_range";

/// The socket that QEMU reads saved device state from.
pub struct StateFeed {
    pub(super) ours: UnixStream,
    pub(super) theirs: Slot,
}

struct CommandLine<'a> {
    arguments: Vec<String>,
    descriptors: &'a mut Descriptors,
}

pub fn prepare(
    inputs: WorkerInputs,
    descriptors: &mut Descriptors,
) -> Result<(Invocation, Contents, Option<StateFeed>)> {
    let qemu = find_qemu()?;
    let mut contents = Contents {
        shared: host_paths(&qemu),
        copied: Vec::new(),
    };
    let mut line = CommandLine {
        arguments: ["-nodefaults", "-no-user-config", "-no-reboot"]
            .map(String::from)
            .into(),
        descriptors,
    };
    line.add_machine(&inputs)?;
    line.add_disk(&inputs)?;
    if matches!(inputs.start, Start::Boot { .. }) || inputs.chain.memory()?.platform.balloon {
        line.add_balloon();
    }

    let memory = format!("id=ram,size={}M,merge=off", inputs.machine.memory_mib);
    let (mut base_memory, mut feed) = (None, None);
    match inputs.start {
        Start::Boot {
            vmlinuz,
            initramfs,
            arguments,
            ..
        } => {
            line.add("-object", format!("memory-backend-ram,{memory}"));
            for (option, inside, path) in [
                ("-kernel", "/vmlinuz", vmlinuz),
                ("-initrd", "/initramfs", initramfs),
            ] {
                let file = File::open(path).step_on("open", path)?;
                let slot = line.descriptors.add(file);
                contents.copied.push((inside.into(), slot));
                line.add(option, inside);
            }
            // The guest's own calibration against emulated timers fails on a busy host.
            let clock = format!("tsc_early_khz={} tsc=reliable", host_tsc_khz());
            // Left to choose, the kernel restarts through the firmware, which QEMU does not notice.
            let own = format!("{clock} reboot=triple");
            line.add("-append", kernel_arguments(&own, arguments));
            line.arguments.push("-S".into());
        }
        Start::Restore => {
            // `Invocation::exec` answers the opening of this path with `base_memory`.
            let file = "mem-path=/memory,share=off";
            line.add("-object", format!("memory-backend-file,{memory},{file}"));
            line.add("-incoming", "defer");
            let base = inputs.chain.memory_files()?.into_iter().next();
            base_memory = base.map(|base| line.descriptors.add(base.pages));
            let (ours, theirs) = UnixStream::pair().step("make a socket pair")?;
            let theirs = line.descriptors.add(theirs);
            feed = Some(StateFeed { ours, theirs });
        }
    }
    let invocation = Invocation {
        qemu,
        arguments: line.arguments,
        base_memory,
    };
    Ok((invocation, contents, feed))
}

impl CommandLine<'_> {
    fn add(&mut self, option: &str, value: impl ToString) {
        self.arguments.extend([option.into(), value.to_string()]);
    }

    /// Returns the path under which QEMU can open `file`.
    fn add_file(&mut self, file: impl Into<OwnedFd>) -> String {
        let number = self.descriptors.add(file).number();
        self.add("-add-fd", format!("fd={number},set={number}"));
        format!("/dev/fdset/{number}")
    }

    fn add_machine(&mut self, inputs: &WorkerInputs) -> Result<()> {
        self.add("-machine", MACHINE);
        self.add("-accel", accelerator(inputs.machine.cpus));
        self.add("-cpu", CPU_MODEL);
        self.add("-smp", inputs.machine.cpus);
        self.add("-m", format!("{}M", inputs.machine.memory_mib));
        self.add("-display", "none");
        self.add("-sandbox", SANDBOX);
        self.add("-global", "virtio-mmio.force-legacy=off");
        // Saved device state has no configuration section.
        self.add("-global", "migration.send-configuration=off");

        let control = inputs.control.number();
        let socket = format!("socket,id=control,fd={control},server=on,wait=off");
        self.add("-chardev", socket);
        self.add("-mon", "chardev=control,mode=control");

        let console = self.add_file(inputs.console.try_clone().step("share the console")?);
        let console = format!("file,id=console,path={console},append=on");
        self.add("-chardev", console);
        self.add("-serial", "chardev:console");

        let mac = inputs.mac.map(|byte| format!("{byte:02x}")).join(":");
        self.add("-netdev", format!("tap,id=net,fd={}", inputs.tap.number()));
        self.add("-device", format!("virtio-net-device,netdev=net,mac={mac}"));
        Ok(())
    }

    fn add_disk(&mut self, inputs: &WorkerInputs) -> Result<()> {
        let live = inputs.live_disk.try_clone().step("share the live disk")?;
        let mut layers = inputs.chain.disk_files(0)?;
        let shared = layers.len();
        layers.push((Format::Qcow2, live));

        // Formats and backing layers are spelt out, so QEMU follows nothing that a file says.
        let mut below = Value::Null;
        for (number, (format, file)) in layers.into_iter().enumerate() {
            let name = format!("layer{number}");
            let mut node = json!({
                "node-name": name,
                "driver": format,
                "read-only": number < shared,
                "discard": "unmap",
                "file": {
                    "discard": "unmap",
                    "driver": "file",
                    "filename": self.add_file(file),
                    "locking": "off",
                    // Or each restore would evict the shared layers from the page cache.
                    "drop-cache": false,
                },
            });
            if format == Format::Qcow2 {
                node["backing"] = below;
            }
            self.add("-blockdev", node);
            below = name.into();
        }
        // A guest drops the data of a write that fails. QEMU repeats it when it is resumed.
        let errors = "werror=stop,rerror=report";
        // Merged requests would pass the rate limit in bursts, behind which neighbours' syncs wait.
        let device =
            format!("virtio-blk-device,id={DISK},drive=layer{shared},{errors},request-merging=off");
        self.add("-device", device);
        Ok(())
    }

    /// After the other devices, so that they lie where a guest without it has them.
    fn add_balloon(&mut self) {
        let features = "free-page-reporting=on,deflate-on-oom=on";
        self.add("-device", format!("virtio-balloon-device,{features}"));
        self.add("-trace", format!("enable={FREED_EVENT}"));
        self.add("-D", FREED_PATH);
    }
}

fn host_paths(qemu: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = SYSTEM_PATHS.map(PathBuf::from).into();
    if let Some(folder) = qemu.parent().filter(|&folder| folder != "/usr/bin") {
        let prefix = folder.parent().unwrap_or(folder);
        let installed = ["lib", "lib64", "share"].map(|name| prefix.join(name));
        let installed = installed.into_iter().filter(|path| !path.is_symlink());
        paths.extend(installed.chain([folder.to_owned()]));
    }
    paths
}

/// The guest's time stamp counter is the host's.
fn host_tsc_khz() -> u128 {
    // Of several tries, the one least likely to have been interrupted.
    let sample = || {
        let tries = [(); 16].map(|()| {
            let before = Instant::now();
            // SAFETY: every x86-64 CPU has this instruction.
            let ticks = unsafe { std::arch::x86_64::_rdtsc() };
            (before.elapsed(), before, ticks)
        });
        let (_, time, ticks) = tries.into_iter().fold(tries[0], Ord::min);
        (time, ticks)
    };
    let (start, start_ticks) = sample();
    std::thread::sleep(Duration::from_millis(50));
    let (end, end_ticks) = sample();
    u128::from(end_ticks.wrapping_sub(start_ticks)) * 1_000_000 / (end - start).as_nanos()
}

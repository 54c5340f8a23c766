//! The usual lab: QEMU, whose software CPU emulates AMD-V.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support;

/// Unpacks the job from the second disk and hands over to its script.
const FIRST_COMMAND: &str = "mount -t proc proc /proc; mount -t devtmpfs dev /dev; \
    /sbin/modprobe -a virtio_pci virtio_blk virtio_console kvm-amd; \
    tar -xmf /dev/vda --keep-directory-symlink -C /; exec bash /lab/init '/dev/vport*p'";

/// To be run in the scratch folder.
pub fn command(kernel: &Path, root_disk: &Path) -> Command {
    let mut qemu = Command::new(support::tool("lab/qemu-system-x86_64"));
    let options = "-nodefaults -no-user-config -no-reboot -display none -serial file:console \
                   -machine pc -accel tcg,thread=multi -cpu max,la57=off -smp 3 -m 6G \
                   -device nvme,drive=root,serial=root -device virtio-serial-pci \
                   -drive file=job.tar,format=raw,if=virtio,readonly=on";
    qemu.args(options.split(' '));
    // NVMe is the one disk driver that is built into the kernel, so no initramfs is needed.
    let root_disk = root_disk.display().to_string().replace(',', ",,");
    let root_disk = format!("id=root,if=none,format=raw,snapshot=on,file={root_disk}");
    qemu.args(["-drive", &root_disk]);
    for (number, name) in (1..).zip(["stdout", "stderr", "status", "kept"]) {
        qemu.args(["-chardev", &format!("file,id={name},path={name},append=on")]);
        qemu.args([
            "-device",
            &format!("virtserialport,chardev={name},nr={number}"),
        ]);
    }
    // A busy host must not make the kernel doubt its timers. CPU 0 stays idle: whenever another
    // CPU loads FPU state, QEMU rewrites CPU 0's `hflags2` without a lock, and that word also says
    // whether a nested guest is running.
    let tsc_khz = tsc_khz();
    let kernel_arguments = format!(
        "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable nowatchdog \
         tsc_early_khz={tsc_khz} isolcpus=0 \
         root=/dev/nvme0n1 rootwait rw init=/bin/bash -- -c \"{FIRST_COMMAND}\""
    );
    qemu.arg("-kernel").arg(kernel);
    qemu.args(["-append", &kernel_arguments]);
    qemu
}

/// The lab shares the host's cycle counter, and on a busy host misjudges its rate severalfold.
fn tsc_khz() -> u64 {
    // SAFETY: every x86-64 has the instruction.
    let cycles = || unsafe { std::arch::x86_64::_rdtsc() };
    let (began, first) = (Instant::now(), cycles());
    std::thread::sleep(Duration::from_secs(1));
    (cycles() - first) * 1000 / began.elapsed().as_micros() as u64
}

//! The Intel lab: Bochs, which emulates VT-x with EPT. It has only ATA disks and serial ports.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::tool;

/// Its Skylake reports XSAVE sizes that contradict each other. `ips` ties the lab's clock to its
/// instructions, so a busy host changes no timing inside. A triple fault ends Bochs.
const SETTINGS: &str = "\
memory: guest=2048, host=2048
cpu: model=corei7_haswell_4770, ips=1000000000, reset_on_triple_fault=0
clock: sync=none, time0=utc
display_library: term
speaker: enabled=0
sound: driver=dummy
ata0-master: type=disk, path=root.raw, mode=volatile, journal=root.changes
ata0-slave: type=disk, path=job.tar
ata1: enabled=1, ioaddr1=0x170, ioaddr2=0x370, irq=15
ata1-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev=stdout
com3: enabled=1, mode=file, dev=stderr
com4: enabled=1, mode=file, dev=status
log: bochs.log
panic: action=fatal
error: action=ignore
info: action=ignore
";
/// Bochs wants whole cylinders of 16 heads and 63 sectors.
const CYLINDER: u64 = 16 * 63 * 512;

/// To be run in `scratch`.
pub fn command(kernel: &Path, root_disk: &Path, scratch: &Path) -> Result<Command> {
    let mut script = Command::new("bash");
    script.args(["-c", include_str!("boot-cd.sh"), "boot-cd"]);
    tool(script.args([kernel, root_disk]).current_dir(scratch))
        .context("cannot make the boot CD")?;
    for disk in ["root.raw", "job.tar"] {
        let disk = File::options().write(true).open(scratch.join(disk))?;
        disk.set_len(disk.metadata()?.len().next_multiple_of(CYLINDER))?;
    }
    fs::write(scratch.join("bochsrc"), SETTINGS)?;
    // Debian builds it with a debugger, which waits for this.
    fs::write(scratch.join("debugger"), "continue\nquit\n")?;
    let mut bochs = Command::new("bochs-bin");
    bochs.args(["-q", "-f", "bochsrc", "-rc", "debugger"]);
    bochs.env("TERM", "vt100").stdout(Stdio::null());
    Ok(bochs)
}

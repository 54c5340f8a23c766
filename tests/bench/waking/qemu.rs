//! QEMU on KVM, the peer where there is no Firecracker.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use postern_harness::Process;
use serde_json::{Value, json};

use crate::bare::{self, QEMU, Wire};
use crate::guest::{self, KERNEL_ARGUMENTS, MACHINE};
use crate::support::{Run, wait_until};

const FIRMWARE: [&str; 3] = ["bios-microvm.bin", "linuxboot_dma.bin", "kvmvapic.bin"];

/// What it needs in the lab.
pub fn files() -> Vec<PathBuf> {
    let folders = ["/usr/share/qemu", "/usr/share/seabios"].map(Path::new);
    let firmware = folders
        .iter()
        .flat_map(|it| FIRMWARE.map(|name| it.join(name)));
    let program = Command::new("which").arg(QEMU).succeed();
    firmware
        .filter(|file| file.exists())
        .chain([program.into()])
        .collect()
}

/// Memory stays in its file, and a migration carries only the devices: QEMU's quickest way.
pub fn prepare(root: &Path, folder: &Path) {
    let (wire, at) = (Wire::new(), |name| folder.join(name));
    let mut qemu = command(&wire, folder, true);
    qemu.arg("-kernel").arg(root.join("vmlinuz"));
    qemu.arg("-initrd").arg(root.join("initramfs"));
    qemu.args(["-append", KERNEL_ARGUMENTS]);
    qemu.args([
        "-qmp",
        &format!("unix:{},server=on,wait=off", at("qmp").display()),
    ]);
    let _running = Process::spawn(&mut qemu).unwrap();
    wait_until("QEMU has started", || at("qmp").exists());
    guest::start_servers(&wire);

    let mut monitor = BufReader::new(UnixStream::connect(at("qmp")).unwrap());
    let mut execute = |command: &str, arguments: Value| {
        let request = json!({"execute": command, "arguments": arguments});
        writeln!(monitor.get_mut(), "{request}").unwrap();
        let mut lines = monitor.by_ref().lines().map(Result::unwrap);
        let reply = lines.find(|it| it.starts_with("{\"return") || it.starts_with("{\"error"));
        reply
            .filter(|it| it.starts_with("{\"return"))
            .expect(command)
    };
    execute("qmp_capabilities", json!({}));
    execute("migrate-set-capabilities", capabilities());
    execute(
        "migrate",
        json!({"uri": format!("exec:cat >{}", at("state").display())}),
    );
    wait_until("QEMU has saved", || {
        execute("query-migrate", json!({})).contains("completed")
    });
    File::open(at("memory")).unwrap().sync_all().unwrap();
}

pub fn restore(wire: &Wire, folder: &Path) -> Process {
    let mut qemu = command(wire, folder, false);
    bare::restore(&mut qemu, &folder.join("state"), Some(capabilities()))
}

fn command(wire: &Wire, folder: &Path, is_first: bool) -> Command {
    let folder = folder.display();
    let (share, snapshot) = if is_first {
        ("on", "off")
    } else {
        ("off", "on")
    };
    let memory = format!("mem-path={folder}/memory,share={share}");
    let disk = format!("format=raw,file={folder}/disk,snapshot={snapshot},file.drop-cache=off");
    let mut qemu = wire.qemu(MACHINE, &memory, &disk);
    qemu.args(["-accel", "kvm", "-cpu", "host"]);
    qemu.args(["-name", "peer,debug-threads=on"]);
    qemu
}

fn capabilities() -> Value {
    json!({"capabilities": [{"capability": "x-ignore-shared", "state": true}]})
}

//! A tap with no firewall, and QEMU with no jail.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use postern_harness::{Namespace, Process};
use postern_netpolicy::{GATEWAY_MAC, GATEWAY_V4, GUEST_MAC, GUEST_V4};
use postern_vmm_worker::Machine;
use serde_json::{Value, json};

pub const QEMU: &str = "qemu-system-x86_64";
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Wire {
    pub namespace: Namespace,
    tap: Option<OwnedFd>,
}

impl Wire {
    pub fn new() -> Wire {
        let namespace = Namespace::create().unwrap();
        let tap = namespace.open_tap().unwrap();
        Wire::over(namespace, Some(tap))
    }

    /// For a VMM that opens `tap0` itself.
    pub fn unopened() -> Wire {
        let namespace = Namespace::create().unwrap();
        namespace.ip("tuntap add tap0 mode tap vnet_hdr").unwrap();
        Wire::over(namespace, None)
    }

    pub fn tap(&self) -> OwnedFd {
        self.tap.as_ref().unwrap().try_clone().unwrap()
    }

    fn over(namespace: Namespace, tap: Option<OwnedFd>) -> Wire {
        let setup = format!(
            "link set tap0 addrgenmode none
             link set tap0 address {} up
             address add {GATEWAY_V4}/30 dev tap0
             neighbour add {GUEST_V4} lladdr {} dev tap0",
            spelt(GATEWAY_MAC),
            guest_mac()
        );
        namespace.ip(&setup).unwrap();
        Wire { namespace, tap }
    }

    /// Tries again until something listens.
    pub fn connect(&self, port: u16) -> TcpStream {
        let (address, began) = (SocketAddr::from((GUEST_V4, port)), Instant::now());
        loop {
            let connect = || TcpStream::connect_timeout(&address, Duration::from_secs(10));
            match self.namespace.enter(connect) {
                Ok(stream) => {
                    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
                    return stream;
                }
                Err(error) => assert!(began.elapsed() < TIMEOUT, "{error}"),
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// With the devices of the `emulated` worker. `memory` and `disk` are options of theirs.
    pub fn qemu(&self, machine: Machine, memory: &str, disk: &str) -> Command {
        let (cpus, size, mac) = (machine.cpus, machine.memory_mib, guest_mac());
        let options = format!(
            "-nodefaults -no-user-config -no-reboot -display none -serial null -smp {cpus} \
             -m {size}M -global virtio-mmio.force-legacy=off \
             -global migration.send-configuration=off \
             -machine microvm,memory-backend=ram,acpi=on,pcie=off,usb=off,rtc=on,\
             auto-kernel-cmdline=off,suppress-vmdesc=on \
             -netdev tap,id=net,fd=1 -device virtio-net-device,netdev=net,mac={mac} \
             -device virtio-blk-device,drive=disk"
        );
        let mut qemu = Command::new(QEMU);
        qemu.args(options.split(' '));
        qemu.args([
            "-object",
            &format!("memory-backend-file,id=ram,size={size}M,{memory}"),
        ]);
        qemu.args(["-drive", &format!("if=none,id=disk,{disk}")]);
        qemu.stdin(Stdio::null()).stdout(self.tap());
        qemu
    }
}

/// Returns once the guest runs, since a packet sent before that is lost.
pub fn restore(qemu: &mut Command, state: &Path, capabilities: Option<Value>) -> Process {
    let (mut monitor, theirs) = UnixStream::pair().unwrap();
    qemu.args("-incoming defer -chardev socket,id=qmp,fd=2 -mon qmp,mode=control".split(' '));
    qemu.stdin(File::open(state).unwrap())
        .stderr(OwnedFd::from(theirs));
    let commands = [
        ("qmp_capabilities", Some(json!({}))),
        ("migrate-set-capabilities", capabilities),
        ("migrate-incoming", Some(json!({"uri": "fd:0"}))),
    ];
    for (command, arguments) in commands.iter().filter(|it| it.1.is_some()) {
        let request = json!({"execute": command, "arguments": arguments});
        writeln!(monitor, "{request}").unwrap();
    }
    let process = Process::spawn(qemu).unwrap();
    monitor.set_read_timeout(Some(TIMEOUT)).unwrap();
    let (mut said, mut reader) = (String::new(), BufReader::new(monitor));
    while !said.contains("RESUME") {
        assert!(reader.read_line(&mut said).unwrap_or(0) > 0, "{said}");
    }
    process
}

pub fn guest_mac() -> String {
    spelt(GUEST_MAC)
}

fn spelt(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

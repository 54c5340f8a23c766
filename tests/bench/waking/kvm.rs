//! Postern's VMM beside QEMU, both on KVM, with the same guest and no gateway.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use postern_harness::{Process, World, lab};
use postern_netpolicy::GUEST_MAC;
use postern_vmm_worker::{Keep, Launch, Machine, Start, Vm, WorkerKind, import_disk};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::bare::{self, QEMU, Wire};
use crate::cost::Cost;
use crate::measure::{Samples, Target, interleave, report, time};
use crate::support::{COUNTER, Gateway, Run, wait_until};
use crate::{agent, emulated};

const BOOT_FILES: &str = "POSTERN_BOOT_FILES";
const MACHINE: Machine = Machine {
    cpus: 1,
    memory_mib: 1024,
};
const RESTORES: usize = 11;
/// Many, since a shared host changes its pace from one second to the next.
const ROUNDS: usize = 21;
const TRANSFER: Duration = Duration::from_secs(2);
const READ_MIB: u32 = 256;
const FIRMWARE: [&str; 3] = ["bios-microvm.bin", "linuxboot_dma.bin", "kvmvapic.bin"];

/// Returns the MiB that it moved.
type Transfer = fn(&Wire) -> f64;

/// What both saved, once their guests served.
struct Saved {
    runtime: Runtime,
    chain: Vec<PathBuf>,
    boot_files: PathBuf,
    scratch: TempDir,
}

/// Ends its VM when dropped.
enum Running<'saved> {
    Postern(&'saved Runtime, Vm, PathBuf),
    Qemu(Process),
}

pub fn compare_where_it_works() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let root = emulated::chain_of(&gateway, &gateway.run("create --label boot=files")).remove(0);
    gateway.run("kill --label boot=files");
    let qemu = Command::new("which").arg(QEMU).succeed();
    let mut files = Vec::from(["vmlinux", "vmlinuz", "initramfs"].map(|name| root.join(name)));
    let folders = ["/usr/share/qemu", "/usr/share/seabios"].map(Path::new);
    let firmware = folders
        .iter()
        .flat_map(|it| FIRMWARE.map(|name| it.join(name)));
    files.extend(firmware.filter(|file| file.exists()).chain([qemu.into()]));
    let files = Vec::from_iter(files.iter().map(PathBuf::as_path));
    let env = [(BOOT_FILES, root.to_str().unwrap())];
    let output = lab::run(std::env::current_exe().unwrap(), &[], &env, &files).unwrap();
    assert!(output.status.success(), "the run on KVM failed");
}

pub fn compare() {
    let saved = Saved::prepare();
    let mut launches = [Samples::default(), Samples::default()];
    let [ours, qemu] = interleave(RESTORES, |contender| {
        let (wire, mut _running) = (Wire::new(), None);
        let launching = time(|| _running = Some(saved.restore(contender, &wire)));
        launches[contender].0.push(launching);
        launching + time(|| agent::get(wire.connect(8000), ""))
    });
    let peers = [("QEMU", &qemu, Target::AtMost(0.5))];
    report("Restore to the first byte, kvm: ms", &ours, &peers);
    let [ours, qemu] = launches.each_ref().map(Samples::without_warm_up);
    let peers = [("QEMU", &qemu, Target::None)];
    report("Of that, until the guest runs", &ours, &peers);

    let wires = [Wire::new(), Wire::new()];
    let running = [0, 1].map(|contender| saved.restore(contender, &wires[contender]));
    let transfers: [(&str, Transfer); 3] = [
        ("Tap, from the guest", |wire| transfer(wire, b'd')),
        ("Tap, to the guest", |wire| transfer(wire, b'u')),
        ("Disk reads", read_disk),
    ];
    for (what, transfer) in transfers {
        let mut costs = running.each_ref().map(|vmm| Cost::of(vmm.pid()));
        let [ours, qemu] = interleave(ROUNDS, |contender| {
            costs[contender].rate_of(|| transfer(&wires[contender]))
        });
        let peers = [("QEMU", &qemu, Target::AtLeast(1.0))];
        report(&format!("{what}, kvm: MiB a second"), &ours, &peers);
        costs[0].report_beside("QEMU", &costs[1]);
    }
    if let Running::Postern(_, vm, run_dir) = &running[0] {
        report_memory(vm.pid(), run_dir);
    }
}

impl Saved {
    fn prepare() -> Saved {
        let base = lab::base_image().unwrap();
        let mut saved = Saved {
            runtime: Runtime::new().unwrap(),
            chain: Vec::new(),
            boot_files: std::env::var_os(BOOT_FILES).unwrap().into(),
            scratch: TempDir::new_in(base.parent().unwrap()).unwrap(),
        };
        saved.chain.push(saved.folder());
        import_disk(&base.join("disk.raw"), &saved.chain[0]).unwrap();
        let version = saved.save_postern();
        saved.chain.push(version);
        saved.save_qemu();
        saved
    }

    fn save_postern(&self) -> PathBuf {
        let boot = Start::Boot {
            vmlinux: self.boot_files.join("vmlinux"),
            vmlinuz: self.boot_files.join("vmlinuz"),
            initramfs: self.boot_files.join("initramfs"),
            arguments: "quiet".into(),
        };
        let (wire, version) = (Wire::new(), self.folder());
        let running = self.launch(&wire, boot);
        start_servers(&wire);
        if let Running::Postern(runtime, vm, _) = &running {
            let saving = vm.save(&self.chain, Keep::Everything, &version);
            runtime.block_on(saving).unwrap();
        }
        version
    }

    /// Memory stays in its file, and a migration carries only the devices: QEMU's quickest way.
    fn save_qemu(&self) {
        let (wire, at) = (Wire::new(), |name| self.scratch.path().join(name));
        let mut copy = Command::new("cp");
        copy.arg("--sparse=always")
            .arg(self.chain[0].join("disk.raw"));
        copy.arg(at("disk")).succeed();
        let mut qemu = self.qemu(&wire, true);
        qemu.arg("-kernel").arg(self.boot_files.join("vmlinuz"));
        qemu.arg("-initrd").arg(self.boot_files.join("initramfs"));
        qemu.args([
            "-append",
            "console=ttyS0 quiet panic=-1 pci=off i8042.nokbd i8042.noaux",
        ]);
        qemu.args([
            "-qmp",
            &format!("unix:{},server=on,wait=off", at("qmp").display()),
        ]);
        let _running = Process::spawn(&mut qemu).unwrap();
        wait_until("QEMU has started", || at("qmp").exists());
        start_servers(&wire);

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

    fn qemu(&self, wire: &Wire, is_first: bool) -> Command {
        let folder = self.scratch.path().display();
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

    fn restore(&self, contender: usize, wire: &Wire) -> Running<'_> {
        if contender == 0 {
            return self.launch(wire, Start::Restore);
        }
        let state = self.scratch.path().join("state");
        let mut qemu = self.qemu(wire, false);
        Running::Qemu(bare::restore(&mut qemu, &state, Some(capabilities())))
    }

    fn launch(&self, wire: &Wire, start: Start) -> Running<'_> {
        let run_dir = self.folder();
        let launch = Launch {
            kind: WorkerKind::Kvm,
            name: "bench".into(),
            machine: MACHINE,
            chain: self.chain.clone(),
            start,
            run_dir: run_dir.clone(),
            namespace: wire.namespace.as_fd().try_clone_to_owned().unwrap(),
            tap: wire.tap.try_clone().unwrap(),
            mac: GUEST_MAC,
        };
        let vm = self.runtime.block_on(Vm::launch(launch)).unwrap();
        Running::Postern(&self.runtime, vm, run_dir)
    }

    fn folder(&self) -> PathBuf {
        TempDir::new_in(&self.scratch).unwrap().keep()
    }
}

impl Running<'_> {
    fn pid(&self) -> u32 {
        match self {
            Running::Postern(_, vm, _) => vm.pid(),
            Running::Qemu(process) => process.id(),
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if let Running::Postern(runtime, vm, _) = self {
            runtime.block_on(vm.kill());
        }
    }
}

fn capabilities() -> Value {
    json!({"capabilities": [{"capability": "x-ignore-shared", "state": true}]})
}

fn start_servers(wire: &Wire) {
    agent::greet(
        wire.connect(agent::PORT),
        serde_json::json!({"hostname": "bench"}),
    );
    for (script, port) in [(COUNTER, 8000), (include_str!("bulk.py"), 9000)] {
        let words = ["python3", "-c", script];
        agent::run(wire.connect(agent::PORT), "", &words, agent::STARTED);
        wire.connect(port);
    }
    agent::get(wire.connect(8000), "");
    agent::run(wire.connect(agent::PORT), "", &["sync"], agent::ENDED);
}

fn transfer(wire: &Wire, direction: u8) -> f64 {
    let (mut stream, mut block) = (wire.connect(9000), vec![0; 1 << 20]);
    stream.write_all(&[direction]).unwrap();
    let (began, mut bytes) = (Instant::now(), 0);
    while began.elapsed() < TRANSFER {
        let moved = match direction {
            b'd' => stream.read(&mut block),
            _ => stream.write(&block),
        };
        bytes += moved.unwrap();
    }
    if direction != b'd' {
        // Until the guest has all that was sent.
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(stream.read(&mut block).unwrap(), 0);
    }
    bytes as f64 / f64::from(1 << 20)
}

fn read_disk(wire: &Wire) -> f64 {
    let dd = format!("dd if=/dev/vda of=/dev/null iflag=direct bs=1M count={READ_MIB}");
    let words = Vec::from_iter(dd.split(' '));
    let events = agent::run(wire.connect(agent::PORT), "", &words, agent::ENDED);
    assert!(events.contains("exit status 0"), "{events}");
    READ_MIB.into()
}

/// Of every mapping but the guest's memory, after all that work.
fn report_memory(pid: u32, run_dir: &Path) {
    let record = fs::read(run_dir.join("worker.json")).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    let start = record["guest"]["memory_address"].as_u64().unwrap();
    let guest = start..start + (u64::from(MACHINE.memory_mib) << 20);
    let (mut is_own, mut anonymous, mut resident) = (false, 0.0, 0.0);
    for line in fs::read_to_string(format!("/proc/{pid}/smaps"))
        .unwrap()
        .lines()
    {
        let mut words = line.split([' ', '-']).filter(|word| !word.is_empty());
        let (first, second) = (words.next().unwrap(), words.next().unwrap_or_default());
        match (first, u64::from_str_radix(first, 16)) {
            (_, Ok(address)) => is_own = !guest.contains(&address),
            ("Anonymous:", _) if is_own => anonymous += second.parse::<f64>().unwrap() / 1024.0,
            ("Rss:", _) if is_own => resident += second.parse::<f64>().unwrap() / 1024.0,
            _ => {}
        }
    }
    let (verdict, shared) = (Target::AtMost(5.0).judge(anonymous), resident - anonymous);
    println!("VMM memory beside the guest: {anonymous:.1} MiB{verdict}");
    println!("  and {shared:.1} MiB of program files, which all workers share");
}

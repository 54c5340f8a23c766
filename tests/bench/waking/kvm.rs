//! Postern on KVM beside Firecracker, or else QEMU, with the same guest.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use postern_harness::{Process, World, lab};
use postern_netpolicy::GUEST_MAC;
use postern_vmm_worker::{DiskRates, Keep, Launch, Start, Vm, WorkerKind};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::bare::Wire;
use crate::cost::Cost;
use crate::firecracker::{self, Firecracker};
use crate::guest::{self, CHANGED_MIB, MACHINE};
use crate::measure::{Samples, Target, interleave, report, time};
use crate::support::{Counter, Gateway, Run, binary};
use crate::{agent, emulated, qemu};

const WAKES: usize = 9;
const PAUSES: usize = 3;
/// Many, since a shared host changes its pace from one second to the next.
const TRANSFERS: usize = 15;
/// For merges, teardowns and write-back to end, and for the hot set to be noted.
const REST: Duration = Duration::from_millis(2500);

/// Returns the MiB that it moved.
type Transfer = fn(&Wire) -> f64;

/// What both VMMs saved once their guests served, with no gateway.
struct Saved {
    runtime: Runtime,
    chain: Vec<PathBuf>,
    has_firecracker: bool,
    scratch: TempDir,
}

/// Ends its VM when dropped.
enum Running<'saved> {
    Postern(&'saved Runtime, Vm, PathBuf),
    Firecracker(Firecracker),
    Qemu(Process),
}

pub fn compare_where_it_works() {
    let (postern, peer) = (binary(), std::env::var(firecracker::VARIABLE).ok());
    let mut env = vec![
        ("POSTERN_TEST_WORKER", "kvm"),
        ("POSTERN_TEST_BINARY", postern.to_str().unwrap()),
    ];
    env.extend(peer.as_deref().map(|path| (firecracker::VARIABLE, path)));
    let files = peer.as_ref().map_or_else(qemu::files, |it| vec![it.into()]);
    let files = Vec::from_iter(files.iter().chain([&postern]).map(PathBuf::as_path));
    let output = lab::run(std::env::current_exe().unwrap(), &[], &env, &files).unwrap();
    assert!(output.status.success(), "the run on KVM failed");
}

pub fn compare() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let id = gateway.run(&format!(
        "create --cpus {} --memory {}M",
        MACHINE.cpus, MACHINE.memory_mib
    ));
    Counter::start(&gateway, &id).count(&gateway, 1);
    gateway.run(&format!("freeze {id}"));
    let saved = Saved::prepare(emulated::chain_of(&gateway, &id).remove(0));
    if !saved.has_firecracker {
        println!(
            "{} names no binary, so the peer is QEMU, and saves are not compared",
            firecracker::VARIABLE
        );
    }
    wakes_and_freezes(&gateway, &id, &saved);

    let wires = [0, 1].map(|contender| saved.wire(contender));
    let running = [0, 1].map(|contender| saved.restore(contender, &wires[contender], false));
    transfers(&running, &wires, saved.peer());
    if let Running::Postern(_, vm, run_dir) = &running[0] {
        report_memory(vm.pid(), run_dir);
    }
    drop(running);
    if saved.has_firecracker {
        pauses(&saved);
    }
}

/// Ours through the gateway, with its network, jail, init request and database.
fn wakes_and_freezes(gateway: &Gateway, id: &str, saved: &Saved) {
    let headers = emulated::headers_for(gateway, id);
    let mut freezes = [Samples::default(), Samples::default()];
    let [ours, theirs] = interleave(WAKES, |contender| {
        let (wire, mut running) = (saved.wire(contender), None);
        sleep(REST);
        let waking = time(|| match contender {
            0 => agent::get(emulated::door(gateway), &headers),
            _ => {
                running = Some(saved.restore(contender, &wire, true));
                agent::get(wire.connect(8000), "");
            }
        });
        sleep(REST);
        freezes[contender].0.push(time(|| match &running {
            None => assert!(
                gateway
                    .api("POST", &format!("/sandboxes/{id}/freeze"), "")
                    .status
                    < 300
            ),
            Some(Running::Firecracker(vmm)) => vmm.save("Diff"),
            Some(_) => {}
        }));
        waking
    });
    let peers = [(saved.peer(), &theirs, Target::AtMost(0.9))];
    report("Wake to the first byte, kvm: ms", &ours, &peers);
    let [ours, theirs] = freezes.each_ref().map(Samples::without_warm_up);
    let peers = [(saved.peer(), &theirs, Target::AtMost(1.2))];
    report(
        "Freeze, kvm: ms",
        &ours,
        &peers[..saved.has_firecracker.into()],
    );
}

fn transfers(running: &[Running; 2], wires: &[Wire; 2], peer: &str) {
    let transfers: [(&str, Transfer); 3] = [
        ("Tap, from the guest", |wire| guest::transfer(wire, b'd')),
        ("Tap, to the guest", |wire| guest::transfer(wire, b'u')),
        ("Disk reads", guest::read_disk),
    ];
    for (what, transfer) in transfers {
        let mut costs = running.each_ref().map(|vmm| Cost::of(vmm.pid()));
        let [ours, theirs] = interleave(TRANSFERS, |contender| {
            costs[contender].rate_of(|| transfer(&wires[contender]))
        });
        let peers = [(peer, &theirs, Target::AtLeast(1.0))];
        report(&format!("{what}, kvm: MiB a second"), &ours, &peers);
        costs[0].report_beside(peer, &costs[1]);
    }
}

fn pauses(saved: &Saved) {
    let wires = [0, 1].map(|contender| saved.wire(contender));
    let running = [0, 1].map(|contender| saved.restore(contender, &wires[contender], true));
    let mut byte = 0;
    let [ours, theirs] = interleave(PAUSES, |contender| {
        byte += 1;
        guest::change_memory(&wires[contender], byte);
        let version = TempDir::new_in(&saved.scratch).unwrap();
        let mut precopy = match &running[contender] {
            Running::Postern(runtime, vm, _) => {
                let copying = vm.precopy(&saved.chain, version.path());
                runtime.block_on(copying).unwrap()
            }
            _ => None,
        };
        time(|| match &running[contender] {
            Running::Postern(runtime, vm, _) => runtime.block_on(async {
                let saved = match precopy.take() {
                    Some(precopy) => vm.save_rest(precopy).await,
                    None => {
                        vm.save(&saved.chain, Keep::Everything, version.path())
                            .await
                    }
                };
                saved.unwrap();
                vm.resume().await.unwrap();
            }),
            Running::Firecracker(vmm) => {
                vmm.save("Diff");
                vmm.resume();
            }
            Running::Qemu(_) => unreachable!(),
        })
    });
    let peers = [(saved.peer(), &theirs, Target::AtMost(0.25))];
    let what = format!("The pause of a snapshot with {CHANGED_MIB} MiB changed, kvm: ms");
    report(&what, &ours, &peers);
}

impl Saved {
    /// `root` is the version that holds the disk and the kernel.
    fn prepare(root: PathBuf) -> Saved {
        let mut saved = Saved {
            runtime: Runtime::new().unwrap(),
            chain: vec![root.clone()],
            has_firecracker: std::env::var_os(firecracker::VARIABLE).is_some(),
            scratch: TempDir::new().unwrap(),
        };
        let version = saved.save_postern(&root);
        saved.chain.push(version);

        let folder = saved.scratch.path();
        let mut copy = Command::new("cp");
        copy.arg("--sparse=always").arg(root.join("disk.raw"));
        copy.arg(folder.join("disk")).succeed();
        if saved.has_firecracker {
            Firecracker::prepare(&root, folder);
        } else {
            qemu::prepare(&root, folder);
        }
        nix::unistd::sync();
        saved
    }

    fn save_postern(&self, root: &Path) -> PathBuf {
        let boot = Start::Boot {
            vmlinux: root.join("vmlinux"),
            vmlinuz: root.join("vmlinuz"),
            initramfs: root.join("initramfs"),
            arguments: "quiet".into(),
        };
        let (wire, version) = (Wire::new(), self.folder());
        let running = self.launch(&wire, boot);
        guest::start_servers(&wire);
        if let Running::Postern(runtime, vm, _) = &running {
            let saving = vm.save(&self.chain, Keep::Everything, &version);
            runtime.block_on(saving).unwrap();
        }
        version
    }

    fn peer(&self) -> &'static str {
        if self.has_firecracker {
            "Firecracker"
        } else {
            "QEMU"
        }
    }

    fn wire(&self, contender: usize) -> Wire {
        if contender == 1 && self.has_firecracker {
            Wire::unopened()
        } else {
            Wire::new()
        }
    }

    fn restore(&self, contender: usize, wire: &Wire, is_saved_again: bool) -> Running<'_> {
        let folder = self.scratch.path();
        match contender {
            0 => self.launch(wire, Start::Restore),
            _ if self.has_firecracker => {
                Running::Firecracker(Firecracker::restore(wire, folder, is_saved_again))
            }
            _ => Running::Qemu(qemu::restore(wire, folder)),
        }
    }

    fn launch(&self, wire: &Wire, start: Start) -> Running<'_> {
        let run_dir = self.folder();
        let launch = Launch {
            kind: WorkerKind::Kvm,
            name: "bench".into(),
            machine: MACHINE,
            base_cpus: MACHINE.cpus,
            disk_rates: DiskRates::default(),
            chain: self.chain.clone(),
            start,
            run_dir: run_dir.clone(),
            namespace: wire.namespace.as_fd().try_clone_to_owned().unwrap(),
            tap: wire.tap(),
            mac: GUEST_MAC,
            spare: None,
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
            Running::Firecracker(Firecracker { process, .. }) | Running::Qemu(process) => {
                process.id()
            }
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

//! A wake and a create through the gateway, beside QEMU restoring the same state by itself.

use std::net::TcpStream;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use postern_harness::{Process, World};
use postern_vmm_worker::{Machine, MergedMemory, merge};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bare::{self, Wire};
use crate::measure::{Target, interleave, report, time};
use crate::support::{Counter, Gateway, Visitor};
use crate::{agent, stored};

const MACHINE: Machine = Machine {
    cpus: 2,
    memory_mib: 4096,
};
const ROUNDS: usize = 11;
const CROWD: usize = 10;
/// For merges, teardowns and write-back to end.
const REST: Duration = Duration::from_millis(1500);

/// A sandbox's state as one memory file, one overlay and its device state.
struct Flat {
    root: PathBuf,
    folder: TempDir,
}

pub fn compare() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let id = gateway.run("create --memory 4G");
    creates(&gateway, &Flat::of(&gateway, &id));
    Counter::start(&gateway, &id).count(&gateway, 1);
    wakes(&gateway, &id);
    crowds(&gateway, &id);
}

fn creates(gateway: &Gateway, template: &Flat) {
    let (api, size) = (
        Visitor::of_api(gateway),
        br#"{"memoryMB": 4096, "name": "new"}"#,
    );
    let [ours, qemu] = interleave(ROUNDS, |contender| {
        sleep(REST);
        let command =
            |stream, headers: &str| _ = agent::run(stream, headers, &["true"], agent::ENDED);
        if contender == 1 {
            return template.time_until(|wire| command(wire.connect(agent::PORT), ""));
        }
        let creating = time(|| {
            let made = api.send("POST", "/sandboxes", size).unwrap().json();
            let [id, token] = ["sandboxID", "envdAccessToken"].map(|it| made[it].as_str().unwrap());
            let headers = format!(
                "Host: {}-{id}.localhost\r\nX-Access-Token: {token}\r\n",
                agent::PORT
            );
            command(door(gateway), &headers);
        });
        gateway.run("kill new");
        creating
    });
    let peers = [("bare QEMU", &qemu, Target::AtMost(1.3))];
    report(
        "Create to the end of a first command, emulated: ms",
        &ours,
        &peers,
    );
}

fn wakes(gateway: &Gateway, id: &str) {
    let (headers, mut flat, mut turns) = (headers_for(gateway, id), None, 0);
    let request = init_request_of(gateway, id);
    let [ours, qemu, initialised] = interleave(ROUNDS, |contender| {
        gateway.run(&format!("freeze {id}"));
        // All restore what the sandbox was when the round began.
        if turns % 3 == 0 {
            sleep(REST);
            flat = Some(Flat::of(gateway, id));
        }
        turns += 1;
        sleep(REST);
        match (contender, &flat) {
            (1, Some(flat)) => flat.time_until(|wire| agent::get(wire.connect(8000), "")),
            (2, Some(flat)) => flat.time_until(|wire| {
                agent::init(wire.connect(agent::PORT), request.clone());
                agent::get(wire.connect(8000), "");
            }),
            _ => time(|| agent::get(door(gateway), &headers)),
        }
    });
    let peers = [
        ("bare QEMU", &qemu, Target::None),
        ("and an init", &initialised, Target::None),
    ];
    report(
        "Wake of 4 GiB to the first byte, emulated: ms",
        &ours,
        &peers,
    );
}

/// The gateway's init request: it repeats what the guest has, so the guest rewrites no file.
fn init_request_of(gateway: &Gateway, id: &str) -> Value {
    let read = |path| gateway.run(&format!("exec --user root {id} -- cat {path}"));
    let env: Value = serde_json::from_str(&read("/run/postern/environment.json")).unwrap();
    let trusted = read("/etc/postern/trusted.pem");
    json!({"hostname": id, "env": env, "trustedPem": trusted, "dropConnections": true})
}

fn crowds(gateway: &Gateway, source: &str) {
    let forks = gateway.run(&format!("fork {source} -n {CROWD}"));
    gateway.run(&format!("freeze {source}"));
    let headers = Vec::from_iter(forks.lines().map(|id| headers_for(gateway, id)));
    let wake = |headers: &String| agent::get(door(gateway), headers);
    let [at_once, in_turn] = interleave(3, |contender| {
        for id in forks.lines() {
            gateway.run(&format!("freeze {id}"));
        }
        sleep(REST);
        time(|| match contender {
            0 => std::thread::scope(|scope| {
                for headers in &headers {
                    scope.spawn(|| wake(headers));
                }
            }),
            _ => headers.iter().for_each(wake),
        })
    });
    let peers = [("in turn", &in_turn, Target::AtMost(1.0))];
    report(
        &format!("{CROWD} wakes at once, emulated: ms"),
        &at_once,
        &peers,
    );
}

pub fn door(gateway: &Gateway) -> TcpStream {
    let connect = || TcpStream::connect("127.0.0.1:7070");
    gateway.world().host().enter(connect).unwrap()
}

pub fn headers_for(gateway: &Gateway, id: &str) -> String {
    let Counter { host, token } = Counter::of(gateway, id);
    format!("Host: {host}\r\nPostern-Traffic-Token: {token}\r\n")
}

/// The folders of the version that a sandbox rests at, or runs on from.
pub fn chain_of(gateway: &Gateway, id: &str) -> Vec<PathBuf> {
    let lineage = async { stored::lineage(&stored::open(gateway).await, id).await };
    let lineage = gateway.world().run(lineage);
    Vec::from_iter(
        lineage
            .iter()
            .map(|version| stored::folder(gateway, version)),
    )
}

impl Flat {
    fn of(gateway: &Gateway, id: &str) -> Flat {
        let (chain, folder) = (
            chain_of(gateway, id),
            TempDir::new_in(gateway.path("")).unwrap(),
        );
        merge(&chain, 1, MergedMemory::Whole, folder.path()).unwrap();
        let root = chain[0].join("disk.raw");
        Flat { root, folder }
    }

    /// From the start of QEMU. The tap is there before.
    fn time_until(&self, answer: impl FnOnce(&Wire)) -> f64 {
        let (wire, folder) = (Wire::new(), self.folder.path().display());
        let disk = format!(
            "snapshot=on,driver=qcow2,file.filename={folder}/disk.qcow2,file.drop-cache=off,\
             backing.driver=raw,backing.file.filename={},backing.file.drop-cache=off",
            self.root.display()
        );
        let memory = format!("mem-path={folder}/memory.pages,share=off,merge=off");
        let mut qemu = wire.qemu(MACHINE, &memory, &disk);
        qemu.args(["-accel", postern_vmm_worker::accelerator(MACHINE.cpus)]);
        qemu.args(["-cpu", "max,la57=off,svm=off"]);
        let mut _running: Option<Process> = None;
        time(|| {
            _running = Some(bare::restore(
                &mut qemu,
                &self.folder.path().join("devices.state"),
                None,
            ));
            answer(&wire);
        })
    }
}

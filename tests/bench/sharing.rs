//! A volume beside the tap and the guest's own disk, and a peer beside an outside host. Needs root.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use postern_harness::bench::measure::{Target, interleave, is_wanted, report, time};
use postern_harness::support::{Gateway, Run, wait_until, worker};
use postern_harness::{Namespace, World};
use postern_netpolicy::GUEST_V4;

const ROUNDS: usize = 7;
const SERVER: &str = include_str!("waking/bulk.py");
const ORIGIN: &str = "198.51.100.7";
const MIB: usize = 1 << 20;
/// Prints the MiB a second that a file gives, or in two seconds a host.
const READER: &str = "import socket, sys, time
if sys.argv[1].startswith('/'):
    read = open(sys.argv[1], 'rb', 0).readinto
else:
    link = socket.create_connection((sys.argv[1], 9000))
    link.send(b'd')
    read = link.recv_into
block, total, began = bytearray(1 << 20), 0, time.monotonic()
while time.monotonic() < began + 2 and (length := read(block)):
    total += length
print(total / (1 << 20) / (time.monotonic() - began))";
const SMALL_FILES: &str = "import io, tarfile
with tarfile.open('small.tar', 'w') as archive:
    for number in range(10000):
        entry = tarfile.TarInfo(f'{number // 100}/{number}')
        entry.size = 2048
        archive.addfile(entry, io.BytesIO(b'x' * entry.size))";

fn main() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("volume create data");
    let id = gateway.run("create --name reader --network bench --volume data:/data");
    if is_wanted("reads") {
        compare_reads(&gateway, &id);
    }
    if is_wanted("files") {
        compare_small_files(&gateway);
    }
    if is_wanted("peers") {
        compare_peers(&world, &gateway);
    }
}

fn rate(mut runner: Command, source: &str) -> f64 {
    runner
        .args(["--", "python3", "-c", READER, source])
        .succeed()
        .parse()
        .unwrap()
}

fn compare_reads(gateway: &Gateway, id: &str) {
    gateway
        .guard(
            "--volume data:/data",
            "head -c 512M /dev/urandom >/data/large",
        )
        .succeed();
    gateway.detach(id, &["python3", "-c", SERVER]);
    let beside_worker = File::open(format!("/proc/{}/ns/net", gateway.worker_pid(id))).unwrap();
    let beside_worker = Namespace::from_fd(beside_worker).unwrap();
    let connect = || beside_worker.enter(|| TcpStream::connect((GUEST_V4, 9000)));
    wait_until("the guest listens", || connect().is_ok());
    let over_the_tap = || {
        let (mut link, block, began) = (connect().unwrap(), vec![0; MIB], Instant::now());
        let sends = std::iter::repeat_with(|| link.write_all(&block).unwrap());
        let sent = sends
            .take_while(|()| began.elapsed() < Duration::from_secs(2))
            .count();
        sent as f64 / began.elapsed().as_secs_f64()
    };
    // Opening a file drops what the guest has cached of it.
    let [volume, tap] = interleave(ROUNDS, |contender| match contender {
        0 => rate(gateway.command(&["exec", id]), "/data/large"),
        _ => over_the_tap(),
    });
    let what = format!("Sequential reads from a volume, {}: MiB/s", worker());
    report(&what, &volume, &[("the tap", &tap, Target::AtLeast(0.5))]);
}

fn compare_small_files(gateway: &Gateway) {
    Command::new("python3")
        .args(["-c", SMALL_FILES])
        .current_dir(gateway.path(""))
        .succeed();
    gateway.run("cp small.tar reader:");
    let mut round = 0;
    let [volume, disk] = interleave(3, |contender| {
        round += 1;
        let folder = format!("{}/{round}", ["/data", "~"][contender]);
        let unpack = format!("mkdir {folder} && tar -xf small.tar -C {folder} && sync");
        time(|| drop(gateway.shell("reader", &unpack).succeed())) / 1000.0
    });
    let what = format!(
        "Unpacking 10,000 files of 2 KiB into a volume, {}: seconds",
        worker()
    );
    report(&what, &volume, &[("its own disk", &disk, Target::None)]);
}

fn compare_peers(world: &World, gateway: &Gateway) {
    let _origin = world
        .internet()
        .command("python3")
        .args(["-c", SERVER])
        .start();
    let mut guarded = gateway.command(&["guard", "--name", "guarded", "--network", "bench", "--"]);
    let _guarded = guarded.args(["python3", "-c", SERVER]).start();
    gateway.run("create --name vm --network bench");
    gateway.detach("vm", &["python3", "-c", SERVER]);
    wait_until("the peer listens", || {
        gateway
            .shell("vm", "grep -q :2328 /proc/net/tcp")
            .finish()
            .code
            == Some(0)
    });
    for (what, runner, peer) in [
        (
            "two guarded commands",
            &["guard", "--network", "bench"][..],
            "guarded",
        ),
        ("a VM and a guarded command", &["exec", "reader"], "guarded"),
        ("two VMs", &["exec", "reader"], "vm"),
    ] {
        let sources = [&format!("{peer}.postern.internal"), ORIGIN];
        let [peer, relay] = interleave(ROUNDS, |contender| {
            rate(gateway.command(runner), sources[contender])
        });
        let what = format!("One connection between {what}, {}: MiB/s", worker());
        report(&what, &peer, &[("the relay", &relay, Target::AtLeast(0.8))]);
    }
}

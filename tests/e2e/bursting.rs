//! Sandboxes that use more than their base size while the host has room.

use std::time::{Duration, Instant};

use postern_harness::World;

use crate::support::{Gateway, Meminfo, Run, assert_contains, wait_until};

const BURSTING: &str = "--cpus 1 --memory 256M --burst-cpus 2 --burst-memory 1G";
/// Writes to all of its memory, and again at each signal.
const HOLD: &str = "import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
held = bytearray(600 << 20)
while True:
    held[::4096] = b'x' * (len(held) // 4096)
    open('held', 'w').close()
    signal.sigwait([signal.SIGUSR1])";

fn guests_mib(gateway: &Gateway, sandbox: &str, field: &str) -> u64 {
    let script = format!("awk '/^{field}:/ {{ print $2 }}' /proc/meminfo");
    gateway
        .shell(sandbox, &script)
        .succeed()
        .parse::<u64>()
        .unwrap()
        >> 10
}

/// The memory that its owner is charged for, over two seconds.
fn metered_mib(gateway: &Gateway) -> f64 {
    // Of several readings the quickest, whose time is known best.
    let read = || {
        let readings = (0..5).map(|_| {
            let asked = Instant::now();
            let limits = gateway.api("GET", "/limits", "").json();
            let used = limits["usage"]["memoryGibSeconds"].as_f64().unwrap();
            (asked.elapsed(), asked, used)
        });
        readings.min_by_key(|it| it.0).unwrap()
    };
    let (_, began, before) = read();
    std::thread::sleep(Duration::from_secs(2));
    let (_, ended, after) = read();
    (after - before) * 1024.0 / (ended - began).as_secs_f64()
}

#[test]
#[ignore = "slow: make test-full"]
fn a_burst_is_admitted_at_its_base_metered_for_its_use_and_gives_way_first() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let meminfo = Meminfo::replace(&gateway);
    gateway.up();
    gateway.refuses("create --burst-memory 512M", "cannot burst to less");
    gateway.run("limit default --cpus 2 --memory 1280M");
    gateway.refuses("create --burst-cpus 3", "no sandbox can burst to 3");

    // Both would not fit the caps at their full sizes.
    let steady = gateway.run("create --name steady --cpus 1");
    let bursting = gateway.run(&format!("create --name box {BURSTING}"));
    let shown = gateway.inspect("box");
    let sizes = ["cpus", "memory_mib", "burst_cpus", "burst_memory_mib"];
    assert_eq!(
        sizes.map(|it| shown[it].as_u64().unwrap()),
        [1, 256, 2, 1024]
    );
    assert_contains(&gateway.run("inspect box"), "2 CPUs, 1");
    assert_eq!(gateway.run("exec box -- nproc"), "2");
    let is_whole = |name| guests_mib(&gateway, name, "MemAvailable") > 700;
    assert!(is_whole("box"));

    // The host runs low, but is not short yet.
    meminfo.set_available(900);
    wait_until("it gives way", || {
        guests_mib(&gateway, "box", "MemAvailable") < 256
    });
    assert!(is_whole("steady"));
    gateway.run("snapshot box --name squeezed");
    gateway.run("freeze box");
    gateway.run("freeze steady");
    gateway.run("create --name copy --template squeezed");
    wait_until("a copy without a burst has it all", || is_whole("copy"));
    gateway.run("kill copy");
    meminfo.set_available(16_000);
    wait_until("it has it all again", || is_whole("box"));

    let resting = metered_mib(&gateway);
    gateway.detach("box", &["python3", "-c", HOLD]);
    gateway
        .shell("box", "until test -e held; do sleep 1; done")
        .succeed();
    let holding = metered_mib(&gateway);
    assert!((200.0..450.0).contains(&resting), "{resting}");
    assert!((500.0..1000.0).contains(&holding), "{holding}");

    // An owner's bursts may use its cap once more, and no more.
    gateway.run("limit default --memory 256M");
    wait_until("it is frozen at the cap", || {
        gateway.state("box") == "frozen"
    });
    assert_contains(&gateway.run("inspect box"), "passed the cap on memory");
    gateway.run("limit default --memory none");
    wait_until("it goes on under a higher one", || {
        gateway.state("box") == "running"
    });

    // What its programs hold is never taken from them. It is frozen, though it was used last.
    gateway.run("wake steady");
    gateway
        .shell(
            "box",
            "rm held; pkill -USR1 python3; until test -e held; do sleep 1; done",
        )
        .succeed();
    meminfo.set_available(400);
    gateway.says(&format!("sandbox {steady}: frozen"));
    let frozen = |id: &str| {
        gateway
            .output()
            .find(&format!("sandbox {id}: frozen, since the host"))
            .unwrap()
    };
    assert!(frozen(&bursting) < frozen(&steady));
    meminfo.set_available(16_000);
    wait_until("it goes on unasked", || gateway.state("box") == "running");
    assert_eq!(gateway.run("exec box -- pgrep -c python3"), "1");
}

//! A noisy guest meets its own limits, and its neighbour notices nothing.

use std::fs;
use std::time::{Duration, Instant};

use postern_harness::World;

use crate::support::{Counter, Gateway, Run, assert_contains, kib_of, meanwhile};

const CONNECTIONS: usize = 32;
const LOOKUPS: usize = 20;
/// Connections that are only being refused, and the neighbour's own.
const SPARE_DESCRIPTORS: usize = 48;
const FILL_THE_DISK: &str = "fallocate -l $(($(df --output=avail . | tail -1) - 16384))K ballast
    dd if=/dev/zero of=rest bs=1M count=1024 conv=fsync";
const FORK_BOMB: &str = "bomb() { bomb | bomb & }; bomb";

#[test]
#[ignore = "slow: make test-full"]
fn floods_and_a_fork_bomb_fail_none_of_the_neighbour_s_requests() {
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    let policy = format!(
        "allow: [victim.example.test, '*.flood.example.test']\n\
         limits: {{connections: {CONNECTIONS}, lookups: {LOOKUPS}}}"
    );
    gateway.write("noisy.yaml", &policy);
    let noisy = gateway.run("create --policy noisy.yaml");
    gateway.run("create --name neighbour");
    let counter = Counter::start(&gateway, "neighbour");

    let visit = || {
        counter.count(&gateway, 2);
        std::thread::sleep(Duration::from_millis(100));
    };
    let call_out = || {
        let fetched = gateway.run("exec neighbour -- curl -sS https://api.example.test");
        assert_eq!(fetched, "hello from api.example.test");
    };
    let visits = meanwhile(visit, || {
        let calls = meanwhile(call_out, || {
            floods_the_network(&world, &gateway, &noisy);
            floods_the_host(&gateway, &noisy);
        });
        assert!(calls > 0);
    });
    assert!(visits > 0);
}

fn make(gateway: &Gateway, sandbox: &str, noise: &str) -> usize {
    let script = include_str!("fixtures/noise.py");
    let mut exec = gateway.command(&["exec", sandbox, "--user", "root", "--"]);
    let amount = exec.args(["python3", "-c", script, noise]).succeed();
    amount.parse().unwrap()
}

fn floods_the_network(world: &World, gateway: &Gateway, noisy: &str) {
    let target = world.udp_echo(([192, 0, 2, 99], 9)).unwrap();
    assert!(make(gateway, noisy, "packets") > 0);
    assert!(target.datagrams().is_empty());

    let victim = world.http("victim.example.test").start().unwrap();
    let (before, mut most_descriptors, mut most_open) = (gateway.descriptors(), 0, 0);
    let watch = || {
        most_descriptors = most_descriptors.max(gateway.descriptors());
        most_open = most_open.max(victim.open_connections());
        std::thread::sleep(Duration::from_millis(20));
    };
    meanwhile(watch, || {
        for noise in ["connections", "handshakes"] {
            assert!(make(gateway, noisy, noise) > 4 * CONNECTIONS);
        }
    });
    assert_eq!(most_open, CONNECTIONS);
    let allowance = before + 2 * CONNECTIONS + SPARE_DESCRIPTORS;
    assert!(most_descriptors <= allowance, "{most_descriptors}");
    assert_contains(
        &gateway.run(&format!("log {noisy} --denied --json")),
        "limit",
    );

    let began = Instant::now();
    let sent = make(gateway, noisy, "lookups");
    let queries = world.dns().queries();
    let passed = queries.iter().filter(|query| query.name.contains("flood"));
    let (passed, seconds) = (passed.count(), began.elapsed().as_secs() as usize + 1);
    assert!((1..=LOOKUPS * (seconds + 2)).contains(&passed), "{passed}");
    assert!(passed < sent, "{passed} of {sent}");
}

fn floods_the_host(gateway: &Gateway, noisy: &str) {
    let run = gateway.home().join("runs").join(noisy);
    let size = |name| fs::metadata(run.join(name)).map_or(0, |file| file.len());
    assert!(make(gateway, noisy, "serial") > 0);
    assert!((1..=1 << 20).contains(&(size("serial.log") + size("serial.log.1"))));

    let filled = gateway.shell(noisy, FILL_THE_DISK).finish();
    assert_contains(&filled.expect_code(1).stderr, "No space left");

    let worker = gateway.worker_pid(noisy);
    gateway.detach(noisy, &["bash", "-c", FORK_BOMB]);
    for _ in 0..10 {
        std::thread::sleep(Duration::from_secs(1));
        assert!(kib_of(worker, "status", "Threads:") < 100);
        assert!(kib_of(worker, "status", "RssAnon:") < (1024 + 512) << 10);
    }
    gateway.run(&format!("kill {noisy}"));
}

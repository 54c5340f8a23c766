//! A host whose disk or memory is full, and guests that are at work or kept from it.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use postern_harness::World;
use serde_json::json;

use crate::support::{Counter, Disk, Gateway, Meminfo, Run, assert_contains, wait_until};

/// Holds the base image and a few sandboxes.
const DISK_MIB: u64 = 4096;
/// Not zeros, which a freeze does not store.
const FLOOD: &str = "yes | dd of=flood bs=1M count=600 iflag=fullblock oflag=direct && touch done";

fn waiting(gateway: &Gateway, sandbox: &str) -> String {
    let cause = &gateway.inspect(sandbox)["waiting"];
    cause.as_str().unwrap_or_default().to_owned()
}

#[test]
#[ignore = "slow: make test-full"]
fn a_guest_that_floods_its_disk_is_stopped_and_its_neighbour_notices_nothing() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--reserve-disk", "100M"]);
    let disk = Disk::mount(&gateway.home(), DISK_MIB);
    gateway.up();
    let key = gateway.run("key create --owner team --scope read,create,exec");
    gateway.run("create --name neighbour");
    let neighbour_writes = |name: &str| {
        let script = format!("head -c 2M /dev/urandom >{name} && sync {name}");
        gateway.shell("neighbour", &script).succeed();
    };

    // Its owner's cap stops it.
    let capped = gateway.run_as(&key, "create");
    gateway.run("limit team --stored 20M");
    disk.leave_mib(1000);
    gateway.detach(&capped, &["sh", "-c", FLOOD]);
    wait_until("it is frozen", || gateway.state(&capped) == "frozen");
    assert_contains(&waiting(&gateway, &capped), "cap on stored bytes");
    assert!(disk.free_mib() > 800, "{} MiB", disk.free_mib());
    gateway.refuses(&format!("wake {capped}"), "stored bytes of disks");
    neighbour_writes("first");

    // Without a cap, the reserve does.
    gateway.run("limit team --stored none");
    disk.leave_mib(400);
    gateway.run(&format!("wake {capped}"));
    wait_until("it waits", || {
        waiting(&gateway, &capped).contains("--reserve-disk")
    });
    neighbour_writes("second");
    assert!(disk.free_mib() >= 100, "{} MiB", disk.free_mib());
    assert_eq!(waiting(&gateway, "neighbour"), "");
    assert_eq!(gateway.get("localhost", "/health", &[]).status, 200);
    let used = gateway.api_as(&key, "GET", "/limits", "").json()["current"]["storedBytes"].as_u64();
    assert!(used > Some(100 << 20), "the live disk counts: {used:?}");
    gateway.refuses(&format!("reset {capped}"), "only its memory has");

    disk.empty();
    let finished = "until test -e done; do sleep 1; done; stat -c %s flood";
    assert_eq!(
        gateway.shell(&capped, finished).succeed(),
        (600 << 20).to_string()
    );
}

#[test]
fn a_freeze_at_the_stored_cap_that_fails_is_tried_again() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--reserve-disk", "100M"]);
    let _disk = Disk::mount(&gateway.home(), DISK_MIB);
    gateway.up();
    let key = gateway.run("key create --owner team --scope read,create,exec");
    let capped = gateway.run_as(&key, "create");
    gateway.run("limit team --stored 20M");
    let versions = gateway.home().join("versions");
    let chattr = |flag: &str| Command::new("chattr").arg(flag).arg(&versions).succeed();

    chattr("+i");
    gateway.detach(&capped, &["sh", "-c", FLOOD]);
    gateway.says("cannot freeze at its owner's cap");
    chattr("-i");
    let is_frozen = || gateway.state(&capped) == "frozen";
    let was_too_soon = || gateway.output().contains("cannot act on its timer");
    wait_until("it is tried again", || is_frozen() || was_too_soon());
    if was_too_soon() {
        // The timer's back-off.
        std::thread::sleep(Duration::from_secs(60));
    }
    wait_until("it is frozen", is_frozen);
    assert_contains(&waiting(&gateway, &capped), "cap on stored bytes");
}

#[test]
#[ignore = "slow: make test-full"]
fn guests_wait_out_a_disk_that_something_else_has_filled() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--reserve-disk", "100M"]);
    let disk = Disk::mount(&gateway.home(), DISK_MIB);
    gateway.up();
    let id = gateway.run("create --name box");
    let content = "every line counts\n".repeat(100_000);
    gateway.write("sent", &content);
    // Its deadline passes during the outage.
    let (timeout, path) = (Duration::from_secs(40), format!("/sandboxes/{id}/timeout"));
    let body = json!({"timeout": timeout.as_secs()}).to_string();
    assert_eq!(gateway.api("POST", &path, &body).status, 204);
    let deadline = Instant::now() + timeout;

    disk.fill();
    gateway.run("cp sent box:sent");
    let mut syncing = gateway.shell("box", "sync sent").start();
    wait_until("it waits", || waiting(&gateway, "box").contains("disk"));
    let health = gateway.get("localhost", "/health", &[]);
    assert_eq!(health.status, 503);
    assert_contains(&health.body, "disk is full");
    gateway.says("paused, since the host's disk");
    let gauges = [
        r#"postern_host_shortage{resource="disk"}"#,
        r#"postern_sandboxes_waiting{cause="host_disk"}"#,
    ];
    assert_eq!(gauges.map(|gauge| gateway.metric(gauge)), [1.0, 1.0]);
    std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
    assert!(syncing.is_running());

    disk.empty();
    syncing.finish().expect_code(0);
    let lifted = gateway.api("POST", &path, r#"{"timeout": "never"}"#);
    assert_eq!(lifted.status, 204);
    assert_eq!(gateway.get("localhost", "/health", &[]).status, 200);
    let errors = "sudo dmesg | grep -c 'I/O error' || true";
    assert_eq!(gateway.shell("box", errors).succeed(), "0");
    gateway.run("reset box");
    gateway.run("cp box:sent received");
    assert!(fs::read_to_string(gateway.path("received")).unwrap() == content);
}

#[test]
fn a_host_that_runs_out_of_memory_freezes_the_idlest_first() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let meminfo = Meminfo::replace(&gateway);
    gateway.up();
    let idle = gateway.run("create --name idle");
    let used = gateway.run("create --name used");
    let counters = ["idle", "used"].map(|name| Counter::start(&gateway, name));

    // Half of the reserve is gone, so the one that is not being frozen must stop growing.
    meminfo.set_available(100);
    wait_until("both are frozen", || {
        [&idle, &used]
            .iter()
            .all(|id| gateway.state(id) == "frozen")
    });
    let position = |id: &str, what: &str| {
        let line = format!("sandbox {id}: {what}, since the host ran short of memory");
        gateway.says(&line);
        gateway.output().find(&line)
    };
    assert!(position(&idle, "frozen") < position(&used, "frozen"));
    assert!(position(&used, "paused") < position(&idle, "frozen"));
    assert_contains(&waiting(&gateway, "idle"), "--reserve-memory");
    assert_contains(&gateway.get("localhost", "/health", &[]).body, "memory");

    // It was paused before it could sync.
    gateway.refuses("reset used", "--reserve-memory");

    meminfo.set_available(16_000);
    wait_until("they go on unasked", || {
        ["idle", "used"]
            .iter()
            .all(|it| gateway.state(it) == "running")
    });
    for counter in counters {
        assert_eq!(counter.count(&gateway, 1), [1]);
    }
    assert_eq!(waiting(&gateway, "idle"), "");
}

#[test]
#[ignore = "slow: make test-full"]
fn the_deadline_of_a_sandbox_that_is_frozen_for_its_budget_waits() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name box --timeout 20s");
    let deadline = Instant::now() + Duration::from_secs(22);
    gateway.run("limit default --budget 0");
    wait_until("it is frozen", || gateway.state("box") == "frozen");
    gateway.stop();
    gateway.up();
    std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
    assert_contains(&gateway.run("inspect box"), "budget was used up");

    gateway.run("limit default --budget none");
    wait_until("the rest of its time is up", || {
        gateway.attempt("inspect box").code != Some(0)
    });
}

#[test]
#[ignore = "slow: make test-full"]
fn a_guest_that_computes_is_not_idle_and_one_that_sleeps_is() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box --idle 5s");
    let job = "timeout 20 sha1sum /dev/zero; touch computed; sleep 600";
    gateway.detach("box", &["sh", "-c", job]);
    wait_until("it is frozen", || gateway.state("box") == "frozen");
    gateway.run("exec box -- test -e computed");
}

/// The limit is a lower bound on the time, which no load on the host can break.
#[test]
fn a_guest_uses_its_disk_no_faster_than_the_gateways_rates() {
    let world = World::start().unwrap();
    let rates = "--disk-write-rate 8M --disk-read-rate 16M --disk-iops 200";
    let gateway = Gateway::start_with(&world, &Vec::from_iter(rates.split(' ')));
    gateway.run("create --name box");
    gateway.run("freeze box");
    gateway.run("wake box");
    for (what, transfer) in [
        ("writes", "if=/dev/zero of=file bs=1M count=26 oflag=direct"),
        (
            "reads",
            "if=/dev/vda of=/dev/null bs=1M count=52 iflag=direct",
        ),
        (
            "requests",
            "if=file of=/dev/null bs=4K count=650 iflag=direct",
        ),
    ] {
        let began = Instant::now();
        gateway.run(&format!("exec box -- sudo dd {transfer}"));
        assert!(began.elapsed() > Duration::from_secs(3), "{what}");
    }
    gateway.refuses("up --check --disk-write-rate 0", "--disk-write-rate");
}

//! Whatever dies in the middle of a freeze, what was acknowledged stays.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use postern_harness::World;

use crate::guard::SPARE_DESCRIPTORS;
use crate::support::{Counter, Gateway, Run, Started, send, wait_until};

#[derive(Clone, Copy, Debug)]
enum Step {
    /// This appears in the new version's folder; the empty name is the folder itself.
    Wrote(&'static str),
    /// The database has taken the version, and the worker is being ended.
    Committed,
}

const STEPS: [Step; 6] = [
    Step::Wrote(""),
    Step::Wrote("memory.pages"),
    Step::Wrote("devices.state"),
    Step::Wrote("disk.qcow2"),
    Step::Wrote("manifest.json"),
    Step::Committed,
];

/// Starts a freeze and stops the gateway in its tracks, with SIGSTOP, once it has come this far.
fn freeze_until(gateway: &Gateway, step: Step) -> Started {
    let before = gateway.entries("versions");
    let journal = gateway.home().join("postern.db-wal");
    let written_at = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    let has_come = || {
        gateway.entries("versions").difference(&before).any(|name| {
            let draft = gateway.home().join("versions").join(name);
            match step {
                Step::Wrote(file) => draft.join(file).exists(),
                Step::Committed => written_at(&draft.join("manifest.json"))
                    .is_some_and(|saved| written_at(&journal) > Some(saved)),
            }
        })
    };
    let mut freezing = gateway.command(&["freeze", "box"]).start();
    let deadline = Instant::now() + Duration::from_secs(120);
    while freezing.is_running() && !has_come() {
        assert!(
            Instant::now() < deadline,
            "the freeze never came to {step:?}"
        );
        std::thread::sleep(Duration::from_micros(100));
    }
    send(gateway.pid(), Signal::SIGSTOP);
    freezing
}

fn is_alive(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("zombie"))
}

fn expect_nothing_left(gateway: &Gateway, workers: &[u32]) {
    gateway.run("kill box");
    wait_until("only the template is left", || {
        gateway.entries("versions").len() == 2
    });
    assert!(gateway.entries("runs").is_empty());
    assert!(!workers.iter().copied().any(is_alive));
}

#[test]
fn the_gateway_is_killed_at_each_step_of_a_freeze() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let id = gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    let mut workers = Vec::new();
    for (round, step) in (1..).zip(STEPS) {
        gateway
            .shell("box", &format!("echo {round} >>rounds"))
            .succeed();
        workers.push(gateway.worker_pid(&id));
        let freezing = freeze_until(&gateway, step);
        gateway.crash();
        freezing.finish();
        gateway.up();
        assert_eq!(counter.count(&gateway, 1), [round], "{step:?}");
        gateway
            .shell("box", &format!("seq {round} | cmp - rounds"))
            .succeed();
    }
    gateway.run("freeze box");
    assert_eq!(counter.count(&gateway, 1), [7]);
    expect_nothing_left(&gateway, &workers);
}

#[test]
fn the_worker_is_killed_at_each_step_of_a_freeze() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let at_rest = gateway.kernel_objects();
    let id = gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    let acknowledged = gateway.run("snapshot box");
    assert_eq!(counter.count(&gateway, 1), [1]);
    let mut workers = Vec::new();
    for (round, step) in STEPS.into_iter().enumerate() {
        gateway
            .shell("box", &format!("echo {round} >round && sync"))
            .succeed();
        let worker = gateway.worker_pid(&id);
        workers.push(worker);
        let freezing = freeze_until(&gateway, step);
        // The stopped gateway cannot reap it between these two lines.
        if is_alive(worker) {
            send(worker, Signal::SIGKILL);
        }
        send(gateway.pid(), Signal::SIGCONT);
        if freezing.finish().code == Some(0) {
            assert_eq!(counter.count(&gateway, 1), [2], "{step:?}");
        } else {
            wait_until("it is stopped", || gateway.state("box") == "stopped");
        }
        assert_eq!(
            gateway.run("exec box -- cat round"),
            round.to_string(),
            "{step:?}"
        );
        gateway.run(&format!("rollback box {acknowledged}"));
        assert_eq!(counter.count(&gateway, 1), [1], "{step:?}");
    }
    expect_nothing_left(&gateway, &workers);
    wait_until("its namespaces are gone", || {
        gateway.kernel_objects().difference(&at_rest).count() <= SPARE_DESCRIPTORS
    });
}

#[test]
#[ignore = "slow: make test-full"]
fn a_vm_that_dies_while_it_wakes_gets_a_second_try() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let id = gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    assert_eq!(counter.count(&gateway, 1), [1]);
    let run_has = |file: &str, text: &str| {
        let file = gateway.home().join("runs").join(&id).join(file);
        std::fs::read_to_string(file).is_ok_and(|content| content.contains(text))
    };
    // Frozen while it cannot answer, so that its wake takes long enough to be interrupted.
    // The silence outlasts the 10 s that a freeze waits for the agent.
    let fall_silent = "sleep 3; ip rule add blackhole pref 1; echo silent >/dev/console; \
                       sleep 18; ip rule del pref 1";
    gateway.detach("box", &["sudo", "sh", "-c", fall_silent]);
    wait_until("it is silent", || run_has("serial.log", "silent"));
    gateway.run("freeze box");

    let waking = gateway.command(&["wake", "box"]).start();
    wait_until("it runs", || run_has("worker.json", "memory_address"));
    let first = gateway.worker_pid(&id);
    send(first, Signal::SIGKILL);
    waking.finish().expect_code(0);
    assert_ne!(gateway.worker_pid(&id), first);
    assert_eq!(counter.count(&gateway, 1), [2]);
}

#[test]
fn a_corrupt_layer_is_reported_and_never_booted() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    let sound = gateway.run("snapshot box");
    let before = gateway.entries("versions");
    gateway.run("freeze box");
    let after = gateway.entries("versions");
    let layer = gateway
        .home()
        .join("versions")
        .join(after.difference(&before).next().unwrap());

    for name in [
        "memory.pages",
        "memory.index",
        "devices.state",
        "disk.qcow2",
        "manifest.json",
    ] {
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .open(layer.join(name))
            .unwrap();
        let flip = || {
            let (mut byte, middle) = ([0], file.metadata().unwrap().len() / 2);
            file.read_exact_at(&mut byte, middle).unwrap();
            file.write_all_at(&[!byte[0]], middle).unwrap();
        };
        flip();
        gateway.refuses("wake box", &format!("{name} does not match its checksum"));
        assert!(gateway.entries("runs").is_empty());
        flip();
    }
    std::fs::remove_file(layer.join("memory.pages")).unwrap();
    gateway.stop();
    gateway.up();
    gateway.refuses("fork box", "is damaged");
    gateway.run(&format!("rollback box {sound}"));
    assert_eq!(counter.count(&gateway, 1), [1]);

    // Damage beneath a running VM, which then cannot be saved.
    let before = gateway.entries("versions");
    gateway.run("snapshot box");
    for new in gateway.entries("versions").difference(&before) {
        std::fs::remove_file(layer.with_file_name(new).join("devices.state")).unwrap();
    }
    gateway.refuses("freeze box", "is damaged");
    gateway.run(&format!("rollback box {sound}"));
    assert_eq!(counter.count(&gateway, 1), [1]);
}

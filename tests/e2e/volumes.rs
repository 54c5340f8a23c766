//! Volumes, mounted by VMs and by guarded commands.

mod managing;

use std::fs;
use std::process::Command;
use std::time::Duration;

use postern_harness::World;
use serde_json::{Value, json};

use crate::support::{Developer, Gateway, Registries, Run, assert_contains, wait_until};

const MODEL: &str = include_str!("fixtures/file_model.py");
/// How long a guest may keep what it knows of a name, and a little more.
const CACHE_TIME: Duration = Duration::from_millis(1200);
/// Holds a file, and one that it has deleted, and uses both whenever `~/again` appears.
const HOLDER: &str = r#"
import os, time
kept, gone = (os.open(f"/data/{name}", os.O_RDWR | os.O_CREAT) for name in ["kept", "gone"])
os.unlink("/data/gone")
while True:
    os.write(kept, b"k"), os.write(gone, b"g"), os.fsync(kept)
    open("done", "w").write((os.pread(kept, 99, 0) + os.pread(gone, 99, 0)).decode())
    while not os.path.exists("again"):
        time.sleep(0.05)
    os.unlink("again")
"#;

fn content(gateway: &Gateway, volume: &str, path: &str) -> String {
    let answer = gateway.api(
        "GET",
        &format!("/volumecontent/{volume}/file?path={path}"),
        "",
    );
    assert_eq!(answer.status, 200, "{answer:?}");
    answer.body
}

#[test]
fn forks_write_to_one_volume_which_outlives_them_and_every_interruption() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("volume create data");
    gateway.run("create --name first --volume data:/data");
    let forks = gateway.run("fork first --count 3");
    let write = "mkdir /data/$POSTERN_SANDBOX && cd /data/$POSTERN_SANDBOX && head -c 3M /dev/urandom >large
        sha256sum $PWD/large >>../sums && for line in $(seq 100); do echo $POSTERN_SANDBOX $line >>../log; done";
    let writers = Vec::from_iter(forks.lines().map(|fork| gateway.shell(fork, write).start()));
    for (writer, fork) in writers.into_iter().zip(forks.lines()) {
        writer.finish().expect_code(0);
        gateway.run(&format!("kill {fork}"));
    }
    gateway.run("create --name fourth --volume data:/data:ro");
    let read = "sha256sum -c /data/sums | grep -c OK; sort -u /data/log | wc -l; touch /data/new 2>&1 || true";
    assert_eq!(
        gateway.shell("fourth", read).succeed(),
        "3\n300\ntouch: cannot touch '/data/new': Read-only file system"
    );
    gateway.refuses("volume rm data", "is mounted");
    gateway.run("kill fourth");

    gateway.detach("first", &["python3", "-c", HOLDER]);
    let held = |gateway: &Gateway, rounds: usize| {
        let expected = "k".repeat(rounds) + &"g".repeat(rounds);
        wait_until("the open files are used", || {
            gateway.shell("first", "cat done").finish().stdout == expected
        });
    };
    held(&gateway, 1);
    let interruptions: [fn(&mut Gateway); 3] = [
        |gateway| drop(gateway.run("freeze first")),
        |gateway| {
            gateway.stop();
            gateway.up();
        },
        |gateway| {
            gateway.crash();
            gateway.up();
        },
    ];
    for (interrupt, rounds) in interruptions.into_iter().zip(2..) {
        interrupt(&mut gateway);
        gateway.shell("first", "touch again").succeed();
        held(&gateway, rounds);
    }

    let version = gateway.run("snapshot first");
    gateway
        .shell("first", "echo later | tee later /data/later")
        .succeed();
    gateway.run(&format!("rollback first {version}"));
    assert_eq!(
        gateway
            .shell("first", "test ! -e later && cat /data/later")
            .succeed(),
        "later"
    );

    // A mount alone keeps nothing awake, and a snapshot's copy has none unless it asks.
    gateway.run("snapshot first --name saved");
    gateway.run("create --name copy --template saved");
    assert_eq!(gateway.shell("copy", "ls -A /data").succeed(), "");
    gateway.run("fork first --name idle --idle 1s");
    wait_until("the idle fork freezes", || {
        gateway.state("idle") == "frozen"
    });

    gateway.crash();
    gateway.kill_workers();
    gateway.up();
    assert_eq!(content(&gateway, "data", "kept"), "kkkk");
    assert_eq!(gateway.shell("first", "cat /data/kept").succeed(), "kkkk");
    gateway.run("kill first idle");
    gateway.run("volume rm data");
    assert!(gateway.entries("volumes/default").is_empty());
}

#[test]
fn random_file_operations_of_two_guests_match_a_local_filesystem() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("volume create data");
    let guests = [(); 2].map(|()| gateway.run("create --volume data:/data"));
    let model = gateway.path("model");
    fs::create_dir(&model).unwrap();
    let on_host = |folder: &str, seed: &[&str]| {
        Command::new("python3")
            .args(["-c", MODEL])
            .arg(gateway.path(folder))
            .args(seed)
            .succeed()
    };
    let in_guest = |guest: &str, seed: &[&str]| {
        gateway
            .command(&["exec", guest, "--", "python3", "-c", MODEL, "/data"])
            .args(seed)
            .succeed()
    };
    for (seed, guest) in (0..8).zip(guests.iter().cycle()) {
        let seed = seed.to_string();
        let (found, expected) = (in_guest(guest, &[&seed]), on_host("model", &[&seed]));
        let difference = found
            .lines()
            .zip(expected.lines())
            .enumerate()
            .find(|(_, (a, b))| a != b);
        assert_eq!(difference, None, "seed {seed}");
        std::thread::sleep(CACHE_TIME);
    }
    let expected = on_host("model", &[]);
    assert!(expected.lines().count() > 10, "{expected}");
    assert_eq!(in_guest(&guests[0], &[]), expected);
    let stored = "find . -type f | sort | while read -r it; do cmp $it ../home/volumes/default/data/files/$it || exit; done";
    Command::new("sh")
        .args(["-c", stored])
        .current_dir(model)
        .succeed();
}

#[test]
#[ignore = "slow: make test-full"]
fn git_and_npm_work_on_a_volume() {
    let world = World::start().unwrap();
    let _registries = Registries::start(&world, None);
    let gateway = Gateway::start(&world);
    gateway.run("volume create work");
    gateway.run("create --name box --volume work:/work");
    let script = format!(
        "set -e; cd /work; git config --global user.name A; git config --global user.email a@example.test
        git init -q app; cd app; {}
        ln -s package.json link; git add -f .; git commit -qm first; git gc -q; git clone -q . ../clone
        git -C ../clone fsck --strict; git -C ../clone status --porcelain",
        Registries::NPM_INSTALL
    );
    gateway.shell("box", &script).succeed();
    let on_host =
        "cd /work/clone && git status --porcelain && git log --format=%s && readlink link";
    assert_eq!(
        gateway.guard("--volume work:/work", on_host).succeed(),
        "first\npackage.json"
    );
}

#[test]
fn a_hostile_root_guest_reaches_no_other_volume_and_no_host_file() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    for name in ["own", "readable", "other"] {
        gateway.run(&format!("volume create {name} --size 8M"));
    }
    gateway.run_as(
        &gateway.run("key create --owner bob --scope create"),
        "volume create own",
    );
    let node = gateway
        .guard(
            "--volume other:/other",
            "echo secret >/other/file; stat -c %i /other/file",
        )
        .succeed();
    gateway.write("decoy", "secret");
    let decoy = gateway.path("decoy").display().to_string();
    let id = gateway.run("create --volume own:/own --volume readable:/readable:ro");
    let as_root = |words: &[&str]| {
        gateway
            .command(&["exec", &id, "--user", "root", "--"])
            .args(words)
            .finish()
    };

    let outcomes = as_root(&[
        "python3",
        "-c",
        include_str!("fixtures/own_mount.py"),
        &node,
        &decoy,
    ]);
    assert_eq!(
        serde_json::from_str::<Value>(&outcomes.expect_code(0).stdout).unwrap(),
        json!({
            "other volumes": [null, null, null, null],
            "from a user's port": null,
            "names": ["EINVAL", "EINVAL", "EINVAL"],
            "nodes": ["ESTALE", "ESTALE"],
            "hard link": "ESTALE",
            "through a link": ["EINVAL", "ENOTDIR"],
            "device": "EPERM",
            "read-only": "EROFS",
        })
    );
    wait_until("the refusals are logged", || {
        gateway
            .run(&format!("log {id} --denied"))
            .contains("volume \"other\"")
    });
    for (script, error) in [
        (
            "mount -o remount,rw --options-source=disable none /readable && touch /readable/new",
            "Read-only",
        ),
        ("head -c 9M /dev/zero >/own/large", "No space left"),
        (
            "rm /own/large && truncate -s 1T /own/sparse",
            "No space left",
        ),
    ] {
        assert_contains(&as_root(&["sh", "-c", script]).expect_code(1).stderr, error);
    }
    as_root(&["install", "-m", "6755", "/bin/sh", "/own/shell"]).expect_code(0);
    assert_eq!(
        gateway
            .api("GET", "/volumecontent/own/file?path=out", "")
            .status,
        400
    );
    let mut special = Command::new("find");
    special
        .arg(gateway.home().join("volumes"))
        .args("-perm /6000 -o ! -type d ! -type f".split(' '));
    assert_eq!(special.succeed(), "");
}

#[test]
fn a_guarded_command_keeps_its_volume_when_the_gateway_restarts() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("volume create data");
    let script = "exec 3>/data/file; echo before >&3; echo ready; until [ -e go ]; do sleep .05; done; echo after >&3";
    let command = gateway.guard("--volume data:/data", script).start();
    wait_until("it has written", || {
        command.stdout_so_far().contains("ready")
    });
    gateway.crash();
    gateway.write("go", "");
    gateway.up();
    command.finish().expect_code(0);
    assert_eq!(content(&gateway, "data", "file"), "before\nafter\n");
    let refused = gateway.guard("--volume absent:/data", "true").finish();
    assert_contains(&refused.stderr, "volume \"absent\" was not found");
}

#[test]
fn an_ordinary_user_mounts_a_volume_under_guard() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.open_device("/dev/fuse", 229, 0o600);
    developer.run("postern volume create cache");
    let guard = |script| {
        developer
            .confined("guard --volume cache:/cache", script)
            .finish()
    };
    assert_contains(&guard("true").stderr, "volumes need /dev/fuse");
    developer.open_device("/dev/fuse", 229, 0o666);
    guard("mkdir -m 700 /cache/own && echo kept >/cache/own/file").expect_code(0);
    assert_eq!(guard("cat /cache/own/file").expect_code(0).stdout, "kept\n");
}

//! Memory and disk that a guest has freed return to the host, from its worker, versions and backups.

use std::path::Path;
use std::process::Command;

use postern_harness::World;

use crate::support::{Gateway, Run, kib_of, wait_until};

const ALLOWANCE_MIB: u64 = 100;
/// Bytes that do not compress, and that an emulated CPU makes quickly.
const TAKE: &str = "import os, time
block = os.urandom(1 << 20)
memory = block * 300
with open('large', 'wb') as file:
    for _ in range(250): file.write(block)
    os.fsync(file.fileno())
open('taken', 'w').close()
time.sleep(3600)";
const FREE: &str = "pkill python3; rm large taken; sync";

fn take(gateway: &Gateway, id: &str) {
    gateway.detach(id, &["python3", "-c", TAKE]);
    gateway
        .shell(id, "until test -e taken; do sleep 1; done")
        .succeed();
}

fn mib_in(folder: &Path) -> u64 {
    let usage = Command::new("du").arg("-sm").arg(folder).succeed();
    usage.split('\t').next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "slow: make test-full"]
fn what_a_guest_frees_leaves_its_worker_and_its_versions() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--keep-versions", "2"]);
    let id = gateway.run("create");
    let worker_mib = || kib_of(gateway.worker_pid(&id), "status", "VmRSS:") >> 10;
    let on_disk = |folder| mib_in(&gateway.home().join(folder));
    let shown_mib = || {
        let versions = gateway.versions(&id).into_iter();
        versions
            .map(|it| it["stored_bytes"].as_u64().unwrap())
            .sum::<u64>()
            >> 20
    };
    let freeze_and_wake = || ["freeze", "wake"].map(|verb| gateway.run(&format!("{verb} {id}")));
    gateway.run(&format!("exec {id} -- python3 -c pass"));
    let (fresh_worker, fresh_versions) = (worker_mib(), on_disk("versions"));
    let worker_shrinks = || {
        wait_until("the worker is small again", || {
            worker_mib() < fresh_worker + ALLOWANCE_MIB && on_disk("runs") < 20
        });
    };

    take(&gateway, &id);
    println!(
        "the worker went from {fresh_worker} to {} MiB",
        worker_mib()
    );
    assert!(worker_mib() > fresh_worker + 500 && on_disk("runs") >= 250);
    gateway.shell(&id, FREE).succeed();
    worker_shrinks();
    println!("and fell to {} MiB", worker_mib());

    // What was saved goes too, though the guest never writes to it again.
    take(&gateway, &id);
    for _ in 0..3 {
        freeze_and_wake();
    }
    let is_shown_truly = || shown_mib().abs_diff(on_disk("versions") - fresh_versions) < 20;
    wait_until("its layers are merged", is_shown_truly);
    println!("its versions took {} MiB", shown_mib());
    assert!(shown_mib() > 750);
    gateway.shell(&id, FREE).succeed();
    wait_until("its versions are small again", || {
        // Linux reports free pages over half a minute, a part every two seconds.
        gateway.run(&format!("exec {id} -- sleep 3"));
        freeze_and_wake();
        let shown = shown_mib();
        println!("they take {shown} MiB");
        shown < ALLOWANCE_MIB
    });
    wait_until("the layers are deleted", is_shown_truly);
    println!("and fell to {} MiB", shown_mib());
    worker_shrinks();
}

#[test]
#[ignore = "slow: make test-full"]
fn a_backup_leaves_out_what_was_deleted_since_an_earlier_version() {
    let world = World::start().unwrap();
    let store = tempfile::tempdir().unwrap();
    let url = format!("file://{}", store.path().display());
    let gateway = Gateway::start_with(&world, &["--backup-store", &url]);
    gateway.run("master-key export");
    for name in ["fresh", "box"] {
        gateway.run(&format!("create --name {name}"));
    }
    gateway.run("backup fresh");
    let fresh = mib_in(store.path());

    let write = "dd if=/dev/urandom of=large bs=1M count=150 oflag=direct; echo kept >small";
    gateway.shell("box", write).succeed();
    gateway.run("freeze box");
    gateway.run("exec box -- rm large");
    let backup = gateway.run("backup box");
    let grown = mib_in(store.path()) - fresh;
    assert!(grown < 50, "{grown} MiB");
    gateway.run("kill box");
    let restored = gateway.run(&format!("restore {backup}"));
    assert_eq!(
        gateway.run(&format!("exec {restored} -- cat small")),
        "kept"
    );
}

//! Backups that outlive their host.

use std::fs;
use std::process::Command;

use postern_harness::World;
use serde_json::Value;

use crate::support::{Counter, Gateway, Run, make_bucket, start_s3, use_s3, wait_until};

const SECRET: &str = "made-up-key-b71e03c9";

/// Returns the last backup. `prepare` adds the backup store to `postern up`.
fn survive_the_loss_of_the_home(gateway: &mut Gateway, prepare: impl Fn(&mut Command)) -> String {
    let up = |gateway: &mut Gateway| {
        let mut up = gateway.up_command();
        prepare(&mut up);
        gateway.up_as(up);
    };
    up(gateway);
    gateway.write("policy.yaml", "allow: [api.example.test]");
    gateway.run("create --name box --policy policy.yaml --label team=a");
    let counter = Counter::start(gateway, "box");
    assert_eq!(counter.count(gateway, 1), [1]);
    gateway.run("backup box");
    assert_eq!(counter.count(gateway, 1), [2]);
    gateway.shell("box", "echo kept >file").succeed();
    let backup = gateway.run("backup box");

    gateway.stop();
    fs::remove_dir_all(gateway.home()).unwrap();
    up(gateway);
    let listed: Value = serde_json::from_str(&gateway.run("backups --json")).unwrap();
    let [second, first] = [0, 1].map(|index| listed[index]["uploaded_bytes"].as_u64().unwrap());
    println!("the first backup uploaded {first} bytes, and the second {second}");
    assert!(second < first / 20, "{listed}");
    gateway.run(&format!("restore {backup}"));
    let restored = Counter::of(gateway, "box");
    assert_ne!(restored.token, counter.token);
    assert_eq!(restored.count(gateway, 1), [3]);
    assert_eq!(gateway.run("exec box -- cat file"), "kept");
    assert!(
        gateway
            .run("policy show --sandbox box")
            .contains("api.example.test")
    );
    assert!(gateway.run("ls --label team=a").contains("box"));
    backup
}

#[test]
fn a_backup_in_a_folder_survives_the_home() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let store = gateway.path("store");
    let backup = survive_the_loss_of_the_home(&mut gateway, |up| {
        up.arg(format!("--backup-store=file://{}", store.display()));
    });
    gateway.refuses("restore missing", "postern backups");

    // The same backup, as the other worker would have labelled it.
    let manifest = fs::read_to_string(store.join(format!("backups/{backup}.json"))).unwrap();
    let own = crate::support::worker();
    let other = if own == "kvm" { "emulated" } else { "kvm" };
    let foreign = manifest.replace(&format!("\"{own}\""), &format!("\"{other}\""));
    fs::write(store.join("backups/foreign.json"), foreign).unwrap();
    gateway.refuses("restore foreign", &format!("saved by the {other} worker"));
    gateway.run("restore foreign --disk-only --name cold");
    let state = gateway
        .shell("cold", "cat file; pgrep -c python3 || true")
        .succeed();
    assert_eq!(state, "kept\n0");

    gateway.run("kill box cold");
    wait_until("their layers are gone", || {
        gateway.entries("versions").is_empty()
    });
    for chunk in fs::read_dir(store.join("chunks")).unwrap() {
        fs::write(chunk.unwrap().path(), "rot").unwrap();
    }
    gateway.refuses(&format!("restore {backup}"), "damaged");
    assert!(gateway.entries("versions").is_empty());
}

#[test]
#[ignore = "slow: make test-full"]
fn a_backup_in_s3_survives_the_home() {
    let world = World::start().unwrap();
    let _s3 = start_s3(&world, SECRET);
    make_bucket(&world, SECRET, "backups");
    survive_the_loss_of_the_home(&mut Gateway::stopped(&world, &[]), |up| {
        use_s3(&world, up, SECRET, "backups/postern");
    });
}

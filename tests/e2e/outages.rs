//! The database on a bad day: full, damaged, pooled or silent.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use postern_harness::World;
use serde_json::Value;

use crate::support::{Gateway, Run, Volume, assert_contains, meanwhile};

/// Runs `work` while another program takes every block that is freed.
fn on_a_full_disk(gateway: &mut Gateway, volume: &Volume, work: impl FnOnce(&mut Gateway)) {
    let mut hog = File::create(gateway.home().join("hog")).unwrap();
    volume.fill();
    let take_all = move || {
        while hog.write_all(&[1; 1024]).is_ok() {}
        std::thread::sleep(Duration::from_millis(2));
    };
    meanwhile(take_all, || work(gateway));
    fs::remove_file(gateway.home().join("hog")).unwrap();
    volume.empty();
}

/// Revoking, killing and starting work on a full disk, whatever a tenant has stored meanwhile.
#[test]
fn a_full_disk_stops_neither_revoking_nor_starting() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let volume = Volume::mount(&gateway.home(), 4096);
    gateway.up();
    gateway.run("create --name web");
    gateway.set_secret("api", "api.example.test", "made-up-value");
    let key = gateway.run("key create --scope read --name leaked");
    let tenant = gateway.run("key create --scope policy --owner team");
    let keys: Vec<Value> = serde_json::from_str(&gateway.run("key ls --json")).unwrap();
    let leaked = keys.iter().find(|it| it["name"] == "leaked").unwrap();
    gateway.write("open.yaml", "allow: [a.example.test]");
    gateway.write(
        "strict.yaml",
        "allow: [a.example.test]\ndeny: [b.example.test]",
    );
    let hosts = (0..1500).map(|n| format!("{n}.{}.example.test", "x".repeat(60)));
    let hosts = Vec::from_iter(hosts).join(", ");
    gateway.write("large.yaml", &format!("allow: [{hosts}]"));
    gateway.run("policy set team open.yaml");

    on_a_full_disk(&mut gateway, &volume, |gateway| {
        gateway.run("policy set new strict.yaml");
        let attempt = |n| gateway.attempt_as(&tenant, &format!("policy set p{n} large.yaml"));
        let refused = (0..100).map(attempt).find(|it| it.code != Some(0));
        assert_contains(&refused.unwrap().stderr, "disk is full");

        gateway.run(&format!("key rm {}", leaked["id"].as_str().unwrap()));
        gateway.run("policy set team strict.yaml");
        gateway.run("kill web");
        volume.fill();
        gateway.crash();
        gateway.up();
        gateway.run("secret rm api");
        gateway.stop();
        volume.fill();
        gateway.up();
        gateway.run("policy set new open.yaml");
        assert_contains(&gateway.run("policy show team"), "b.example.test");
        assert_eq!(gateway.api_as(&key, "GET", "/sandboxes", "").status, 401);
        assert_eq!(gateway.run("secret ls --json"), "[]");
        assert_eq!(gateway.run("ls --json"), "[]");
    });
    gateway.run_as(&tenant, "policy set later large.yaml");
}

/// A start on a database that was cut short or overwritten says so, and leaves it as it is.
#[test]
fn a_damaged_database_is_called_that() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.set_secret("api", "api.example.test", "made-up-value");
    gateway.stop();
    let path = gateway.home().join("postern.db");
    let whole = fs::read(&path).unwrap();
    for damaged in [&whole[..10_000], &[7; 8192], &[]] {
        fs::write(&path, damaged).unwrap();
        let refused = gateway.up_command().finish().expect_code(1);
        assert_contains(&refused.stderr, "truncated or corrupt");
        assert!(fs::read(&path).unwrap() == damaged);
    }
    fs::write(&path, whole).unwrap();
    gateway.up();
    assert_contains(&gateway.run("secret ls"), "api.example.test");
}

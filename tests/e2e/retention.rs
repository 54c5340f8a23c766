//! What is deleted, and what never is.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use postern_harness::World;
use serde_json::Value;

use crate::support::{Counter, Gateway, Run, Site, assert_contains, wait_until};

/// Runs Python with `db`, the home's SQLite database, and `home`.
fn edit_home(gateway: &Gateway, script: &str) -> String {
    let script = format!(
        "import json, pathlib, sqlite3, sys, zlib
home = pathlib.Path(sys.argv[1])
db = sqlite3.connect(home / 'postern.db')
{script}
db.commit()"
    );
    let mut python = Command::new("python3");
    python.args(["-c", &script]).arg(gateway.home()).succeed()
}

fn copy_database(gateway: &Gateway, name: &str) {
    edit_home(
        gateway,
        &format!("db.backup(sqlite3.connect(home.parent / '{name}'))"),
    );
}

fn put_database_back(gateway: &Gateway, name: &str) {
    edit_home(
        gateway,
        &format!("sqlite3.connect(home.parent / '{name}').backup(db)"),
    );
}

fn doctor_on(gateway: &Gateway, check: &str) -> String {
    let findings: Vec<Value> =
        serde_json::from_str(&gateway.attempt("doctor --json --no-vm").stdout).unwrap();
    let finding = findings.iter().find(|finding| finding["check"] == check);
    finding.unwrap()["detail"].as_str().unwrap().to_owned()
}

#[test]
fn an_older_database_deletes_nothing() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name old");
    gateway.run("freeze old");
    copy_database(&gateway, "yesterday");
    let frozen = Counter::start(&gateway, "old");
    assert_eq!(frozen.count(&gateway, 1), [1]);
    gateway.run("freeze old");
    let id = gateway.run("fork old");
    let running = Counter::of(&gateway, &id);
    assert_eq!(running.count(&gateway, 1), [2]);
    gateway.crash();
    copy_database(&gateway, "today");
    let versions = gateway.entries("versions");

    put_database_back(&gateway, "yesterday");
    let mut refused = gateway.up_command().start();
    wait_until("the start is decided", || {
        !refused.is_running() || refused.stderr_so_far().contains("Worker")
    });
    assert_eq!(gateway.entries("versions"), versions);
    assert_contains(&refused.finish().expect_code(1).stderr, "old copy");

    // As the refusal says for one whose database is lost.
    fs::remove_file(gateway.home().join("generation")).unwrap();
    gateway.up();
    assert_eq!(gateway.entries("set-aside/versions").len(), 1);
    assert_contains(&doctor_on(&gateway, "set aside"), &format!("runs/{id}"));
    gateway.stop();

    put_database_back(&gateway, "today");
    gateway.up();
    assert_eq!(frozen.count(&gateway, 1), [2]);
    assert_eq!(running.count(&gateway, 1), [3]);
    assert_eq!(doctor_on(&gateway, "set aside"), "nothing is");
}

#[test]
fn a_live_disk_is_never_laid_on_an_older_databases_version() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name box");
    copy_database(&gateway, "yesterday");
    gateway.shell("box", "echo one >saved").succeed();
    gateway.run("freeze box");
    gateway.shell("box", "echo two >live; sync").succeed();
    gateway.crash();
    copy_database(&gateway, "today");

    put_database_back(&gateway, "yesterday");
    let _ = fs::remove_file(gateway.home().join("generation"));
    for _ in 0..2 {
        gateway.up();
        assert_eq!(gateway.run("exec box -- ls"), "");
        gateway.stop();
    }

    put_database_back(&gateway, "today");
    let _ = fs::remove_file(gateway.home().join("generation"));
    gateway.up();
    assert_eq!(gateway.run("exec box -- cat saved live"), "one\ntwo");
}

#[test]
fn a_standby_that_lags_deletes_nothing() {
    let world = World::start().unwrap();
    let mut site = Site::with_folder(&world, "10s");
    let [mut node] = site.nodes();
    let in_server = |site: &mut Site, script: &str| {
        site.postgres.stop().unwrap();
        let mut shell = Command::new("sh");
        shell
            .current_dir(site.postgres.folder())
            .args(["-ec", script])
            .succeed();
        site.postgres.up().unwrap();
    };
    node.run("create --name box");
    let counter = Counter::start(&node, "box");
    in_server(&mut site, "cp -a data standby");
    assert_eq!(counter.count(&node, 1), [1]);
    node.run("freeze box");
    node.run("snapshot box --disk-only");
    let versions = node.entries("versions");

    // The node runs on through the failover, and then starts on the standby.
    in_server(&mut site, "mv data primary; mv standby data");
    assert_ne!(node.attempt("kill box").code, Some(0));
    node.crash();
    let mut refused = site.up_command(&node).start();
    wait_until("the start is decided", || {
        !refused.is_running() || refused.stderr_so_far().contains("Worker")
    });
    assert_eq!(node.entries("versions"), versions);
    assert_contains(&refused.finish().expect_code(1).stderr, "standby");

    in_server(&mut site, "mv data standby; mv primary data");
    site.up(&mut node);
    assert_eq!(counter.count(&node, 1), [2]);
}

#[test]
fn a_clock_that_jumps_deletes_nothing() {
    const LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";
    assert!(Path::new(LIBRARY).exists(), "install libfaketime");
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name box --policy none --timeout 2d");
    gateway.attempt("exec box -- getent hosts denied.example.test");
    let counter = Counter::start(&gateway, "box");
    assert_eq!(counter.count(&gateway, 1), [1]);
    gateway.run("snapshot box");
    gateway.run("fork box");
    gateway.run("freeze box");
    let kept = |gateway: &Gateway| {
        let versions = gateway.versions("box").into_iter();
        let versions = Vec::from_iter(versions.map(|it| [it["id"].clone(), it["memory"].clone()]));
        (versions, gateway.log("box --denied").is_empty())
    };
    let before = kept(&gateway);
    assert_eq!((before.0.len(), before.1), (3, false));
    gateway.stop();

    let mut up = gateway.up_command();
    up.envs([
        ("LD_PRELOAD", LIBRARY),
        ("FAKETIME", "+40d"),
        ("DONT_FAKE_MONOTONIC", "1"),
        ("NO_FAKE_STAT", "1"),
    ]);
    gateway.up_as(up);
    std::thread::sleep(Duration::from_secs(8));
    gateway.stop();
    gateway.up();
    assert_eq!(kept(&gateway), before);
    assert_eq!(counter.count(&gateway, 1), [2]);
}

#[test]
fn only_automatic_versions_age_and_a_pause_keeps_its_memory() {
    let world = World::start().unwrap();
    let flags = ["--keep-for", "2s", "--memory-expiry", "4s"];
    let gateway = Gateway::start_with(&world, &flags);
    gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    let snapshot = gateway.run("snapshot box");
    let paused = gateway.run("fork box");
    let automatic = gateway.versions("box")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let path = format!("/sandboxes/{paused}/pause");
    assert_eq!(gateway.api("POST", &path, "").status, 204);
    gateway.run("freeze box");

    wait_until("its memory expires", || gateway.state("box") == "stopped");
    assert_eq!(gateway.state(&paused), "frozen");
    gateway.run(&format!("rollback box {snapshot}"));
    assert_eq!(counter.count(&gateway, 1), [1]);
    gateway.run(&format!("wake {paused}"));
    assert_eq!(Counter::of(&gateway, &paused).count(&gateway, 1), [1]);
    let logged = gateway.output();
    assert_contains(
        &logged,
        &format!("deleted version {automatic} (--keep-for)"),
    );
    assert_contains(&logged, "(--memory-expiry)");
}

#[test]
fn a_node_snapshots_what_runs_without_being_asked() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let mut node = site.stopped("ash");
    let mut up = site.up_command(&node);
    up.args(["--snapshot-every", "2s", "--keep-versions", "1"]);
    node.up_as(up);
    node.run("create --name box");
    node.run("create --name spared --snapshot-every never");
    wait_until("one has replaced another", || {
        node.output().contains("(--keep-versions)")
    });
    assert_eq!(node.versions("box")[0]["kind"], "periodic");
    assert!(
        node.versions("spared")
            .iter()
            .all(|it| it["kind"] != "periodic")
    );
}

#[test]
fn a_rollback_discards_no_live_disk() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box");
    let sound = gateway.run("snapshot box");
    let before = gateway.entries("versions");
    gateway.run("snapshot box");
    let layer = gateway
        .entries("versions")
        .difference(&before)
        .next()
        .cloned();
    let file = gateway
        .home()
        .join("versions")
        .join(layer.unwrap())
        .join("devices.state");
    gateway.shell("box", "echo precious >file; sync").succeed();

    // An error that says nothing about the layer's content.
    fs::rename(&file, gateway.path("state")).unwrap();
    std::os::unix::fs::symlink(&file, &file).unwrap();
    gateway.refuses(&format!("rollback box {sound}"), "cannot read version");
    assert_eq!(gateway.run("exec box -- cat file"), "precious");

    fs::remove_file(&file).unwrap();
    gateway.run(&format!("rollback box {sound}"));
    let kept = gateway.entries("set-aside/runs").pop_first().unwrap();
    let disk = fs::read(
        gateway
            .home()
            .join(format!("set-aside/runs/{kept}/live.qcow2")),
    )
    .unwrap();
    assert!(disk.windows(9).any(|bytes| bytes == b"precious\n"));
}

#[test]
fn memory_that_cannot_resume_is_reported_and_kept() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let id = gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    assert_eq!(counter.count(&gateway, 1), [1]);
    gateway.stop();
    let saved_by = |vmm: &str| {
        format!(
            "for key, text in db.execute('SELECT id, details FROM versions WHERE sandbox = ?', ['{id}']).fetchall():
    details = json.loads(text)
    path = home / 'versions' / details['layer']['folder'] / 'manifest.json'
    manifest = json.loads(path.read_text())
    if manifest['memory']:
        platform = manifest['memory']['platform']
        platform['vmm'] = {vmm}
        data = json.dumps(manifest).encode()
        path.write_bytes(data)
        details['layer']['files']['manifest.json'] = dict(size=len(data), crc32=zlib.crc32(bytes(8) + data))
        db.execute('UPDATE versions SET details = ? WHERE id = ?', [json.dumps(details), key])"
        )
    };
    edit_home(&gateway, &saved_by("'old ' + platform['vmm']"));
    let mut up = gateway.up_command();
    up.args(["--keep-versions", "0"]);
    gateway.up_as(up);
    let frozen = gateway.versions("box")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    gateway.refuses("wake box", "old ");
    assert_contains(&gateway.run("inspect box"), "memory cannot be resumed");
    gateway.run("reset box");
    gateway.stop();

    edit_home(&gateway, &saved_by("platform['vmm'].removeprefix('old ')"));
    gateway.up();
    gateway.run(&format!("rollback box {frozen}"));
    assert_eq!(counter.count(&gateway, 1), [2]);
}

#[test]
fn a_damaged_sandbox_version_or_account_harms_only_itself() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let key = gateway.run("key create --owner team --scope read,create");
    gateway.run("limit team --sandboxes 5");
    let [sound, settings, token, version] = ["sound", "settings", "token", "version"]
        .map(|name| gateway.run(&format!("create --name {name} --public")));
    gateway.stop();
    copy_database(&gateway, "whole");
    edit_home(
        &gateway,
        &format!(
            "db.execute(\"UPDATE sandboxes SET settings = '{{' WHERE id = '{settings}'\")
db.execute(\"UPDATE sandboxes SET access_token = CAST(x'ff' AS TEXT) WHERE id = '{token}'\")
db.execute(\"UPDATE versions SET details = CAST(x'ff' AS TEXT) WHERE sandbox = '{version}'\")
db.execute(\"UPDATE accounts SET details = x'ff' WHERE owner = 'team'\")"
        ),
    );
    gateway.up();
    gateway.run(&format!("wake {sound}"));
    for id in [&settings, &token, &version] {
        gateway.refuses(&format!("wake {id}"), "damaged");
    }
    assert_eq!(
        gateway
            .get(&format!("80-{token}.localhost"), "/", &[])
            .status,
        403
    );
    gateway.refuses_as(&key, "create", "limits of team are damaged");
    let report = doctor_on(&gateway, "database");
    for row in [&*settings, &token, "version", "team"] {
        assert_contains(&report, row);
    }
    gateway.run("kill token");
    gateway.run("limit team --sandboxes 5");
    gateway.run_as(&key, "create");
    gateway.stop();

    // The rows that were left alone are mended.
    edit_home(
        &gateway,
        &format!(
            "db.execute('ATTACH ? AS whole', [str(home.parent / 'whole')])
db.execute(\"UPDATE sandboxes SET settings = (SELECT settings FROM whole.sandboxes WHERE id = '{settings}') WHERE id = '{settings}'\")
db.execute(\"UPDATE versions SET details = (SELECT details FROM whole.versions old WHERE old.id = versions.id) WHERE details = CAST(x'ff' AS TEXT)\")"
        ),
    );
    gateway.up();
    gateway.run("wake settings");
    gateway.run("wake version");
    assert_contains(&doctor_on(&gateway, "database"), "whole");
}

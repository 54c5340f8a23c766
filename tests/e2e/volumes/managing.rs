//! Making, copying, backing up and charging for volumes, and who may.

use std::fs;

use postern_harness::World;
use serde_json::json;

use super::content;
use crate::support::{Gateway, Run, Site, assert_contains, wait_until};

#[test]
fn cp_and_backups_carry_a_volumes_files() {
    let world = World::start().unwrap();
    let store = format!("file://{}", world.dir().display());
    let gateway = Gateway::start_with(&world, &["--backup-store", &store]);
    gateway.run("master-key export");
    gateway.run("volume create data --size 4M");
    let tree = "mkdir -p tree/deep && echo one >tree/deep/file && chmod 750 tree/deep/file && ln -s deep/file tree/link";
    gateway.guard("", tree).succeed();
    for line in [
        "tree volume:data:",
        "tree/deep/file volume:data:/renamed",
        "tree/. volume:data:new/",
        "volume:data:/tree back",
    ] {
        gateway.run(&format!("cp {line}"));
    }
    gateway
        .guard(
            "",
            "diff -r --no-dereference tree back && test -x back/link",
        )
        .succeed();
    assert_eq!(content(&gateway, "data", "new/deep/file"), "one\n");
    gateway.refuses("cp volume:data:absent .", "not found in the volume");
    gateway.refuses("cp tree volume:data", "volume:NAME:PATH");
    gateway.refuses("cp tree volume:absent:", "postern volume ls");
    gateway.write("large", &"x".repeat(5 << 20));
    gateway.refuses("cp large volume:data:renamed", "is full");
    assert_eq!(content(&gateway, "data", "renamed"), "one\n");

    gateway
        .guard(
            "--volume data:/v",
            "cd /v; ln renamed same; mkfifo pipe; ln -s 'a//./b' odd",
        )
        .succeed();
    gateway.api(
        "PATCH",
        "/volumecontent/data/path?path=same",
        r#"{"uid": 7, "mode": 2496}"#,
    );
    let describe = |name: &str| {
        let all = "cd /v; find . -mindepth 1 -printf '%p %y %m %n %l %Ts\n' | sort; cat same";
        gateway
            .guard(&format!("--volume {name}:/v:ro"), all)
            .succeed()
    };
    let before = describe("data");
    let backup = gateway.run("volume backup data");
    assert_contains(&gateway.run("backups"), "volume:data");
    gateway.refuses(&format!("restore {backup}"), "postern volume restore");
    gateway.refuses(&format!("volume restore {backup}"), "already exists");
    gateway.run("volume rm data");
    gateway.run(&format!("volume restore {backup} --name again"));
    assert_eq!(describe("again"), before);
    assert_eq!(
        gateway
            .api("GET", "/volumecontent/again/path?path=same", "")
            .json()["uid"],
        7
    );
    assert_eq!(
        gateway.api("GET", "/volumes/again", "").json()["sizeBytes"],
        4 << 20
    );
}

#[test]
fn a_volume_is_its_owners_and_within_their_caps() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let key = |flags: &str| gateway.run(&format!("key create --owner alice --scope {flags}"));
    let alice = key("read,create,exec");
    gateway.api(
        "PATCH",
        "/owners/alice/limits",
        r#"{"caps": {"storedBytes": 104857600}}"#,
    );
    gateway.run_as(&alice, "volume create data");
    gateway.refuses_as(
        &alice,
        "volume create more --size 51M",
        "postern limit alice",
    );
    gateway.refuses_as(&alice, "volume create tiny --size 10", "from 1M");
    let volume = gateway.api_as(&alice, "GET", "/volumes/data", "").json();
    assert_eq!(volume["sizeBytes"], 50 << 20);

    let file = format!(
        "/volumecontent/{}/file?path=../../a/b",
        volume["volumeID"].as_str().unwrap()
    );
    let bearer = format!("Bearer {}", volume["token"].as_str().unwrap());
    let with_token = |method, path: &str| {
        gateway.api_with(
            &[("authorization", &bearer)],
            method,
            path,
            &"x".repeat(if method == "PUT" { 1 << 20 } else { 0 }),
        )
    };
    assert_eq!(with_token("PUT", &file).json()["path"], "/a/b");
    let other = gateway
        .api_as(&alice, "POST", "/volumes", r#"{"name": "other"}"#)
        .json();
    for path in [
        "/volumes".into(),
        format!(
            "/volumecontent/{}/dir?path=/",
            other["volumeID"].as_str().unwrap()
        ),
    ] {
        assert_eq!(with_token("GET", &path).status, 401, "{path}");
    }
    let usage = || gateway.api_as(&alice, "GET", "/limits", "").json();
    assert_eq!(usage()["current"]["storedBytes"], 75 << 20);

    let bob = gateway.run("key create --owner bob --scope read,create,exec");
    for stranger in [bob, key("read,create,exec --policy none")] {
        assert_eq!(gateway.api_as(&stranger, "GET", &file, "").status, 404);
        assert_eq!(
            gateway.api_as(&stranger, "GET", "/volumes", "").json(),
            json!([])
        );
        gateway.refuses_as(&stranger, "create --volume data:/data", "not found");
        gateway.refuses_as(&stranger, "volume rm data", "not found");
    }
    gateway.refuses_as(&key("create"), "create --volume data:/data", "scope exec");
    for (mounts, reason) in [
        ("data:/", "whole path"),
        ("data:/a/../proc", "whole path"),
        ("data:/proc/x", "the kernel's"),
        ("data:/a --volume other:/a/b", "overlap"),
        ("data:/a --volume data:/b", "twice"),
    ] {
        gateway.refuses_as(&alice, &format!("create --volume {mounts}"), reason);
    }

    wait_until("what it holds is metered", || {
        usage()["usage"]["storedGibHours"].as_f64().unwrap() > 0.0
    });
    let id = gateway.api_as(&alice, "GET", "/key", "").json()["id"].take();
    gateway.run(&format!("key rm {}", id.as_str().unwrap()));
    assert_eq!(with_token("GET", &file).status, 401);
    assert_eq!(gateway.api("GET", &file, "").body.len(), 1 << 20);
}

#[test]
fn the_nodes_of_a_cluster_share_a_volume_dir() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [ash, mut birch] = site.nodes();
    ash.run("volume create data");
    let append = "for line in $(seq 200); do echo $POSTERN_SANDBOX $line >>/data/log; done";
    for writer in [&ash, &birch].map(|node| node.guard("--volume data:/data", append).start()) {
        writer.finish().expect_code(0);
    }
    assert_eq!(
        birch
            .guard("--volume data:/data", "sort -u /data/log | wc -l")
            .succeed(),
        "400"
    );

    // As a share that is not mounted looks.
    birch.stop();
    fs::create_dir(birch.path("empty")).unwrap();
    let mut up = site.up_command(&birch);
    up.env("POSTERN_VOLUME_DIR", birch.path("empty"));
    birch.up_as(up);
    birch.refuses("volume create data", "mount its share");
    assert_eq!(fs::read_dir(birch.path("empty")).unwrap().count(), 0);
}

#[test]
fn a_bound_key_s_fork_gets_no_volume_that_the_key_cannot_see() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("volume create data");
    gateway.run("create --name source --policy none --volume data:/data");
    let bound = gateway.run("key create --scope read,create,exec --policy none");
    gateway.refuses_as(&bound, "fork source", "not found");
}

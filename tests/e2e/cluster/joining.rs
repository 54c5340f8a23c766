//! Who may join a cluster.

use std::fs;
use std::process::Command;

use postern_harness::World;

use super::listed;
use crate::support::{Gateway, NODES, Run, Site, assert_contains};

#[test]
fn a_gateway_that_would_do_harm_is_refused() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [founder] = site.nodes();
    let refused = |up: &mut Command, reason: &str| {
        assert_contains(&up.finish().expect_code(1).stderr, reason)
    };
    let newcomer = || site.stopped("newcomer");

    let other_key = "6f".repeat(32);
    refused(
        site.up_command(&newcomer())
            .env("POSTERN_MASTER_KEY", other_key),
        "master key",
    );
    fs::create_dir(world.dir().join("other")).unwrap();
    let other_store = format!("file://{}", world.dir().join("other").display());
    refused(
        site.up_command(&newcomer())
            .env("POSTERN_BACKUP_STORE", other_store),
        "the same store",
    );
    let alone = Gateway::stopped(&world, &[]);
    refused(
        site.up_command(&alone).env_remove("POSTERN_BACKUP_STORE"),
        "is a cluster's",
    );

    let used = newcomer();
    let version = used.home().join("versions/precious");
    fs::create_dir_all(&version).unwrap();
    used.write("home/gateway.lock", "");
    refused(&mut site.up_command(&used), "an empty POSTERN_HOME");
    assert!(version.exists());

    let twin = newcomer();
    fs::create_dir(twin.home()).unwrap();
    fs::copy(founder.home().join("home.id"), twin.home().join("home.id")).unwrap();
    refused(&mut site.up_command(&twin), "at another address");

    assert_eq!(founder.run("node ls").lines().count(), 2);
    assert_eq!(listed(&founder, NODES[0])["address"], "203.0.113.240:7070");
    founder.refuses("node drain absent", "postern node ls");

    let mut stricter = newcomer();
    let mut up = site.up_command(&stricter);
    up.arg("--ceiling=none");
    stricter.up_as(up);
    assert_contains(
        &founder.attempt("node ls").stderr,
        "node newcomer has another",
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn a_gateway_on_sqlite_becomes_the_first_node_and_keeps_its_sandbox() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let mut first = Gateway::stopped(&world, &["--listen", "0.0.0.0:7070"]);
    fs::create_dir(first.home()).unwrap();
    first.write("home/master.key", &Site::master_key());
    first.up();
    first.run("create --name web");
    let counter = crate::support::Counter::start(&first, "web");
    assert_eq!(counter.count(&first, 1), [1]);
    first.stop();
    first.run(&format!("database move {}", site.database_url()));

    site.up(&mut first);
    let [second] = site.nodes();
    let own = second.inspect("web")["node"].take();
    second.run(&format!("node drain {}", own.as_str().unwrap()));
    first.stop();
    assert_eq!(counter.count(&second, 1), [2]);
    assert_eq!(second.api_as(&first.key(), "GET", "/key", "").status, 200);
}

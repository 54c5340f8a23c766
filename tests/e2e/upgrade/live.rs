//! The release's own binary fills a home and runs a VM, and today's takes over.

use std::fs;

use nix::sys::signal::Signal;
use postern_harness::World;

use super::content::{CALLS, Content, DEVS_SECRET, Guest, expect_secret, start_origin};
use super::{Setup, release};
use crate::support::{COUNTER, Counter, Gateway, NODES, Run, binary, send, wait_until};

enum Handover {
    Crash,
    Signal,
}

struct Counting;

impl Guest for Counting {
    const DOCKERFILE: &str = r#"FROM base
COPY counter.py /
EXPOSE 8000
CMD ["python3", "/counter.py"]
"#;
    const BACKS_UP_MEMORY: bool = true;

    fn visit(gateway: &Gateway, id: &str, token: &str) {
        count(gateway, id, token);
    }
}

#[test]
#[ignore = "builds the last release: make test-full"]
fn a_home_on_sqlite_after_a_crash() {
    let world = World::start().unwrap();
    upgrade(&world, &Setup::Sqlite(&world), Handover::Crash);
}

#[test]
#[ignore = "builds the last release: make test-full"]
fn a_home_on_sqlite_in_place() {
    let world = World::start().unwrap();
    upgrade(&world, &Setup::Sqlite(&world), Handover::Signal);
}

#[test]
#[ignore = "builds the last release: make test-full"]
fn a_node_after_a_crash() {
    let world = World::start().unwrap();
    upgrade(&world, &Setup::cluster(&world), Handover::Crash);
}

#[test]
#[ignore = "builds the last release: make test-full"]
fn a_node_in_place() {
    let world = World::start().unwrap();
    upgrade(&world, &Setup::cluster(&world), Handover::Signal);
}

fn upgrade(world: &World, setup: &Setup, handover: Handover) {
    let origin = start_origin(world);
    let mut gateway = setup.stopped();
    release::install(&gateway, release::Image::Whole);
    gateway.write("app/counter.py", COUNTER);
    gateway.up_as(release::installed(&gateway, &setup.up_command(&gateway)));
    let content = Content::write::<Counting>(&gateway);
    let live = &content.sandboxes["live"].id;
    let worker = gateway.worker_pid(live);

    release::replace_with_todays(&gateway);
    match handover {
        Handover::Crash => {
            gateway.crash();
            gateway.up_as(setup.up_command(&gateway));
        }
        Handover::Signal => {
            send(gateway.pid(), Signal::SIGUSR2);
            wait_until("the gateway is back", || {
                gateway.output().matches("Worker").count() == 2
            });
        }
    }
    let running = fs::read_link(format!("/proc/{}/exe", gateway.pid())).unwrap();
    assert_eq!(running, binary().canonicalize().unwrap());
    content.expect_listings(&gateway);
    content.expect_keys(&gateway);
    content.expect_link(&gateway);
    content.expect_enforcement(&gateway, &origin);

    let next_count = |gateway: &Gateway, name: &str| {
        let sandbox = &content.sandboxes[name];
        count(gateway, &sandbox.id, &sandbox.token)
    };
    for (name, expected) in [("live", 2), ("origin", 3), ("fork", 4)] {
        assert_eq!(next_count(&gateway, name), expected, "{name}");
        content.expect_note(&gateway, name, name);
        let script = format!("echo $KEPT; {CALLS}");
        let called = gateway.shell(&format!("dev/{name}"), &script).succeed();
        assert_eq!(called, "yes\n200 403");
        expect_secret(&origin, DEVS_SECRET);
        assert_eq!(gateway.worker_pid(live), worker);
        // Users upgrade their CLI later.
        assert_eq!(
            release::run(&gateway, &format!("exec dev/{name} -- echo hello")),
            "hello"
        );
    }
    // Today's gateway saves what the release's worker holds, on the release's layers.
    gateway.run("freeze dev/live");
    assert_eq!(next_count(&gateway, "live"), 3);
    gateway.run("reset dev/origin");
    content.expect_note(&gateway, "origin", "origin");

    content.restore(&gateway);
    assert_eq!(Counter::of(&gateway, "dev/gone").count(&gateway, 1), [2]);
    gateway.run("kill dev/gone dev/origin");
    for (template, expected) in [("golden", 2), ("app", 1)] {
        let id = gateway.run_as(&content.devs_key, &format!("create --template {template}"));
        assert_eq!(Counter::of(&gateway, &id).count(&gateway, 1), [expected]);
        gateway.run(&format!("kill {id}"));
    }

    if let Setup::Cluster(site) = setup {
        // A new node fetches the release's layers, and today's on top of them.
        let mut birch = site.stopped(NODES[1]).on(world.add_host().unwrap().0);
        site.up(&mut birch);
        gateway.run(&format!("node drain {}", NODES[0]));
        gateway.stop();
        assert_eq!(next_count(&birch, "fork"), 5);
        assert_eq!(next_count(&birch, "live"), 4);
    }
}

fn count(gateway: &Gateway, id: &str, token: &str) -> u32 {
    let counter = Counter {
        host: format!("8000-{id}.localhost"),
        token: token.to_owned(),
    };
    counter.count(gateway, 1)[0]
}

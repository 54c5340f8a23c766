//! Nodes that die, or are cut off.

use std::fs;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use postern_harness::World;

use super::{id_of, listed, node_of, wait_until_safe};
use crate::support::{
    Counter, Gateway, NODES, Run, Site, Visitor, assert_contains, meanwhile, wait_until,
};

const BEACON: &str = include_str!("../fixtures/beacon.py");
const ORIGIN: &str = "198.51.100.7";
const LEASE: &str = "15s";

#[test]
#[ignore = "slow: make test-full"]
fn the_uploaded_sandboxes_of_a_node_that_is_lost_with_its_disk_wake_elsewhere() {
    let world = World::start().unwrap();
    let site = Site::with_s3(&world, LEASE);
    let mut nodes = site.nodes::<3>();
    let drained = &NODES[1..];
    drained
        .iter()
        .for_each(|name| drop(nodes[1].run(&format!("node drain {name}"))));
    let [frozen, running] = ["frozen", "running"].map(|name| {
        nodes[1].run(&format!("create --name {name}"));
        assert_eq!(node_of(&nodes[2], name), 0);
        let counter = Counter::start(&nodes[2], name);
        assert_eq!(counter.count(&nodes[2], 2), [1, 2]);
        counter
    });
    drained
        .iter()
        .for_each(|name| drop(nodes[1].run(&format!("node undrain {name}"))));
    nodes[1].run("freeze frozen");
    nodes[1].run("snapshot running");
    let [_, safe] = ["frozen", "running"].map(|name| wait_until_safe(&nodes[2], name));
    assert_contains(&nodes[2].run("inspect frozen"), "which is all of it");
    assert_contains(
        &nodes[2].run("inspect running"),
        "what came after is only on its node",
    );
    assert_eq!(running.count(&nodes[1], 2), [3, 4]);

    nodes[0].crash();
    nodes[0].kill_workers();
    fs::remove_dir_all(nodes[0].home()).unwrap();
    let lost = Instant::now();
    assert_eq!(frozen.count(&nodes[1], 1), [3]);
    println!("the first request after the loss took {:?}", lost.elapsed());
    assert_eq!(running.count(&nodes[2], 1), [3]);

    assert!(nodes[2].inspect("frozen")["recovery"].is_null());
    let recovery = nodes[1].inspect("running")["recovery"].take();
    assert_eq!(
        (&recovery["version"], &recovery["lost_node"]),
        (&safe, &NODES[0].into())
    );
    assert_contains(&nodes[1].run("inspect running"), "from the older version");
    assert_eq!(listed(&nodes[1], NODES[0])["state"], "lost");
    nodes[1].run(&format!("node rm {}", NODES[0]));

    // Its host comes back empty, as a new node.
    site.up(&mut nodes[0]);
    assert_eq!(running.count(&nodes[0], 1), [4]);
}

#[test]
#[ignore = "slow: make test-full"]
fn a_partitioned_node_halts_its_sandbox_before_another_wakes_it() {
    let world = World::start().unwrap();
    let site = Site::with_s3(&world, LEASE);
    let nodes = site.nodes::<3>();
    let origin = Origin::start(&world);
    nodes[0].run("create --name web");
    let (id, owner) = (id_of(&nodes[0], "web"), node_of(&nodes[0], "web"));
    let [cut_off, second, third] = [0, 1, 2].map(|step| &nodes[(owner + step) % 3]);
    let counter = Counter::start(second, "web");
    second.detach("web", &["python3", "-c", BEACON, ORIGIN]);

    let story = || {
        wait_until("the origin hears the sandbox", || origin.heard().len() > 10);
        assert_eq!(counter.count(third, 1), [1]);
        third.run("snapshot web");
        wait_until_safe(third, "web");
        assert_eq!(counter.count(third, 3), [2, 3, 4]);

        // It still reaches the origin, so only its own fence can keep its copy quiet.
        nft(cut_off, &format!(
            "table inet partition {{
               set others {{ type ipv4_addr; flags interval; elements = {{ {}, 203.0.113.240/28 }} }}
               chain in {{ type filter hook input priority 0; ip saddr @others drop; }}
               chain out {{ type filter hook output priority 0; ip daddr @others drop; }}
             }}",
            Site::DATABASE
        ));
        let racers = [second, third].map(|it| Visitor::of_port(it, &id, 8000, &counter.token));
        let mut counts = std::thread::scope(|scope| {
            let racing = racers
                .each_ref()
                .map(|it| scope.spawn(|| it.get("/").unwrap()));
            racing
                .map(|racer| racer.join().unwrap())
                .map(|it| (it.status, it.body))
        });
        counts.sort();
        assert_eq!(counts, [(200, "2".into()), (200, "3".into())]);
        assert_eq!(
            second.entries("runs").len() + third.entries("runs").len(),
            1
        );
        assert_eq!(
            cut_off.get(&counter.host, "/", &counter.header()).status,
            503
        );
        assert_eq!(cut_off.get("localhost", "/health", &[]).status, 503);
        assert_eq!(cut_off.entries("runs").len(), 1);

        nft(cut_off, "delete table inet partition");
        wait_until("the node has kept its copy", || {
            cut_off.entries("runs").is_empty()
        });
        wait_until("the node serves again", || {
            cut_off.get("localhost", "/health", &[]).status == 200
        });
        assert_eq!(counter.count(cut_off, 1), [4]);
        let so_far = origin.heard().len();
        wait_until("the origin hears more", || {
            origin.heard().len() > so_far + 20
        });
    };
    meanwhile(|| origin.listen(), story);

    let heard = origin.heard();
    let handovers = Vec::from_iter(heard.windows(2).filter(|pair| pair[0].1 != pair[1].1));
    assert_eq!(handovers.len(), 1, "{handovers:?}");
    let silence = handovers[0][1].0 - handovers[0][0].0;
    println!(
        "the origin heard {} messages, and nothing for {silence:?} between the copies",
        heard.len()
    );

    let versions = second.versions("web");
    let stranded = versions
        .iter()
        .find(|it| it["kind"] == "stranded")
        .expect("a stranded version");
    assert_eq!(second.inspect("web")["recovery"]["lost_node"], NODES[owner]);
    second.run(&format!(
        "rollback web {}",
        stranded["id"].as_str().unwrap()
    ));
    assert_eq!(counter.count(third, 1), [5]);
}

#[test]
#[ignore = "slow: make test-full"]
fn a_long_outage_of_the_database_halts_a_sandbox_and_loses_nothing() {
    let world = World::start().unwrap();
    let mut site = Site::with_folder(&world, LEASE);
    let nodes = site.nodes::<2>();
    nodes[0].run("create --name web");
    let owner = node_of(&nodes[0], "web");
    let (counter, other) = (Counter::start(&nodes[0], "web"), &nodes[1 - owner]);
    wait_until_safe(other, "web");
    assert_eq!(counter.count(other, 1), [1]);

    let status = |node: &Gateway| {
        node.get(&counter.host, "/headers", &counter.header())
            .status
    };
    site.postgres.stop().unwrap();
    wait_until("both nodes refuse", || {
        nodes.iter().all(|it| status(it) == 503)
    });
    // Past the end of both leases.
    std::thread::sleep(Duration::from_secs(5));
    site.postgres.up().unwrap();
    wait_until("it is served again", || status(other) == 200);
    assert_eq!(counter.count(other, 1), [2]);
    assert_eq!(node_of(other, "web"), owner);
    assert!(other.inspect("web")["recovery"].is_null());
    other.shell("web", "true").succeed();
}

#[test]
#[ignore = "slow: make test-full"]
fn the_safe_version_outlasts_retention_while_the_store_is_away() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, LEASE);
    let mut node = site.stopped(NODES[0]);
    let mut up = site.up_command(&node);
    up.arg("--keep-versions=1");
    node.up_as(up);
    node.run("create --name web");
    node.run("freeze web");
    let safe = wait_until_safe(&node, "web");

    let (layers, aside) = (site.folder().join("cluster"), site.folder().join("aside"));
    fs::rename(&layers, &aside)
        .and_then(|()| fs::write(&layers, ""))
        .unwrap();
    for _ in 0..10 {
        node.run("wake web");
        node.run("freeze web");
        assert_eq!(node.inspect("web")["safe_version"], safe);
    }
    assert_ne!(listed(&node, NODES[0])["unsent"], 0);
    fs::remove_file(&layers)
        .and_then(|()| fs::rename(&aside, &layers))
        .unwrap();
    assert_ne!(wait_until_safe(&node, "web"), safe);
}

#[test]
#[ignore = "slow: make test-full"]
fn a_built_in_template_that_is_lost_before_its_upload_is_imported_again() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, LEASE);
    let [mut lost, left] = site.nodes();
    let layers = site.folder().join("cluster");
    let _ = fs::remove_dir_all(&layers);
    fs::write(&layers, "").unwrap();
    // Each node in turn looks at `base`: the first imports it, and the second finds it there.
    for other in [NODES[1], NODES[0]] {
        left.run(&format!("node drain {other} --no-wait"));
        left.refuses("create --disk 1G", "a disk can only grow");
        left.run(&format!("node undrain {other}"));
    }
    assert_eq!(
        [&lost, &left].map(|node| node.entries("versions").len()),
        [1, 0]
    );

    lost.crash();
    wait_until("its lease has ended", || {
        listed(&left, NODES[0])["state"] == "lost"
    });
    fs::remove_file(&layers).unwrap();
    left.run("create --name web");
    left.shell("web", "true").succeed();
}

#[test]
fn a_node_that_cannot_read_changes_stops_serving_although_it_has_the_database() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "5s");
    let [node] = site.nodes();
    let alter = |sql: &str| {
        Command::new("psql")
            .args(["-Xc", sql, &site.postgres.url()])
            .succeed()
    };
    let health = || node.get("localhost", "/health", &[]).status;
    alter("ALTER TABLE changes RENAME TO hidden");
    wait_until("it stops serving", || health() == 503);
    alter("ALTER TABLE hidden RENAME TO changes");
    wait_until("it serves again", || health() == 200);
}

fn nft(node: &Gateway, script: &str) {
    let mut nft = node.host().command("nft");
    nft.args(["-f", "-"])
        .start_with(script.as_bytes())
        .finish()
        .expect_code(0);
}

/// Notes which host each connection and datagram came from.
struct Origin {
    tcp: TcpListener,
    udp: UdpSocket,
    heard: Mutex<Vec<(Instant, IpAddr)>>,
}

impl Origin {
    fn start(world: &World) -> Origin {
        let (tcp, udp) = world.internet().enter(|| {
            (
                TcpListener::bind((ORIGIN, 7000)),
                UdpSocket::bind((ORIGIN, 7000)),
            )
        });
        let (tcp, udp) = (tcp.unwrap(), udp.unwrap());
        tcp.set_nonblocking(true)
            .and(udp.set_nonblocking(true))
            .unwrap();
        Origin {
            tcp,
            udp,
            heard: Mutex::default(),
        }
    }

    fn listen(&self) {
        let connections = std::iter::from_fn(|| Some(self.tcp.accept().ok()?.1));
        let datagrams = std::iter::from_fn(|| Some(self.udp.recv_from(&mut [0; 16]).ok()?.1));
        let news = connections
            .chain(datagrams)
            .map(|from| (Instant::now(), from.ip()));
        self.heard.lock().unwrap().extend(news);
        std::thread::sleep(Duration::from_millis(5));
    }

    fn heard(&self) -> Vec<(Instant, IpAddr)> {
        self.heard.lock().unwrap().clone()
    }
}

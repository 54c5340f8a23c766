//! Moving sandboxes on purpose.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use postern_harness::{TIMEOUT, World};

use super::{id_of, listed, node_of, wait_until_safe};
use crate::support::{
    Counter, Gateway, NODES, Run, Site, Visitor, assert_contains, meanwhile, wait_until,
};

const KEY: &str = "made-up-key-0c5e";
const CALL: &str = "curl -sSf https://api.example.test:8443/";
const POLICY: &str = "
allow: [{host: 'api.example.test:8443', credential: api}]
credentials:
  api: {secret: api, as: bearer}
";

#[test]
#[ignore = "slow: make test-full"]
fn draining_the_owner_under_load_fails_no_request() {
    let world = World::start().unwrap();
    let site = Site::with_s3(&world, "30s");
    drain_under_load(&world, &site.nodes::<3>());
}

#[test]
#[ignore = "slow: make test-full"]
fn a_sandbox_outlasts_a_drain_and_a_stop_and_its_layers_are_collected() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "15s");
    let mut nodes = site.nodes::<2>();
    let (counter, count) = drain_under_load(&world, &nodes);

    let (owner, other) = (node_of(&nodes[0], "web"), 1 - node_of(&nodes[0], "web"));
    nodes[other].refuses(&format!("node drain {}", NODES[owner]), "no other node");
    nodes[other].run(&format!("node undrain {}", NODES[other]));
    nodes[owner].run("freeze web");
    assert_eq!(counter.count(&nodes[other], 1), [count + 1]);
    assert_eq!(
        node_of(&nodes[other], "web"),
        owner,
        "it wakes on its last node"
    );

    nodes[owner].stop();
    let survivor = &nodes[other];
    assert_eq!(listed(survivor, NODES[owner])["state"], "stopped");
    assert_contains(&survivor.attempt("log web").stderr, NODES[owner]);
    survivor.refuses(&format!("node rm {}", NODES[owner]), "drain it");
    assert_eq!(counter.count(survivor, 1), [count + 2]);
    assert!(survivor.inspect("web")["recovery"].is_null());
    survivor.run(&format!("node rm {}", NODES[owner]));
    assert_eq!(
        survivor
            .api_as(&nodes[owner].key(), "GET", "/key", "")
            .status,
        401
    );

    let places = || {
        let cluster = site.folder().join("cluster").read_dir().unwrap().next();
        let entries = cluster
            .unwrap()
            .unwrap()
            .path()
            .read_dir()
            .unwrap()
            .flatten();
        entries.filter(|entry| entry.path().is_dir()).count()
    };
    // The template's disk, and its booted state.
    let of_template = 2;
    assert!(places() > of_template);
    survivor.run("kill web");
    wait_until("the sandbox's layers are deleted", || {
        places() == of_template
    });
    survivor.run("create");
}

/// Returns the last count.
fn drain_under_load(world: &World, nodes: &[Gateway]) -> (Counter, u32) {
    let origin = world
        .https("api.example.test")
        .port(8443)
        .requiring_key(KEY)
        .start()
        .unwrap();
    let (first, last) = (&nodes[0], &nodes[nodes.len() - 1]);
    first.set_secret("api", "api.example.test", KEY);
    last.write("policy.yaml", POLICY);
    last.run("policy set calling policy.yaml");
    first.run("create --name web --policy calling");
    let owner = node_of(last, "web");
    let second = &nodes[(owner + 1) % nodes.len()];
    let counter = Counter::start(second, "web");
    second.shell("web", CALL).succeed();
    echoes_on_a_websocket(second, &counter);
    wait_until_safe(first, "web");

    let id = id_of(first, "web");
    let visitors = Vec::from_iter(
        nodes
            .iter()
            .map(|it| Visitor::of_port(it, &id, 8000, &counter.token)),
    );
    let (counts, longest) = (Mutex::new(Vec::new()), Mutex::new(Duration::ZERO));
    let visit = |visitor: &Visitor| {
        let started = Instant::now();
        let answer = visitor.get("/").unwrap();
        assert_eq!(answer.status, 200, "{answer:?}");
        counts
            .lock()
            .unwrap()
            .push(answer.body.parse::<u32>().unwrap());
        let mut longest = longest.lock().unwrap();
        *longest = started.elapsed().max(*longest);
    };
    let api = Visitor::of_api(second);
    let change = || {
        let answer = api
            .send("POST", "/sandboxes/web/timeout", br#"{"timeout":3600}"#)
            .unwrap();
        assert_eq!(answer.status, 204, "{answer:?}");
        std::thread::sleep(Duration::from_millis(100));
    };
    let drain = || {
        wait_until("the load has begun", || counts.lock().unwrap().len() > 20);
        second.run(&format!("node drain {}", NODES[owner]));
        let so_far = counts.lock().unwrap().len();
        wait_until("the load goes on", || {
            counts.lock().unwrap().len() > so_far + 20
        });
    };
    let changes = under_load(&visitors, &visit, &mut || meanwhile(change, drain));

    let mut counts = counts.into_inner().unwrap();
    counts.sort_unstable();
    let total = u32::try_from(counts.len()).unwrap();
    assert_eq!(counts, Vec::from_iter(1..=total));
    println!(
        "{total} requests and {changes} API calls; the longest took {:?}",
        longest.into_inner().unwrap()
    );
    assert_ne!(node_of(first, "web"), owner);
    assert!(nodes[owner].entries("runs").is_empty());
    let drained = listed(first, NODES[owner]);
    assert_eq!(
        (&drained["draining"], &drained["sandboxes"]),
        (&true.into(), &0.into())
    );

    nodes[owner].shell("web", CALL).succeed();
    assert_eq!(origin.requests().len(), 2);
    let credited = |record: &&serde_json::Value| record["credential"] == "api";
    wait_until("both nodes' decisions are in one log", || {
        first.ended("web").iter().filter(credited).count() == 2
    });
    let usage = first.api("GET", "/limits", "").json();
    assert_eq!(usage["current"]["running"], 1, "{usage}");
    (counter, total)
}

/// With a thread for each visitor.
fn under_load(
    visitors: &[Visitor],
    visit: &(impl Fn(&Visitor) + Sync),
    work: &mut dyn FnMut() -> usize,
) -> usize {
    let Some((visitor, others)) = visitors.split_first() else {
        return work();
    };
    let mut result = 0;
    meanwhile(
        || visit(visitor),
        || result = under_load(others, visit, work),
    );
    result
}

fn echoes_on_a_websocket(gateway: &Gateway, Counter { host, token }: &Counter) {
    let mut socket = gateway
        .host()
        .enter(|| TcpStream::connect("127.0.0.1:7070"))
        .unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let upgrade = format!(
        "GET / HTTP/1.1\r\nHost: {host}\r\nPostern-Traffic-Token: {token}\r\n\
         Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    );
    socket.write_all(upgrade.as_bytes()).unwrap();
    let mut heard = Vec::new();
    let mut read_until = |socket: &mut TcpStream, end: &[u8]| {
        while !heard.ends_with(end) {
            let mut byte = [0];
            socket.read_exact(&mut byte).unwrap();
            heard.extend(byte);
        }
    };
    read_until(&mut socket, b"\r\n\r\n");
    let frame = b"\x81\x82\0\0\0\0hi";
    socket.write_all(frame).unwrap();
    read_until(&mut socket, frame);
    assert!(heard.starts_with(b"HTTP/1.1 101"));
}

//! The main job, with real VMs: a private URL wakes a frozen sandbox whose outbound calls are
//! filtered and carry a key that it never sees.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use postern_harness::{HOST_V4, World};

use crate::guard::SPARE_DESCRIPTORS;
use crate::support::{Counter, Gateway, Run, assert_contains, wait_until, worker};

pub const PROBE: &str = include_str!("fixtures/probe.py");
const CHATTER: &str = include_str!("fixtures/chatter.py");
const KEY: &str = "made-up-key-5f1c9a7e42";

#[test]
fn a_private_url_wakes_a_frozen_sandbox() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let at_rest = gateway.kernel_objects();
    let id = gateway.run("create --name web --cpus 2 --memory 4G");
    assert_eq!(gateway.inspect("web")["worker"], worker());
    let size = gateway
        .shell("web", "nproc; grep MemTotal /proc/meminfo")
        .succeed();
    let size: Vec<_> = size.split_whitespace().collect();
    assert_eq!(size[0], "2");
    assert!(size[2].parse::<u32>().unwrap() > 3_900_000, "{size:?}");

    let counter = Counter::start(&gateway, "web");
    assert_eq!(counter.count(&gateway, 1), [1]);
    assert_eq!(gateway.get(&counter.host, "/", &[]).status, 403);
    let seen = gateway
        .get(&counter.host, "/headers", &counter.header())
        .body;
    assert!(!seen.contains(&counter.token), "{seen}");
    let mut socket = open_websocket(&world, &counter);

    let process = format!("/proc/{}", gateway.worker_pid(&id));
    let namespace = std::fs::read_link(format!("{process}/ns/net")).unwrap();
    let namespace = namespace.to_str().unwrap();
    assert!(gateway.kernel_objects().contains(namespace));
    gateway.run("freeze web");
    assert!(!Path::new(&process).exists(), "the worker is still there");
    assert!(
        !matches!(socket.read(&mut [0]), Ok(1)),
        "a freeze closes streams"
    );
    wait_until("the namespace and its sockets are gone", || {
        let held = &gateway.kernel_objects() - &at_rest;
        !held.contains(namespace) && held.len() <= SPARE_DESCRIPTORS
    });
    let saved = gateway.inspect("web")["saved_bytes"].as_u64().unwrap();
    assert!(
        (1..200 << 20).contains(&saved),
        "a 4 GiB guest saved {saved} bytes"
    );

    for header in [&[][..], &[("Postern-Traffic-Token", "wrong")]] {
        assert_eq!(gateway.get(&counter.host, "/", header).status, 403);
    }
    assert_eq!(
        (gateway.state("web").as_str(), gateway.wakes()),
        ("frozen", 0.0)
    );
    assert_eq!(counter.count(&gateway, 50), Vec::from_iter(2..52));
    assert_eq!(gateway.wakes(), 1.0);

    gateway.stop();
    assert_eq!(gateway.home().join("runs").read_dir().unwrap().count(), 0);
    // Long enough that a clock which stood still would be caught.
    std::thread::sleep(Duration::from_secs(10));
    gateway.up();
    assert_eq!(gateway.state("web"), "frozen");
    assert_eq!(counter.count(&gateway, 50), Vec::from_iter(52..102));
    assert_eq!(gateway.wakes(), 1.0);

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    let guest_time: u64 = gateway.run("exec web -- date +%s").parse().unwrap();
    assert!(
        (before - 6..=now() + 2).contains(&guest_time),
        "{guest_time} at {before}"
    );

    gateway.run("kill web");
    assert_eq!(
        gateway.get(&counter.host, "/", &counter.header()).status,
        502
    );
}

#[test]
fn outbound_calls_are_filtered_and_carry_a_key_that_the_guest_never_sees() {
    let world = World::start().unwrap();
    let api = world
        .https("api.example.test")
        .requiring_key(KEY)
        .start()
        .unwrap();
    let mut gateway = Gateway::start_with(&world, &["--listen", "0.0.0.0:7070"]);
    gateway.set_secret("api-key", "api.example.test", KEY);
    gateway.write(
        "policy.yaml",
        "allow:
           - {host: api.example.test, credential: api}
           - 192.0.2.20:7000
           - udp://192.0.2.20:7000
credentials:
           api: {secret: api-key, as: bearer, env: API_KEY}",
    );
    let id = gateway.run("create --name agent --policy policy.yaml");

    let reply = gateway.run("exec agent -- curl -sSf https://api.example.test/");
    assert_eq!(reply, "hello from api.example.test");
    assert_eq!(api.requests().len(), 1);
    the_key_is_nowhere(&gateway);
    denied_traffic_reaches_nothing(&world, &gateway);
    other_sandboxes_and_the_host_are_out_of_reach(&world, &gateway);
    nothing_gets_out_without_the_gateway(&world, &mut gateway, &id);
}

#[test]
fn a_policy_with_an_unknown_key_makes_no_sandbox() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write(
        "typo.yaml",
        "allow:\n  - api.example.test\ndeny_otu:\n  - a.example.test\n",
    );
    let refused = gateway.attempt("create --policy typo.yaml").expect_code(2);
    assert_contains(&refused.stderr, "typo.yaml:3");
    assert_contains(&refused.stderr, "deny_otu");

    let refused = gateway.api("POST", "/sandboxes", r#"{"policy": {"deny_otu": []}}"#);
    assert_eq!(refused.status, 400);
    assert_contains(&refused.body, "deny_otu");
    assert_eq!(gateway.run("ls --json"), "[]");
}

fn open_websocket(world: &World, counter: &Counter) -> TcpStream {
    let mut socket = world
        .host()
        .enter(|| TcpStream::connect("127.0.0.1:7070"))
        .unwrap();
    socket
        .set_read_timeout(Some(postern_harness::TIMEOUT))
        .unwrap();
    let Counter { host, token } = counter;
    let upgrade = format!(
        "GET / HTTP/1.1\r\nHost: {host}\r\nPostern-Traffic-Token: {token}\r\n\
         Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    );
    socket.write_all(upgrade.as_bytes()).unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        head.extend(byte);
    }
    assert!(
        head.starts_with(b"HTTP/1.1 101"),
        "{}",
        String::from_utf8_lossy(&head)
    );
    let (frame, mut echo) = (*b"\x81\x82\0\0\0\0hi", [0; 8]);
    socket.write_all(&frame).unwrap();
    socket.read_exact(&mut echo).unwrap();
    assert_eq!(echo, frame);
    socket
}

fn the_key_is_nowhere(gateway: &Gateway) {
    // Markers show that the search below can find what a guest does hold.
    let script = "echo marker-on-disk > ~/file && sync && echo marker-in-memory > /dev/shm/file \
                  && env && sudo cat /proc/1/environ";
    let environment = gateway.shell("agent", script).succeed();
    assert_contains(&environment, "API_KEY=");
    assert!(!environment.contains(KEY));

    gateway.run("freeze agent");
    let files_holding = |text: &str| {
        let mut grep = Command::new("grep");
        // The root disk is the cache's, which was built before this key existed.
        grep.env("LC_ALL", "C")
            .args(["-rlF", "--exclude=disk.raw", text]);
        let found = grep.arg(gateway.home()).finish();
        assert!(matches!(found.code, Some(0 | 1)), "{}", found.stderr);
        found.stdout
    };
    assert_contains(&files_holding("marker-on-disk"), "qcow2");
    assert_contains(&files_holding("marker-in-memory"), "memory");
    assert_eq!(files_holding(KEY), "");
    assert!(!gateway.output().contains(KEY));
}

fn denied_traffic_reaches_nothing(world: &World, gateway: &Gateway) {
    let (allowed, denied) = (Ipv4Addr::new(192, 0, 2, 20), Ipv4Addr::new(192, 0, 2, 21));
    let api_address = world.address_of("api.example.test").unwrap();
    let secret_site = world.https("secret.example.test").start().unwrap();
    let _open = (
        world.tcp_echo((allowed, 7000)),
        world.udp_echo((allowed, 7000)),
    );
    let tcp = [
        (denied.into(), 7000),
        (allowed.into(), 7001),
        (api_address, 22),
    ];
    let tcp = tcp.map(|address: (std::net::IpAddr, u16)| world.tcp_echo(address).unwrap());
    let udp = [(denied.into(), 7000), (api_address, 443)];
    let udp = udp.map(|address: (std::net::IpAddr, u16)| world.udp_echo(address).unwrap());

    let outcomes = [
        ("tcp,192.0.2.20,7000", "answered"),
        ("udp,192.0.2.20,7000", "answered"),
        ("tcp,secret.example.test,443", "refused"),
        ("tcp,192.0.2.21,7000", "refused"),
        ("tcp,192.0.2.20,7001", "refused"),
        ("tcp,api.example.test,22", "refused"),
        ("udp,192.0.2.21,7000", "refused"),
        ("udp,api.example.test,443", "refused"),
    ];
    let said = probe(gateway, "agent", &outcomes);
    assert_contains(&said, "the policy blocked secret.example.test");
    assert!(world.dns().was_asked_for("api.example.test"));
    assert!(!world.dns().was_asked_for("secret.example.test"));
    assert_eq!(secret_site.connections(), 0);
    assert!(tcp.iter().all(|mock| mock.connections() == 0));
    assert!(udp.iter().all(|mock| mock.datagrams().is_empty()));
}

/// Even under `open`, the widest policy.
fn other_sandboxes_and_the_host_are_out_of_reach(world: &World, gateway: &Gateway) {
    let neighbour = Counter::start(gateway, "agent");
    let host_service = world
        .host()
        .enter(|| TcpListener::bind("0.0.0.0:7777"))
        .unwrap();
    host_service.set_nonblocking(true).unwrap();
    let _public = world.tcp_echo(([192, 0, 2, 30], 7000)).unwrap();
    gateway.run("create --name intruder --policy open");

    let on_host = [7070, 7777].map(|port| format!("tcp,{HOST_V4},{port}"));
    let outcomes = [
        ("tcp,192.0.2.30,7000", "answered"),
        (&on_host[0], "refused"),
        (&on_host[1], "refused"),
        // Both ends of the sandbox's own link. Its neighbour's server has the same address.
        ("tcp,192.0.0.1,7070", "refused"),
        ("tcp,192.0.0.1,7777", "refused"),
        ("tcp,192.0.0.1,8000", "refused"),
        ("tcp,192.0.0.2,8000", "refused"),
    ];
    probe(gateway, "intruder", &outcomes);
    let Counter { host, token } = &neighbour;
    let script =
        format!("curl -s -H 'Host: {host}' -H 'Postern-Traffic-Token: {token}' {HOST_V4}:7070");
    let refused = gateway.shell("intruder", &script).finish();
    assert_contains(&refused.stderr, "the policy blocked");
    assert!(host_service.accept().is_err());
    assert_eq!(neighbour.count(gateway, 1), [1]);

    // Both came from one saved template, yet they are not twins.
    let random = |sandbox| {
        gateway
            .shell(sandbox, "head -c 16 /dev/urandom | od -x")
            .succeed()
    };
    assert_ne!(random("agent"), random("intruder"));
    assert_ne!(
        gateway.run("exec agent -- hostname"),
        gateway.run("exec intruder -- hostname")
    );
    gateway.run("kill intruder");
}

fn nothing_gets_out_without_the_gateway(world: &World, gateway: &mut Gateway, id: &str) {
    let address = ([192, 0, 2, 40], 7000);
    let (tcp, udp) = (
        world.tcp_echo(address).unwrap(),
        world.udp_echo(address).unwrap(),
    );
    let arrivals = || (tcp.connections(), udp.datagrams().len());
    gateway.write(
        "chatter.yaml",
        "allow: ['192.0.2.40:7000', 'udp://192.0.2.40:7000']",
    );
    gateway.run("policy apply agent chatter.yaml");
    gateway.detach("agent", &["python3", "-c", CHATTER, "192.0.2.40"]);
    wait_until("the guest's traffic arrives", || arrivals().1 >= 2);

    let worker = gateway.worker_pid(id);
    gateway.crash();
    let await_packets = |count| {
        let enough = packets_from_guest(worker) + count;
        wait_until("the guest keeps trying", || {
            packets_from_guest(worker) >= enough
        });
    };
    // What the gateway had already sent may still be on its way.
    await_packets(4);
    let before = arrivals();
    await_packets(12);
    assert_eq!(arrivals(), before);

    gateway.up();
    wait_until("traffic flows again", || {
        let now = arrivals();
        now.0 > before.0 && now.1 > before.1
    });
    assert_eq!(gateway.worker_pid(id), worker, "the same VM is adopted");
    assert_contains(&gateway.run("exec agent -- cat /tmp/failures"), "refused");
}

/// Returns what `exec` said on stderr.
#[track_caller]
fn probe(gateway: &Gateway, sandbox: &str, outcomes: &[(&str, &str)]) -> String {
    let mut command = gateway.command(&["exec", sandbox, "--", "python3", "-c", PROBE]);
    let probed = command
        .args(outcomes.iter().map(|(target, _)| target))
        .finish();
    let probed = probed.expect_code(0);
    let expected: Vec<_> = outcomes
        .iter()
        .map(|(t, outcome)| format!("{t} {outcome}"))
        .collect();
    assert_eq!(probed.stdout.lines().collect::<Vec<_>>(), expected);
    probed.stderr
}

fn packets_from_guest(worker: u32) -> u64 {
    let devices = std::fs::read_to_string(format!("/proc/{worker}/net/dev")).unwrap();
    let counters = devices.lines().filter_map(|line| line.split_once(':'));
    let received =
        |(_, counters): (&str, &str)| counters.split_whitespace().nth(1)?.parse::<u64>().ok();
    counters
        .filter(|(name, _)| name.trim() != "lo")
        .filter_map(received)
        .sum()
}

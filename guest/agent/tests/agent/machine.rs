//! Variables, metrics, listening ports and tunnels.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use serde_json::json;

use crate::client::TIMEOUT;
use crate::fixture::Agent;

const UPGRADE: [(&str, &str); 2] = [("Connection", "upgrade"), ("Upgrade", "tcp")];

/// Moves the test's thread there too. Nothing listens there but what the test starts.
fn agent_on_its_own_network() -> Agent {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    // Another test's agent may reap it first, so its status can be lost.
    let _ = Command::new("ip")
        .args(["link", "set", "lo", "up"])
        .status();
    Agent::new()
}

#[test]
fn variables_and_metrics_are_reported() {
    let agent = Agent::new();
    agent.init(json!({ "env": { "COLOUR": "green" } }));
    assert_eq!(agent.get("/envs", &[]).json()["COLOUR"], "green");

    let metrics = agent.get("/metrics", &[]).json();
    let number = |field| metrics[field].as_u64().unwrap();
    let pages: u64 = agent.sh("getconf _PHYS_PAGES").parse().unwrap();
    assert_eq!(number("mem_total"), pages * 4096);
    assert_eq!(
        number("disk_total").to_string(),
        agent.sh("df -B1 --output=size / | tail -1 | xargs")
    );
    assert!((1..number("mem_total")).contains(&number("mem_used")));
    assert!((1..=number("disk_total")).contains(&number("disk_used")));
    assert!((0.0..=100.0).contains(&metrics["cpu_used_pct"].as_f64().unwrap()));
    assert!(number("cpu_count") > 0 && number("ts") > 1_700_000_000);
}

#[test]
fn listening_ports_are_listed_with_their_process() {
    let agent = Agent::new();
    let listeners = ["127.0.0.1:0", "[::1]:0"].map(|address| TcpListener::bind(address).unwrap());
    let ports = agent.get("/ports", &[]).json();
    let ports = ports.as_array().unwrap();
    let name = std::fs::read_to_string("/proc/self/comm").unwrap();
    for address in listeners.iter().map(|one| one.local_addr().unwrap()) {
        let entry =
            json!({ "port": address.port(), "address": address.ip(), "process": name.trim() });
        assert!(ports.contains(&entry), "{entry} is not in {ports:?}");
    }
    let is_own = |entry: &serde_json::Value| {
        entry["port"] == agent.address.port() && entry["address"] == "127.0.0.1"
    };
    assert!(!ports.iter().any(is_own));
}

#[test]
fn a_tunnel_carries_bytes_both_ways_and_each_way_ends_alone() {
    let agent = agent_on_its_own_network();
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let listener = TcpListener::bind(address).unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut client = TcpStream::connect(agent.address).unwrap();
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        let headers = "Host: agent\r\nConnection: upgrade\r\nUpgrade: tcp";
        let request = format!("GET /tunnel/{port} HTTP/1.1\r\n{headers}\r\n\r\nearly ");
        client.write_all(request.as_bytes()).unwrap();
        let mut answer = BufReader::new(client.try_clone().unwrap());
        let lines = (&mut answer).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], "HTTP/1.1 101 Switching Protocols");

        client.write_all(b"late").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        assert_eq!(io::read_to_string(&server).unwrap(), "early late");
        server.write_all(b"reply").unwrap();
        drop(server);
        assert_eq!(io::read_to_string(answer).unwrap(), "reply");
    }
}

#[test]
fn a_tunnel_needs_a_listener_and_a_proper_request() {
    let agent = agent_on_its_own_network();
    assert_eq!(agent.get("/tunnel/3000", &UPGRADE).status, 502);
    assert_eq!(agent.get("/tunnel/3000", &[]).status, 400);
    for path in ["/tunnel/0", "/tunnel/65536", "/tunnel/"] {
        assert_eq!(agent.get(path, &UPGRADE).status, 400);
    }
}

#[test]
fn the_variables_are_published_for_the_default_user() {
    let agent = Agent::new();
    for colour in ["green", "blue"] {
        agent.init(json!({ "env": { "COLOUR": colour } }));
        let text = agent.sh("cat ../run/postern/environment.json");
        let published: serde_json::Value = serde_json::from_str(&text).unwrap();
        assert_eq!(published["COLOUR"], colour);
    }
    assert_eq!(agent.sh("stat -c %a ../run/postern/*"), "600");
}

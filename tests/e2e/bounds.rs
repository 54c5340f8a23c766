//! What one key can make the gateway hold, and what one bad row or a full disk can harm.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use postern_harness::World;
use postern_netpolicy::{Attribution, DecisionLog, Layer, LogConfig, LogQuery, Record};
use serde_json::{Value, json};

use crate::support::{Disk, Gateway, Guarded, Run, Site, assert_contains, kib_of, wait_until};

const MIB: usize = 1 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

/// A request whose head has been sent.
struct Call(TcpStream);

impl Call {
    fn start(gateway: &Gateway, key: &str, route: &str, headers: &str) -> Call {
        let connect = || TcpStream::connect("127.0.0.1:7070");
        let mut stream = gateway.host().enter(connect).unwrap();
        stream.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        let head =
            format!("{route} HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {key}\r\n{headers}\r\n");
        stream.write_all(head.as_bytes()).unwrap();
        Call(stream)
    }

    fn announcing(gateway: &Gateway, key: &str, route: &str, length: usize) -> Call {
        Call::start(
            gateway,
            key,
            route,
            &format!("Content-Length: {length}\r\n"),
        )
    }

    fn status(&self) -> u16 {
        let mut start = [0; "HTTP/1.1 200".len()];
        (&self.0).read_exact(&mut start).unwrap();
        str::from_utf8(&start[9..]).unwrap().parse().unwrap()
    }

    fn is_answered(&self) -> bool {
        self.0.set_nonblocking(true).unwrap();
        let is_answered = self.0.peek(&mut [0]).is_ok();
        self.0.set_nonblocking(false).unwrap();
        is_answered
    }

    /// Reads a streamed reply up to its end, or to where it was cut off.
    fn ends_whole(&self) -> bool {
        let mut tail = Vec::new();
        let mut piece = vec![0; 1 << 16];
        while !tail.ends_with(LAST_CHUNK) {
            let length = match (&self.0).read(&mut piece) {
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => 0,
                read => read.unwrap(),
            };
            if length == 0 {
                return false;
            }
            tail.drain(..tail.len().saturating_sub(LAST_CHUNK.len()));
            tail.extend_from_slice(&piece[..length]);
        }
        true
    }
}

fn resident_mib(gateway: &Gateway) -> u64 {
    kib_of(gateway.pid(), "status", "RssAnon:") >> 10
}

fn id_of(gateway: &Gateway, key: &str) -> String {
    let own = gateway.api_as(key, "GET", "/key", "").json();
    own["id"].as_str().unwrap().to_owned()
}

fn record(sandbox: &str, target: String) -> Record {
    Record::denial(sandbox, Layer::Http, target, &"r".repeat(400))
}

/// Leaves records in the home of a gateway that is not running.
fn store_records(gateway: &Gateway, records: impl Iterator<Item = Record>) {
    let folder = gateway.home().join("log");
    let log = DecisionLog::open(&folder, LogConfig::default(), &Default::default()).unwrap();
    for (index, record) in records.enumerate() {
        log.record(record);
        if index % 1000 == 0 {
            gateway.world().run(log.flush());
        }
    }
}

fn run_sql(gateway: &Gateway, script: &str) {
    let program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    let mut python = Command::new("python3");
    python.args(["-c", program]);
    python.arg(gateway.home().join("postern.db")).arg(script);
    python.succeed();
}

/// Unfinished bodies hold only their key's share, and only for as long as the key lasts.
#[test]
fn unfinished_bodies_are_bounded_and_end_with_their_key() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let greedy = gateway.run("key create --scope read --owner greedy");
    let neighbour = gateway.run("key create --scope read,create --owner neighbour");
    let greedy_id = id_of(&gateway, &greedy);
    let before = resident_mib(&gateway);
    let start = |_| Call::announcing(&gateway, &greedy, "POST /policy-reviews", 32 * MIB);
    let calls = Vec::from_iter((0..30).map(start));
    wait_until("all but four are refused", || {
        calls.iter().filter(|call| call.is_answered()).count() == 26
    });
    let (refused, held): (Vec<_>, Vec<_>) = calls.into_iter().partition(Call::is_answered);
    assert!(refused.iter().all(|call| call.status() == 429));
    for call in &held {
        (&call.0).write_all(&vec![b' '; 31 * MIB]).unwrap();
    }
    let growth = resident_mib(&gateway).saturating_sub(before);
    assert!(growth < 192, "{growth} MiB");

    let draft = json!({"policy": format!("allow: [] #{}", "x".repeat(2 * MIB))}).to_string();
    let review = |key| gateway.api_as(key, "POST", "/policy-reviews", &draft);
    assert_eq!(review(&neighbour).status, 200);
    assert_contains(&review(&greedy).body, "this key is at its limit of 128 MiB");
    gateway.run(&format!("key rm {greedy_id}"));
    assert!(held.iter().all(|call| call.status() == 401));
}

#[test]
fn a_route_takes_only_the_body_that_it_needs() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let key = gateway.key();
    let status = |route, length| Call::announcing(&gateway, &key, route, length).status();
    assert_eq!(status("POST /keys", MIB + 1), 413);
    assert_eq!(status("PUT /policies/a", 34 * MIB), 413);
    assert_eq!(status("GET /sandboxes", 32 * MIB), 200);
    let refused = gateway.api("POST", "/keys", &" ".repeat(30 * MIB));
    assert_contains(&refused.body, "at most 1 MiB");

    let chunked = Call::start(
        &gateway,
        &key,
        "POST /keys",
        "Transfer-Encoding: chunked\r\n",
    );
    let chunk = format!("{:x}\r\n{}\r\n", MIB + 1, " ".repeat(MIB + 1));
    (&chunked.0).write_all(chunk.as_bytes()).unwrap();
    assert_eq!(chunked.status(), 413);

    // Small as text, and a hundred times that parsed. A policy's values have limits of their own.
    let many = vec![json!({"": 0}); 50_000];
    let create = |body: Value| gateway.api("POST", "/sandboxes", &body.to_string());
    assert_contains(
        &create(json!({"mcp": {"policy": many}})).body,
        "too many values",
    );
    assert_eq!(create(json!({"policy": {"allow": many}})).status, 400);
    let quoted = create(json!({"x".repeat(MIB): 0}));
    assert!(quoted.status == 400 && quoted.body.len() < MIB / 8);
}

/// Readers of a large log who stall hold little, and are ended, as is a body that never comes.
#[test]
fn stalled_readers_and_senders_hold_little_and_are_ended() {
    const RECORDS: usize = 16_000;
    const READERS: usize = 10;
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.stop();
    let target = |index| format!("GET https://a.example.test/{index:0900}");
    let numbered = |index: usize| record(["one", "two"][index % 2], target(index));
    store_records(&gateway, (0..RECORDS).map(numbered));
    gateway.up();
    let key = gateway.key();
    let before = resident_mib(&gateway);
    let sender = Call::announcing(&gateway, &key, "POST /keys", 100);
    let start = |_| Call::start(&gateway, &key, "GET /log", "");
    let readers = Vec::from_iter((0..READERS).map(start));
    assert!(readers.iter().all(|reader| reader.status() == 200));
    let growth = resident_mib(&gateway).saturating_sub(before);
    assert!(growth < 100, "{growth} MiB");

    let whole = gateway.log("");
    assert_eq!(whole.len(), RECORDS);
    assert!((0..RECORDS).all(|index| whole[index]["target"] == target(index)));
    assert_eq!(gateway.log("-n 3"), whole[RECORDS - 3..]);

    assert_eq!(sender.status(), 408);
    wait_until("the readers are ended", || {
        gateway.metric(r#"postern_api_held{resource="streams"}"#) == 0.0
    });
    assert!(!readers[0].ends_whole());
}

#[test]
fn a_key_has_only_so_many_streams_and_can_still_kill() {
    const STREAMS: usize = 512;
    const UPGRADE: &str = "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                           Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let guarded = Guarded::start(&gateway, "--name box");
    let _server = guarded.listen("0.0.0.0:8000");
    let [key, other] = [(); 2].map(|()| gateway.run("key create --scope read,exec,create"));
    let follow = |key| Call::start(&gateway, key, "GET /log?follow=true&limit=0", "");
    let tunnel = Call::start(
        &gateway,
        &key,
        "GET /sandboxes/box/ports/8000/tunnel",
        UPGRADE,
    );
    assert_eq!(tunnel.status(), 101);
    let mut followers = Vec::from_iter((1..STREAMS).map(|_| follow(&key)));
    assert!(followers.iter().all(|call| call.status() == 200));

    assert_eq!(follow(&key).status(), 429);
    gateway.refuses_as(&key, "log", "limit of 512 open streams");
    assert_eq!(follow(&other).status(), 200);
    drop(tunnel);
    wait_until("the tunnel's share is free", || {
        follow(&key).status() == 200
    });
    gateway.run_as(&key, "kill box");

    followers.truncate(3);
    gateway.run(&format!("key rm {}", id_of(&gateway, &key)));
    assert!(followers.iter().all(Call::ends_whole));
}

#[test]
fn the_logs_of_all_nodes_are_merged_in_order() {
    const RECORDS: usize = 3000;
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let mut nodes: [Gateway; 2] = site.nodes();
    let start = Utc::now() - TimeDelta::hours(1);
    let numbered = |index: usize| Record {
        time: start + TimeDelta::milliseconds(index as i64),
        ..record("old", index.to_string())
    };
    for (number, node) in nodes.iter_mut().enumerate() {
        node.stop();
        let own = (0..RECORDS).filter(|index| usize::from(index % 3 == 0) == number);
        store_records(node, own.map(numbered));
        site.up(node);
    }
    for (node, limit) in [(&nodes[0], RECORDS), (&nodes[1], 1700)] {
        let merged = node.log(&format!("-n {limit}"));
        let targets = merged
            .iter()
            .map(|record| record["target"].as_str().unwrap());
        let numbers = Vec::from_iter(targets.map(|target| target.parse::<usize>().unwrap()));
        assert_eq!(numbers, Vec::from_iter(RECORDS - limit..RECORDS));
    }
}

#[test]
fn a_damaged_key_or_audit_entry_harms_only_itself() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let keys = [(); 4].map(|()| gateway.run("key create --scope read"));
    let ids = keys.each_ref().map(|key| id_of(&gateway, key));
    gateway.stop();
    let damage = ["'{'", "CAST(x'fffe' AS TEXT)", "NULL"].iter().zip(&ids);
    let mut script = String::from_iter(damage.map(|(details, id)| {
        format!("UPDATE api_keys SET details = {details} WHERE id = '{id}';")
    }));
    script += "UPDATE audit SET entry = CAST(x'fffe' AS TEXT) WHERE number = 1;
               UPDATE audit SET number = 'last' WHERE number = 2;";
    run_sql(&gateway, &script);
    gateway.up();

    let statuses = keys
        .each_ref()
        .map(|key| gateway.api_as(key, "GET", "/key", "").status);
    assert_eq!(statuses, [401, 401, 401, 200]);
    let listed = gateway.run("key ls");
    assert!(ids.iter().all(|id| listed.contains(id)), "{listed}");
    assert_eq!(listed.matches("(damaged)").count(), 3);
    gateway.run("usage --all");
    for id in &ids[..3] {
        gateway.run(&format!("key rm {id}"));
    }
    assert!(!gateway.run("key ls").contains("(damaged)"));
    let audit = gateway.run("audit");
    assert_contains(&audit, "(entry 1 is damaged)");
    assert_eq!(audit.matches("DELETE /keys/").count(), 3);
}

#[test]
fn keys_and_the_audit_are_bounded() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let hosts = Vec::from_iter((0..100).map(|index| format!("{index:060}x.example.test")));
    gateway.set_secret("wide", &hosts.join(" "), "made-up-value");
    let entry = gateway.api("GET", "/audit?limit=1", "").body;
    assert!(entry.len() < 3000 && entry.contains(&hosts[0]), "{entry}");

    let brief = gateway.run("key create --scope read --ttl 1s");
    wait_until("the key expires", || {
        gateway.api_as(&brief, "GET", "/key", "").status == 401
    });
    gateway.stop();
    run_sql(
        &gateway,
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 99999)
         INSERT INTO api_keys (hash, created_at, id, details)
         SELECT 'h' || i, 0, 'k' || i, json_object('id', 'k' || i, 'owner', 'a', 'scopes', json('[]')) FROM n",
    );
    gateway.up();
    gateway.run("key create --scope read");
    assert_contains(&gateway.output(), "deleted the expired key");
    gateway.refuses("key create --scope read", "100000 keys already");
}

/// The gateway starts with no room for its log. Records are shown meanwhile, and written afterwards.
#[test]
fn decisions_wait_for_room_on_a_full_disk() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.stop();
    let disk = Disk::mount(&gateway.home().join("log"), 128);
    disk.fill();
    let mut up = gateway.up_command();
    up.args(["--log-file", "home/log/siem/decisions.jsonl"]);
    gateway.up_as(up);
    let look_up = "getent hosts denied.example.test; true";
    gateway.guard("--name box", look_up).succeed();
    let waiting = gateway.log("box");
    assert_eq!(waiting[0]["target"], "denied.example.test");
    assert_contains(&gateway.output(), "wait in memory: No space left");

    disk.empty();
    let lines_in = |folder: &str| -> usize {
        let files = fs::read_dir(gateway.home().join("log").join(folder));
        let paths = files.into_iter().flatten().map(|file| file.unwrap().path());
        let texts = paths.map(|path| fs::read_to_string(path).unwrap());
        texts.map(|text| text.matches("\"verdict\"").count()).sum()
    };
    let folders = [waiting[0]["sandbox"].as_str().unwrap(), "siem"];
    wait_until("the records are written", || {
        folders.map(lines_in) == [waiting.len(); 2]
    });
    gateway.crash();
    gateway.up();
    assert_eq!(gateway.log(folders[0]), waiting);
}

#[test]
fn on_a_full_disk_a_flood_displaces_only_its_own_waiting_records() {
    let world = World::start().unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("disk");
    let disk = Disk::mount(&folder, 16);
    disk.fill();
    let config = LogConfig {
        backlog_bytes: 256 << 10,
        ..LogConfig::default()
    };
    let log = DecisionLog::open(&folder.join("log"), config, &Default::default()).unwrap();
    let count = |sandboxes| {
        let query = LogQuery {
            sandboxes,
            ..LogQuery::default()
        };
        world.run(log.query(&query)).unwrap().len()
    };
    let fill = |sandbox: &str, owner: &str, records| {
        let attribution = Attribution {
            owner: owner.into(),
            ..Attribution::default()
        }
        .into();
        log.attribute(sandbox, &attribution);
        (0..records).for_each(|index: u32| log.record(record(sandbox, index.to_string())));
        world.run(log.flush());
    };
    fill("neighbour", "ada", 100);
    (0..100).for_each(|index| fill(&format!("flood-{index}"), "bob", 20));
    let kept = count(None);
    assert!((300..500).contains(&kept), "{kept}");

    disk.empty();
    world.run(log.flush());
    assert!(folder.join("log/neighbour").exists());
    assert_eq!(count(Some(["neighbour".into()].into())), 100);
    assert_eq!(count(None), kept);
}

#[test]
fn the_gateway_says_which_decisions_it_deletes() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.stop();
    store_records(&gateway, [record("old", "a.test".into())].into_iter());
    let folder = gateway.home().join("log/old");
    let first = fs::read_dir(&folder).unwrap().next().unwrap().unwrap();
    let segment = fs::read(first.path()).unwrap().repeat(1000);
    // Each is a little over half a MiB.
    for number in 1..=40 {
        fs::write(folder.join(format!("repeats-{number:012}.jsonl")), &segment).unwrap();
    }
    gateway.up();
    let said = gateway.output();
    assert_contains(
        &said,
        "records of old: a sandbox's log was at its size limit",
    );
    assert_eq!(said.matches("decision records").count(), 1, "{said}");
}

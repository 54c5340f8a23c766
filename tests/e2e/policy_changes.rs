//! Policies that change under a sandbox, and what it and its operator are told.

use chrono::{SecondsFormat, TimeDelta, Utc};
use postern_harness::{TcpMock, World};

use crate::support::{Gateway, Run, Started, assert_contains, wait_until};

const STREAMS: &str = include_str!("fixtures/streams.py");
const BOTH: &str = "allow: ['a.example.test:7000', 'b.example.test:7000']";
const ONLY_B: &str = "allow: ['b.example.test:7000']";

/// A guarded command named `app`, with a connection open to each of two hosts.
struct TwoStreams {
    client: Started,
    a: TcpMock,
    b: TcpMock,
}

impl TwoStreams {
    fn open(world: &World, gateway: &Gateway, policy: &str) -> TwoStreams {
        let hosts = ["a.example.test", "b.example.test"];
        let [a, b] = hosts.map(|host| {
            world
                .tcp_echo((world.address_of(host).unwrap(), 7000))
                .unwrap()
        });
        let mut guard = gateway.command(&["guard", "--name", "app", "--policy", policy]);
        let client = guard
            .args(["--", "python3", "-c", STREAMS])
            .args(hosts)
            .start();
        wait_until("both carry data", || {
            !a.received().is_empty() && !b.received().is_empty()
        });
        TwoStreams { client, a, b }
    }

    fn expect_only_a_closed(self) {
        let said = || self.client.stdout_so_far();
        wait_until("a is closed", || {
            !said().is_empty() && self.a.open_connections() == 0
        });
        let carried = self.b.received().len();
        wait_until("b goes on", || self.b.received().len() > carried + 2);
        assert_eq!(said(), "a.example.test closed\n");
        assert_eq!(self.b.connections(), 1);
    }
}

#[test]
fn apply_closes_what_it_forbids_and_a_bad_policy_changes_nothing() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write("both.yaml", BOTH);
    gateway.write("only-b.yaml", ONLY_B);
    let streams = TwoStreams::open(&world, &gateway, "both.yaml");

    assert_eq!(
        gateway
            .api("PUT", "/sandboxes/app/policy", "alow: []")
            .status,
        400
    );
    gateway.attempt("policy apply app nope").expect_code(1);
    assert_contains(&gateway.run("policy show --sandbox app"), "a.example.test");
    assert_eq!(streams.a.open_connections(), 1);

    gateway.run("policy apply app only-b.yaml");
    streams.expect_only_a_closed();
}

#[test]
fn a_changed_stored_policy_reaches_its_sandboxes() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    assert_eq!(gateway.api("PUT", "/policies/team", BOTH).status, 204);
    let streams = TwoStreams::open(&world, &gateway, "team");
    gateway.write("only-b.yaml", ONLY_B);
    gateway.run("policy set team only-b.yaml");
    assert_contains(
        &gateway.attempt("policy rm team").expect_code(1).stderr,
        "in use",
    );
    streams.expect_only_a_closed();

    wait_until("the guard has ended", || gateway.run("ls --json") == "[]");
    assert_contains(&gateway.run("policy ls"), "team");
    gateway.run("policy rm team");
    gateway.attempt("policy show team").expect_code(1);
}

#[test]
fn a_changed_ceiling_file_reaches_every_sandbox() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--ceiling", "ceiling.yaml"]);
    gateway.write("ceiling.yaml", "default: allow");
    gateway.write("both.yaml", BOTH);
    gateway.up();
    let streams = TwoStreams::open(&world, &gateway, "both.yaml");

    gateway.write("ceiling.yaml", "default: alow");
    wait_until("the mistake is reported", || {
        gateway.output().contains("ceiling.yaml:1")
    });
    assert_eq!(streams.a.open_connections(), 1);
    gateway.write("ceiling.yaml", "default: allow\ndeny: [a.example.test]");
    streams.expect_only_a_closed();
}

#[test]
fn a_stored_ceiling_is_enforced_when_set_returns() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    assert_eq!(
        gateway.api("PUT", "/policies/top", "default: allow").status,
        204
    );
    gateway.stop();
    let mut up = gateway.up_command();
    up.env("POSTERN_CEILING", "top");
    gateway.up_as(up);
    gateway.write("both.yaml", BOTH);
    let streams = TwoStreams::open(&world, &gateway, "both.yaml");

    assert_eq!(
        gateway.api("PUT", "/policies/top", ONLY_B).status,
        400,
        "it states no default"
    );
    assert_eq!(gateway.api("DELETE", "/policies/top", "").status, 409);
    let narrow = format!("default: deny\n{ONLY_B}");
    assert_eq!(gateway.api("PUT", "/policies/top", &narrow).status, 204);
    streams.expect_only_a_closed();
}

#[test]
fn a_rule_that_expires_closes_its_connections() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write("both.yaml", BOTH);
    let streams = TwoStreams::open(&world, &gateway, "both.yaml");
    let until = (Utc::now() + TimeDelta::seconds(2)).to_rfc3339_opts(SecondsFormat::Secs, true);
    let expiring = format!(
        "allow: ['b.example.test:7000', {{host: 'a.example.test:7000', until: '{until}'}}]"
    );
    assert_eq!(
        gateway
            .api("PUT", "/sandboxes/app/policy", &expiring)
            .status,
        204
    );
    streams.expect_only_a_closed();
}

#[test]
fn a_frozen_sandbox_wakes_under_its_new_policy_with_its_cached_addresses() {
    let world = World::start().unwrap();
    let [a, b] =
        ["a.example.test", "b.example.test"].map(|name| world.https(name).start().unwrap());
    let mut gateway = Gateway::start(&world);
    gateway.write("both.yaml", "allow: [a.example.test, b.example.test]");
    gateway.write("only-b.yaml", "allow: [b.example.test]");
    gateway.run("create --name box --policy both.yaml --idle 1h");
    // Pinning what was resolved plays a client that caches addresses for days.
    let pin =
        "for n in a b; do getent ahostsv4 $n.example.test | awk 'NR == 1 {print $1, $3}'; done";
    gateway
        .shell(
            "box",
            &format!("pins=$({pin}); echo \"$pins\" | sudo tee -a /etc/hosts"),
        )
        .succeed();
    gateway.run("freeze box");

    gateway.run("policy apply box only-b.yaml");
    assert_eq!(gateway.state("box"), "frozen");
    gateway.stop();
    gateway.up();
    let lookups = world.dns().queries().len();
    let denied = gateway
        .attempt("exec box -- curl -sS https://a.example.test/")
        .expect_code(7);
    assert_contains(&denied.stderr, "the policy blocked a.example.test:443");
    assert_eq!((a.connections(), world.dns().queries().len()), (0, lookups));
    gateway.run("exec box -- curl -sSf https://b.example.test/");
    assert_eq!(b.requests().len(), 1);
    assert_eq!(gateway.inspect("box")["idle_seconds"], 3600);
}

#[test]
fn denials_reach_the_agent_the_log_the_siem_and_prometheus() {
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start_with(&world, &["--log-file", "siem.jsonl"]);
    gateway.write(
        "policy.yaml",
        "allow: [{name: reads, host: api.example.test, methods: [GET]}]",
    );
    let follower = gateway
        .command(&["log", "--follow", "--denied", "--json"])
        .start();
    let script = "curl -s 'https://api.example.test/ok?token=hush'; echo
                  curl -s -d x https://api.example.test/write; echo
                  curl -s https://other.example.test/; curl -s http://postern.internal/
                  curl -s 192.0.2.9:5432; true";
    let run = gateway
        .guard("--name app --policy policy.yaml", script)
        .finish()
        .expect_code(0);
    assert_contains(&run.stdout, "hello from api.example.test");
    assert_contains(&run.stdout, "other.example.test");
    assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
    for blocked in [
        "POST https://api.example.test/write",
        "`- other.example.test`",
        "`- 192.0.2.9:5432`",
    ] {
        assert_contains(&run.stderr, blocked);
    }

    let summary = |record: &serde_json::Value| {
        ["layer", "verdict", "target"]
            .map(|key| record[key].as_str().unwrap().to_owned())
            .join(" ")
    };
    let log: Vec<_> = gateway.log("app").iter().map(summary).collect();
    for expected in [
        "dns allow api.example.test",
        "http allow GET https://api.example.test/ok",
        "http deny POST https://api.example.test/write",
        "dns deny other.example.test",
        "kernel deny 192.0.2.9:5432",
    ] {
        assert!(
            log.iter().any(|line| line == expected),
            "{expected} is not in {log:#?}"
        );
    }
    assert!(
        gateway
            .log("app --denied")
            .iter()
            .all(|record| record["verdict"] == "deny")
    );
    assert_contains(&gateway.run("log app"), "rule: reads");
    wait_until("the follower has it", || {
        follower.stdout_so_far().contains("192.0.2.9:5432")
    });
    assert!(!follower.stdout_so_far().contains("/ok"));

    let siem = || std::fs::read_to_string(gateway.path("siem.jsonl")).unwrap();
    wait_until("the SIEM file has it", || siem().contains("192.0.2.9:5432"));
    assert!(siem().contains("/ok") && !siem().contains("hush"));
    assert_eq!(
        gateway.metric(r#"postern_decisions_total{layer="http",verdict="deny"}"#),
        1.0
    );
}

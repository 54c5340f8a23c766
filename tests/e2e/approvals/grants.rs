//! How long a grant lasts, and who may give one.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use postern_harness::World;
use serde_json::Value;

use super::{Agent, request_for, requests, start};
use crate::support::{Run, Site, assert_contains, wait_until};

#[test]
fn a_grant_lies_on_top_of_the_teams_policy_until_it_ends() {
    let world = World::start().unwrap();
    let echo = world
        .tcp_echo((world.address_of("db.example.test").unwrap(), 7000))
        .unwrap();
    let gateway = start(&world, &[]);
    gateway.write("closed.yaml", "deny: [denied.example.test]");
    gateway.run("policy set closed closed.yaml");
    let agent = Agent::start(&gateway, "closed");
    let stream = format!(
        "python3 -c '{}' db.example.test",
        "import socket, sys; s = socket.create_connection((sys.argv[1], 7000)); s.send(bytes(9)); s.recv(9); s.recv(9)"
    );
    let expect_closed_by = |term: &str, end: &dyn Fn(&str)| {
        let grant = gateway.run(&format!("policy allow app db.example.test:7000{term}"));
        let ended = agent.begin(&stream);
        wait_until("it connects", || echo.open_connections() == 1);
        end(&grant);
        ended();
        wait_until("it is closed", || echo.open_connections() == 0);
    };
    expect_closed_by(" --for 4s", &|_| ());
    expect_closed_by("", &|grant| {
        drop(gateway.run(&format!("policy revoke app {grant}")))
    });
    expect_closed_by("", &|_| {
        gateway.write("closed.yaml", "deny: ['*.example.test']");
        gateway.run("policy set closed closed.yaml");
    });
    gateway.refuses("policy allow app denied.example.test", "would open nothing");
    gateway.refuses("policy allow app 10.9.0.0/24", "internal");
    let audit = gateway.run("audit");
    assert_eq!(audit.matches("/grants").count(), 6, "{audit}");
    assert_contains(&audit, "10.9.0.0/24");
}

#[test]
fn nobody_is_asked_about_what_a_grant_admits_at_that_moment() {
    const LOCK: &str = "import sqlite3, sys, time
db = sqlite3.connect(sys.argv[1])
db.execute('BEGIN IMMEDIATE')
print(flush=True)
time.sleep(2)";
    let world = World::start().unwrap();
    let gateway = start(&world, &[]);
    let agent = Agent::start(&gateway, "team");
    for (name, [grant_delay, curl_delay]) in [("docs", [0, 1]), ("paste", [1, 0])] {
        let host = format!("{name}.example.test");
        let _origin = world.https(&host).start().unwrap();
        // The first of the two waits for the database, and the second for the first.
        let mut lock = Command::new("python3");
        let lock = lock
            .args(["-c", LOCK])
            .arg(gateway.home().join("postern.db"))
            .start();
        wait_until("it is locked", || !lock.stdout_so_far().is_empty());
        let fetched = agent.begin(&format!("sleep {curl_delay}; curl -s https://{host}/"));
        sleep(Duration::from_secs(grant_delay));
        gateway.run(&format!("policy allow app {host}"));
        assert_eq!(fetched(), format!("hello from {host}"));
        assert_eq!(requests(&gateway), [] as [Value; 0], "{name}");
    }
}

#[test]
fn only_a_key_with_the_scope_and_no_binding_says_yes() {
    let world = World::start().unwrap();
    let gateway = start(&world, &[]);
    let agent = Agent::start(&gateway, "team");
    let _waiting = agent.begin("curl -s https://docs.example.test/");
    let id = request_for(&gateway, "docs");
    let key = |flags: &str| gateway.run(&format!("key create {flags}"));
    let approve = format!("approve {id}");

    gateway.refuses_as(&key("--scope read,create,exec,policy"), &approve, "approve");
    gateway.refuses_as(
        &key("--scope approve --owner stranger"),
        &approve,
        "no request",
    );
    let bound = key("--scope read,create,exec,policy,approve --policy team");
    gateway.refuses_as(&bound, &approve, "bound");
    gateway.refuses_as(&bound, "policy allow app docs.example.test", "bound");

    let approver = key("--scope approve");
    assert_contains(&gateway.run_as(&approver, "requests"), &id);
    gateway.run_as(&approver, &approve);
    let audit: Vec<Value> = serde_json::from_str(&gateway.run("audit --json")).unwrap();
    let entry = audit
        .iter()
        .find(|it| it["status"] == 200 && it["action"] == format!("POST /requests/{id}/approve"));
    let entry = entry.unwrap_or_else(|| panic!("{audit:#?}"));
    assert_eq!(
        entry["key"],
        gateway.api_as(&approver, "GET", "/key", "").json()["id"]
    );
    assert_contains(
        entry["detail"]["target"].as_str().unwrap(),
        "docs.example.test",
    );
}

#[test]
fn a_key_without_secrets_grants_none_whatever_policy_comes_later() {
    let world = World::start().unwrap();
    let api = world.https("api.example.test").start().unwrap();
    let gateway = start(&world, &["--approval-wait", "1s"]);
    gateway.write("closed.yaml", "default: deny");
    let agent = Agent::start(&gateway, "closed.yaml");
    let key = gateway.run("key create --scope read,policy");
    gateway.run_as(
        &key,
        "policy allow app {\"host\":\"api.example.test\",\"methods\":[\"DELETE\"]}",
    );
    let delete = || agent.run("curl -s -X DELETE https://api.example.test/");
    assert_contains(&delete(), "hello from");
    gateway.run_as(&key, "policy apply app team");
    assert_contains(&delete(), "unanswered");
    assert!(
        api.requests()
            .iter()
            .all(|it| it.header("authorization").is_none())
    );
}

#[test]
fn any_node_answers_for_a_sandbox_on_another() {
    let world = World::start().unwrap();
    let _docs = world.https("docs.example.test").start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [ash, birch] = site.nodes();
    birch.write("policy.yaml", "default: ask");
    let agent = Agent::start(&birch, "policy.yaml");
    let calling = agent.begin("curl -s https://docs.example.test/");
    let grant = ash.run(&format!("approve {}", request_for(&ash, "docs")));
    assert_contains(&calling(), "hello from");
    assert_contains(&ash.run("policy grants app"), &grant);
    assert_contains(&ash.run("policy who-can docs.example.test:443"), &grant);
    ash.run(&format!("policy revoke app {grant}"));
    let calling = agent.begin("curl -s https://docs.example.test/");
    ash.run(&format!("reject {}", request_for(&ash, "docs")));
    assert_contains(&calling(), "rejected");
}

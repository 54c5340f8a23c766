//! Where secrets come from, when a change takes hold, and where they must never show.

use std::process::Command;

use http::Response;
use postern_harness::{Origin, World, body};
use serde_json::json;

use crate::support::{Gateway, Run, assert_contains, tool, wait_until};

const POLICY: &str = "allow: [{host: api.example.test, credential: api}]
credentials: {api: {secret: key, as: bearer}}";
const CALL: &str = "curl -s https://api.example.test/";
const SET: &str = "secret set key --host api.example.test";

fn start(world: &World) -> (Gateway<'_>, Origin) {
    let gateway = Gateway::start(world);
    gateway.write("policy.yaml", POLICY);
    (gateway, world.https("api.example.test").start().unwrap())
}

fn call(gateway: &Gateway) -> String {
    gateway.guard("--policy policy.yaml", CALL).succeed()
}

#[track_caller]
fn key_sent(gateway: &Gateway, api: &Origin) -> String {
    assert_eq!(call(gateway), "hello from api.example.test");
    last_key(api)
}

fn last_key(api: &Origin) -> String {
    let request = api.requests().pop().unwrap();
    request
        .header("authorization")
        .unwrap()
        .replace("Bearer ", "")
}

fn set_from_vault(gateway: &Gateway, flags: &str, token: &str) -> crate::support::Finished {
    let line = format!("{SET} --field token --vault {flags}");
    let mut command = gateway.command(&line.split(' ').collect::<Vec<_>>());
    command.start_with(token.as_bytes()).finish()
}

/// In no file of the gateway, the versions of guests' memory and disks included.
pub fn assert_nowhere_saved(gateway: &Gateway, text: &str) {
    let mut grep = Command::new("grep");
    grep.args(["-rlF", "--exclude=disk.raw", "--", text]);
    grep.arg(gateway.home()).finish().expect_code(1);
}

#[test]
fn a_change_reaches_a_frozen_sandbox_and_no_value_shows_anywhere() {
    let world = World::start().unwrap();
    let (gateway, api) = start(&world);
    gateway.set_secret("key", "api.example.test", "made-up-first");
    gateway.run("create --name agent --policy policy.yaml");
    gateway.shell("agent", CALL).succeed();
    gateway.run("freeze agent");
    gateway.set_secret("key", "api.example.test", "made-up-second");
    gateway.shell("agent", CALL).succeed();
    assert_eq!(last_key(&api), "made-up-second");
    gateway.run("freeze agent");

    let refused = gateway.api(
        "PUT",
        "/secrets/key",
        r#"{"value": "made-up-third", "host": 1}"#,
    );
    assert_eq!(refused.status, 400);
    let routes = [
        "/secrets",
        "/sandboxes",
        "/sandboxes/agent/policy",
        "/metrics",
        "/log",
    ];
    let mut shown = Vec::from(routes.map(|route| gateway.api("GET", route, "").body));
    shown.extend([refused.body, gateway.run("secret ls"), gateway.output()]);
    assert!(!shown.concat().contains("made-up"), "{shown:?}");
    assert_nowhere_saved(&gateway, "made-up-");

    gateway.run("secret rm key");
    assert_contains(
        &gateway.shell("agent", CALL).succeed(),
        "postern secret set key",
    );
    assert_eq!(api.requests().len(), 2);
}

#[test]
fn a_file_is_read_for_each_request() {
    let world = World::start().unwrap();
    let (mut gateway, api) = start(&world);
    let set = format!("{SET} --file key.txt");
    assert_contains(&gateway.attempt(&set).expect_code(1).stderr, "No such file");
    assert_contains(
        &gateway
            .attempt(&format!("{SET} --file /dev/zero"))
            .expect_code(1)
            .stderr,
        "regular file",
    );
    gateway.write("key.txt", "\u{feff}first\r\n");
    gateway.run(&set);
    assert_eq!(key_sent(&gateway, &api), "first");
    gateway.stop();
    gateway.up();
    gateway.write("key.txt", "second");
    assert_eq!(key_sent(&gateway, &api), "second");
    assert_contains(&gateway.run("secret ls"), "key.txt");

    gateway.write("key.txt", "two\nlines");
    assert_contains(&call(&gateway), "several lines");
    std::fs::remove_file(gateway.path("key.txt")).unwrap();
    let failure = call(&gateway);
    assert!(failure.contains("cannot be read from its file") && !failure.contains("key.txt"));
    assert_eq!(api.requests().len(), 2);
}

#[test]
fn vault_is_asked_over_verified_tls_and_as_often_as_its_cache_says() {
    let world = World::start().unwrap();
    let (gateway, api) = start(&world);
    let reply = async |_| {
        let entry = json!({"data": {"data": {"token": "from-vault"}, "metadata": {}}});
        Response::new(body::full(entry.to_string()))
    };
    let vault = world.https("vault.example.test").serve(reply).unwrap();
    let wrong_name = world.ca().leaf(&["other.example.test"]).unwrap();
    let impostor = world
        .https("vault.example.test")
        .port(8200)
        .certificate(wrong_name);
    let impostor = impostor.serve(reply).unwrap();
    let refused = set_from_vault(
        &gateway,
        "https://vault.example.test:8200/v1/kv/data/a",
        "t",
    );
    assert_contains(&refused.expect_code(1).stderr, "certificate");
    assert!(impostor.requests().is_empty());

    for (flags, lookups) in [("--namespace team", 3), ("--cache 1h", 4)] {
        let flags = format!("https://vault.example.test/v1/kv/data/a {flags}");
        set_from_vault(&gateway, &flags, "vault-token\n").expect_code(0);
        assert_eq!(
            [key_sent(&gateway, &api), key_sent(&gateway, &api)],
            ["from-vault"; 2]
        );
        assert_eq!(vault.requests().len(), lookups);
    }
    let first = &vault.requests()[0];
    assert_eq!(first.header("x-vault-token"), Some("vault-token"));
    assert_eq!(first.header("x-vault-namespace"), Some("team"));
    assert!(!gateway.run("secret ls --json").contains("vault-token"));
}

#[test]
#[ignore = "slow: make test-full"]
fn real_vault_serves_both_versions_of_its_kv_engine() {
    const ADDRESS: &str = "http://127.0.0.1:8200";
    let world = World::start().unwrap();
    let (gateway, api) = start(&world);
    let vault = |line: &str| {
        let mut command = world.host().command(tool("tools/bin/vault"));
        command.args(line.split(' ')).env("HOME", world.dir());
        command
            .env("VAULT_ADDR", ADDRESS)
            .env("VAULT_TOKEN", "root");
        command
    };
    let server = vault("server -dev -dev-root-token-id=root -dev-no-store-token").start();
    wait_until("Vault starts", || {
        vault("kv put secret/api token=one").finish().code == Some(0)
    });
    vault("secrets enable -path=old -version=1 kv").succeed();
    vault("kv put old/api token=plain").succeed();

    let refused = set_from_vault(&gateway, &format!("{ADDRESS}/v1/secret/api"), "root");
    assert_contains(&refused.expect_code(1).stderr, "`data/`");
    let entry = format!("{ADDRESS}/v1/secret/data/api");
    assert_contains(
        &set_from_vault(&gateway, &entry, "wrong")
            .expect_code(1)
            .stderr,
        "token",
    );
    set_from_vault(&gateway, &entry, "root").expect_code(0);
    assert_eq!(key_sent(&gateway, &api), "one");
    vault("kv put secret/api token=two").succeed();
    assert_eq!(key_sent(&gateway, &api), "two");
    vault("kv delete secret/api").succeed();
    assert_contains(&call(&gateway), "no such entry");

    gateway.write("token", "root\n");
    set_from_vault(
        &gateway,
        &format!("{ADDRESS}/v1/old/api --token-file token"),
        "",
    )
    .expect_code(0);
    assert_eq!(key_sent(&gateway, &api), "plain");
    drop(server);
    assert_contains(&call(&gateway), "cannot be read from Vault");
    assert_eq!(api.requests().len(), 3);
}

/// One owner's secrets take a bounded amount of memory, which is not another's to lack.
#[test]
fn an_owner_s_secrets_are_bounded_in_bytes() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let key = gateway.run("key create --scope secrets --owner team");
    let create = |key: &str, number: usize| {
        let (value, note) = ("v".repeat(16 << 10), "n".repeat(30 << 10));
        let secret =
            json!({"name": format!("s{number}"), "value": value, "metadata": {"note": note}});
        gateway.api_as(key, "POST", "/secrets", &secret.to_string())
    };
    let mut answers = (0..800).map(|number| (number, create(&key, number)));
    let (stored, refused) = answers.find(|(_, answer)| answer.status != 201).unwrap();
    assert_contains(&refused.body, "at most 32 MiB");
    assert!(stored > 700, "{stored}");
    assert_eq!(create(&gateway.key(), stored).status, 201);
    gateway.run_as(&key, "secret rm s0");
    assert_eq!(create(&key, stored).status, 201);
}

//! Who did what: the log's filters, the audit, and both as other systems receive them.

use postern_harness::{Origin, World};
use serde_json::{Value, json};

use crate::support::{Gateway, Run, assert_contains, tool, wait_until};

const KEY: &str = "made-up-key";
const POLICY: &str = "
allow:
  - {host: api.example.test, paths: [/graphql], graphql: {query: ['*']}, credential: api}
  - plain.example.test
ask: [asked.example.test]
credentials: {api: {secret: github, as: bearer}}";
const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn origins(world: &World) -> [Origin; 2] {
    let api = world.https("api.example.test").requiring_key(KEY);
    [api, world.https("plain.example.test")].map(|origin| origin.start().unwrap())
}

/// Traffic of each verdict and class, by a key of `owner`'s. Returns the key's id.
fn work_as(gateway: &Gateway, owner: &str) -> String {
    let key = gateway.run(&format!(
        "key create --owner {owner} --scope read,create,exec,policy,secrets"
    ));
    let secret = json!({"value": KEY, "hosts": ["api.example.test"]}).to_string();
    assert!(
        gateway
            .api_as(&key, "PUT", "/secrets/github", &secret)
            .status
            < 300
    );
    gateway.write("policy.yaml", POLICY);
    let script = format!(
        r#"call() {{ curl -s -H 'traceparent: 00-{TRACE}-00f067aa0ba902b7-00' --json "$1" https://api.example.test/graphql; }}
        call '{{"query": "{{ viewer }}"}}'; call '{{"query": "mutation {{ deleteIssue }}"}}'
        curl -s -X PURGE http://api.example.test/; curl -s https://plain.example.test/ https://denied.example.test/
        curl -s -m 1 http://198.51.100.77:81/; curl -s -m 1 https://asked.example.test/; true"#
    );
    let flags = format!("--name work --label team={owner}s --policy policy.yaml");
    gateway
        .guard(&flags, &script)
        .env("POSTERN_API_KEY", &key)
        .succeed();
    gateway.api_as(&key, "GET", "/key", "").json()["id"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn one_command_says_who_used_a_secret_and_for_what() {
    let world = World::start().unwrap();
    let _origins = origins(&world);
    let mut gateway = Gateway::start(&world);
    let [alice, bob] = ["alice", "bob"].map(|owner| work_as(&gateway, owner));
    gateway.stop();
    gateway.up();

    let uses = gateway.ended("--secret github --since 7d");
    let facts = |it: &Value| {
        json!([
            it["owner"],
            it["key"],
            it["name"],
            it["labels"],
            it["secret"],
            it["operation"]
        ])
    };
    assert_eq!(
        Vec::from_iter(uses.iter().map(facts)),
        [
            json!(["alice", alice, "work", {"team": "alices"}, "alice/github", "query viewer"]),
            json!(["bob", bob, "work", {"team": "bobs"}, "bob/github", "query viewer"]),
        ]
    );
    for filter in ["--owner bob", &format!("--key {bob}"), "--label team=bobs"] {
        assert_eq!(
            gateway.ended(&format!("--secret github {filter}")),
            uses[1..],
            "{filter}"
        );
    }
    assert!(gateway.log("--secret github --until 1h").is_empty());
    assert_eq!(
        gateway.log("--host denied.example.test --owner bob")[0]["verdict"],
        "deny"
    );
    assert_contains(&gateway.run("log --secret bob/github"), "query viewer");

    let stranger = gateway.run("key create --owner carol --scope read");
    assert_eq!(gateway.run_as(&stranger, "log --secret bob/github"), "");
    assert_eq!(gateway.run_as(&stranger, "log --owner bob"), "");
}

#[test]
fn the_audit_covers_a_sandboxs_life_and_the_ceiling() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--ceiling", "ceiling.yaml"]);
    gateway.write("ceiling.yaml", "default: allow");
    gateway.up();
    let key = gateway.run("key create --scope read,create,exec");
    let key_id = gateway.api_as(&key, "GET", "/key", "").json()["id"].take();
    let id = gateway.run_as(&key, "create --name app");
    gateway.run_as(&key, "exec app -- true");
    gateway.run_as(&key, "kill app");
    gateway.run_as(&key, "guard -- true");
    gateway.write(
        "ceiling.yaml",
        "{default: allow, deny: [paste.example.test]}",
    );
    wait_until("the ceiling's change is recorded", || {
        gateway.run("audit --json").contains("paste.example.test")
    });
    gateway.stop();
    gateway.up();

    let audit: Vec<Value> = serde_json::from_str(&gateway.run("audit --json")).unwrap();
    let own = Vec::from_iter(audit.iter().filter(|it| it["key"] == key_id));
    let actions = Vec::from_iter(own.iter().map(|it| it["action"].as_str().unwrap()));
    assert_eq!(
        actions,
        ["POST /sandboxes", "exec", "DELETE /sandboxes/app", "guard"]
    );
    assert!(own[..3].iter().all(|it| it["sandbox"] == id), "{own:#?}");
    assert_eq!(
        audit.iter().filter(|it| it["action"] == "ceiling").count(),
        2
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn records_validate_against_the_schema_of_ocsf() {
    let world = World::start().unwrap();
    let _origins = origins(&world);
    let mut gateway = Gateway::start_with(
        &world,
        &["--log-file", "events.jsonl", "--log-format", "ocsf"],
    );
    work_as(&gateway, "alice");
    let records = gateway.log("").len();
    gateway.stop();

    let mut python = world.host().command(tool("clients/bin/python"));
    python
        .args(["-c", include_str!("fixtures/ocsf.py")])
        .arg(gateway.path("events.jsonl"));
    let kinds = python.succeed();
    assert!(kinds.lines().count() >= records, "{kinds}");
    for kind in [
        "dns_activity Denied",
        "http_activity Allowed",
        "http_activity Denied",
        "network_activity Allowed",
        "network_activity Denied",
        "network_activity Asked",
    ] {
        assert_contains(&kinds, kind);
    }
}

#[test]
#[ignore = "slow: make test-full"]
fn logs_and_traces_arrive_at_a_collector() {
    let world = World::start().unwrap();
    let _origins = origins(&world);
    let mut collector = world
        .host()
        .command(tool("clients/lib/rotel/rotel/rotel-agent"));
    let flags = "start --otlp-http-endpoint 127.0.0.1:4318 --otlp-grpc-endpoint 127.0.0.1:4317 --exporter blackhole --debug-log logs --debug-log traces --debug-log-verbosity detailed";
    let collector = collector.args(flags.split(' ')).start();
    wait_until("the collector listens", || {
        world
            .host()
            .enter(|| std::net::TcpStream::connect("127.0.0.1:4318"))
            .is_ok()
    });
    let mut gateway = Gateway::stopped(&world, &[]);
    let mut up = gateway.up_command();
    up.env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318");
    gateway.up_as(up);
    let key = work_as(&gateway, "alice");
    assert_eq!(gateway.metric("postern_otlp_failures_total "), 0.0);
    gateway.stop();

    let received = || collector.stdout_so_far() + &collector.stderr_so_far();
    for fact in [
        &key,
        TRACE,
        "alice/github",
        "query viewer",
        "postern.label.team",
        "deny denied.example.test",
        "PUT /secrets/github",
    ] {
        wait_until(fact, || received().contains(fact));
    }
    assert!(!received().contains(KEY));
}

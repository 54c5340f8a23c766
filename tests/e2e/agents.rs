//! Vendors' own programs work against mocks of their APIs, under a policy of one provider line.

use std::collections::BTreeSet;
use std::fs;

use postern_harness::World;
use serde_json::Value;

use crate::support::{Gateway, Run, Started, assert_contains, tool, wait_until};

const KEY: &str = "made-up-key-that-only-the-gateway-has";
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/agents");
const HOSTS: [&str; 5] = [
    "api.anthropic.com",
    "platform.claude.com",
    "api.openai.com",
    "chatgpt.com",
    "slack.com",
];

fn start_services(world: &World) -> Started {
    for host in HOSTS {
        world.address_of(host).unwrap();
    }
    let leaf = world.ca().leaf(&HOSTS).unwrap();
    let mut python = world.internet().command(tool("clients/bin/python"));
    python.arg(format!("{FIXTURES}/services.py"));
    let services = python
        .args([&leaf.certificate_file, &leaf.key_file])
        .start();
    wait_until("the mocks listen", || {
        services.stdout_so_far().contains("listening")
    });
    services
}

fn start_gateway<'world>(world: &'world World, provider: &str) -> Gateway<'world> {
    let gateway = Gateway::start(world);
    let mut set_secret = gateway.command(&["secret", "set", provider]);
    let line = format!("{KEY}\n");
    set_secret
        .start_with(line.as_bytes())
        .finish()
        .expect_code(0);
    gateway.write("policy.yaml", &format!("providers: {{{provider}: {{}}}}"));
    gateway
}

/// Runs the script under `guard`, with an empty home and none of this machine's variables.
fn run_guarded(gateway: &Gateway, script: &str) -> String {
    let home = gateway.path("empty");
    fs::create_dir(&home).unwrap();
    let path = [tool("agents/node_modules/.bin"), tool("node/bin")];
    let path = path.map(|bin| bin.display().to_string()).join(":");
    gateway
        .guard("--policy policy.yaml", script)
        .env_clear()
        .env("PATH", path + ":/usr/bin:/bin")
        .env("NODE_PATH", tool("agents/node_modules"))
        .env("POSTERN_HOME", gateway.home())
        .env("HOME", home)
        .env("FIXTURES", FIXTURES)
        .succeed()
}

/// Asserts that the mocks saw the real key in each of these places, and no other key anywhere.
#[track_caller]
fn assert_keys(services: &Started, places: &[&str]) {
    let mut seen = BTreeSet::new();
    for line in services.stdout_so_far().lines().skip(1) {
        let request: Value = serde_json::from_str(line).unwrap();
        for key in request["keys"].as_array().unwrap() {
            seen.insert(key.as_str().unwrap().to_owned());
        }
    }
    let expected: BTreeSet<_> = places
        .iter()
        .map(|place| format!("{place} {KEY}"))
        .collect();
    assert_eq!(seen, expected);
}

#[track_caller]
fn assert_denied_only(gateway: &Gateway, unneeded: &[&str]) {
    for record in gateway.log("--denied") {
        let target = record["target"].as_str().unwrap();
        assert!(unneeded.contains(&target), "{record}");
    }
}

#[track_caller]
fn assert_task_done(gateway: &Gateway, printed: &str) {
    assert_contains(printed, "The task is finished.");
    let written = fs::read_to_string(gateway.path("done.txt")).unwrap();
    assert_eq!(written, "written by the agent\n");
}

#[test]
#[ignore = "slow: make test-full"]
fn claude_code_finishes_a_task() {
    let world = World::start().unwrap();
    let services = start_services(&world);
    let gateway = start_gateway(&world, "anthropic");

    let printed = run_guarded(&gateway, "claude -p 'Write done.txt' --allowedTools Bash");

    assert_task_done(&gateway, &printed);
    assert_keys(&services, &["x-api-key:"]);
    let telemetry = "POST https://api.anthropic.com/api/event_logging/v2/batch";
    assert_denied_only(&gateway, &[telemetry]);
}

#[test]
#[ignore = "slow: make test-full"]
fn codex_finishes_a_task_over_its_websocket() {
    let world = World::start().unwrap();
    let services = start_services(&world);
    let gateway = start_gateway(&world, "openai");

    let codex = "codex exec --skip-git-repo-check --sandbox danger-full-access 'Write done.txt'";
    let printed = run_guarded(&gateway, codex);

    assert_task_done(&gateway, &printed);
    assert_keys(&services, &["authorization: Bearer"]);
    // Its telemetry, and the three places where it looks for a catalogue of plugins.
    let unneeded = [
        "ab.chatgpt.com",
        "github.com",
        "api.github.com",
        "GET https://chatgpt.com/backend-api/plugins/export/curated",
    ];
    assert_denied_only(&gateway, &unneeded);
}

#[test]
#[ignore = "slow: make test-full"]
fn bolt_posts_a_message_with_its_token_in_header_and_form() {
    let world = World::start().unwrap();
    let services = start_services(&world);
    let gateway = start_gateway(&world, "slack");

    let printed = run_guarded(&gateway, "node $FIXTURES/bolt.cjs");

    assert_eq!(printed, "xoxb-dummy posted hello");
    assert_keys(&services, &["authorization: Bearer", "token:"]);
    assert_denied_only(&gateway, &[]);
}

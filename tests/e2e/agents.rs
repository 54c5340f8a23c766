//! Vendors' own programs work against mocks of their APIs, for a user with an empty home.

use std::collections::BTreeSet;

use postern_harness::World;
use serde_json::Value;

use crate::run::FINGERPRINT;
use crate::support::{Developer, Run, Started, assert_contains, tool, wait_until};
use crate::terminal::pty::Terminal;

pub const KEY: &str = "made-up-key-that-only-the-gateway-has";
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/agents");
const HOSTS: [&str; 7] = [
    "api.anthropic.com",
    "platform.claude.com",
    "api.openai.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
    "slack.com",
    "npm.example.test",
];

struct Agent {
    name: &'static str,
    provider: &'static str,
    /// Its arguments for one task, without a terminal.
    task: &'static str,
    /// Where its API must find the key.
    key_place: &'static str,
}

const CLAUDE: Agent = Agent {
    name: "claude",
    provider: "anthropic",
    task: "-p 'Write done.txt'",
    key_place: "x-api-key:",
};
const CODEX: Agent = Agent {
    name: "codex",
    provider: "openai",
    task: "exec 'Write done.txt'",
    key_place: "authorization: Bearer",
};
const GEMINI: Agent = Agent {
    name: "gemini",
    provider: "gemini",
    task: "--model gemini-2.5-pro -p 'Write done.txt'",
    key_place: "x-goog-api-key:",
};
const OPENCODE: Agent = Agent {
    name: "opencode",
    task: "run 'Write done.txt'",
    ..CLAUDE
};

/// Who has Node, and whose npm uses the world's registry.
pub fn developer(world: &World) -> Developer<'_> {
    let mut developer = Developer::with_repository(world);
    developer.add_to_path(&tool("node/bin"));
    developer.set("NPM_CONFIG_REGISTRY", "https://npm.example.test/");
    developer
}

pub fn start_services(world: &World) -> Started {
    for host in HOSTS {
        world.address_of(host).unwrap();
    }
    let leaf = world.ca().leaf(&HOSTS).unwrap();
    let mut python = world.internet().command(tool("clients/bin/python"));
    python.arg(format!("{FIXTURES}/services.py"));
    let services = python
        .args([
            &leaf.certificate_file,
            &leaf.key_file,
            &tool("agents/packed"),
        ])
        .start();
    wait_until("the mocks listen", || {
        services.stdout_so_far().contains("listening")
    });
    services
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

/// The two commands, after which the agent's edit is on the branch and nothing else has changed.
fn finish_task(agent: &Agent, developer: &Developer, flags: &str) -> Started {
    let services = start_services(developer.world());
    developer.run("echo uncommitted >>notes.txt");
    let before = developer.run(FINGERPRINT);
    let Agent {
        name,
        provider,
        task,
        ..
    } = agent;

    developer.run(&format!("echo {KEY} | postern secret set {provider}"));
    let finished = developer
        .attempt(&format!("postern run {flags} {name} {task}"))
        .expect_code(0);

    assert_contains(&finished.stdout, "The task is finished.");
    assert_contains(
        &finished.stderr,
        &format!("the branch postern/{name}-1\n done.txt | 1 +\n"),
    );
    let written = developer.run(&format!("git show postern/{name}-1:done.txt"));
    assert_eq!(written, "written by the agent");
    assert_eq!(developer.run(FINGERPRINT), before);
    assert_keys(&services, &[agent.key_place]);
    for line in developer.run("postern log --json").lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        assert_eq!(record["verdict"], "allow", "{record}");
    }
    services
}

/// On a terminal it asks nothing, and shows the conversation that it had.
fn resume(agent: &Agent, developer: &Developer) {
    let mut command = developer.command("postern");
    command.args(["run", "--name", &format!("{}-1", agent.name), agent.name]);
    command.env("TERM", "xterm-256color");
    let mut terminal = Terminal::run(command);
    terminal.expect("finished.");
    crate::support::send(terminal.pid(), nix::sys::signal::Signal::SIGTERM);
    terminal.expect("resume it with");
    terminal.finish();
}

fn natively(agent: &Agent) {
    let world = World::start().unwrap();
    let developer = developer(&world);
    let _services = finish_task(agent, &developer, "--native");
    resume(agent, &developer);
}

fn in_a_vm(agent: &Agent) {
    let world = World::start().unwrap();
    let mut developer = developer(&world);
    developer.use_images("agent");
    finish_task(agent, &developer, "--vm");
    assert_contains(&developer.run("postern ls"), "frozen");
    let tools = "gh --version && rg --version && jq --version && make --version && cc --version";
    let script = format!(
        "{{ {tools}; }} >/dev/null && git config user.name && ls ~/.{}",
        agent.name
    );
    let flags = format!("run --name {}-1 --rm", agent.name);
    assert!(
        developer
            .confined(&flags, &script)
            .succeed()
            .starts_with("Dev Eloper\n")
    );
    assert_eq!(developer.run("postern ls --json"), "[]");
}

#[test]
#[ignore = "slow: make test-full"]
fn claude_code_natively() {
    natively(&CLAUDE);
}

#[test]
#[ignore = "slow: make test-full"]
fn claude_code_in_a_vm() {
    in_a_vm(&CLAUDE);
}

#[test]
#[ignore = "slow: make test-full"]
fn codex_natively() {
    natively(&CODEX);
}

#[test]
#[ignore = "slow: make test-full"]
fn codex_in_a_vm() {
    in_a_vm(&CODEX);
}

#[test]
#[ignore = "slow: make test-full"]
fn gemini_natively() {
    natively(&GEMINI);
}

#[test]
#[ignore = "slow: make test-full"]
fn opencode_natively() {
    natively(&OPENCODE);
}

#[test]
#[ignore = "slow: make test-full"]
fn bolt_posts_a_message_with_its_token_in_header_and_form() {
    let world = World::start().unwrap();
    let services = start_services(&world);
    let developer = developer(&world);
    developer.run(&format!("echo {KEY} | postern secret set slack"));
    developer.write("app/policy.yaml", "providers: {slack: {}}");
    let modules = tool("agents/node_modules").display().to_string();
    let flags = format!(
        "guard --policy policy.yaml --read {FIXTURES} --read {modules} --env NODE_PATH={modules}"
    );

    let finished = developer
        .confined(&flags, &format!("node {FIXTURES}/bolt.cjs"))
        .finish();

    assert_eq!(
        [finished.stdout, finished.stderr],
        ["xoxb-dummy posted hello\n", ""]
    );
    assert_keys(&services, &["authorization: Bearer", "token:"]);
}

//! What the SDKs' own calls do not show of the REST routes.

use std::path::Path;

use postern_harness::World;
use serde_json::json;

use crate::support::{Gateway, Run, assert_contains, wait_until};

#[test]
fn repeated_creates_make_one_sandbox_and_a_pause_outlasts_a_restart() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let api = world.https("api.example.test").start().unwrap();
    let racing = [(); 3].map(|()| {
        gateway
            .command(&["create", "--name", "task", "--if-missing"])
            .start()
    });
    let ids = racing.map(|create| create.finish().expect_code(0).stdout);
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    gateway.run("kill task");

    let rules =
        json!({"api.example.test": [{"transform": {"headers": {"X-Key": "made-up-literal"}}}]});
    let asked = json!({"name": "sdk", "timeout": 600, "network": {"rules": rules}}).to_string();
    let key = gateway.key();
    let create = |body| {
        gateway.api_with(
            &[("x-api-key", &key), ("idempotency-key", "once")],
            "POST",
            "/v2/sandboxes",
            body,
        )
    };
    let id = create(&asked).json()["sandboxID"].clone();
    assert_eq!(
        (
            create(&asked).json()["sandboxID"].clone(),
            create("{}").status
        ),
        (id, 409)
    );
    assert_eq!(
        gateway
            .api("GET", "/sandboxes", "")
            .json()
            .as_array()
            .unwrap()
            .len(),
        1
    );

    assert_eq!(gateway.api("POST", "/sandboxes/sdk/pause", "").status, 204);
    gateway.stop();
    for file in std::fs::read_dir(gateway.home()).unwrap().flatten() {
        let content = std::fs::read(file.path()).unwrap_or_default();
        assert!(
            !String::from_utf8_lossy(&content).contains("made-up-literal"),
            "{file:?}"
        );
    }
    gateway.up();
    assert_contains(
        &gateway
            .shell("sdk", "true")
            .finish()
            .expect_code(125)
            .stderr,
        "postern wake",
    );
    assert_eq!(gateway.state("sdk"), "frozen");
    gateway.run("wake sdk");
    gateway
        .shell("sdk", "curl -fsS https://api.example.test/")
        .succeed();
    assert_eq!(api.requests()[0].header("x-key"), Some("made-up-literal"));

    gateway.api(
        "PUT",
        "/sandboxes/sdk/paused-retention",
        r#"{"pausedRetentionSeconds": 1}"#,
    );
    gateway.api("POST", "/sandboxes/sdk/pause", "");
    wait_until("its retention ends", || gateway.run("ls --json") == "[]");
}

/// Against one real sandbox, template, policy and secret, and with a cap that lets no VM start.
fn fuzz_the_api(phases: &str, examples: &str) {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name kept");
    gateway.run("freeze kept");
    gateway.run("volume create kept --size 16M");
    gateway.run("snapshot kept --name kept");
    gateway.set_secret("kept", "a.example.test", "made-up");
    gateway.api("PUT", "/policies/kept", "allow: []");
    gateway.run("limit default --running 0");
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let run = |key: &str, settings: &str, selection: &[&str]| {
        gateway.write("schemathesis.toml", settings);
        let mut command = world
            .host()
            .command(root.join("target/python/bin/schemathesis"));
        command.current_dir(gateway.path("")).args([
            "run",
            "http://127.0.0.1:7070/openapi.json",
            "--seed",
            "1",
            "--max-examples",
            examples,
        ]);
        command.args([
            "--checks",
            "not_a_server_error,response_schema_conformance",
            "--phases",
            phases,
            "--suppress-health-check",
            "all",
        ]);
        command
            .args([
                "--generation-database",
                "none",
                "--header",
                &format!("X-API-Key: {key}"),
            ])
            .args(selection);
        let report = command.finish().expect_code(0).stdout;
        println!("{}", report.split("SUMMARY").last().unwrap());
    };
    // Without `admin`, no request can have the gateway read a file or call a server.
    let key = gateway.run("key create --scope read,create,exec,policy,secrets");
    // A followed log never ends.
    let no_following = "[parameters]\n\"query.follow\" = false\n";
    let real = format!("{no_following}\"path.id\" = \"kept\"\n\"path.name\" = \"kept\"\n");
    run(
        &key,
        &real,
        &[
            "--include-path-regex",
            r"\{(id|name)\}",
            "--exclude-method",
            "DELETE",
            "--exclude-path-regex",
            "/timeout|/paused-retention",
        ],
    );
    run(&key, no_following, &[]);
    run(
        &gateway.key(),
        no_following,
        &[
            "--include-path-regex",
            "^/(keys|owners|audit|backups|build-cache)|/backups$",
        ],
    );
    assert!(
        !gateway.output().contains("panicked"),
        "{}",
        gateway.output()
    );
}

#[test]
fn schemathesis_finds_no_server_error() {
    fuzz_the_api("fuzzing", "8");
}

#[test]
#[ignore = "slow: make test-full"]
fn schemathesis_finds_none_in_many_more_examples() {
    fuzz_the_api("coverage,fuzzing", "50");
}

//! The console in a real browser. The steps are in `tests/browser/console`.

use std::path::Path;

use chrono::{SubsecRound, TimeDelta, Utc};
use postern_harness::World;
use postern_harness::bench::stored;
use postern_netpolicy::{DecisionLog, Layer, LogConfig, Record, Verdict};
use serde_json::{Value, json};

use crate::support::{Gateway, Run, assert_contains, binary, tool};

fn browse(world: &World, gateway: &Gateway, script: &str) {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/browser/console");
    let mut node = world.host().command(tool("node/bin/node"));
    let (script, argument) = script.split_once(' ').unwrap_or((script, ""));
    node.arg(scripts.join(script))
        .arg(argument)
        .current_dir(world.dir());
    node.env("POSTERN_TEST_BINARY", binary());
    node.env("POSTERN_HOME", gateway.home());
    node.env("TMPDIR", world.dir());
    node.env_remove("POSTERN_URL").env_remove("POSTERN_API_KEY");
    println!("{}", node.succeed());
}

#[test]
fn a_denial_is_allowed_and_a_policy_is_edited_in_the_browser() {
    let world = World::start().unwrap();
    let names = ["api", "docs", "files", "shared"];
    let _origins = names.map(|name| {
        world
            .https(&format!("{name}.example.test"))
            .start()
            .unwrap()
    });
    browse(&world, &Gateway::start(&world), "policies.js");
}

#[test]
fn no_edit_is_lost_and_the_screen_claims_only_what_happened() {
    let world = World::start().unwrap();
    browse(&world, &Gateway::start(&world), "edits.js");
}

#[test]
fn a_long_log_is_searched_and_counted_in_the_browser() {
    browse_log(2_016, |_| ());
}

#[test]
#[ignore = "slow: make test-full"]
fn so_are_a_million_records_and_ten_thousand_sandboxes() {
    browse_log(1_000_000, |gateway| {
        stored::fill(gateway, 10_000);
        gateway.up();
        browse(gateway.world(), gateway, "crowd.js 10000");
    });
}

/// An upload and so many downloads, two hours ago, from a host that was also used last week.
fn browse_log(downloads: i64, afterwards: impl FnOnce(&mut Gateway)) {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.stop();
    let record = |sandbox: i64, age: TimeDelta, target: &str| Record {
        time: Utc::now() - age,
        verdict: Verdict::Allow,
        ..Record::denial(
            &format!("sandbox{sandbox}"),
            Layer::Http,
            target.into(),
            "default",
        )
    };
    world.run(async {
        let folder = gateway.home().join("log");
        let log =
            DecisionLog::open(&folder, LogConfig::default(), &prometheus::Registry::new()).unwrap();
        let (index, earlier) = (
            "GET https://packages.example.test/index",
            TimeDelta::hours(2),
        );
        log.record(record(0, TimeDelta::days(7), index));
        log.record(Record {
            bytes_up: 3 << 20,
            address: Some([198, 51, 100, 9].into()),
            secret: Some("alice/drop".into()),
            ..record(0, earlier, "PUT https://drop.example.test/upload")
        });
        for number in 0..downloads {
            let mut download = record(number / 20_000, earlier, index);
            // Many share a time, also where one search ends.
            download.time = download.time.trunc_subsecs(3);
            log.record(download);
            if number % 500 == 0 {
                log.flush().await;
            }
        }
        log.flush().await;
    });
    gateway.up();
    browse(&world, &gateway, &format!("records.js {downloads}"));
    afterwards(&mut gateway);
}

#[test]
fn requests_are_answered_in_the_browser() {
    let world = World::start().unwrap();
    let _origins =
        ["api.example.test", "docs.example.test"].map(|name| world.https(name).start().unwrap());
    browse(&world, &Gateway::start(&world), "requests.js");
}

#[test]
#[ignore = "slow: make test-full"]
fn a_vm_is_watched_used_forked_and_rolled_back_in_the_browser() {
    let world = World::start().unwrap();
    browse(&world, &Gateway::start(&world), "machines.js");
}

#[test]
fn volumes_and_private_networks_are_shown_in_the_browser() {
    let world = World::start().unwrap();
    browse(&world, &Gateway::start(&world), "shared.js");
}

#[test]
fn a_review_judges_under_the_ceiling_reads_no_file_and_changes_nothing() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--ceiling", "ceiling.yaml"]);
    gateway.write("ceiling.yaml", "default: allow\ndeny: [b.example.test]");
    gateway.write("other.yaml", "allow: [private.example.test]");
    gateway.up();
    let policies = gateway.run("policy ls --json");
    let ask = |draft: Value| gateway.api("POST", "/policy-reviews", &draft.to_string());

    let review = ask(json!({
        "policy": "allow: [a.example.test, b.example.test]\ntests:\n- allow: b.example.test:443",
        "base": "allow: [c.example.test]",
        "target": "b.example.test:443",
    }))
    .json();
    assert_eq!(review["trial"]["allowed"], false);
    assert_eq!(review["tests"][0]["line"], 3);
    assert_contains(review["tests"][0]["failure"].as_str().unwrap(), "ceiling");
    let traffic = review["diff"]["traffic"].to_string();
    assert_contains(&traffic, "a.example.test");
    assert_contains(&traffic, "c.example.test");
    assert!(!traffic.contains("b.example.test"), "{traffic}");

    for path in ["./other.yaml".into(), gateway.path("other.yaml")] {
        let include = json!({"include": [path]}).to_string();
        let review = ask(json!({"policy": include, "base": "default: deny"}));
        assert_eq!(review.json()["error"]["line"], 1, "{review:?}");
        assert!(!review.body.contains("private.example.test"), "{review:?}");
        let as_base = ask(json!({"policy": "default: deny", "base": include}));
        assert_eq!(as_base.status, 400, "{as_base:?}");
    }
    let odd = ask(json!({"policy": "default: deny", "target": "not a target at all"}));
    assert_eq!(odd.json()["trial"]["allowed"], Value::Null);
    assert_eq!(ask(json!({"policy": "", "sandbox": "absent"})).status, 404);
    assert_eq!(gateway.run("policy ls --json"), policies);
}

//! Observe a real run, learn a policy from it, and enforce that.

use postern_harness::World;

use crate::support::{Gateway, Registries, Run, assert_contains};

#[test]
#[ignore = "slow: make test-full"]
fn a_learned_policy_lets_the_same_run_pass_and_nothing_else() {
    let world = World::start().unwrap();
    let registries = Registries::start(&world, None);
    let _git = world.git_server("git.example.test", None).unwrap();
    let stranger = world.https("other.example.test").start().unwrap();
    let side_door = world.http("npm.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    let run = format!(
        "cd $(mktemp -d) && {} && {} && git clone -q https://git.example.test/acme/app.git && cat app/README",
        Registries::PIP_INSTALL,
        Registries::NPM_INSTALL
    );
    let expected = "hello from a wheel\nhello from npm\nhello";

    gateway.write("observe.yaml", "mode: observe");
    gateway.run("create --name first --policy observe.yaml");
    assert_eq!(gateway.shell("first", &run).succeed(), expected);
    gateway.run("kill first");
    let learned = gateway.run("policy learn first");
    let rules: Vec<_> = learned
        .lines()
        .filter_map(|line| line.strip_prefix("  - "))
        .collect();
    assert_eq!(
        rules,
        [
            "git.example.test:443",
            "npm.example.test:443",
            "python.example.test:443"
        ],
        "{learned}"
    );
    gateway.write("learned.yaml", &learned);
    gateway.run("policy check learned.yaml --strict");

    gateway.run("create --name second --policy learned.yaml");
    assert_eq!(gateway.shell("second", &run).succeed(), expected);
    assert_eq!(gateway.log("second --denied"), [] as [serde_json::Value; 0]);
    assert!(registries.python.connections() >= 2 && registries.npm.connections() >= 2);
    let address = stranger.address();
    for url in [
        "https://other.example.test/",
        "http://npm.example.test/",
        &format!("https://{address}/"),
    ] {
        let refused = gateway
            .shell("second", &format!("curl -sSf {url}"))
            .finish();
        assert_ne!(refused.code, Some(0), "{url}");
        assert_contains(&refused.stderr, "the policy blocked");
    }
    assert_eq!((stranger.connections(), side_door.connections()), (0, 0));

    gateway.write(
        "tighter.yaml",
        &learned.replace("  - npm.example.test:443\n", ""),
    );
    let replay = gateway
        .attempt("policy diff learned.yaml tighter.yaml --replay second")
        .stdout;
    let (_, broken) = replay.split_once("Would now be denied:").expect(&replay);
    assert!(
        broken.contains("npm.example.test:443") && !broken.contains("git.example"),
        "{replay}"
    );
}

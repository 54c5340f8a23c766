//! The policy tools answer as the gateway would, and secrets are set as people have them.

use http::Response;
use nix::mount::{MsFlags, mount};
use postern_harness::{World, body};

use crate::support::{Gateway, Guarded, Run, assert_contains, enter_own_mounts};

#[test]
fn the_tools_judge_under_the_gateways_ceiling_and_a_sandboxs_narrowings() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--ceiling", "ceiling.yaml"]);
    gateway.write("ceiling.yaml", "{default: allow, deny: [b.example.test]}");
    gateway.up();
    gateway.write(
        "team.yaml",
        "{allow: ['*.example.test'], tests: [{allow: 'b.example.test:443'}]}",
    );
    gateway.run("policy set team team.yaml");
    for policy in ["team", "team.yaml"] {
        let denied = gateway.attempt(&format!("policy explain {policy} b.example.test:443"));
        assert_contains(&denied.expect_code(1).stdout, "ceiling forbids");
        gateway
            .attempt(&format!("policy test {policy}"))
            .expect_code(1);
        gateway.run(&format!("policy test {policy} --no-ceiling"));
    }

    let _guarded = Guarded::start(&gateway, "--name app --policy team");
    let narrowing = r#"{"denyOut": ["203.0.113.0/24"], "allow_internet_access": false}"#;
    assert_eq!(
        gateway
            .api("PUT", "/sandboxes/app/network", narrowing)
            .status,
        204
    );
    gateway.run("policy explain team GET https://a.example.test/");
    let denied = gateway.attempt("policy explain --sandbox app GET https://a.example.test/");
    assert_contains(&denied.expect_code(1).stdout, "own network settings forbid");

    gateway.write("untested.yaml", "allow: [a.example.test]");
    gateway.refuses("policy test untested.yaml", "has no tests");
    gateway.stop();
    gateway.run("policy test team.yaml");
}

#[test]
fn a_providers_secret_needs_no_host_and_a_missing_one_is_named() {
    let world = World::start().unwrap();
    let api = world.https("api.anthropic.com").start().unwrap();
    let gateway = Gateway::start(&world);
    let set = |line: &str, value: &str| {
        let mut command = gateway.command(&line.split(' ').collect::<Vec<_>>());
        command.start_with(value.as_bytes()).finish()
    };
    gateway.write("agent.yaml", "providers: {anthropic: {}}");
    let store = || {
        gateway
            .attempt("policy set agent agent.yaml")
            .expect_code(0)
            .stderr
    };
    assert_contains(
        &store(),
        "the secret anthropic is not set; run: postern secret set anthropic",
    );
    let short = set("secret set anthropic --host other.example.test", "admin\n");
    assert_contains(&short.expect_code(0).stderr, "so short");
    assert_contains(&store(), "is not set for every host");
    assert_eq!(
        set("secret set anthropic", "made-up-4f1d9c27\n")
            .expect_code(0)
            .stderr,
        ""
    );
    assert_eq!(store(), "");
    assert_contains(
        &set("secret set other", "x").expect_code(1).stderr,
        "--host",
    );

    let call = r#"curl -fsS -H "x-api-key: ${ANTHROPIC_API_KEY:?}" --json {} https://api.anthropic.com/v1/messages"#;
    gateway.guard("--policy agent", call).succeed();
    assert_eq!(
        api.requests()[0].header("x-api-key"),
        Some("made-up-4f1d9c27")
    );
}

#[test]
fn a_secret_of_several_lines_is_the_same_however_it_was_saved() {
    let world = World::start().unwrap();
    let api = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write(
        "policy.yaml",
        "allow: [{host: api.example.test, credential: api}]
credentials: {api: {secret: key, as: query, parameter: key}}",
    );
    let saved = "\u{feff}-----BEGIN X-----\r\nbm90\r\n-----END X-----\r\n";
    gateway.write("key.pem", saved);
    for source in ["", " --file key.pem"] {
        let line = format!("secret set key --host api.example.test{source}");
        let mut set = gateway.command(&line.split(' ').collect::<Vec<_>>());
        set.start_with(saved.as_bytes()).finish().expect_code(0);
        gateway
            .guard(
                "--policy policy.yaml",
                "curl -fsS https://api.example.test/",
            )
            .succeed();
        let sent = api.requests().pop().unwrap();
        assert_eq!(
            sent.uri.query(),
            Some("key=-----BEGIN%20X-----%0Abm90%0A-----END%20X-----")
        );
    }
}

#[test]
fn vaults_name_is_looked_up_as_the_hosts_other_programs_do() {
    let world = World::start().unwrap();
    let reply =
        |_| async { Response::new(body::full(r#"{"data": {"token": "made-up-4f1d9c27"}}"#)) };
    let vault = world.http("vault.corp.example.test").serve(reply).unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    gateway.write("hosts", &format!("{} safe\n", vault.address().ip()));
    let dns = world.dns().address().ip();
    gateway.write(
        "resolv.conf",
        &format!("nameserver {dns}\nsearch corp.example.test\n"),
    );
    enter_own_mounts();
    for file in ["hosts", "resolv.conf"] {
        let none = None::<&str>;
        mount(
            Some(&gateway.path(file)),
            &*format!("/etc/{file}"),
            none,
            MsFlags::MS_BIND,
            none,
        )
        .unwrap();
    }
    gateway.up();
    for name in ["safe", "vault"] {
        let line = format!(
            "secret set key --host a.example.test --field token --vault http://{name}/v1/kv/a"
        );
        let mut set = gateway.command(&line.split(' ').collect::<Vec<_>>());
        set.start_with(b"made-up-token").finish().expect_code(0);
    }
    assert_eq!(vault.requests().len(), 2);
}

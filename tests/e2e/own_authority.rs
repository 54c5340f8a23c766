//! A gateway that was given no certificate answers TLS under its own authority.

use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;

use postern_harness::World;

use crate::support::{COUNTER, Gateway, Run, assert_contains, tool, wait_until};

const FETCH: &str = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).status)";

/// A script in a shell that has evaluated `postern env`, and resolves names under `localhost`.
fn shell(gateway: &Gateway, script: &str) -> Command {
    let world = gateway.world();
    let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
    world.dns().add("*.localhost", loopback);
    let mut shell = world.host().command("sh");
    let resolver = world.dns().address().ip();
    world.use_dns_server(&mut shell, resolver).unwrap();
    shell.env_clear().env("PATH", "/usr/bin:/bin");
    shell.args(["-ec", &format!("{}\n{script}", gateway.run("env"))]);
    shell
}

#[test]
fn env_makes_clients_trust_port_urls_and_no_other_host() {
    let world = World::start().unwrap();
    let _origin = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    let mut server = gateway.command(&["guard", "--name", "app", "--", "python3", "-c", COUNTER]);
    let _server = server.start();
    wait_until("it is listed", || {
        gateway.attempt("inspect app").code == Some(0)
    });
    let host = gateway.port_host("app", 8000);
    let token = gateway.run("token app");
    let curl = format!("curl -fsS -H 'E2B-Traffic-Access-Token: {token}'");
    for scheme in ["http", "https"] {
        let script = format!("{curl} --retry 20 --retry-delay 1 {scheme}://{host}/");
        shell(&gateway, &script).succeed();
    }
    let node = tool("node/bin/node");
    let fetch = "fetch(process.argv[1]).then((it) => console.log(it.status))";
    for client in [
        format!("python3 -c '{FETCH}'"),
        format!("{} -e '{fetch}'", node.display()),
    ] {
        let script = format!("{client} https://localhost:7070/health");
        assert_eq!(shell(&gateway, &script).succeed(), "200");
    }
    let stranger = "curl -ksS --resolve a.example.test:7070:127.0.0.1 https://a.example.test:7070/";
    shell(&gateway, stranger).finish().expect_code(35);

    // The same authority signs for intercepted hosts, which the shell must not accept.
    let bundle = shell(&gateway, "echo $SSL_CERT_FILE").succeed();
    gateway.write(
        "policy.yaml",
        "allow: [{host: api.example.test, methods: [GET]}]",
    );
    let script = format!("curl -sS --cacert {bundle} --capath /nowhere https://api.example.test/");
    let refused = gateway
        .guard(&format!("--policy policy.yaml --read {bundle}"), &script)
        .finish();
    assert_contains(&refused.expect_code(60).stderr, "permitted subtree");
}

#[test]
fn the_authority_of_another_hosts_gateway_is_trusted_only_on_request() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--listen", "0.0.0.0:7070"]);
    let env = |arguments: &[&str]| {
        let mut command = gateway.command(arguments);
        let url = format!("http://{}:7070", postern_harness::HOST_V4);
        command
            .env("POSTERN_URL", url)
            .env("POSTERN_API_KEY", gateway.key());
        command.finish().expect_code(0)
    };
    let wary = env(&["env"]);
    assert!(!wary.stdout.contains("SSL_CERT_FILE"), "{}", wary.stdout);
    assert_contains(&wary.stderr, "--trust");
    assert_contains(&env(&["env", "--trust"]).stdout, "SSL_CERT_FILE");
}

#[test]
#[ignore = "slow: make test-full"]
fn the_openai_agents_sdk_works_with_the_e2b_sdks_that_it_pins() {
    let root = env!("CARGO_MANIFEST_DIR");
    let python = tool("pinned/bin/python").display().to_string();
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    // A template's first boot may outlast an SDK's request timeout.
    let first = gateway.run("create --template code-interpreter");
    gateway.run(&format!("kill {first}"));
    let script = format!("{python} -B {root}/tests/e2e/fixtures/clients/openai_agents.py");
    let printed = shell(&gateway, &script).succeed();
    assert_eq!(printed, "42\nfrom a port\nfrom the agent");
}

//! `postern guard`: a host command with a sandbox's network.

mod confinement;
mod lifetime;
mod repositories;

use postern_harness::World;

use crate::support::COUNTER;
use crate::support::{Gateway, Run, assert_contains, wait_until};

/// Of the two networks that stay ready for the next commands, or for the next VMs.
pub const SPARE_DESCRIPTORS: usize = 20;
const KEY: &str = "made-up-key-90b3d1";

#[test]
fn a_guarded_command_calls_an_api_with_a_key_that_it_cannot_read() {
    let world = World::start().unwrap();
    let api = world
        .https("api.example.test")
        .requiring_key(KEY)
        .start()
        .unwrap();
    let _plain = world.https("docs.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write(
        "policy.yaml",
        "allow: [docs.example.test, {host: api.example.test, credential: api}]\n\
         credentials: {api: {secret: api-key, as: bearer, env: API_KEY}}",
    );
    let call = |url| {
        gateway
            .guard(
                "--policy policy.yaml",
                &format!("curl -sS --fail-with-body {url}"),
            )
            .finish()
    };

    assert_contains(
        &call("https://api.example.test/").expect_code(22).stdout,
        "api-key",
    );
    gateway.set_secret("api-key", "other.example.test", KEY);
    call("https://api.example.test/").expect_code(22);
    assert!(
        api.requests().is_empty(),
        "nothing is sent without the right secret"
    );

    gateway.set_secret("api-key", "*.example.test", KEY);
    assert_eq!(call("https://api.example.test/").expect_code(0).stderr, "");
    call("https://docs.example.test/").expect_code(0);
    assert!(!gateway.run("secret ls --json").contains(KEY));
    gateway.run("secret rm api-key");
    call("https://api.example.test/").expect_code(22);
    assert_eq!(api.requests().len(), 1);
}

#[test]
fn a_guarded_command_has_no_privileges_and_no_view_of_the_home() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let home = gateway.home().display().to_string();
    let script = format!(
        "env; grep -E '^(Cap|NoNew)' /proc/self/status; echo files: $(ls -A {home}).
         umount {home}; cat {home}/admin.key /proc/$PPID/root{home}/admin.key /proc/$PPID/environ
         cat /proc/{}/root{home}/admin.key; echo uid: $(id -u); echo shadow: $(cat /etc/shadow).
         for setting in /proc/sys/kernel/core_pattern /proc/sysrq-trigger; do
             test -w $setting && echo writable; done; true",
        gateway.pid()
    );
    for uid in ["0", "65534"] {
        let mut command = gateway.guard("", &script);
        command
            .env("POSTERN_API_KEY", gateway.key())
            .env("E2B_API_KEY", gateway.key());
        let seen = command.env("SUDO_UID", uid).succeed();
        assert!(!seen.contains(&gateway.key()), "{seen}");
        for set in ["Inh", "Prm", "Eff", "Bnd", "Amb"] {
            assert_contains(&seen, &format!("Cap{set}:\t0000000000000000"));
        }
        assert_contains(&seen, "NoNewPrivs:\t1");
        assert_contains(&seen, "files: .");
        assert_contains(&seen, "shadow: .");
        assert!(!seen.contains("writable"), "{seen}");
        assert_contains(&seen, &format!("uid: {uid}"));
    }
    let mut inside = gateway.guard("", "ls -A");
    assert_eq!(inside.current_dir(gateway.home()).succeed(), "");
}

#[test]
fn guard_acts_as_the_key_in_its_environment() {
    let world = World::start().unwrap();
    let _servers = ["a", "b"].map(|name| world.https(&format!("{name}.example.test")).start());
    let gateway = Gateway::start(&world);
    gateway.write("team.yaml", "allow: [a.example.test]");
    gateway.write("wide.yaml", "default: allow");
    gateway.run("policy set team team.yaml");
    let new_key = |flags: &str| gateway.run(&format!("key create --owner dev --scope {flags}"));
    let guard = |key: &str, flags: &str, script: &str| {
        let mut command = gateway.guard(flags, script);
        command.env("POSTERN_API_KEY", key).start()
    };

    let bound = new_key("read,create,exec,policy --policy team");
    for flags in ["", "--policy wide.yaml"] {
        let allowed = guard(&bound, flags, "curl -sf https://a.example.test/");
        allowed.finish().expect_code(0);
        let denied = guard(&bound, flags, "curl -sf https://b.example.test/");
        denied.finish().expect_code(6);
    }
    let running = guard(&bound, "--name own", "echo ready; exec sleep 600");
    wait_until("it runs", || running.stdout_so_far().contains("ready"));
    assert_contains(&gateway.run_as(&bound, "ls"), "own");
    assert_eq!(gateway.inspect("dev/own")["owner"], "dev");

    for (key, reason) in [
        (new_key("read,exec"), "scope create"),
        (new_key("read,create"), "scope exec"),
        (
            new_key("create,exec --sandbox dev/own"),
            "certain sandboxes",
        ),
        ("made-up".into(), "not valid"),
    ] {
        let refused = guard(&key, "", "true").finish().expect_code(125);
        assert_contains(&refused.stderr, reason);
    }
}

#[test]
fn guard_exits_with_its_commands_code_and_leaves_nothing() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let at_rest = gateway.kernel_objects();
    gateway
        .guard("--name same", "exit 9")
        .finish()
        .expect_code(9);
    gateway
        .guard("--name same", "kill -TERM $$")
        .finish()
        .expect_code(143);
    gateway.attempt("guard -- no-such-program").expect_code(127);
    assert_contains(
        &gateway
            .attempt("guard --policy nope -- true")
            .expect_code(125)
            .stderr,
        "nope",
    );
    wait_until("it is gone", || gateway.run("ls --json") == "[]");
    wait_until("its network is gone", || {
        gateway.kernel_objects().difference(&at_rest).count() <= SPARE_DESCRIPTORS
    });
}

#[test]
fn a_guarded_server_has_a_private_url_with_a_token_that_rotates() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let mut server = gateway
        .command(&["guard", "--name", "app", "--", "python3", "-c", COUNTER])
        .start();
    wait_until("it is listed", || {
        gateway.attempt("inspect app").code == Some(0)
    });
    let host = gateway.port_host("app", 8000);
    let status = |token: &str| {
        gateway
            .get(&host, "/", &[("E2B-Traffic-Access-Token", token)])
            .status
    };
    let old = gateway.run("token app");
    wait_until("it serves", || status(&old) == 200);

    let new = gateway.run("token app --rotate");
    assert_eq!((status(&old), status(&new)), (403, 200));
    let by_name = gateway.get(
        "8000-app.localhost",
        "/",
        &[("Postern-Traffic-Token", &new)],
    );
    assert_ne!(by_name.status, 200);
    assert_contains(
        &gateway.attempt("freeze app").expect_code(1).stderr,
        "no VM",
    );
    assert_contains(
        &gateway
            .attempt("guard --name app -- true")
            .expect_code(125)
            .stderr,
        "already exists",
    );

    server.process.terminate().unwrap();
    server.finish().expect_code(143);
    assert_eq!(status(&new), 502);
}

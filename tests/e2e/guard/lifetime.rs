//! A guarded command while its gateway, its host's files and `guard` itself come and go.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use nix::sys::signal::Signal;
use postern_harness::World;

use crate::support::{
    COUNTER, Gateway, Run, Site, Started, assert_contains, enter_own_mounts, send, wait_until,
};

const BACK: &str = "the gateway is back";
/// Answers each file `ask` with a file `answer`, which says which hosts it reached.
const PROBE: &str = "echo ready; while :; do
    until [ -e ask ]; do sleep 0.02; done; rm ask
    for host in a b; do
        env -u CURL_CA_BUNDLE -u SSL_CERT_FILE curl -sfm 20 -o /dev/null https://$host.example.test/ &&
            printf $host
    done > draft; mv draft answer
done";

fn start(mut command: Command) -> Started {
    let mut started = command.start();
    wait_until("the command runs", || {
        assert!(started.is_running(), "{}", started.stderr_so_far());
        started.stdout_so_far().contains("ready")
    });
    started
}

fn reached(gateway: &Gateway) -> String {
    let answer = gateway.path("answer");
    let _ = fs::remove_file(&answer);
    gateway.write("ask", "");
    wait_until("the command answers", || answer.exists());
    fs::read_to_string(answer).unwrap()
}

fn wait_for_notices(guard: &Started, notice: &str, count: usize) {
    wait_until(notice, || {
        guard.stderr_so_far().matches(notice).count() == count
    });
}

#[test]
fn it_regains_its_network_and_urls_as_they_last_were_after_an_upgrade_a_restart_and_a_crash() {
    let world = World::start().unwrap();
    let _servers = ["a", "b"].map(|name| world.https(&format!("{name}.example.test")).start());
    let mut gateway = Gateway::start(&world);
    gateway.write("a.yaml", "allow: [a.example.test]");
    gateway.write("b.yaml", "allow: [b.example.test]");
    gateway.write("counter.py", COUNTER);
    let script = format!("python3 counter.py & {PROBE}");
    let mut guard = start(gateway.guard("--name app --policy a.yaml", &script));
    let host = gateway.port_host("app", 8000);
    let status = |gateway: &Gateway, token: &str| {
        let headers = [("Postern-Traffic-Token", token)];
        gateway.get(&host, "/", &headers).status
    };
    let mut token = gateway.run("token app");
    wait_until("it serves", || status(&gateway, &token) == 200);

    for (round, allowed) in [(1, "b"), (2, "a"), (3, "b")] {
        let former = std::mem::replace(&mut token, gateway.run("token app --rotate"));
        gateway.run(&format!("policy apply app {allowed}.yaml"));
        match round {
            1 => send(gateway.pid(), Signal::SIGUSR2),
            2 => gateway.stop(),
            _ => gateway.crash(),
        }
        wait_for_notices(&guard, "lost the gateway", round);
        if round > 1 {
            assert_eq!(reached(&gateway), "");
            gateway.up();
        }
        wait_for_notices(&guard, BACK, round);
        assert_eq!(reached(&gateway), allowed);
        assert_eq!(status(&gateway, &token), 200);
        assert_eq!(status(&gateway, &former), 403);
    }
    guard.process.terminate().unwrap();
    guard.finish().expect_code(143);
    assert_eq!(gateway.run("ls --json"), "[]");
    assert!(!gateway.log("app --denied").is_empty());
}

#[test]
fn a_killed_sandbox_says_so_and_stays_killed() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let script = "echo ready; exec sleep 600";
    let [killed, kept] =
        ["--name killed", "--name kept"].map(|it| start(gateway.guard(it, script)));
    gateway.run("kill killed");
    wait_for_notices(&killed, "was killed", 1);
    gateway.stop();
    gateway.up();
    wait_for_notices(&kept, BACK, 1);
    gateway.attempt("inspect killed").expect_code(1);
    assert_eq!(killed.stderr_so_far().lines().count(), 1);
}

#[test]
fn it_says_why_it_cannot_come_back_and_tries_on() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let script = "echo ready; exec sleep 600";
    let first = start(gateway.guard("--name app", script));
    let id = gateway.inspect("app")["id"].clone();
    send(first.process.id(), Signal::SIGSTOP);
    gateway.crash();
    gateway.up();
    let mut second = start(gateway.guard("--name app", script));
    send(first.process.id(), Signal::SIGCONT);
    wait_for_notices(&first, "already exists", 1);
    second.process.terminate().unwrap();
    wait_for_notices(&first, BACK, 1);
    assert_eq!(gateway.inspect("app")["id"], id);
}

#[test]
fn all_of_its_processes_end_with_guard_and_leave_no_folder() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let temporary = gateway.path("temporary");
    fs::create_dir(&temporary).unwrap();
    let script = "test -s $SSL_CERT_FILE || exit; (setsid sleep 600 &)
        sleep 600 & echo ready; wait";
    for (signal, uid) in [
        (Signal::SIGKILL, "0"),
        (Signal::SIGKILL, "65534"),
        (Signal::SIGTERM, "0"),
    ] {
        let mut command = gateway.guard("", script);
        command.env("TMPDIR", &temporary).env("SUDO_UID", uid);
        let guard = start(command);
        let pids = guard.descendants();
        // A process that has ended has no namespace, even before it is waited for.
        let runs = |pid: &u32| fs::metadata(format!("/proc/{pid}/ns/net")).is_ok();
        // Its own three, and the two that confine it.
        assert_eq!(pids.iter().filter(|pid| runs(pid)).count(), 5);
        send(guard.process.id(), signal);
        wait_until("its processes end", || !pids.iter().any(runs));
        wait_until("its sandbox ends", || gateway.run("ls --json") == "[]");
        assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
    }
}

#[test]
fn it_keeps_dns_and_trust_when_the_host_replaces_their_files() {
    const RESOLV_CONF: &str = "/etc/resolv.conf";
    const UNUSED_RESOLVER: &str = "nameserver 127.0.0.9\n";
    // The host of this test has an /etc of its own, whose changes go to a tmpfs.
    let layers = tempfile::tempdir().unwrap();
    enter_own_mounts();
    let overlay = r#"mount -t tmpfs tmpfs "$0" && mkdir "$0/upper" "$0/work" &&
        mount -t overlay overlay -o "lowerdir=/etc,upperdir=$0/upper,workdir=$0/work" /etc &&
        umount -l "$0""#;
    let device = || fs::metadata("/etc").unwrap().dev();
    let machines = device();
    let mut mounting = Command::new("sh");
    mounting.args(["-c", overlay]).arg(layers.path()).succeed();
    assert_ne!(device(), machines, "this is the machine's own /etc");
    let replace = |path: &str, content: &str| {
        fs::write(format!("{path}.new"), content).unwrap();
        fs::rename(format!("{path}.new"), path).unwrap();
    };

    let world = World::start().unwrap();
    let _server = world.https("a.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    // A rule on paths has the gateway intercept, so the command needs its CA.
    gateway.write("a.yaml", "allow: [{host: a.example.test, paths: '/'}]");
    let guard = start(gateway.guard("--policy a.yaml", PROBE));
    let pid = guard.descendants()[2];
    let seen = |path| fs::read_to_string(format!("/proc/{pid}/root{path}")).unwrap_or_default();
    let recovers = || wait_until("it reaches its host", || reached(&gateway) == "a");
    assert_eq!(reached(&gateway), "a");

    replace(RESOLV_CONF, UNUSED_RESOLVER);
    recovers();
    assert_eq!(fs::read_to_string(RESOLV_CONF).unwrap(), UNUSED_RESOLVER);

    fs::remove_file(RESOLV_CONF).unwrap();
    symlink("resolv.managed", RESOLV_CONF).unwrap();
    recovers();
    replace("/etc/resolv.managed", UNUSED_RESOLVER);
    assert_contains(&seen(RESOLV_CONF), "edns0");

    replace("/etc/nsswitch.conf", "passwd: files\nhosts: files\n");
    recovers();
    let bundle = "/etc/ssl/certs/ca-certificates.crt";
    let updated = fs::read_to_string(bundle).unwrap() + "# updated\n";
    replace(bundle, &updated);
    recovers();
    assert_eq!(guard.stderr_so_far(), "");
}

#[test]
fn what_a_command_used_can_be_removed_as_soon_as_it_has_ended() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [node] = site.nodes();
    node.write("policy.yaml", "default: deny");
    node.run("policy set team policy.yaml");
    node.run("volume create data");
    let slow_teardown = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
                             AS 'BEGIN PERFORM pg_sleep(1); RETURN NULL; END';
                         CREATE TRIGGER slow AFTER DELETE ON guards EXECUTE FUNCTION slow()";
    site.postgres.sql(slow_teardown).unwrap();
    node.run("guard --volume data:/data -- true");
    node.run("volume rm data");
    node.run("guard --policy team -- true");
    node.run("policy rm team");
}

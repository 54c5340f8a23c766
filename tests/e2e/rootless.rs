//! Gateways, guarded commands and VMs of a user without sudo.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use postern_harness::World;

use crate::support::{Developer, Gateway, Run, Started, assert_contains, send, wait_until};

const KEY: &str = "made-up-key-of-some-length";
const POLICY: &str = "allow: [{host: api.example.test, credential: api}]
credentials: {api: {secret: api, as: bearer}}";
const CALL: &str = "curl -sSf https://api.example.test/";
/// Calls the API whenever the file `ask` appears.
const CALL_ON_REQUEST: &str = "echo ready; while :; do
    until rm ask 2>/dev/null; do sleep 0.02; done; curl -sSfm 20 https://api.example.test/
done";

fn start(mut command: Command) -> Started {
    let mut started = command.start();
    wait_until("the command runs", || {
        assert!(started.is_running(), "{}", started.stderr_so_far());
        started.stdout_so_far().contains("ready")
    });
    started
}

fn expect_return(developer: &Developer, guard: &Started, count: usize) {
    let is_back = || guard.stderr_so_far().matches("gateway is back").count() == count;
    wait_until("the gateway is back", is_back);
    developer.write("app/ask", "");
    wait_until("it calls the API", || {
        assert!(
            !guard.stderr_so_far().contains("curl"),
            "{}",
            guard.stderr_so_far()
        );
        guard.stdout_so_far().matches("hello from").count() == count
    });
}

#[test]
fn commands_start_a_gateway_that_ends_when_unused_and_keeps_what_it_was_given() {
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").requiring_key(KEY).start();
    let mut developer = Developer::with_repository(&world);
    developer.set("POSTERN_PERSONAL_TIMEOUT", "1s");
    developer.write("app/policy.yaml", POLICY);
    assert_contains(
        &developer.attempt("postern ls").stderr,
        "no gateway has run",
    );
    assert!(!developer.gateway_home().exists());

    // Several at once start one.
    developer.run(&format!(
        "for n in 1 2 3; do postern guard -- true & done
         echo {KEY} | postern secret set api --host api.example.test; wait"
    ));
    let log = || fs::read_to_string(developer.gateway_home().join("gateway.log")).unwrap();
    assert!(!log().contains("postern: "), "{}", log());
    let url = developer.run("cat ~/.local/share/postern/url");
    wait_until("it ends", || developer.gateway_pid().is_none());

    let guard = start(developer.confined(
        "guard --policy policy.yaml",
        &format!("{CALL}; echo ready; until [ -e go ]; do sleep 0.05; done"),
    ));
    let gateway = developer.gateway_pid();
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(developer.gateway_pid(), gateway);
    developer.run("touch go");
    assert_eq!(guard.finish().expect_code(0).stderr, "");
    wait_until("it ends again", || developer.gateway_pid().is_none());
    assert_contains(&developer.run("postern log"), "api.example.test");
    assert_eq!(developer.run("cat ~/.local/share/postern/url"), url);
}

#[test]
fn a_command_regains_its_network_from_each_next_gateway_of_the_users() {
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").start();
    let developer = Developer::with_repository(&world);
    let guard = start(developer.confined("guard", CALL_ON_REQUEST));
    developer.crash_gateway();
    expect_return(&developer, &guard, 1);
    send(developer.gateway_pid().unwrap(), Signal::SIGUSR2);
    expect_return(&developer, &guard, 2);
}

#[test]
fn no_command_starts_a_gateway_without_the_settings_that_the_last_one_had() {
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").start();
    let developer = Developer::with_repository(&world);
    let run_by_hand = |command: &str| {
        let mut up = developer.shell(command).start();
        wait_until("it starts", || developer.gateway_pid().is_some());
        developer.confined("guard", CALL).finish().expect_code(6);
        assert_contains(&developer.attempt("postern up").stderr, "as process");
        up.process.terminate().unwrap();
        up.finish().expect_code(0);
    };
    run_by_hand("exec postern up --ceiling none");
    let refused = developer.confined("guard", CALL).finish().expect_code(125);
    assert_contains(&refused.stderr, ".config/postern/postern.toml");

    developer.write(".config/postern/postern.toml", "ceiling = 'none'");
    run_by_hand("unset POSTERN_UPSTREAM_CA; exec postern up");
    developer.confined("guard", CALL).finish().expect_code(6);
    developer.crash_gateway();
    developer.write(".config/postern/postern.toml", "celing = 'none'");
    assert_contains(
        &developer.attempt("postern ls").stderr,
        "unknown field `celing`",
    );
}

#[test]
fn what_the_host_lacks_is_named_with_its_remedy() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let expect = |remedy: &str| {
        developer.crash_gateway();
        for command in ["run --vm -- true", "create"] {
            assert_contains(
                &developer.attempt(&format!("postern {command}")).stderr,
                remedy,
            );
        }
        assert_contains(
            &developer.attempt("postern doctor").expect_code(1).stdout,
            remedy,
        );
        let said = developer
            .attempt("postern run --rm -- true")
            .expect_code(0)
            .stderr;
        assert_contains(&said, "confined on this host, not in a VM");
        assert_contains(&said, remedy);
    };
    developer.open_device("/dev/net/tun", 200, 0o600);
    expect("chmod 666 /dev/net/tun");
    developer.replace("/etc/subuid", "other:300000:65536\n");
    expect("usermod --add-subuids 365536-431071 --add-subgids 365536-431071 dev");

    // Within a user namespace of the test's own, which allows no further one.
    developer.crash_gateway();
    let without = "unshare --map-current-user --keep-caps sh -c '
        echo 0 >/proc/sys/user/max_user_namespaces; exec postern guard -- touch ran'";
    let refused = developer.attempt(without).expect_code(125);
    assert_contains(&refused.stderr, "sysctl user.max_user_namespaces");
    assert!(!developer.path("app/ran").exists());
}

#[test]
fn roots_gateway_serves_a_user_by_their_key_and_only_for_their_own_namespace() {
    const FORGE: &str = r#"
import ctypes, json, os, socket, sys
def ask(sandbox, descriptors):
    gateway = socket.socket(socket.AF_UNIX)
    gateway.connect("\0" + sys.argv[1])
    socket.send_fds(gateway, [b"\0"], descriptors)
    gateway.sendall(json.dumps({"key": os.getenv("POSTERN_API_KEY"), "sandbox": sandbox}).encode() + b"\n")
    granted = socket.recv_fds(gateway, 1, 2)[1]
    print(json.loads(gateway.makefile().readline()).get("Err", "granted"))
    return gateway, granted
namespace = lambda: os.open("/proc/self/ns/net", os.O_RDONLY)
ask({}, [namespace()])
ask({}, [os.open("/etc/passwd", os.O_RDONLY)])
connect = socket.socket
early = [connect(socket.AF_UNIX) for _ in range(3)]
socket.socket = lambda _: early.pop()
assert ctypes.CDLL(None).unshare(0x50000000) == 0
held, [_, record] = ask({}, [namespace()])
try: os.open(f"/proc/self/fd/{record}", os.O_RDONLY)
except PermissionError: print("unreadable")
ask(None, [namespace(), os.memfd_create("postern-guard")])
ask(None, [namespace(), os.open("/etc/passwd", os.O_PATH)])"#;
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").start();
    let _other = world.https("other.example.test").start();
    let mut developer = Developer::with_repository(&world);
    let mut gateway = Gateway::start(&world);
    gateway.write("team.yaml", "allow: [api.example.test]");
    gateway.run("policy set team team.yaml");
    let key = gateway.run("key create --owner dev --scope read,create,exec --policy team");
    let forge = |developer: &Developer| {
        let info: serde_json::Value =
            serde_json::from_str(&gateway.api("GET", "/gateway", "").body).unwrap();
        let mut python = developer.command("python3");
        python
            .args(["-c", FORGE, info["guardSocket"].as_str().unwrap()])
            .finish()
            .stdout
    };
    assert!(forge(&developer).starts_with("`guard` needs a key"));

    developer.set("POSTERN_URL", "http://127.0.0.1:7070");
    developer.set("POSTERN_API_KEY", &key);
    let answers = forge(&developer);
    let expected = [
        "not the command's own",
        "no namespace",
        "granted",
        "unreadable",
        "no gateway made",
        "no gateway made",
    ];
    assert_eq!(answers.lines().count(), expected.len(), "{answers}");
    answers
        .lines()
        .zip(expected)
        .for_each(|(line, part)| assert_contains(line, part));

    let denied = developer
        .confined("guard", "curl -sf https://other.example.test/")
        .finish();
    assert_contains(&denied.expect_code(6).stderr, "blocked other.example.test");
    let guard = start(developer.confined("guard --name own", CALL_ON_REQUEST));
    assert_eq!(gateway.inspect("dev/own")["owner"], "dev");
    gateway.crash();
    gateway.up();
    expect_return(&developer, &guard, 1);
    assert!(!developer.gateway_home().exists());
}

#[test]
#[ignore = "slow: make test-full"]
fn a_users_vm_runs_as_another_id_and_outlives_their_gateway() {
    let world = World::start().unwrap();
    let _api = world.https("api.example.test").requiring_key(KEY).start();
    let mut developer = Developer::with_repository(&world);
    developer.use_images("base");
    developer.write("app/policy.yaml", POLICY);
    developer.run(&format!(
        "echo {KEY} | postern secret set api --host api.example.test"
    ));
    let id = developer.run("postern create --name box --cpus 1 --memory 256M --policy policy.yaml");
    developer.run("postern exec box -- sh -c 'echo kept >/dev/shm/note'");
    let run = developer.gateway_home().join("runs").join(id);
    let pid = postern_vmm_worker::worker_pid(&run).unwrap();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    assert_contains(&status, "\nUid:\t2");
    assert_contains(&status, "CapEff:\t0000000000000000");
    let worker = crate::support::worker();
    assert_contains(&developer.run("postern inspect box"), &worker);

    let works = || {
        let seen = developer.run(&format!(
            "postern exec box -- sh -c 'cat /dev/shm/note; {CALL}'"
        ));
        assert_eq!(seen, "kept\nhello from api.example.test");
    };
    developer.crash_gateway();
    works();
    assert_eq!(postern_vmm_worker::worker_pid(&run), Some(pid));
    developer.run("postern freeze box");
    works();

    // Where KVM works, `run` takes a VM unasked.
    let flag = if worker == "kvm" { "" } else { "--vm" };
    let run = format!(
        "postern run {flag} --template base --cpus 1 --memory 256M --policy none --rm -- touch made"
    );
    assert_contains(&developer.attempt(&run).expect_code(0).stderr, " VM");
    assert_eq!(
        developer.run("git diff --name-only main postern/run-1"),
        "made\npolicy.yaml"
    );
    if worker == "kvm" {
        developer.crash_gateway();
        developer.open_device("/dev/kvm", 232, 0o600);
        let said = developer
            .attempt("unset POSTERN_WORKER; postern doctor")
            .stdout;
        assert_contains(&said, "usermod -aG kvm");
    }
}

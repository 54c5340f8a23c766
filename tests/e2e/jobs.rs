//! Jobs, and guests whose root has filled or wrecked their files.

use std::path::Path;

use postern_harness::World;
use serde_json::{Value, json};

use crate::support::{Gateway, Run, assert_contains, binary, wait_until, worker};

const WAITER: &str = "echo begun; until [ -e go ]; do sleep 0.2; done; cat go >&2; exit 7";

/// Takes every block, those reserved for root too, and all of `/run`.
const FILL_BLOCKS: &str = "cat /dev/zero >/run/full; mkdir /full; n=0
    for size in 1G 32M 1M 32K 4K; do
        while n=$((n + 1)); [ $n -lt 999 ] && fallocate -l $size /full/$n; do :; done
        rm -f /full/$n
    done; sync; cat /dev/zero >/full/rest
    ! echo more >/tmp/more";

const WRECK: &str = "set -e
    for file in /etc/hosts /etc/hostname /etc/resolv.conf /etc/group /etc/postern/trusted.jks \
        /etc/ssl/certs/ca-certificates.crt; do rm $file; mkdir $file; done
    rm -r /etc/sudoers.d; touch /etc/sudoers.d
    umount -l /sys; rmdir /sys; touch /sys
    rm /dev/null /dev/urandom";

/// One test, because a gateway's first sandbox takes long under emulation.
#[test]
fn a_jobs_output_and_exit_code_outlast_freezes_forks_restarts_and_boots() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name box");
    let job = start(&gateway, "box", WAITER);
    let name = gateway.run(&format!("exec box -- cat /proc/{job}/comm"));
    assert_eq!(name, "sh", "a job's id is its process id");

    let attached = gateway.command(&["attach", "box", &job]).start();
    wait_until("it is replayed", || attached.stdout_so_far() == "begun\n");
    gateway.run("freeze box");
    assert_contains(&attached.finish().expect_code(125).stderr, "frozen");
    let fork = gateway.run("fork box");
    let attached = ["box", &fork].map(|sandbox| {
        let attached = gateway.command(&["attach", sandbox, &job]).start();
        wait_until("it is replayed", || attached.stdout_so_far() == "begun\n");
        (sandbox, attached)
    });
    gateway.crash();
    gateway.up();
    assert_eq!(
        gateway.run(&format!("attach box {job} --no-follow")),
        "begun"
    );

    for (sandbox, attached) in attached {
        let script = format!("echo {sandbox} >draft; mv draft go");
        gateway.shell(sandbox, &script).succeed();
        let ended = attached.finish().expect_code(7);
        assert_eq!(
            [ended.stdout.trim(), ended.stderr.trim()],
            ["begun", sandbox]
        );
    }
    gateway.run(&format!("kill {fork}"));

    output_is_bounded_and_stays_text(&gateway);
    the_api_starts_reads_and_stops_a_job(&gateway);
    a_boot_keeps_what_ended_and_interrupts_the_rest(&gateway, &job);
}

fn output_is_bounded_and_stays_text(gateway: &Gateway) {
    let noisy = start(gateway, "box", "head -c 5M /dev/zero; echo last");
    gateway.run(&format!("attach box {noisy}"));
    let replayed = gateway
        .attempt(&format!("attach box {noisy}"))
        .expect_code(0);
    let dropped = describe(gateway, &noisy)["dropped_bytes"].as_u64().unwrap();
    assert!(dropped >= 1 << 20 && replayed.stdout.ends_with("last\n"));
    assert_eq!(dropped + replayed.stdout.len() as u64, (5 << 20) + 5);
    assert_contains(
        &replayed.stderr,
        &format!("{dropped} bytes of output were dropped"),
    );

    let steering = "printf '\x1b[2J\u{9b}\\303'; sleep 0.5; printf '\\251'";
    let steering = start(gateway, "box", steering);
    // `script` gives the commands a terminal.
    let line = format!(r#""$POSTERN" attach box {steering} && "$POSTERN" jobs box"#);
    let mut script = gateway.host().command("script");
    script
        .env("POSTERN", binary())
        .env("POSTERN_HOME", gateway.home());
    let shown = script.args(["-qec", &line, "/dev/null"]).succeed();
    assert!(shown.starts_with(r"\u{1b}[2J\u{9b}éJOB"), "{shown}");
    assert!(!(shown + &gateway.run("jobs box --json")).contains(['\x1b', '\u{9b}']));
    assert_eq!(
        gateway.run(&format!("attach box {steering}")),
        "\x1b[2J\u{9b}é"
    );

    let late = gateway.run("exec box -d --timeout 1s -- sleep 600");
    gateway
        .attempt(&format!("attach box {late}"))
        .expect_code(124);
    gateway
        .attempt("exec box -d -- no-such-program")
        .expect_code(127);
    assert_contains(
        &gateway.attempt("attach box 1").expect_code(125).stderr,
        "no such job",
    );
}

fn the_api_starts_reads_and_stops_a_job(gateway: &Gateway) {
    let asked = json!({
        "command": ["sh", "-c", "echo $USER $PWD $A; exec sleep 600"],
        "user": "root", "cwd": "/tmp", "env": {"A": "b"}, "timeout": 600,
    });
    let started = gateway.api("POST", "/sandboxes/box/jobs", &asked.to_string());
    assert_eq!(
        (started.status, &started.json()["state"]),
        (201, &json!("running"))
    );
    let job = started.json()["id"].to_string();

    let key = gateway
        .api("POST", "/keys", r#"{"scopes": ["exec"]}"#)
        .json();
    let mut attach = gateway.command(&["attach", "box", &job]);
    let attached = attach
        .env("POSTERN_API_KEY", key["key"].as_str().unwrap())
        .start();
    wait_until("it prints", || attached.stdout_so_far() == "root /tmp b\n");
    gateway.run(&format!("key rm {}", key["id"].as_str().unwrap()));
    assert_contains(
        &attached.finish().expect_code(125).stderr,
        "no longer valid",
    );

    assert_contains(
        &gateway.run(&format!("jobs box --stop {job}")),
        "killed  143",
    );
    let path = format!("/sandboxes/box/jobs/{job}/output?offset=10");
    let lines = gateway.api("GET", &path, "").body;
    let events = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!(
        events[0],
        json!({"type": "stdout", "offset": 10, "data": "Ygo="})
    );
    assert_eq!(
        (events.len(), &events[1]["job"]["exitCode"]),
        (2, &json!(143))
    );
    for refused in [r#"{"command": []}"#, r#"{"command": ["no-such-program"]}"#] {
        assert_eq!(
            gateway.api("POST", "/sandboxes/box/jobs", refused).status,
            400
        );
    }
}

fn a_boot_keeps_what_ended_and_interrupts_the_rest(gateway: &Gateway, ended: &str) {
    let cut = start(gateway, "box", "echo begun; sleep 600");
    wait_until("it prints", || describe(gateway, &cut)["output_bytes"] == 6);
    let before = describe(gateway, ended);
    gateway.run("reset box");
    let replayed = gateway
        .attempt(&format!("attach box {cut}"))
        .expect_code(125);
    assert_eq!(replayed.stdout, "begun\n");
    assert_contains(&replayed.stderr, "booted while it ran");

    // The kernel's next process id is then that of the job which ended.
    let rewind = format!("echo $(({ended} - 1)) >/proc/sys/kernel/ns_last_pid");
    as_root(gateway, "box", &rewind);
    let next = start(gateway, "box", "exit 9");
    gateway
        .attempt(&format!("attach box {next}"))
        .expect_code(9);
    assert_eq!(describe(gateway, ended), before);
    let replayed = gateway
        .attempt(&format!("attach box {ended}"))
        .expect_code(7);
    assert_eq!(replayed.stdout, "begun\n");
}

/// A guest whose root has filled its disk and `/run`, or wrecked the files that the agent writes,
/// still boots, wakes and forks, and runs the commands that mend it.
#[test]
#[ignore = "slow: make test-full"]
fn a_full_or_wrecked_guest_boots_and_wakes_so_that_it_can_be_mended() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box");
    as_root(&gateway, "box", FILL_BLOCKS);
    gateway.run("freeze box");
    let fork = gateway.run("fork box");
    let published = gateway.run(&format!("exec {fork} -- cat /run/postern/environment.json"));
    gateway.run(&format!("kill {fork}"));

    gateway.run("reset box");
    assert_contains(&published, &fork);
    gateway.shell("box", "! echo more >more").succeed();
    let job = start(&gateway, "box", "head -c 10 $SSL_CERT_FILE");
    gateway.run("freeze box");
    assert_eq!(gateway.run(&format!("attach box {job}")), "-----BEGIN");
    gateway
        .shell("box", "sudo rm -r /full && echo more >more")
        .succeed();

    as_root(&gateway, "box", WRECK);
    for transition in ["freeze box", "reset box"] {
        gateway.run(transition);
        // As the kernel does after an error.
        as_root(&gateway, "box", "sync; echo u >/proc/sysrq-trigger");
        gateway.run("freeze box");
        let job = start(&gateway, "box", "! touch more");
        gateway.run(&format!("attach box {job}"));
    }
    let trusted = gateway.shell("box", "head -c 10 $SSL_CERT_FILE").succeed();
    assert_eq!(trusted, "-----BEGIN");
}

/// Its memory holds an agent that keeps no jobs, and that refuses a wake if it cannot store new
/// certificates.
#[test]
#[ignore = "builds the last release: make test-full"]
fn a_full_guest_that_the_last_release_saved_wakes_and_gets_jobs_with_a_reset() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/released/postern");
    let release = std::env::var_os("POSTERN_TEST_RELEASE").unwrap_or(built.into());
    // Without the world's certificate authority, which today's gateway then adds.
    let mut up = gateway.host().command(release);
    up.env("POSTERN_HOME", gateway.home());
    up.args(["up", "--worker", &worker()]);
    up.args(["--resolver", &world.dns().address().to_string()]);
    gateway.up_as(up);
    gateway.run("create --name box");
    as_root(&gateway, "box", FILL_BLOCKS);
    gateway.run("freeze box");
    gateway.stop();
    gateway.up();

    let pid = gateway.run("exec box -d -- sleep 600");
    assert_contains(
        &gateway.output(),
        "without the gateway's current certificates",
    );
    gateway.run(&format!("exec box -- kill {pid}"));
    gateway.refuses("jobs box", "postern reset");
    let refused = gateway.attempt(&format!("attach box {pid}"));
    assert_contains(&refused.expect_code(125).stderr, "postern reset");
    let refused = gateway.api("POST", "/sandboxes/box/jobs", r#"{"command": ["true"]}"#);
    assert_eq!(refused.status, 409);

    gateway.run("reset box");
    let job = start(&gateway, "box", "grep -c BEGIN $NODE_EXTRA_CA_CERTS");
    assert_eq!(gateway.run(&format!("attach box {job}")), "2");
    gateway.run("exec box -- sudo rm -r /full");
}

fn start(gateway: &Gateway, sandbox: &str, script: &str) -> String {
    let line = ["exec", sandbox, "-d", "--", "sh", "-c", script];
    gateway.command(&line).succeed()
}

fn as_root(gateway: &Gateway, sandbox: &str, script: &str) {
    let line = ["exec", sandbox, "--user", "root", "--", "sh", "-c", script];
    gateway.command(&line).succeed();
}

fn describe(gateway: &Gateway, job: &str) -> Value {
    let jobs: Vec<Value> = serde_json::from_str(&gateway.run("jobs box --json")).unwrap();
    let id: u64 = job.parse().unwrap();
    jobs.into_iter().find(|one| one["id"] == id).unwrap()
}

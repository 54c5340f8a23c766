//! What happens to a VM over time, and when things go wrong.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use postern_harness::World;

use crate::support::{Counter, Gateway, Run, assert_contains, send, wait_until};

fn version_count(gateway: &Gateway) -> usize {
    gateway.entries("versions").len()
}

#[test]
fn exec_behaves_like_a_local_command() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box --env SHARED=everywhere");

    let both = gateway
        .shell("box", "echo out; echo err >&2; exit 7")
        .finish()
        .expect_code(7);
    assert_eq!(
        (both.stdout.as_str(), both.stderr.as_str()),
        ("out\n", "err\n")
    );
    assert_eq!(
        gateway
            .shell("box", "echo $(id -un) $PWD $SHARED")
            .succeed(),
        "user /home/user everywhere"
    );
    let mut chosen = gateway.command(&[
        "exec", "box", "--user", "root", "--cwd", "/tmp", "--env", "A=b=c",
    ]);
    let chosen = chosen
        .args(["--", "sh", "-c", "echo $(id -un) $PWD $A"])
        .succeed();
    assert_eq!(chosen, "root /tmp b=c");
    let text = "$(reboot); 'quoted' \"é\" *";
    assert_eq!(
        gateway
            .command(&["exec", "box", "--", "echo", text])
            .succeed(),
        text
    );
    let tools = "sudo -n true && node --version && git --version && python3 --version";
    assert_contains(&gateway.shell("box", tools).succeed(), "Python 3");

    let input = "0123456789".repeat(200_000);
    let echoed = gateway
        .shell("box", "cat")
        .start_with(input.as_bytes())
        .finish();
    assert!(echoed.expect_code(0).stdout == input);

    gateway
        .attempt("exec box --timeout 1s -- sleep 600")
        .expect_code(124);
    gateway
        .attempt("exec box -- no-such-program")
        .expect_code(127);
    assert_contains(
        &gateway
            .attempt("exec box --user nobody-here -- true")
            .expect_code(125)
            .stderr,
        "nobody-here",
    );
    assert_contains(
        &gateway
            .attempt("exec missing -- true")
            .expect_code(125)
            .stderr,
        "was not found",
    );

    let interrupted = gateway
        .shell(
            "box",
            "trap 'exit 42' INT; echo ready; for i in $(seq 100); do sleep 1; done",
        )
        .start();
    wait_until("it runs", || interrupted.stdout_so_far().contains("ready"));
    send(interrupted.process.id(), Signal::SIGINT);
    interrupted.finish().expect_code(42);

    let attached = gateway.shell("box", "echo ready; sleep 600").start();
    wait_until("it runs", || attached.stdout_so_far().contains("ready"));
    gateway.run("freeze box");
    assert_contains(&attached.finish().expect_code(125).stderr, "frozen");
}

#[test]
fn idle_sandboxes_freeze_and_deadlines_hold() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name idle --idle 2s");
    gateway.run("create --name sleepless --idle never --label keep=yes");
    let freezes = |gateway: &Gateway| {
        gateway.metric(r#"postern_transition_seconds_count{transition="freeze"}"#)
    };

    // An attached command counts as activity, however quiet it is.
    assert_eq!(
        gateway.shell("idle", "sleep 5; echo finished").succeed(),
        "finished"
    );
    gateway.detach("idle", &["sleep", "600"]);
    wait_until("it freezes", || gateway.state("idle") == "frozen");
    assert!(freezes(&gateway) >= 1.0);
    assert_eq!(gateway.run("exec idle -- pgrep -c sleep"), "1");
    assert_eq!(gateway.state("sleepless"), "running");

    gateway.run("create --name napper --timeout 1s --on-timeout freeze");
    wait_until("it freezes", || gateway.state("napper") == "frozen");
    gateway.run("wake napper");
    assert!(gateway.inspect("napper")["deadline"].is_null());

    // A deadline is kept across a restart, and for a frozen sandbox.
    gateway.run("create --name doomed --timeout 8s");
    gateway.stop();
    gateway.up();
    wait_until("it is killed", || {
        gateway.attempt("inspect doomed").code == Some(1)
    });

    gateway.run("kill --label keep=yes");
    assert_contains(
        &gateway
            .attempt("kill idle missing napper")
            .expect_code(1)
            .stderr,
        "missing",
    );
    assert_eq!(gateway.run("ls --json"), "[]");
    assert_eq!(version_count(&gateway), 2, "only the template is left");
}

#[test]
fn many_freezes_keep_memory_and_disk_and_a_short_chain() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--keep-versions", "1"]);
    gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    for round in 1..=20 {
        gateway
            .shell("box", &format!("echo {round} >> ~/rounds && sync"))
            .succeed();
        gateway.run("freeze box");
        assert_eq!(counter.count(&gateway, 1), [round]);
    }
    let reread = "echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; seq 20 | cmp - ~/rounds";
    gateway.shell("box", reread).succeed();
    gateway.run("freeze box");
    wait_until("its versions are merged", || version_count(&gateway) <= 7);
    assert_eq!(counter.count(&gateway, 1), [21]);

    // Requests that race a freeze are each served exactly once. Those that reach the guest have a
    // second to finish, so on a host that is slower than that, at most once.
    let (mut counts, mut was_cut_off) = (Vec::new(), false);
    for _ in 0..4 {
        let began = Instant::now();
        let freezing = gateway.command(&["freeze", "box"]).start();
        let answers = gateway.get_at_once(5, &counter.host, "/", &counter.header());
        let served = Vec::from_iter(answers.iter().filter(|it| it.status == 200));
        was_cut_off |= served.len() < 5 && began.elapsed() >= Duration::from_secs(1);
        counts.extend(served.iter().map(|it| it.body.parse::<u32>().unwrap()));
        freezing.finish().expect_code(0);
        counts.extend(counter.count(&gateway, 1));
    }
    counts.sort_unstable();
    assert!(counts.is_sorted_by(|one, next| one < next), "{counts:?}");
    assert!(
        was_cut_off || counts == Vec::from_iter(22..46),
        "{counts:?}"
    );
}

#[test]
fn a_dead_worker_leaves_its_disk() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let id = gateway.run("create --name box");
    gateway
        .shell("box", "echo first > ~/file && sync")
        .succeed();
    gateway
        .shell("box", "echo farewell | sudo tee /dev/console")
        .succeed();
    let console = gateway.home().join("runs").join(&id).join("serial.log");
    wait_until("its console has it", || {
        std::fs::read_to_string(&console).is_ok_and(|log| log.contains("farewell"))
    });
    send(gateway.worker_pid(&id), Signal::SIGKILL);
    wait_until("it is stopped", || gateway.state("box") == "stopped");
    wait_until("the gateway logs its console", || {
        gateway.output().contains("farewell")
    });
    gateway
        .shell("box", "echo second >> ~/file && sync")
        .succeed();

    // As in a power cut, the gateway goes too.
    let worker = gateway.worker_pid(&id);
    gateway.crash();
    send(worker, Signal::SIGKILL);
    gateway.up();
    assert_eq!(gateway.run("exec box -- cat file"), "first\nsecond");
    gateway.run("freeze box");
    assert_eq!(gateway.run("exec box -- cat file"), "first\nsecond");
}

#[test]
fn a_freeze_onto_a_full_disk_fails_and_the_guest_serves_on() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let mut up = gateway.up_command();
    // In a mount namespace of the gateway's own, so that the mount below ends with it.
    // SAFETY: the hook makes one system call.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut up, || {
            Ok(nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?)
        });
    }
    gateway.up_as(up);
    gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    let versions = gateway.home().join("versions");
    let in_gateway = |script: &str| {
        let mut command = Command::new("nsenter");
        command.args([
            "-m",
            "-t",
            &gateway.pid().to_string(),
            "sh",
            "-ec",
            script,
            "sh",
        ]);
        command.arg(&versions).arg(gateway.path("real")).succeed()
    };
    in_gateway(
        r#"mount --make-rprivate /; mkdir "$2"; mount --bind "$1" "$2"
           mount -t tmpfs -o size=1m tmpfs "$1"
           for v in $(ls "$2"); do mkdir "$1/$v"; mount --bind "$2/$v" "$1/$v"; done"#,
    );

    assert_contains(
        &gateway.attempt("freeze box").expect_code(1).stderr,
        "No space left",
    );
    assert_eq!(gateway.state("box"), "running");
    assert_eq!(counter.count(&gateway, 1), [1]);
    assert_eq!(
        in_gateway(r#"ls "$1" | wc -l"#),
        "2",
        "the partial version is removed"
    );

    in_gateway(r#"umount -l "$1""#);
    gateway.run("freeze box");
    assert_eq!(counter.count(&gateway, 1), [2]);
}

#[test]
fn a_running_guests_clock_is_kept_on_time() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box");
    let is_on_time = || {
        let before = chrono::Utc::now().timestamp_millis();
        let guests = gateway.run("exec box -- date +%s%3N").parse().unwrap();
        (before - 50..chrono::Utc::now().timestamp_millis() + 50).contains(&guests)
    };
    for error in ["-1hour", "+1hour"] {
        gateway.run(&format!("exec box -- sudo date --set={error}"));
        wait_until("its clock is right again", is_on_time);
    }
}

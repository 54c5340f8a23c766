//! What an operator does: upgrades, and the Debian package.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::Signal;
use postern_harness::{TIMEOUT, World};

use crate::support::{
    Counter, Gateway, Run, Visitor, assert_contains, binary, copy_binary, meanwhile, send,
    wait_until,
};

const UPGRADES: usize = 3;

#[test]
fn an_upgrade_under_load_keeps_the_vms_and_fails_no_request() {
    let world = World::start().unwrap();
    let _origin = world.http("api.example.test").start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--config", "postern.toml"]);
    gateway.write("postern.toml", "");
    let installed = gateway.path("postern");
    let install = |release: &Path| {
        let _ = fs::remove_file(&installed);
        symlink(release, &installed).unwrap();
    };
    install(&binary());
    let systemd = UnixDatagram::bind(world.dir().join("notify")).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    let next_state = || {
        let mut state = [0; 64];
        let length = systemd.recv(&mut state).unwrap();
        String::from_utf8_lossy(&state[..length]).into_owned()
    };
    let mut up = gateway.up_command_of(&installed);
    up.env("NOTIFY_SOCKET", world.dir().join("notify"));
    gateway.up_as(up);
    assert_eq!(next_state(), "READY=1");

    let id = gateway.run("create");
    let visitor = Visitor::of_port(&gateway, &id, 8000, &Counter::start(&gateway, &id).token);
    let (api, worker) = (Visitor::of_api(&gateway), gateway.worker_pid(&id));
    let counts = Mutex::new(Vec::<usize>::new());
    let visit = || {
        let answer = visitor.get("/").unwrap();
        assert_eq!(answer.status, 200, "{answer:?}");
        counts.lock().unwrap().push(answer.body.parse().unwrap());
    };
    let list = || assert_contains(&api.get("/sandboxes").unwrap().body, &id);
    let upgrade = || {
        for (release, settings, reason) in [
            (Path::new("/bin/false"), "", "exit status: 1"),
            (&binary(), "lisen = 1", "unknown field `lisen`"),
            (&binary(), "log-file = '.'", "cannot write --log-file"),
            (&binary(), "listen = '192.0.2.77:7070'", "cannot listen on"),
        ] {
            install(release);
            gateway.write("postern.toml", settings);
            send(gateway.pid(), Signal::SIGUSR2);
            wait_until(reason, || gateway.output().contains(reason));
        }
        copy_binary(&gateway.path("next"));
        install(&gateway.path("next"));
        gateway.write("postern.toml", "require-private = true");
        for _ in 0..UPGRADES {
            send(gateway.pid(), Signal::SIGUSR2);
            assert_eq!([next_state(), next_state()], ["RELOADING=1", "READY=1"]);
            visit();
        }
    };
    meanwhile(visit, || {
        meanwhile(visit, || _ = meanwhile(list, upgrade));
    });

    let running = fs::read_link(format!("/proc/{}/exe", gateway.pid())).unwrap();
    assert_eq!(running, gateway.path("next"));
    assert_eq!(gateway.worker_pid(&id), worker);
    let mut counts = counts.into_inner().unwrap();
    counts.sort_unstable();
    assert!(counts.iter().copied().eq(1..=counts.len()), "{counts:?}");
    gateway.refuses("create --public", "--require-private");
    let fetched = gateway.run(&format!("exec {id} -- curl -s http://api.example.test"));
    assert_eq!(fetched, "hello from api.example.test");

    // An unfinished request keeps the handover going while the stop arrives.
    let mut unfinished = gateway.command(&["exec", &id, "--", "sh", "-c", "echo on; sleep 60"]);
    let unfinished = unfinished.start();
    wait_until("it runs", || unfinished.stdout_so_far().contains("on"));
    send(gateway.pid(), Signal::SIGUSR2);
    assert_eq!(next_state(), "RELOADING=1");
    gateway.stop();
    assert_eq!([next_state(), next_state()], ["READY=1", "STOPPING=1"]);
    assert!(!Path::new(&format!("/proc/{worker}")).exists());
}

/// As a child does that the former gateway had forked, and that has yet to execute its program.
#[test]
fn a_start_waits_for_a_home_and_a_port_that_are_held_for_a_moment() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.crash();
    let lock = fs::File::open(gateway.home().join("gateway.lock")).unwrap();
    lock.lock().unwrap();
    let bind = || std::net::TcpListener::bind("127.0.0.1:7070");
    let port = postern_common::once_released(|| world.host().enter(bind)).unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(500));
        drop(lock);
        std::thread::sleep(Duration::from_millis(500));
        drop(port);
    });
    gateway.up();
    assert_eq!(gateway.run("ls --json"), "[]");
}

#[test]
#[ignore = "slow: make test-full"]
fn the_tarball_unpacks_to_one_folder_with_a_binary_that_runs() {
    let folder = tempfile::tempdir().unwrap();
    let mut pack = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/tarball"));
    let tarball = pack.arg(binary()).arg(folder.path()).succeed();
    let mut unpack = Command::new("tar");
    unpack
        .args(["-xzf", &tarball, "-C"])
        .arg(folder.path())
        .succeed();

    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    let root = std::path::Path::new(tarball.strip_suffix(".tar.gz").unwrap());
    let help = Command::new(root.join("postern")).arg("--help").succeed();
    assert_contains(&help, "Policy and credentials:\n  policy ");
    for file in ["LICENSE", "docs/deployment.md", "packaging/postern.service"] {
        assert!(root.join(file).is_file(), "{file}");
    }
}

#[test]
#[ignore = "slow: make test-full"]
fn the_package_holds_a_sound_unit_settings_that_start_and_alerts_on_real_series() {
    let world = World::start().unwrap();
    let mut pack = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/deb"));
    let package = pack.arg(binary()).arg(world.dir()).succeed();
    let root = world.dir().join("root");
    let mut unpack = Command::new("dpkg-deb");
    unpack.args(["--extract", &package]).arg(&root).succeed();
    let mut resolve = Command::new("apt-get");
    let plan = resolve.args(["install", "--simulate", &package]).succeed();
    assert_contains(&plan, "Inst postern");
    let profile = fs::read_to_string(root.join("usr/share/postern/apparmor")).unwrap();
    assert_contains(&profile, "userns,");

    let unit = root.join("lib/systemd/system/postern.service");
    let program = root.join("usr/bin/postern");
    let text = fs::read_to_string(&unit).unwrap();
    let text = text.replace("/usr/bin/postern", program.to_str().unwrap());
    fs::write(&unit, text).unwrap();
    let mut verify = Command::new("systemd-analyze");
    let verified = verify.arg("verify").arg(&unit).finish().expect_code(0);
    assert!(!verified.stderr.contains("postern"), "{}", verified.stderr);

    let leaf = world.ca().leaf(&["localhost", "*.localhost"]).unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let mut up = gateway.up_command_of(&program);
    up.arg("--config")
        .arg(root.join("etc/postern/postern.toml"));
    up.arg("--tls-cert").arg(&leaf.certificate_file);
    up.arg("--tls-key").arg(&leaf.key_file);
    gateway.up_as(up);

    let alerts = root.join("usr/share/doc/postern/examples/alerts.yml");
    let mut check = Command::new("promtool");
    check.args(["check", "rules"]).arg(&alerts);
    check
        .arg(alerts.with_file_name("alerts-cluster.yml"))
        .succeed();
    let alerts = fs::read_to_string(alerts).unwrap();
    let words = alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let series = Vec::from_iter(words.filter(|word| word.starts_with("postern_")));
    let served = gateway.api("GET", "/metrics", "").body;
    assert!(!series.is_empty());
    for name in series {
        assert_contains(&served, &format!("\n{name}"));
    }
}

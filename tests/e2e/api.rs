//! The gateway's own surface: keys, errors, settings and the home.

use std::os::unix::fs::PermissionsExt;

use postern_harness::World;

use crate::support::{Gateway, Run, assert_contains, binary};

#[test]
fn every_route_but_health_needs_the_key() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let bearer = format!("Bearer {}", gateway.key());
    for path in [
        "/sandboxes",
        "/v2/sandboxes",
        "/secrets",
        "/policies",
        "/log",
        "/gateway",
        "/metrics",
    ] {
        for headers in [&[][..], &[("X-API-Key", "e2b_wrong")]] {
            let refused = gateway.get("localhost", path, headers);
            assert_eq!(
                (refused.status, &refused.json()["code"]),
                (401, &401.into()),
                "{path}"
            );
        }
        assert_eq!(
            gateway
                .get("localhost", path, &[("Authorization", &bearer)])
                .status,
            200
        );
    }
    assert_eq!(
        gateway.home().metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
}

#[test]
fn bad_requests_are_refused_as_json_that_names_the_cause() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--require-private"]);
    let creates = [
        (r#"{"volumeMounts": [{"name": "a"}]}"#, 400, "path"),
        (r#"{"network": {"deny_otu": []}}"#, 400, "deny_otu"),
        (
            r#"{"network": {"allowOut": ["https://a.test"]}}"#,
            400,
            "allowOut",
        ),
        (
            r#"{"network": {"rules": {"a.test": [{"transform": {"headers": {"Host": "b"}}}]}}}"#,
            400,
            "host",
        ),
        (
            r#"{"network": {"allowPublicTraffic": true}}"#,
            400,
            "--require-private",
        ),
        (r#"{"policy": {"allow": [], "allow": []}}"#, 400, "allow"),
        (
            r#"{"policy": {"include": ["./team.yaml"]}}"#,
            400,
            "team.yaml",
        ),
        (r#"{"policy": "nope"}"#, 404, "nope"),
        (r#"{"templateID": "nope"}"#, 404, "nope"),
        (r#"{"name": "../up"}"#, 400, "letters"),
        (r#"{"cpuCount": 0}"#, 400, "CPU"),
        (r#"{"timeout": "soon"}"#, 400, "never"),
        (r#"{"envVars": {"A=B": "c"}}"#, 400, "A=B"),
        ("{", 400, "EOF"),
    ];
    let creates = creates.map(|(body, status, cause)| ("POST", "/sandboxes", body, status, cause));
    let others = [
        ("GET", "/nowhere", "", 404, "no such route"),
        ("PATCH", "/sandboxes", "", 405, "method"),
        ("GET", "/log?sandbox=nope", "", 404, "nope"),
        ("GET", "/log?colour=red", "", 400, "colour"),
        (
            "PUT",
            "/secrets/a",
            r#"{"value": "x", "hosts": []}"#,
            400,
            "hosts",
        ),
        (
            "PUT",
            "/secrets/a",
            r#"{"value": "x\u0000y", "hosts": ["a.test"]}"#,
            400,
            "control character",
        ),
        ("PUT", "/policies/open", "allow: []", 409, "preset"),
    ];
    for (method, path, body, status, cause) in creates.into_iter().chain(others) {
        let refused = gateway.api(method, path, body);
        assert_eq!(refused.status, status, "{path} {body}: {refused:?}");
        assert_contains(refused.json()["message"].as_str().unwrap(), cause);
    }
    let misplaced = gateway.api(
        "PUT",
        "/secrets/a",
        r#"{"value": "x", "hosts": "made-up-key"}"#,
    );
    assert!(misplaced.status == 400 && !misplaced.body.contains("made-up-key"));
    assert_eq!(gateway.run("ls --json"), "[]");
}

#[test]
fn env_lets_a_shell_without_the_home_use_the_gateway() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let script = format!(
        "{}\nPOSTERN_HOME=/nonexistent \"$0\" ls --json; echo $E2B_API_URL $E2B_DOMAIN",
        gateway.run("env")
    );
    let mut shell = world.host().command("sh");
    let listed = shell.args(["-ec", &script]).arg(binary()).succeed();
    assert_eq!(listed, "[]\nhttp://127.0.0.1:7070 localhost:7070");

    let mut elsewhere = gateway.command(&["ls"]);
    let refused = elsewhere
        .env("POSTERN_URL", "http://127.0.0.1:7071")
        .finish();
    assert_contains(&refused.expect_code(1).stderr, "POSTERN_API_KEY");
}

#[test]
fn a_gateway_that_cannot_start_says_why_and_loses_nothing() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    assert_contains(&gateway.attempt("ls").expect_code(1).stderr, "postern up");
    gateway.up();
    gateway.set_secret("kept", "a.example.test", "made-up");
    assert_contains(
        &gateway.up_command().finish().expect_code(1).stderr,
        "another gateway",
    );
    gateway.stop();
    assert_contains(
        &gateway.attempt("ls").expect_code(1).stderr,
        "cannot reach the gateway",
    );

    let settings = [
        ("POSTERN_MASTER_KEY", "0".repeat(64), "not the one"),
        ("POSTERN_CEILING", "missing.yaml".into(), "missing.yaml"),
        ("POSTERN_DEFAULT_POLICY", "nope".into(), "nope"),
        ("POSTERN_LISTEN", "7070".into(), "127.0.0.1:7070"),
    ];
    for (name, value, cause) in settings {
        let refused = gateway.up_command().env(name, value).finish();
        assert_ne!(refused.code, Some(0));
        assert_contains(&refused.stderr, cause);
    }
    gateway.up();
    assert_contains(&gateway.run("secret ls"), "kept");
}

/// It takes Debian's archive, and so happens outside a world.
#[test]
#[ignore = "slow: make test-full"]
fn the_image_builds_with_the_keys_of_ubuntu_22_04_in_a_cache_without_devices() {
    let cache = tempfile::tempdir().unwrap();
    let script = r#"cd /usr/share/keyrings
        mount --bind debian-archive-bullseye-automatic.gpg debian-archive-keyring.gpg
        mount -t tmpfs -o nodev none "$POSTERN_CACHE"
        "$0" prepare >&2
        ls "$POSTERN_CACHE/base/""#;
    let mut prepare = std::process::Command::new("unshare");
    prepare.args(["--mount", "sh", "-ec", script]).arg(binary());
    let built = prepare.env("POSTERN_CACHE", cache.path()).output().unwrap();
    assert!(built.status.success(), "{built:?}");
    assert_contains(&String::from_utf8_lossy(&built.stdout), "disk.raw");
}

#[test]
fn doctor_tries_the_host_and_names_what_is_missing() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let findings = gateway.run("doctor");
    assert_contains(&findings, "nftables work");
    assert_contains(&findings, "answers at http://127.0.0.1:7070");
    assert_contains(&findings, "and restored in");

    // Each is a mount that only this command sees.
    for (obstacle, cause) in [
        ("mount -t tmpfs -o noexec none cache", "mounted noexec"),
        (
            "mount --bind old /usr/share/keyrings/debian-archive-keyring.gpg",
            "too old to verify",
        ),
        (
            "mount -t tmpfs none /proc/sys/kernel; cd /proc/sys/kernel; mkdir yama; echo 3 >yama/ptrace_scope",
            "ptrace_scope is 3",
        ),
        (
            "install old-qemu qemu-system-x86_64; PATH=$PWD:$PATH; mount -t tmpfs none /sys/module; mkdir /sys/module/kvm_pvm",
            "QEMU 6.2 is too old",
        ),
    ] {
        gateway.write("old", "Debian Archive Automatic Signing Key (10/buster)");
        gateway.write("old-qemu", "#!/bin/sh\necho QEMU emulator version 6.2.0");
        let script = format!("mkdir -p cache; {obstacle}; exec \"$0\" doctor");
        let mut doctor = world.host().command("unshare");
        doctor
            .args(["--mount", "sh", "-ec", &script])
            .arg(binary())
            .current_dir(gateway.path(""));
        doctor
            .env("POSTERN_HOME", gateway.home())
            .env("POSTERN_CACHE", gateway.path("cache"));
        assert_contains(&doctor.finish().expect_code(1).stdout, cause);
    }

    let mut cramped = gateway.command(&["doctor", "--json", "--no-vm"]);
    let cramped = cramped
        .env("POSTERN_HOME", "/proc/home")
        .finish()
        .expect_code(1);
    assert_contains(&cramped.stdout, "make room");
}

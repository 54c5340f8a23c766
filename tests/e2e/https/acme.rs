//! `--acme-directory`, with each solver.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use postern_harness::World;

use super::bind::{self, Bind};
use super::pebble::{DIRECTORY, Pebble};
use super::{DOMAIN, EXPIRY, FAILURES, says, served, under_load};
use crate::support::{Gateway, Run, Site, assert_contains, wait_until, worker};

const A_MONTH: u32 = 30 * 24 * 3600;
const ISSUED: &str = "Issued certificate serial";
const UPDATES: &str = "--acme-dns-server 192.0.2.10 --acme-tsig-key tsig.key";
/// Only notes its calls; the test plays the DNS provider.
const HOOK: &str = "#!/bin/sh
[ -e broken ] && { echo 'the provider is down' >&2; exit 3; }
echo \"$# $1 $2 $3$POSTERN_HOME\" >> calls
";

fn up(world: &World, gateway: &Gateway, domain: &str, flags: &str) -> Command {
    let mut up = gateway.command(&["up", "--worker", &worker(), "--domain", domain]);
    up.args(["--resolver", bind::ADDRESS, "--acme-directory", DIRECTORY]);
    up.arg("--upstream-ca").arg(world.ca().file());
    up.args(flags.split(' '));
    up
}

#[test]
fn a_certificate_is_issued_and_renewed_under_load() {
    let world = World::start().unwrap();
    let bind = Bind::start(&world);
    // Renewal starts at half of this, and the other half must be enough for a stalled disk.
    let pebble = Pebble::start(&world, 100);
    let mut gateway = Gateway::stopped(&world, &[]);
    fs::copy(bind.key_file(), gateway.path("tsig.key")).unwrap();
    let flags = format!("{UPDATES} --acme-email admin@example.test");
    gateway.up_as(up(&world, &gateway, DOMAIN, &flags));
    says(&gateway, "serving the certificate");
    let expiry = gateway.metric(EXPIRY);

    under_load(&world, &gateway, &pebble.root, |load| {
        let renewed = load.meets_certificate(2);
        assert_eq!(served(&world, &pebble.root, DOMAIN).unwrap(), renewed);
    });
    assert!(gateway.metric(EXPIRY) > expiry);
    assert_eq!(gateway.metric(FAILURES), 0.0);
    // Both values stand at once, and nothing else at their name is touched.
    wait_until("the challenges are removed", || {
        bind.changes().starts_with("++--++--")
    });
    assert_eq!(pebble.count("accounts in memory"), 1);
}

#[test]
fn a_wildcard_alias_to_a_load_balancer_is_not_taken_for_the_challenge_s() {
    const BALANCED: &str = "balanced.example.test";
    let world = World::start().unwrap();
    let bind = Bind::start(&world);
    let pebble = Pebble::start(&world, A_MONTH);
    let mut gateway = Gateway::stopped(&world, &[]);
    fs::copy(bind.key_file(), gateway.path("tsig.key")).unwrap();
    gateway.up_as(up(&world, &gateway, BALANCED, UPDATES));
    says(&gateway, "serving the certificate");
    served(&world, &pebble.root, BALANCED).unwrap();
}

#[test]
fn a_refused_key_is_explained_and_a_restart_orders_only_what_is_new() {
    let world = World::start().unwrap();
    let bind = Bind::start(&world);
    let pebble = Pebble::start(&world, A_MONTH);
    let mut gateway = Gateway::stopped(&world, &[]);
    gateway.write("tsig.key", &bind::new_key(&world, "postern"));
    gateway.up_as(up(&world, &gateway, DOMAIN, UPDATES));
    says(&gateway, "has another secret for the key");
    assert!(served(&world, &pebble.root, DOMAIN).is_err());
    assert_eq!(gateway.metric(EXPIRY), 0.0);

    fs::copy(bind.key_file(), gateway.path("tsig.key")).unwrap();
    says(&gateway, "serving the certificate");
    let first = served(&world, &pebble.root, DOMAIN).unwrap();
    for (path, mode) in [
        ("", 0o700),
        ("accounts.json", 0o600),
        ("certificate.json", 0o600),
    ] {
        let metadata = fs::metadata(gateway.home().join("certificates").join(path));
        assert_eq!(
            metadata.unwrap().permissions().mode() & 0o777,
            mode,
            "{path}"
        );
    }

    gateway.crash();
    gateway.up_as(up(&world, &gateway, DOMAIN, UPDATES));
    assert_eq!(served(&world, &pebble.root, DOMAIN).unwrap(), first);
    gateway.stop();
    assert_eq!(pebble.count(ISSUED), 1);

    // The old certificate serves while an order for other names fails.
    let flags = format!("{UPDATES} --acme-email new@example.test");
    gateway.up_as(up(&world, &gateway, "other.example.test", &flags));
    says(&gateway, "refused the update");
    assert!(!gateway.output().contains("email"), "{}", gateway.output());
    let accounts = fs::read_to_string(gateway.home().join("certificates/accounts.json"));
    assert_contains(&accounts.unwrap(), "new@example.test");
    assert_eq!(served(&world, &pebble.root, DOMAIN).unwrap(), first);
    assert_eq!(pebble.count("accounts in memory"), 1);
    gateway.stop();

    drop(pebble);
    let pebble = Pebble::start(&world, A_MONTH);
    fs::remove_file(gateway.home().join("certificates/certificate.json")).unwrap();
    gateway.up_as(up(&world, &gateway, DOMAIN, UPDATES));
    says(&gateway, "registering again");
    says(&gateway, "serving the certificate");
    served(&world, &pebble.root, DOMAIN).unwrap();
}

#[test]
fn a_hook_is_followed_through_an_alias_a_crash_and_slow_dns() {
    let world = World::start().unwrap();
    let bind = Bind::start(&world);
    let pebble = Pebble::start(&world, A_MONTH);
    let mut gateway = Gateway::stopped(&world, &[]);
    gateway.write("hook;$x", HOOK);
    fs::set_permissions(gateway.path("hook;$x"), PermissionsExt::from_mode(0o755)).unwrap();
    let restart = |gateway: &mut Gateway| {
        gateway.up_as(up(&world, gateway, "hooked.test", "--acme-hook hook;$x"));
    };
    let calls = gateway.path("calls");
    let values = |action: &str| -> Vec<String> {
        let prefix = format!("3 {action} proof.hooked.test. ");
        let calls = fs::read_to_string(&calls).unwrap();
        calls
            .lines()
            .filter_map(|line| Some(line.strip_prefix(&prefix)?.to_owned()))
            .collect()
    };
    const WAITING: &str = "waiting for ns.hooked.test. to show the challenge";

    gateway.write("broken", "");
    restart(&mut gateway);
    says(
        &gateway,
        r#"failed (exit status: 3), saying "the provider is down""#,
    );
    gateway.crash();
    fs::remove_file(gateway.path("broken")).unwrap();
    restart(&mut gateway);
    says(&gateway, WAITING);
    assert_eq!(values("cleanup").len(), 1, "what the crash left is removed");
    assert_eq!(pebble.count("Pulled a task"), 0);

    let presented = values("present");
    let [domain, wildcard] = &presented[..] else {
        panic!("{presented:?}")
    };
    assert_eq!(domain.len(), 43, "nothing follows the value");
    bind.publish(&[domain, wildcard]);
    says(&gateway, "serving the certificate");
    served(&world, &pebble.root, "hooked.test").unwrap();
    assert!(pebble.count("Pulled a task") >= 2);
    wait_until("the clean-up", || {
        presented
            .iter()
            .all(|value| values("cleanup")[1..].contains(value))
    });
}

#[test]
fn the_authority_s_reason_for_a_failed_validation_is_logged() {
    let world = World::start().unwrap();
    let bind = Bind::start(&world);
    let _pebble = Pebble::start(&world, A_MONTH);
    // The gateway's resolver knows an alias that the authority's does not.
    let alias = postern_harness::DnsRecord::Cname(format!("_acme-challenge.{DOMAIN}"));
    world.dns().add("_acme-challenge.split.example.test", alias);
    let flags = format!("--domain split.example.test --acme-directory {DIRECTORY} {UPDATES}");
    let mut gateway = Gateway::stopped(&world, &flags.split(' ').collect::<Vec<_>>());
    fs::copy(bind.key_file(), gateway.path("tsig.key")).unwrap();
    gateway.up();
    says(&gateway, "the authority could not validate");
    assert_contains(&gateway.output(), "TXT");
    assert!(bind.changes().starts_with("++--"), "{}", bind.changes());
}

#[test]
fn mistakes_in_the_settings_stop_the_start() {
    let world = World::start().unwrap();
    let gateway = Gateway::stopped(&world, &[]);
    gateway.write("tsig.key", &bind::new_key(&world, "postern"));
    gateway.write("plain", "secret");
    for (domain, flags, reason) in [
        ("localhost", UPDATES, "--domain"),
        (DOMAIN, &UPDATES.replace("tsig.key", "plain"), "tsig-keygen"),
        (DOMAIN, &UPDATES.replace(".10", ".10:dns"), "HOST:PORT"),
        (
            DOMAIN,
            &format!("{UPDATES} --acme-email nobody"),
            "one plain address",
        ),
        (DOMAIN, "--acme-hook plain", "not an executable file"),
    ] {
        let finished = up(&world, &gateway, domain, flags).finish();
        assert_contains(&finished.expect_code(1).stderr, reason);
    }
}

/// A node that starts during an order, or after it, takes its certificate.
#[test]
fn a_cluster_orders_one_certificate() {
    let world = World::start().unwrap();
    let bind = Bind::start(&world);
    let pebble = Pebble::start(&world, A_MONTH);
    let site = Site::with_folder(&world, "30s");
    let start = |node: &mut Gateway| {
        fs::copy(bind.key_file(), node.path("tsig.key")).unwrap();
        let mut up = up(
            &world,
            node,
            DOMAIN,
            &format!("{UPDATES} --listen 0.0.0.0:7070"),
        );
        up.env("POSTERN_DATABASE", site.database_url());
        up.env("POSTERN_MASTER_KEY", Site::master_key());
        up.arg(format!("--backup-store=file://{}", site.folder().display()));
        node.up_as(up);
    };
    fs::create_dir_all(site.folder()).unwrap();
    let mut early = [(); 2].map(|()| Gateway::stopped(&world, &[]).on(world.add_host().unwrap().0));
    early.iter_mut().for_each(&start);
    early
        .iter()
        .for_each(|node| says(node, "serving the certificate"));
    let mut late = Gateway::stopped(&world, &[]);
    start(&mut late);
    says(&late, "serving the certificate");
    served(&world, &pebble.root, DOMAIN).unwrap();
    assert_eq!(pebble.count(ISSUED), 1);
    assert!(
        !site
            .postgres
            .sql("SELECT value FROM settings")
            .unwrap()
            .contains("PRIVATE KEY")
    );
}

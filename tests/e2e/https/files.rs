//! `--tls-cert` and `--tls-key`.

use std::fs;
use std::io::{Read, Write};

use postern_harness::World;

use super::{DOMAIN, EXPIRY, FAILURES, WILDCARD, says, served, under_load};
use crate::forward::forwarder::Forwarder;
use crate::support::Guarded;
use crate::support::{Gateway, Run, assert_contains};

const FLAGS: [&str; 6] = [
    "--domain",
    DOMAIN,
    "--tls-cert",
    "live/certificate.pem",
    "--tls-key",
    "live/key.pem",
];

/// Points `live` at the folder of a leaf, as certbot and Kubernetes do.
fn link(gateway: &Gateway, leaf: &postern_harness::Leaf) {
    std::os::unix::fs::symlink(leaf.key_file.parent().unwrap(), gateway.path("next")).unwrap();
    fs::rename(gateway.path("next"), gateway.path("live")).unwrap();
}

#[test]
fn files_are_reloaded_under_load_and_bad_ones_change_nothing() {
    let world = World::start().unwrap();
    let (ca, names) = (world.ca(), [DOMAIN, WILDCARD]);
    let [first, second, third] = [(); 3].map(|()| ca.leaf(&names).unwrap());
    let expired = ca.leaf_with(&names, |params| params.not_after = params.not_before);
    let mut gateway = Gateway::stopped(&world, &FLAGS);
    link(&gateway, &first);
    gateway.up();
    assert!(!gateway.output().contains("does not cover"));
    assert!(gateway.metric(EXPIRY) > 0.0);

    under_load(&world, &gateway, ca.file(), |load| {
        let refused = |reason| {
            says(&gateway, reason);
            load.proceed();
            assert_eq!(load.meets_certificate(1), first.certificate);
        };
        let chain = fs::read_to_string(&second.certificate_file).unwrap() + &ca.pem();
        gateway.write("live/certificate.pem", &chain[..chain.len() - 200]);
        refused("cut short");
        gateway.write("live/certificate.pem", &chain);
        refused("does not belong");
        fs::copy(&second.key_file, gateway.path("live/key.pem")).unwrap();
        assert_eq!(load.meets_certificate(2), second.certificate);

        link(&gateway, &expired.unwrap());
        says(&gateway, "is valid only from 1975");
        link(&gateway, &third);
        assert_eq!(load.meets_certificate(3), third.certificate);
    });
    assert_eq!(gateway.metric(FAILURES), 3.0);
}

#[test]
fn bad_files_stop_the_start_and_missing_names_get_a_warning() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &FLAGS);
    let refuses = |gateway: &Gateway, reason| {
        assert_contains(&gateway.up_command().finish().expect_code(1).stderr, reason);
    };
    refuses(&gateway, "live/certificate.pem: No such file");
    let [leaf, other] = [(); 2].map(|()| world.ca().leaf(&[DOMAIN]).unwrap());
    link(&gateway, &other);
    fs::copy(&leaf.certificate_file, &other.certificate_file).unwrap();
    refuses(&gateway, "does not belong");
    gateway.write("live/key.pem", "not a key");
    refuses(&gateway, "no complete, unencrypted PEM private key");

    link(&gateway, &leaf);
    gateway.up();
    says(&gateway, &format!("does not cover {WILDCARD}"));
    assert_eq!(
        served(&world, world.ca().file(), DOMAIN).unwrap(),
        leaf.certificate
    );
}

#[test]
fn forward_passes_through_tls() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &FLAGS);
    link(
        &gateway,
        &world.ca().leaf(&[DOMAIN, WILDCARD, "127.0.0.1"]).unwrap(),
    );
    gateway.up();
    let sandbox = Guarded::start(&gateway, "--name box");
    let mut forward = gateway.command(&["forward", "box", "0:9000"]);
    forward.env(
        "POSTERN_URL",
        format!("https://127.0.0.1:{}", super::client::PORT),
    );
    forward.env("POSTERN_API_KEY", gateway.key());
    forward.env("SSL_CERT_FILE", world.ca().file());
    let forwarder = Forwarder::start(&world, forward);

    let (client, guest) = forwarder.join(&sandbox.listen("0.0.0.0:9000"));
    for (mut from, mut to) in [(&client, &guest), (&guest, &client)] {
        from.write_all(b"over TLS").unwrap();
        from.shutdown(std::net::Shutdown::Write).unwrap();
        let mut text = String::new();
        to.read_to_string(&mut text).unwrap();
        assert_eq!(text, "over TLS");
    }
}

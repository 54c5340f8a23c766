//! `POST /init`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use serde_json::json;

use crate::client::Request;
use crate::fixture::{Agent, UNARY, shell};

const BUNDLE: &str = "etc/ssl/certs/ca-certificates.crt";
const ANCHORS: &str = "usr/local/share/ca-certificates";

/// The agent treats a certificate's content as opaque.
fn pem(bodies: &[&str]) -> String {
    let one = |body| format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
    bodies.iter().map(one).collect()
}

fn trust(agent: &Agent, bodies: &[&str]) {
    assert_eq!(agent.init(json!({ "trustedPem": pem(bodies) })).status, 204);
}

#[test]
fn every_call_sets_the_clock_and_reseeds() {
    let agent = Agent::new();
    let time = "1798183608123456789";
    assert_eq!(agent.init(json!({ "time": time })).status, 204);
    let expected = [&format!("clock {time}"), "reseed 32", "hostname box"];
    assert_eq!(agent.kernel_calls(), expected);
    assert_eq!(agent.init(json!({ "dropConnections": true })).status, 204);
    assert_eq!(agent.kernel_calls(), ["clock 1", "reseed 32", "abort"]);
}

#[test]
fn a_small_error_of_the_clock_is_slewed_and_a_large_one_stepped() {
    let agent = Agent::new();
    let correct = |micros: i64| {
        let body = json!({ "addMicros": micros }).to_string();
        Request::open(agent.address, "POST /clock", &[UNARY])
            .finish(body.as_bytes())
            .status
    };
    assert_eq!([correct(-9000), correct(i64::MIN)], [204, 400]);
    assert_eq!(agent.kernel_calls(), ["slew -9000"]);
    assert_eq!(correct(-30_000), 204);
    assert!(agent.kernel_calls()[0].starts_with("clock "));
}

#[test]
fn a_bad_request_changes_nothing() {
    let agent = Agent::new();
    for fields in [
        json!({ "time": "yesterday" }),
        json!({ "entropy": "AAAA" }),
        json!({ "hostname": "a\nb" }),
        json!({ "env": { "": "x" } }),
        json!({ "trustedPem": "not a certificate" }),
        json!({ "trustedPem": "-----BEGIN CERTIFICATE-----\ncut" }),
    ] {
        assert_eq!(agent.init(fields.clone()).status, 400, "{fields}");
    }
    assert!(agent.kernel_calls().is_empty());
}

#[test]
fn the_environment_is_replaced_and_commands_override_it() {
    let agent = Agent::new();
    agent.init(json!({ "env": { "A": "old", "B": "old" } }));
    agent.init(json!({ "env": { "B": "new", "C": "new" } }));
    let mut start = shell("echo ${A-unset} $B $C");
    start["process"]["envs"] = json!({ "C": "own" });
    assert_eq!(agent.start(start).outcome().text(), "unset new own\n");
}

#[test]
fn a_new_host_name_keeps_the_users_own_hosts() {
    let agent = Agent::new();
    agent.write("etc/hosts", "192.0.2.7 db\n");
    agent.init(json!({ "hostname": "parent" }));
    agent.init(json!({ "hostname": "fork" }));
    let hosts = agent.read("etc/hosts");
    for entry in ["127.0.0.1 localhost", "127.0.1.1 fork", "192.0.2.7 db"] {
        assert_eq!(hosts.matches(entry).count(), 1, "{hosts}");
    }
    assert!(!hosts.contains("parent"));
    assert_eq!(agent.read("etc/hostname"), "fork\n");
}

#[test]
fn a_host_name_of_the_same_length_is_written_in_place_but_through_no_link() {
    let agent = Agent::new();
    let path = |name| agent.root.join(name);
    let inode = || fs::metadata(path("etc/hosts")).unwrap().ino();
    agent.init(json!({ "hostname": "one" }));
    let before = inode();
    fs::rename(path("etc/hostname"), path("etc/other")).unwrap();
    symlink("other", path("etc/hostname")).unwrap();
    agent.init(json!({ "hostname": "two" }));
    assert_eq!(inode(), before);
    assert!(agent.read("etc/hosts").contains("127.0.1.1 two #"));
    assert_eq!(agent.read("etc/hostname"), "two\n");
    assert_eq!(agent.read("etc/other"), "one\n");
}

#[test]
fn certificates_join_the_public_roots_and_replace_the_last_set() {
    let agent = Agent::new();
    agent.write(BUNDLE, &pem(&["root1", "root2"]));
    let anchor = |index| format!("{ANCHORS}/postern-{index}.crt");

    trust(&agent, &["old", "root1"]);
    assert_eq!(agent.read(BUNDLE), pem(&["root1", "root2", "old", "root1"]));
    assert_eq!(agent.read(&anchor(1)), pem(&["root1"]));

    trust(&agent, &["new"]);
    let whole = pem(&["root1", "root2", "new"]);
    assert_eq!(agent.run("cat $SSL_CERT_FILE").text(), whole);
    assert_eq!(agent.run("cat $REQUESTS_CA_BUNDLE").text(), whole);
    assert_eq!(agent.run("cat $NODE_EXTRA_CA_CERTS").text(), pem(&["new"]));
    assert_eq!(agent.read(&anchor(0)), pem(&["new"]));
    assert!(!agent.root.join(anchor(1)).exists());
    let sudoers = agent.read("etc/sudoers.d/postern-trust");
    assert!(sudoers.contains("NODE_EXTRA_CA_CERTS"));

    trust(&agent, &[]);
    assert_eq!(agent.read(BUNDLE), pem(&["root1", "root2"]));
    assert_eq!(agent.run("echo ${SSL_CERT_FILE-unset}").text(), "unset\n");
}

#[test]
fn what_is_installed_already_is_not_written_again() {
    // As after a cold boot: the disk has the certificate and the agent does not know it yet.
    let agent = Agent::new();
    agent.write(BUNDLE, &pem(&["ours", "root"]));
    agent.write("etc/postern/trusted.pem", &pem(&["ours"]));
    let inode = |path| fs::metadata(agent.root.join(path)).unwrap().ino();
    let bundle = inode(BUNDLE);
    trust(&agent, &["ours"]);
    let hosts = inode("etc/hosts");
    trust(&agent, &["ours"]);
    assert_eq!((inode(BUNDLE), inode("etc/hosts")), (bundle, hosts));
}

#[test]
fn other_images_get_their_own_store_or_a_new_one() {
    let bare = Agent::new();
    trust(&bare, &["ours"]);
    assert_eq!(bare.read(BUNDLE), pem(&["ours"]));

    let red_hat = Agent::new();
    let bundle = "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";
    red_hat.write(bundle, pem(&["root"]).trim_end());
    fs::create_dir_all(red_hat.root.join("etc/ssl/certs")).unwrap();
    symlink(red_hat.root.join(bundle), red_hat.root.join(BUNDLE)).unwrap();
    trust(&red_hat, &["ours"]);
    assert_eq!(red_hat.read(BUNDLE), pem(&["root", "ours"]));
    let anchor = red_hat.read("etc/pki/ca-trust/source/anchors/postern-0.crt");
    assert_eq!(anchor, pem(&["ours"]));
}

#[test]
fn certificates_that_the_disk_does_not_take_are_served_from_memory_until_it_does() {
    let agent = Agent::new();
    agent.write(BUNDLE, &pem(&["root"]));
    let obstacle = agent.root.join("etc/postern/trusted.pem.postern-new");
    fs::create_dir_all(&obstacle).unwrap();
    for _ in 0..2 {
        trust(&agent, &["ours"]);
        assert!(
            agent
                .run("cat $SSL_CERT_FILE")
                .text()
                .starts_with(&pem(&["root", "ours"]))
        );
        assert_eq!(agent.run("cat $NODE_EXTRA_CA_CERTS").text(), pem(&["ours"]));
        assert_eq!(agent.read(BUNDLE), pem(&["root", "ours"]));
    }
    let fallback = agent.sh("echo $NODE_EXTRA_CA_CERTS");

    fs::remove_dir(obstacle).unwrap();
    trust(&agent, &["ours"]);
    assert!(agent.sh("echo $SSL_CERT_FILE").ends_with(BUNDLE));
    trust(&agent, &["new"]);
    assert_eq!(fs::read_to_string(fallback).unwrap(), pem(&["new"]));
}

#[test]
fn folders_in_place_of_the_systems_files_stop_neither_the_call_nor_root() {
    let agent = Agent::new();
    for file in ["etc/hosts", "etc/passwd", "etc/group", BUNDLE] {
        let _ = fs::remove_file(agent.root.join(file));
        fs::create_dir_all(agent.root.join(file)).unwrap();
    }
    trust(&agent, &["ours"]);
    assert_eq!(agent.read("etc/hostname"), "box\n");
    agent
        .run("id -u")
        .assert_refused("internal", "the user root works");
    let as_root = [("Authorization", "Basic cm9vdDo=")];
    let outcome = agent.stream("Start", shell("cat $SSL_CERT_FILE"), &as_root);
    assert_eq!(outcome.outcome().text(), pem(&["ours"]));

    fs::remove_dir(agent.root.join("etc/hosts")).unwrap();
    trust(&agent, &["ours"]);
    assert!(agent.read("etc/hosts").contains("127.0.1.1 box"));
}

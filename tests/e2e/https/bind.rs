//! BIND in the world's internet, with one zone that takes signed updates and one kept in a file.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use postern_harness::World;
use tempfile::TempDir;

use crate::support::{Run, Started, send, wait_until};

pub const ADDRESS: &str = "192.0.2.10";
/// The key may change only two domains' challenges, as docs/https.md advises.
const CONFIG: &str = r#"
include "FOLDER/tsig.key";
controls {};
options {
    directory "FOLDER"; pid-file none; session-keyfile none;
    listen-on { 192.0.2.10; }; listen-on-v6 { none; };
    recursion no; dnssec-validation no; notify no;
};
zone "example.test" {
    type primary; file "dynamic.zone";
    update-policy {
        grant postern name _acme-challenge.sandboxes.example.test. TXT;
        grant postern name _acme-challenge.balanced.example.test. TXT;
    };
};
zone "hooked.test" { type primary; file "static.zone"; };
"#;
const ZONE: &str = "$TTL 1\n@ SOA ns admin 1 60 60 60 1\n@ NS ns\nns A 192.0.2.10\n";
const RECORDS: &str = "_acme-challenge.sandboxes TXT unrelated\n*.balanced CNAME ns.hooked.test.\n";

pub struct Bind {
    named: Started,
    folder: TempDir,
}

impl Bind {
    pub fn start(world: &World) -> Bind {
        // Debian's AppArmor profile lets named use no other place.
        let folder = TempDir::new_in("/var/cache/bind").expect("install bind9");
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        write("tsig.key", &new_key(world, "postern"));
        write(
            "named.conf",
            &CONFIG.replace("FOLDER", folder.path().to_str().unwrap()),
        );
        write("dynamic.zone", &format!("{ZONE}{RECORDS}"));
        write("static.zone", &static_zone(&[]));
        // It binds only addresses that an interface holds.
        world
            .internet()
            .ip(&format!("address add {ADDRESS}/32 dev lo"))
            .unwrap();
        let mut named = world.internet().command("/usr/sbin/named");
        let mut named = named
            .args(["-g", "-n1", "-c"])
            .arg(folder.path().join("named.conf"))
            .start();
        wait_until("named runs", || {
            assert!(named.is_running(), "{}", named.stderr_so_far());
            named.stderr_so_far().contains(" running\n")
        });
        Bind { named, folder }
    }

    pub fn key_file(&self) -> PathBuf {
        self.folder.path().join("tsig.key")
    }

    /// What the alias `_acme-challenge.hooked.test` leads to from now on.
    pub fn publish(&self, values: &[&str]) {
        fs::write(self.folder.path().join("static.zone"), static_zone(values)).unwrap();
        send(self.named.process.id(), Signal::SIGHUP);
    }

    /// `+` for each record that an update added and `-` for each that one deleted, in order.
    pub fn changes(&self) -> String {
        let sign = |line: &str| match line.split_once("updating zone")?.1 {
            change if change.contains("adding an RR") => Some('+'),
            change if change.contains("deleting an RR") => Some('-'),
            change if change.contains("update failed") => None,
            _ => Some('?'),
        };
        self.named
            .stderr_so_far()
            .lines()
            .filter_map(sign)
            .collect()
    }
}

pub fn new_key(world: &World, name: &str) -> String {
    world
        .internet()
        .command("/usr/sbin/tsig-keygen")
        .arg(name)
        .succeed()
}

fn static_zone(values: &[&str]) -> String {
    let records: String = values
        .iter()
        .map(|value| format!("proof TXT \"{value}\"\n"))
        .collect();
    format!("{ZONE}_acme-challenge CNAME proof\n{records}")
}

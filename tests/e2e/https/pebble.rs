//! Pebble, the ACME test server, which validates every challenge against [`bind`].

use std::path::PathBuf;

use postern_harness::World;

use super::bind;
use crate::support::{Run, Started, wait_until};

pub const DIRECTORY: &str = "https://192.0.2.20:14000/dir";

/// Each start forgets all accounts and makes a new root.
pub struct Pebble {
    server: Started,
    pub root: PathBuf,
}

impl Pebble {
    pub fn start(world: &World, validity_seconds: u32) -> Pebble {
        let leaf = world.ca().leaf(&["192.0.2.20"]).unwrap();
        let config = serde_json::json!({"pebble": {
            "listenAddress": "192.0.2.20:14000",
            "managementListenAddress": "192.0.2.20:15000",
            "certificate": leaf.certificate_file,
            "privateKey": leaf.key_file,
            "certificateValidityPeriod": validity_seconds,
        }});
        let (file, root) = (
            world.dir().join("pebble.json"),
            world.dir().join("pebble-root.pem"),
        );
        std::fs::write(&file, config.to_string()).unwrap();
        let mut pebble = world.internet().command("pebble");
        pebble.args([
            "-strict",
            "-dnsserver",
            &format!("{}:53", bind::ADDRESS),
            "-config",
        ]);
        pebble
            .env("PEBBLE_VA_NOSLEEP", "1")
            .env_remove("PEBBLE_VA_ALWAYS_VALID");
        pebble
            .env("PEBBLE_AUTHZREUSE", "0")
            .env("PEBBLE_WFE_NONCEREJECT", "0");
        let mut server = pebble.arg(file).start();
        wait_until("Pebble answers", || {
            assert!(server.is_running(), "{}", server.stderr_so_far());
            let mut curl = world.host().command("curl");
            curl.args(["-sf", "--fail-early", "--cacert"])
                .arg(world.ca().file());
            curl.arg("-o")
                .arg(&root)
                .args(["https://192.0.2.20:15000/roots/0", DIRECTORY]);
            curl.finish().code == Some(0)
        });
        Pebble { server, root }
    }

    /// How often its log has said this.
    pub fn count(&self, text: &str) -> usize {
        self.server.stdout_so_far().matches(text).count()
    }
}

//! Several gateways, each on a host of its own, with one PostgreSQL and one backup store.

mod as_one;
mod draining;
mod joining;
mod losses;

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Gateway, NODES};

/// A first upload holds a whole base image, and a test machine may be busy.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// Its index in [`NODES`].
fn node_of(gateway: &Gateway, sandbox: &str) -> usize {
    let shown = gateway.inspect(sandbox);
    let index = NODES.iter().position(|name| shown["node"] == *name);
    index.unwrap_or_else(|| panic!("{shown}"))
}

fn listed(gateway: &Gateway, name: &str) -> Value {
    let nodes: Vec<Value> = serde_json::from_str(&gateway.run("node ls --json")).unwrap();
    nodes
        .into_iter()
        .find(|node| node["name"] == name)
        .unwrap_or_default()
}

/// Returns the version that the sandbox is at, once `inspect` calls that safe.
fn wait_until_safe(gateway: &Gateway, sandbox: &str) -> Value {
    let deadline = Instant::now() + UPLOAD_TIMEOUT;
    loop {
        let mut shown = gateway.inspect(sandbox);
        if shown["safe_version"] == shown["version"] {
            return shown["version"].take();
        }
        assert!(Instant::now() < deadline, "{shown}");
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn id_of(gateway: &Gateway, sandbox: &str) -> String {
    gateway.inspect(sandbox)["id"].as_str().unwrap().to_owned()
}

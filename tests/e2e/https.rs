//! The gateway's own certificate: from files, and from Pebble by DNS-01 against BIND.

mod acme;
mod bind;
mod client;
mod files;
mod load;
mod pebble;

use std::path::Path;

use postern_harness::{World, within_deadline};
use rustls::pki_types::CertificateDer;

use crate::support::Guarded;
use crate::support::{Gateway, wait_until};
use client::{Client, Protocol};
use load::Load;

const DOMAIN: &str = "sandboxes.example.test";
const WILDCARD: &str = "*.sandboxes.example.test";
const EXPIRY: &str = "postern_certificate_expiry_timestamp_seconds";
const FAILURES: &str = "postern_certificate_failures_total";

#[track_caller]
fn says(gateway: &Gateway, text: &str) {
    wait_until(text, || gateway.output().contains(text));
}

/// The certificate with which `host` answers `/health`.
fn served(world: &World, root: &Path, host: &str) -> anyhow::Result<CertificateDer<'static>> {
    world.run(within_deadline("an answer", async {
        let mut connection = Client::new(root, host, Protocol::Http2).connect().await?;
        connection.get("/health").await?;
        Ok(connection.certificate)
    }))?
}

/// Runs `change` while a sandbox's port URL is in constant use.
fn under_load(world: &World, gateway: &Gateway, root: &Path, change: impl FnOnce(&Load)) {
    let sandbox = Guarded::start(gateway, "--name loaded --public");
    let url = gateway.run("url loaded 8000 --plain");
    let host = url
        .strip_prefix("https://")
        .unwrap()
        .split(':')
        .next()
        .unwrap();
    Load::during(world, root, host, sandbox.listen("0.0.0.0:8000"), change);
}

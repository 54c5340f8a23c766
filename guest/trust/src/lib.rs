//! The settings that make each runtime trust the gateway, in a VM and under `guard`.

pub mod nss;
pub mod policies;
mod sqlite;

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
/// Each of these replaces a client's own roots, so it must name the whole bundle.
const BUNDLE_VARIABLES: [&str; 9] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// These add to a client's own roots.
const EXTRA_VARIABLES: [&str; 2] = ["DENO_CERT", "NODE_EXTRA_CA_CERTS"];
/// Every JVM reads it, whoever built it. It may hold other options too.
pub const JAVA_VARIABLE: &str = "JAVA_TOOL_OPTIONS";

pub struct Files<'a> {
    /// The public roots and ours, as PEM.
    pub bundle: &'a Path,
    /// Ours alone, as PEM.
    pub ours: &'a Path,
    /// The bundle as a [`java_keystore`].
    pub keystore: &'a Path,
}

impl Files<'_> {
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let whole = BUNDLE_VARIABLES.map(|name| (name, self.bundle.display().to_string()));
        let extra = EXTRA_VARIABLES.map(|name| (name, self.ours.display().to_string()));
        let java = format!("-Djavax.net.ssl.trustStore={}", self.keystore.display());
        [&whole[..], &extra, &[(JAVA_VARIABLE, java)]].concat()
    }
}

/// The certificates of a PEM bundle in the JKS format, under Java's usual password `changeit`.
pub fn java_keystore(bundle: &str) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CREATED_AT: u64 = 0;
    const COUNT_AT: std::ops::Range<usize> = 8..12;

    // Each confined command waits for this, so it fills one buffer and keeps no other.
    let mut store = Vec::with_capacity(bundle.len());
    store.extend([MAGIC, VERSION, 0].map(u32::to_be_bytes).concat());
    let mut count = 0u32;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    for der in certificates(bundle) {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{count}")));
        store.extend(CREATED_AT.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((der.len() as u32).to_be_bytes());
        store.extend(der);
        count += 1;
    }
    store[COUNT_AT].copy_from_slice(&count.to_be_bytes());
    let password = "changeit".encode_utf16().flat_map(u16::to_be_bytes);
    let mut seal = sha1_smol::Sha1::from(Vec::from_iter(password));
    // The format's fixed salt.
    seal.update(b"Mighty Aphrodite");
    seal.update(&store);
    store.extend(seal.digest().bytes());
    store
}

/// Each certificate of a bundle as PEM, without whatever else the bundle holds.
pub fn pem_blocks(bundle: &str) -> impl Iterator<Item = String> {
    pem_bodies(bundle).map(|body| format!("{BEGIN}{body}{END}\n"))
}

/// As DER, without those that are not valid base64.
fn certificates(bundle: &str) -> impl Iterator<Item = Vec<u8>> {
    let encoded = pem_bodies(bundle).map(|body| String::from_iter(body.split_ascii_whitespace()));
    encoded.filter_map(|encoded| STANDARD.decode(encoded).ok())
}

fn pem_bodies(bundle: &str) -> impl Iterator<Item = &str> {
    let blocks = bundle.split(BEGIN).skip(1);
    blocks.filter_map(|block| Some(block.split_once(END)?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_damaged_blocks_are_left_out() {
        let block =
            |body| format!("-----BEGIN CERTIFICATE-----\r\n{body}\r\n-----END CERTIFICATE-----\n");
        let bundle = format!(
            "# roots\n{}{}{}",
            block("AQ\nID"),
            block("?"),
            block("BA==")
        );
        assert_eq!(
            Vec::from_iter(certificates(&bundle)),
            [vec![1, 2, 3], vec![4]]
        );
        assert_eq!(
            java_keystore(&bundle)[..12],
            *b"\xfe\xed\xfe\xed\0\0\0\x02\0\0\0\x02"
        );
    }
}

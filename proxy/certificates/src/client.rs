//! The gateway's own HTTPS calls.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::certificate::read_chain;

/// Trusts the host's roots, and those in these PEM files.
pub fn https_client(extra_roots: &[PathBuf]) -> Result<reqwest::ClientBuilder> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    for file in extra_roots {
        let step = || format!("cannot use {} as roots", file.display());
        let pem = std::fs::read(file).with_context(step)?;
        roots.add_parsable_certificates(read_chain(&pem).with_context(step)?);
    }
    let tls = rustls::ClientConfig::builder_with_provider(postern_common::tls_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(reqwest::Client::builder().tls_backend_preconfigured(tls))
}

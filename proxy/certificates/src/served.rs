//! The certificate that handshakes get now.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use arc_swap::ArcSwapOption;
use prometheus::{IntCounter, IntGauge, Registry};

use crate::certificate::Certificate;

pub(crate) struct Served {
    /// What the certificate should cover: in lower case, sorted, each once.
    pub names: Vec<String>,
    current: ArcSwapOption<Certificate>,
    expiry: IntGauge,
    pub failures: IntCounter,
}

impl Served {
    pub fn new(mut names: Vec<String>) -> Result<Served> {
        for name in &mut names {
            *name = name.trim_end_matches('.').to_ascii_lowercase();
        }
        names.sort();
        names.dedup();
        Ok(Served {
            names,
            current: ArcSwapOption::empty(),
            expiry: IntGauge::new(
                "postern_certificate_expiry_timestamp_seconds",
                "When the served certificate expires; 0 while there is none",
            )?,
            failures: IntCounter::new(
                "postern_certificate_failures_total",
                "Failed orders and refused files",
            )?,
        })
    }

    pub fn register_metrics(&self, registry: &Registry) -> prometheus::Result<()> {
        registry.register(Box::new(self.expiry.clone()))?;
        registry.register(Box::new(self.failures.clone()))
    }

    pub fn current(&self) -> Option<Arc<Certificate>> {
        self.current.load_full()
    }

    pub fn replace(&self, certificate: Certificate, origin: &str) {
        let certificate = Arc::new(certificate);
        self.current.store(Some(certificate.clone()));
        let expiry = certificate.not_after.duration_since(UNIX_EPOCH);
        self.expiry
            .set(expiry.unwrap_or_default().as_secs().cast_signed());
        let validity = certificate.validity();
        tracing::info!("serving the certificate from {origin}, valid {validity}");
        if !certificate.is_valid_now() {
            tracing::warn!("the certificate is not valid now, so clients will refuse it");
        }
        for name in self.names.iter().filter(|name| !certificate.covers(name)) {
            tracing::warn!(
                "the certificate does not cover {name}, so clients will refuse it there"
            );
        }
    }
}

//! Certificates for the port URLs of a gateway that was given none.

use std::fmt;
use std::sync::Arc;

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use time::OffsetDateTime;

use super::{Authority, Leaves};

/// One certificate for each name, because clients refuse a wildcard such as `*.localhost`.
struct PortUrls {
    leaves: Leaves,
    domain: String,
}

impl Authority {
    /// Serves `domain`, which is in lower case, and the names directly below it.
    pub fn into_resolver(self, domain: &str) -> Arc<dyn ResolvesServerCert> {
        Arc::new(PortUrls {
            leaves: Leaves::new(self),
            domain: domain.to_owned(),
        })
    }
}

impl ResolvesServerCert for PortUrls {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name()?;
        let parent = name.split_once('.').map(|(_, parent)| parent);
        if name != self.domain && parent != Some(&self.domain) {
            return None;
        }
        let host = name.parse().ok()?;
        let config = self.leaves.config_for(&host, OffsetDateTime::now_utc());
        config.ok()?.cert_resolver.resolve(hello)
    }
}

impl fmt::Debug for PortUrls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.domain)
    }
}

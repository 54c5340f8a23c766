//! The front door's certificate, from files or from ACME.
//!
//! A new certificate replaces the old one between handshakes, so no connection notices.

mod acme;
mod certificate;
mod client;
mod dns;
mod files;
mod served;
mod settings;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tokio::task::JoinHandle;

pub use client::https_client;
use served::Served;
pub use settings::{Acme, SharedStore, Solver, Source};

/// A certificate that keeps itself current until this is dropped.
pub struct Certificates {
    served: Arc<Served>,
    upkeep: JoinHandle<()>,
    shared: watch::Sender<Option<Arc<dyn SharedStore>>>,
}

impl Source {
    /// Finds the mistakes in the settings that would stop [`Certificates::start`].
    pub async fn check(&self, names: &[String]) -> Result<()> {
        match self.clone() {
            Source::Files { chain, key } => {
                let served = Arc::new(Served::new(names.to_vec())?);
                files::Files::load(chain, key, served).await.map(drop)
            }
            Source::Acme(settings) => {
                acme::check(&settings, names)?;
                dns::Dns::new(settings.solver, settings.resolvers).map(drop)
            }
        }
    }
}

impl Certificates {
    /// Checks the settings and loads what is on disk, but never waits for the network: until a
    /// first ACME order completes, handshakes fail. ACME's state is kept in `folder`. A node of a
    /// cluster orders nothing before [`Certificates::share_through`].
    pub async fn start(
        source: Source,
        names: Vec<String>,
        folder: PathBuf,
        is_node: bool,
    ) -> Result<Arc<Certificates>> {
        let served = Arc::new(Served::new(names)?);
        let (shared, receiver) = watch::channel(None);
        let upkeep = match source {
            Source::Files { chain, key } => {
                let files = files::Files::load(chain, key, served.clone()).await?;
                tokio::spawn(files.follow())
            }
            Source::Acme(settings) => {
                let renewer = acme::Renewer::open(settings, folder, served.clone())?;
                tokio::spawn(renewer.run(is_node.then_some(receiver)))
            }
        };
        Ok(Arc::new(Certificates {
            served,
            upkeep,
            shared,
        }))
    }

    pub fn share_through(&self, store: Arc<dyn SharedStore>) {
        self.shared.send_replace(Some(store));
    }

    pub fn register_metrics(&self, registry: &prometheus::Registry) -> prometheus::Result<()> {
        self.served.register_metrics(registry)
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.served.current()?.keys.clone())
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Certificates { .. }")
    }
}

impl Drop for Certificates {
    fn drop(&mut self) {
        self.upkeep.abort();
    }
}

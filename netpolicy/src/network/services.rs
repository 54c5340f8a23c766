//! The gateway's services that each sandbox's network uses.

use std::sync::{Arc, OnceLock};

use super::host::HostAddresses;
use super::peers::Peers;
use super::spare::Spares;
use crate::dns::Resolver;
use crate::log::DecisionLog;

/// What all sandboxes of a gateway share.
#[derive(Clone)]
pub struct Services {
    pub resolver: Resolver,
    pub log: Arc<DecisionLog>,
    pub host: Arc<HostAddresses>,
    pub spares: Arc<Spares>,
    /// Set once the gateway knows its sandboxes.
    pub peers: Arc<OnceLock<Arc<dyn Peers>>>,
}

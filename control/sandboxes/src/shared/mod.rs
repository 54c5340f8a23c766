//! What sandboxes share: volumes and private networks.
//!
//! A guest reaches both through its own network, so the gateway knows who is calling.

mod mounts;
mod peers;
mod volume_backups;
mod volumes;

use std::io;
use std::sync::Arc;

use postern_common::Result;
use postern_netpolicy::PeerConnection;

use crate::{NewSandbox, Sandboxes};
use peers::PrivateNetworks;
pub use peers::connect_to_peer;
pub(crate) use volume_backups::is_of_volume;
pub use volumes::SharedVolumes;

/// The other nodes of a cluster.
#[async_trait::async_trait]
pub trait Nodes: Send + Sync {
    /// Learns of the sandboxes that they have made.
    async fn catch_up(self: Arc<Self>);

    /// To a port of a sandbox, on whichever node can run it. `None` if that is this one.
    async fn connect(self: Arc<Self>, id: &str, port: u16) -> io::Result<Option<PeerConnection>>;

    /// True on one node, which meters what they all share.
    fn is_first(&self) -> bool;
}

impl Sandboxes {
    /// Call it once they are loaded.
    pub async fn start_sharing(self: &Arc<Self>, nodes: Option<Arc<dyn Nodes>>) {
        let all = self.clone();
        self.services.broker.serve_shared(
            Arc::new(PrivateNetworks::new(self.clone(), nodes.clone())),
            Box::new(move |id, stream| Box::pin(all.clone().serve_mount(id.into(), stream))),
        );
        if let Err(error) = self.services.volumes.count().await {
            tracing::warn!("volumes are out of reach: {error}");
        }
        let closing = self.services.closing.clone();
        tokio::spawn(closing.run_until_cancelled_owned(self.clone().keep_volumes(nodes)));
    }
}

pub(crate) fn check(new: &NewSandbox) -> Result<()> {
    mounts::check(&new.settings.volumes)?;
    peers::check(new)
}

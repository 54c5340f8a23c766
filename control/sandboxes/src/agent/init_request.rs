//! What a guest must be told before it serves anyone.

use std::collections::BTreeMap;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use postern_netpolicy::Network;
use postern_store::random_bytes;

use super::{REFUSED, connect, send, upload_bytes};
use crate::{Defaults, Error, Result};

pub(crate) struct InitRequest<'a> {
    pub hostname: &'a str,
    pub env: BTreeMap<String, String>,
    pub defaults: &'a Defaults,
    pub trusted_pem: &'a str,
    /// Whether the far ends of the guest's connections are gone, as after a wake.
    pub drop_connections: bool,
}

impl InitRequest<'_> {
    /// Also sets the guest's clock and reseeds its kernel's randomness.
    pub async fn deliver(&self, network: &Network) -> Result<()> {
        let stream = connect(network).await;
        // Only now, since a boot takes a while.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // A template's name is then as long as its sandboxes', which can write theirs over it.
        let hostname = (self.hostname.strip_prefix("build-")).unwrap_or(self.hostname);
        let body = serde_json::json!({
            "time": now.as_nanos().to_string(),
            "entropy": STANDARD.encode(random_bytes::<64>()),
            "hostname": hostname,
            "env": self.env,
            "user": self.defaults.user,
            "workdir": self.defaults.workdir,
            "trustedPem": self.trusted_pem,
            "dropConnections": self.drop_connections,
        });
        let request = http::Request::post("/init");
        match send(stream, request, upload_bytes(body.to_string())).await {
            Err(Error::Failed(cause)) if is_about_a_file(&cause) => {
                let sandbox = self.hostname;
                tracing::warn!(
                    "sandbox {sandbox}: it runs without the gateway's current certificates, since \
                     {cause}; `postern reset {sandbox}` mends that"
                );
                Ok(())
            }
            answer => answer.map(drop),
        }
    }
}

/// An older agent, in saved memory, refuses when it cannot store the certificates, as on a full disk. It has
/// set the clock, the randomness, the variables and the host name by then, and serves commands.
fn is_about_a_file(cause: &str) -> bool {
    let message = cause.strip_prefix(REFUSED).unwrap_or_default();
    message.starts_with("cannot write /") || message.starts_with("cannot read /")
}

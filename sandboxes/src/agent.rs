//! The one call that the gateway itself makes to a guest's agent.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use postern_netpolicy::Network;
use postern_proxy::AGENT_PORT;
use postern_store::random_bytes;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::{Context, Error, Result};

/// A booting guest drops packets, and TCP would wait ever longer between its own retries.
const CONNECT_ATTEMPT: Duration = Duration::from_millis(500);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(20);
const LONGEST_REFUSAL: usize = 1024;

/// What a guest must be told before it serves anyone.
pub(crate) struct Greeting<'a> {
    pub hostname: &'a str,
    pub env: BTreeMap<String, String>,
    pub trusted_pem: &'a str,
    /// Whether the far ends of the guest's connections are gone, as after a wake.
    pub drop_connections: bool,
}

impl Greeting<'_> {
    /// Also sets the guest's clock and reseeds its kernel's randomness.
    pub async fn deliver(&self, network: &Network, patience: Duration) -> Result<()> {
        let exchange = async { self.send(connect(network).await).await };
        timeout(patience, exchange).await.unwrap_or_else(|_| {
            Err(Error::Failed(format!(
                "the guest's agent did not answer within {} s",
                patience.as_secs()
            )))
        })
    }

    async fn send(&self, stream: TcpStream) -> Result<()> {
        const STEP: &str = "cannot reach the guest's agent";
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.context(STEP)?;
        let request = http::Request::post("/init")
            .header(HOST, "guest")
            .header(CONTENT_TYPE, "application/json")
            .header(CONNECTION, "close")
            .body(Full::new(self.body()))
            .context(STEP)?;
        let exchange = async move {
            let response = sender.send_request(request).await.context(STEP)?;
            let status = response.status();
            if status.is_success() {
                return Ok(());
            }
            let body = Limited::new(response.into_body(), LONGEST_REFUSAL).collect();
            let text = body.await.map(|body| body.to_bytes()).unwrap_or_default();
            Err(Error::Failed(format!(
                "the guest's agent answered {status}: {:?}",
                String::from_utf8_lossy(&text)
            )))
        };
        let drive = async {
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! {
            result = exchange => result,
            never = drive => never,
        }
    }

    fn body(&self) -> Bytes {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let body = serde_json::json!({
            "time": now.as_nanos().to_string(),
            "entropy": STANDARD.encode(random_bytes::<64>()),
            "hostname": self.hostname,
            "env": self.env,
            "trustedPem": self.trusted_pem,
            "dropConnections": self.drop_connections,
        });
        body.to_string().into()
    }
}

/// Tries until the agent listens; the caller bounds the wait.
async fn connect(network: &Network) -> TcpStream {
    loop {
        if let Ok(Ok(stream)) = timeout(CONNECT_ATTEMPT, network.connect(AGENT_PORT)).await {
            return stream;
        }
        sleep(BETWEEN_ATTEMPTS).await;
    }
}

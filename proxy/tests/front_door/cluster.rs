//! A node and the sandboxes of others.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use postern_proxy::{AGENT_PORT, Arrival, Cluster, Entrance, Socket, WakeError};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::fake::Fleet;
use crate::support::{Fixture, next_request, read_head, read_through};

/// Serves only `own`, and learns on catching up that `first` was killed.
struct Behind {
    fleet: Arc<Fleet>,
    own: &'static str,
}

#[async_trait]
impl Cluster for Behind {
    fn serves(&self, id: &str) -> bool {
        id == self.own
    }

    async fn catch_up(self: Arc<Self>) {
        self.fleet.kill(&self.fleet.get("first").unwrap());
    }

    async fn reach(
        self: Arc<Self>,
        _: &str,
        _: Arrival,
    ) -> Result<Option<Box<dyn Socket>>, WakeError> {
        Err(WakeError::NotFound)
    }

    fn count_reuse(&self) {}

    async fn serve_node(self: Arc<Self>, _: TcpStream, _: Arc<dyn Entrance>) {}
}

#[tokio::test]
async fn it_catches_up_before_it_vouches_for_the_health_of_a_sandbox_elsewhere() -> Result<()> {
    for (own, status) in [("first", 204), ("second", 502)] {
        let ingress = Fixture::in_cluster(|fleet| Arc::new(Behind { fleet, own })).await?;
        let health = ingress
            .fetch(ingress.by_headers(AGENT_PORT, "/health"))
            .await?;
        assert_eq!(health.status(), status, "{own}");
    }
    Ok(())
}

/// Serves nothing: the test plays the node at this address.
struct Beside(SocketAddr);

#[async_trait]
impl Cluster for Beside {
    fn serves(&self, _: &str) -> bool {
        false
    }

    async fn catch_up(self: Arc<Self>) {}

    async fn reach(
        self: Arc<Self>,
        _: &str,
        _: Arrival,
    ) -> Result<Option<Box<dyn Socket>>, WakeError> {
        Ok(Some(Box::new(TcpStream::connect(self.0).await.unwrap())))
    }

    fn count_reuse(&self) {}

    async fn serve_node(self: Arc<Self>, _: TcpStream, _: Arc<dyn Entrance>) {}
}

#[tokio::test]
async fn a_tunnel_is_kept_only_for_requests_that_can_be_sent_again() -> Result<()> {
    const ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
    let node = TcpListener::bind("127.0.0.1:0").await?;
    let address = node.local_addr()?;
    let ingress = Fixture::in_cluster(|_| Arc::new(Beside(address))).await?;
    ingress.sandbox.freeze();
    let visit = async {
        // One connection, whose task gives the tunnel back before it reads the next request.
        let mut client = ingress.send_raw("").await?;
        for path in ["/1", "/2", "/4"] {
            if path == "/4" {
                let post = ingress.request("/3").method("POST");
                assert_eq!(ingress.fetch(post).await?.body(), "ok");
            }
            let request = ingress.raw_request(&format!("GET {path} HTTP/1.1"), "\r\n");
            client.write_all(request.as_bytes()).await?;
            read_through(&mut client, "\r\n\r\nok").await?;
        }
        anyhow::Ok(())
    };
    let answer = async {
        let answer_on_a_new_tunnel = async |line: &str| {
            let (mut tunnel, head) = next_request(&node).await?;
            assert!(head.starts_with(line), "{head}");
            tunnel.write_all(ANSWER).await?;
            anyhow::Ok(tunnel)
        };
        let mut kept = answer_on_a_new_tunnel("get /1").await?;
        assert!(read_head(&mut kept).await?.starts_with("get /2"));
        kept.write_all(ANSWER).await?;
        let _own = answer_on_a_new_tunnel("post /3").await?;
        // As a node does that no longer has the sandbox.
        assert!(read_head(&mut kept).await?.starts_with("get /4"));
        drop(kept);
        answer_on_a_new_tunnel("get /4").await
    };
    tokio::try_join!(visit, answer)?;
    Ok(())
}

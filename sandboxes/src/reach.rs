//! How a lease reaches the ports of its guest.

use std::io;

use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::run::Lease;

#[async_trait::async_trait]
impl postern_proxy::Lease for Lease {
    fn run(&self) -> u64 {
        self.run.number
    }

    async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.run.egress.network().connect(port).await
    }

    fn ended(&self) -> CancellationToken {
        self.ended.clone()
    }
}

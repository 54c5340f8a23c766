//! A connection between peers on two nodes. The caller's node has judged it.
//!
//! The peer's node answers the stream with one byte, and then copies both ways.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use postern_netpolicy::PeerConnection;
use postern_sandboxes::{Nodes, connect_to_peer};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::link::Purpose;
use crate::{Cluster, Need, Tunnel};

const CONNECTED: u8 = 0;
const REFUSED: u8 = 1;
const FAILED: u8 = 2;
const BUFFER_BYTES: usize = 64 << 10;
/// For what the caller sent last to reach a peer that does not close its side.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_secs(60);

#[async_trait::async_trait]
impl Nodes for Cluster {
    async fn catch_up(self: Arc<Self>) {
        self.refresh().await;
    }

    async fn connect(self: Arc<Self>, id: &str, port: u16) -> io::Result<Option<PeerConnection>> {
        // The cause may name hosts and paths, which a guest should not see.
        let failed = || {
            io::Error::other(format!(
                "the peer is out of reach; `postern wake {id}` shows why"
            ))
        };
        let reached = self.reach(id, Need::Run, Purpose::Peer(port)).await;
        let Some(mut tunnel) = reached.map_err(|_| failed())? else {
            return Ok(None);
        };
        match tunnel.read_u8().await? {
            CONNECTED => {}
            REFUSED => return Err(ErrorKind::ConnectionRefused.into()),
            _ => return Err(failed()),
        }
        let (stream, far_end) = socket_pair().await?;
        let unused = CancellationToken::new();
        let in_use = unused.clone().drop_guard();
        tokio::spawn(join(far_end, tunnel, async move {
            unused.cancelled().await;
            tokio::time::sleep(LAST_BYTES_TIMEOUT).await;
        }));
        Ok(Some(PeerConnection { stream, in_use }))
    }

    fn is_first(&self) -> bool {
        self.lease
            .roster()
            .live()
            .next()
            .is_some_and(|it| it.id() == self.lease.id)
    }
}

impl Cluster {
    pub(crate) async fn take_peer(self: Arc<Self>, id: String, port: u16, mut tunnel: Tunnel) {
        let connecting =
            async { connect_to_peer(&*self.sandbox(&id).map_err(io::Error::other)?, port).await };
        let connected = connecting.await;
        let answer = match &connected {
            Ok(_) => CONNECTED,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => REFUSED,
            Err(_) => FAILED,
        };
        if let (Ok(()), Ok(PeerConnection { stream, in_use })) =
            (tunnel.write_u8(answer).await, connected)
        {
            join(stream, tunnel, std::future::pending()).await;
            drop(in_use);
        }
    }
}

/// A reset of one resets the other, as does `give_up`.
async fn join(mut stream: TcpStream, mut tunnel: Tunnel, give_up: impl Future<Output = ()>) {
    let copying =
        copy_bidirectional_with_sizes(&mut stream, &mut tunnel, BUFFER_BYTES, BUFFER_BYTES);
    let is_whole = tokio::select! {
        copied = copying => copied.is_ok(),
        () = give_up => false,
    };
    if !is_whole {
        let _ = stream.set_zero_linger();
        tunnel.reset();
    }
}

/// The relay splices TCP, and tells a reset from an end by it.
async fn socket_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let near = TcpStream::connect(listener.local_addr()?).await?;
    loop {
        let (far, address) = listener.accept().await?;
        // Any user of this host can connect there too.
        if address == near.local_addr()? {
            return far.set_nodelay(true).map(|()| (near, far));
        }
    }
}

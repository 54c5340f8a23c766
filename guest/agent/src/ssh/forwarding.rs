//! Forwarded connections, in both directions. Those that leave the guest are under its policy.

use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Once;
use std::time::Duration;

use russh::server::{ChannelOpenHandle, Handle, Msg};
use russh::{Channel, ChannelOpenFailure};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// After a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Those of `ssh -R`, by the address and port that the client knows. Dropping one closes it.
#[derive(Default)]
pub(super) struct Listeners(HashMap<(String, u32), JoinSet<()>>);

impl Listeners {
    /// Returns the port, which the kernel chooses if it is zero.
    pub(super) async fn add(
        &mut self,
        address: &str,
        port: u32,
        client: Handle,
    ) -> io::Result<u16> {
        let port = u16::try_from(port).map_err(io::Error::other)?;
        let (first, second): (IpAddr, Option<IpAddr>) = match address {
            "localhost" => (Ipv4Addr::LOCALHOST.into(), Some(Ipv6Addr::LOCALHOST.into())),
            "" | "*" => (Ipv4Addr::UNSPECIFIED.into(), None),
            other => (other.parse().map_err(io::Error::other)?, None),
        };
        let mut listeners = vec![TcpListener::bind((first, port)).await?];
        let port = listeners[0].local_addr()?.port();
        if let Some(second) = second {
            listeners.extend(TcpListener::bind((second, port)).await);
        }
        let serve = |listener| accept(listener, address.into(), port.into(), client.clone());
        self.0.insert(
            (address.into(), port.into()),
            listeners.into_iter().map(serve).collect(),
        );
        Ok(port)
    }

    pub(super) fn remove(&mut self, address: &str, port: u32) -> bool {
        self.0.remove(&(address.into(), port)).is_some()
    }
}

async fn accept(listener: TcpListener, address: String, port: u32, client: Handle) {
    loop {
        let Ok((mut stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (client, address) = (client.clone(), address.clone());
        tokio::spawn(async move {
            let opening = client.channel_open_forwarded_tcpip(
                address,
                port,
                peer.ip().to_string(),
                peer.port().into(),
            );
            if let Ok(channel) = opening.await {
                let _ = copy_bidirectional(&mut stream, &mut channel.into_stream()).await;
            }
        });
    }
}

/// For `ssh -L` and `-D`.
pub(super) async fn carry(
    channel: Channel<Msg>,
    reply: ChannelOpenHandle,
    connecting: impl Future<Output = io::Result<impl AsyncRead + AsyncWrite + Unpin>>,
) {
    let Ok(mut stream) = connecting.await else {
        return reply.reject(ChannelOpenFailure::ConnectFailed).await;
    };
    reply.accept().await;
    let _ = copy_bidirectional(&mut stream, &mut channel.into_stream()).await;
}

pub(super) async fn connect(host: String, port: u32) -> io::Result<TcpStream> {
    use_own_resolver();
    let stream = TcpStream::connect((host, u16::try_from(port).map_err(io::Error::other)?)).await?;
    stream.set_nodelay(true).map(|()| stream)
}

/// Any other source in the image's nsswitch.conf would have this static program load its libraries.
fn use_own_resolver() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: both are C strings, and no lookup has begun.
        _ = unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) }
    });
}

//! Finds out what each TCP connection speaks, and sends it on its way.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use postern_netpolicy::{GATEWAY_V4, Host, Hostname, Layer, Protocol, VOLUME_PORT};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::RETRY_PAUSE;
use super::splice::{refuse_tls, splice_nameless, splice_tls};
use crate::gate::{Claim, Refusal, Visibility};
use crate::http::{self, Version};
use crate::journal::Entry;
use crate::postgres;
use crate::sandbox::Sandbox;
use crate::sniff::{ClientHello, MAX_OPENING, Opening, classify};
use crate::socket::Socket;

/// How long a client may be silent before it is taken to wait for the server to speak.
const SERVER_FIRST_TIMEOUT: Duration = Duration::from_millis(100);
/// The same on the web's ports, where servers never speak first.
const WEB_SERVER_FIRST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a client that will be refused has to show in which protocol.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a client has to say a name that would admit it.
const NAME_TIMEOUT: Duration = Duration::from_secs(30);
const OVERFLOW_LIFETIME: Duration = Duration::from_secs(5);
/// A mount has one, and for a moment the one before it.
const MAX_MOUNT_CONNECTIONS: usize = 32;

pub(crate) async fn serve_tcp(sandbox: Arc<Sandbox>) {
    let mounts = Arc::new(Semaphore::new(MAX_MOUNT_CONNECTIONS));
    loop {
        let accepted = sandbox.network.accept().await;
        if let Err(error) =
            accepted.and_then(|(stream, to)| hand_over(&sandbox, &mounts, stream, to))
        {
            tracing::debug!(sandbox = sandbox.id, %error, "cannot accept a connection");
            sleep(RETRY_PAUSE).await;
        }
    }
}

fn hand_over(
    sandbox: &Arc<Sandbox>,
    mounts: &Arc<Semaphore>,
    stream: TcpStream,
    dialled: SocketAddr,
) -> io::Result<()> {
    let _shard = sandbox.broker.shards.pick().enter();
    let stream = TcpStream::from_std(stream.into_std()?)?;
    let dialled = SocketAddr::new(dialled.ip().to_canonical(), dialled.port());
    if dialled == (GATEWAY_V4, VOLUME_PORT).into() {
        serve_mount(sandbox, mounts, stream);
    } else {
        let sandbox = sandbox.clone();
        Arrival { sandbox, dialled }.start(Socket::new(stream));
    }
    Ok(())
}

/// It takes no slot, since a mount must not keep its sandbox awake.
fn serve_mount(sandbox: &Sandbox, mounts: &Arc<Semaphore>, stream: TcpStream) {
    if let (Some(serve), Ok(turn)) = (
        sandbox.broker.volumes.get(),
        mounts.clone().try_acquire_owned(),
    ) {
        let serving = serve(&sandbox.id, stream);
        sandbox.tasks.spawn(async move {
            serving.await;
            drop(turn);
        });
    }
}

struct Arrival {
    sandbox: Arc<Sandbox>,
    dialled: SocketAddr,
}

impl Arrival {
    fn start(self, mut guest: Socket) {
        let sandbox = self.sandbox.clone();
        let slots = &sandbox.gate.slots;
        let (slot, over_limit) = match slots.take() {
            Ok(slot) => (slot, None),
            Err(refusal) => match slots.take_overflow() {
                Some(slot) => (slot, Some(refusal)),
                None => return self.refuse_nameless(guest, &refusal),
            },
        };
        guest.occupy(slot);
        // An error here is the guest's own connection failing before it asked for anything.
        sandbox.tasks.spawn(async move {
            match over_limit {
                None => drop(self.serve(guest).await),
                Some(refusal) => {
                    drop(timeout(OVERFLOW_LIFETIME, self.refuse_over_limit(guest, refusal)).await);
                }
            }
        });
    }

    async fn serve(&self, mut guest: Socket) -> io::Result<()> {
        if self.dialled.ip() == GATEWAY_V4 {
            http::serve_info(&self.sandbox, guest).await;
            return Ok(());
        }
        if let Some(caller) = postgres::Caller::at(&self.sandbox, self.dialled) {
            return Box::pin(caller.serve(guest)).await;
        }
        let time_limit = match self.dialled.port() {
            80 | 443 => WEB_SERVER_FIRST_TIMEOUT,
            _ => SERVER_FIRST_TIMEOUT,
        };
        let mut opening = sniff(&mut guest, time_limit).await?;
        if opening == Some(Opening::Undecided) || opening.is_none() {
            let admitted = self.sandbox.gate.judge(&self.claim(None)).is_ok();
            if !admitted && self.a_name_would_admit() {
                opening = sniff(&mut guest, NAME_TIMEOUT).await?;
                if opening.is_none() {
                    // A spare connection that the client never used is no denial.
                    return Ok(());
                }
            } else if !admitted {
                opening = sniff(&mut guest, REFUSAL_TIMEOUT).await?;
            }
        }
        if let None | Some(Opening::Undecided | Opening::Opaque) = opening {
            let Some(rewound) = splice_nameless(&self.sandbox, guest, &self.claim(None)).await
            else {
                return Ok(());
            };
            guest = rewound;
            opening = sniff(&mut guest, NAME_TIMEOUT).await?;
        }
        match opening {
            Some(Opening::Http1) => self.serve_http(guest, Version::Http1, None).await,
            Some(Opening::Http2) => self.serve_http(guest, Version::Http2, None).await,
            Some(Opening::Tls(hello)) => self.serve_tls(guest, hello).await,
            _ => {
                let refusal = Refusal::malformed("the TLS ClientHello is malformed or incomplete");
                self.refuse_tls(guest, None, &refusal).await;
            }
        }
        Ok(())
    }

    /// Tells a connection over the limit so, in its own protocol.
    async fn refuse_over_limit(&self, mut guest: Socket, refusal: Refusal) -> io::Result<()> {
        if self.dialled.ip() == GATEWAY_V4 {
            http::serve_info(&self.sandbox, guest).await;
            return Ok(());
        }
        match sniff(&mut guest, REFUSAL_TIMEOUT).await? {
            Some(Opening::Http1) => self.serve_http(guest, Version::Http1, Some(refusal)).await,
            Some(Opening::Http2) => self.serve_http(guest, Version::Http2, Some(refusal)).await,
            Some(Opening::Tls(hello)) => self.refuse_tls(guest, hello.name, &refusal).await,
            _ => self.refuse_nameless(guest, &refusal),
        }
        Ok(())
    }

    async fn serve_http(&self, guest: Socket, version: Version, refusal: Option<Refusal>) {
        http::serve_plain(&self.sandbox, guest, self.dialled, version, refusal).await;
    }

    async fn serve_tls(&self, guest: Socket, hello: ClientHello) {
        if hello.offers_ech && hello.name.is_none() {
            let refusal = Refusal::malformed("the ClientHello is encrypted and names no server");
            return self.refuse_tls(guest, None, &refusal).await;
        }
        let claim = self.claim(hello.name.clone());
        let Some((guest, refusal)) = splice_tls(&self.sandbox, guest, &claim).await else {
            return;
        };
        let host = (hello.name.clone()).map_or(Host::Address(self.dialled.ip()), Host::Name);
        if let Some(refusal) = refusal {
            return http::refuse_inside_tls(&self.sandbox, guest, host, self.dialled, refusal)
                .await;
        }
        let inspected = Claim {
            visibility: Visibility::Inspected,
            ..claim
        };
        match self.sandbox.gate.admit(inspected) {
            Ok(pass) => http::intercept(&self.sandbox, guest, host, pass).await,
            Err(refusal) => self.refuse_tls(guest, hello.name, &refusal).await,
        }
    }

    async fn refuse_tls(&self, guest: Socket, name: Option<Hostname>, refusal: &Refusal) {
        let entry = Entry::new(&self.sandbox, Layer::Tls, &self.claim(name));
        refuse_tls(guest, entry, refusal).await;
    }

    fn refuse_nameless(&self, guest: Socket, refusal: &Refusal) {
        Entry::new(&self.sandbox, Layer::Tcp, &self.claim(None)).refused(refusal);
        guest.reset();
    }

    fn a_name_would_admit(&self) -> bool {
        let names = self.sandbox.network.names_for(self.dialled.ip());
        names.into_iter().any(|name| {
            let mut claim = self.claim(Some(name));
            claim.visibility = Visibility::Inspected;
            self.sandbox.gate.judge(&claim).is_ok()
        })
    }

    fn claim(&self, name: Option<Hostname>) -> Claim {
        self.sandbox.claim(Protocol::Tcp, name, self.dialled)
    }
}

/// Reads until the protocol is known or `time_limit` runs out, then puts the bytes back.
/// `None` means that the client finished without sending anything.
async fn sniff(guest: &mut Socket, time_limit: Duration) -> io::Result<Option<Opening>> {
    let start = Instant::now();
    let mut bytes = Vec::with_capacity(4096);
    let mut opening = Opening::Undecided;
    while bytes.len() < MAX_OPENING {
        let deadline = match opening {
            Opening::Undecided => start + time_limit,
            Opening::PartialTls => start + NAME_TIMEOUT,
            _ => break,
        };
        match timeout_at(deadline, guest.read_buf(&mut bytes)).await {
            Ok(Ok(0)) if bytes.is_empty() => return Ok(None),
            Ok(Ok(0)) | Err(_) => break,
            Ok(Ok(_)) => opening = classify(&bytes),
            Ok(Err(error)) => return Err(error),
        }
    }
    guest.unread(bytes);
    Ok(Some(opening))
}

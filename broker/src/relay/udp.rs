//! Relays UDP, one flow for each pair of guest port and destination.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_netpolicy::{Layer, Protocol, is_stand_in};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::RETRY_PAUSE;
use crate::dial::{Failure, candidates};
use crate::gate::{Claim, Direction, Pass, Reason, Refusal};
use crate::journal::Entry;
use crate::sandbox::Sandbox;
use crate::sniff::quic;

const MAX_FLOWS: usize = 256;
const MAX_DATAGRAM: usize = 64 * 1024;
/// Datagrams wait while their flow is set up or throttled; past these bounds they are dropped.
const QUEUE_LENGTH: usize = 128;
const QUEUED_BYTES: usize = 2 * 1024 * 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

struct Datagram {
    bytes: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

struct FlowHandle {
    queue: mpsc::Sender<Datagram>,
    last_use: Instant,
    /// Ends the flow when this handle is dropped, even one that waits for a lookup.
    _evict: DropGuard,
}

pub(crate) async fn serve_udp(sandbox: Arc<Sandbox>) {
    let room = Arc::new(Semaphore::new(QUEUED_BYTES));
    let mut flows = HashMap::<(SocketAddr, SocketAddr), FlowHandle>::new();
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        let (length, guest, dialled) = match sandbox.network.receive(&mut buffer).await {
            Ok(received) => received,
            Err(error) => {
                tracing::debug!(sandbox = sandbox.id, %error, "cannot receive a datagram");
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        let key = (guest, dialled);
        if flows.get(&key).is_none_or(|flow| flow.queue.is_closed()) {
            make_room(&mut flows, sandbox.gate.slots.limit());
            flows.insert(key, Flow::start(&sandbox, guest, dialled));
        }
        if let Some(flow) = flows.get_mut(&key)
            && let Ok(_room) = room.clone().try_acquire_many_owned(length as u32)
        {
            flow.last_use = Instant::now();
            let bytes = buffer[..length].to_vec();
            let _ = flow.queue.try_send(Datagram { bytes, _room });
        }
    }
}

/// Nothing tells when a client is done with a flow, so the one unused for longest gives way.
fn make_room(flows: &mut HashMap<(SocketAddr, SocketAddr), FlowHandle>, connection_limit: u32) {
    flows.retain(|_, flow| !flow.queue.is_closed());
    while flows.len() >= MAX_FLOWS.min(connection_limit as usize) {
        let Some((&oldest, _)) = flows.iter().min_by_key(|(_, flow)| flow.last_use) else {
            return;
        };
        flows.remove(&oldest);
    }
}

struct Flow {
    sandbox: Arc<Sandbox>,
    guest: SocketAddr,
    dialled: SocketAddr,
    claim: Claim,
    entry: Entry,
}

impl Flow {
    fn start(sandbox: &Arc<Sandbox>, guest: SocketAddr, dialled: SocketAddr) -> FlowHandle {
        let claim = sandbox.claim(Protocol::Udp, None, dialled);
        let flow = Flow {
            sandbox: sandbox.clone(),
            guest,
            dialled,
            entry: Entry::new(sandbox, Layer::Udp, &claim),
            claim,
        };
        let (queue, datagrams) = mpsc::channel(QUEUE_LENGTH);
        let evicted = CancellationToken::new();
        let _evict = evicted.clone().drop_guard();
        sandbox.tasks.spawn(async move {
            match evicted.run_until_cancelled(flow.run(datagrams)).await {
                Some(Ok(())) => flow.entry.ended("closed"),
                Some(Err(failure)) => flow.entry.failed(&failure),
                None => flow.entry.ended("closed to make room for a newer flow"),
            }
        });
        FlowHandle {
            queue,
            last_use: Instant::now(),
            _evict,
        }
    }

    async fn run(&self, datagrams: mpsc::Receiver<Datagram>) -> Result<(), Failure> {
        let mut claim = self.claim.clone();
        let admission = self.sandbox.judge_or_ask(&mut claim, &self.entry).await?;
        self.entry.admitted(&admission);
        let claims = candidates(&self.sandbox, &claim, &admission.route).await?;
        let mut failure = Failure::Broken(io::ErrorKind::HostUnreachable.into());
        for claim in claims {
            let pass = self.sandbox.gate.admit(claim)?;
            match open(&pass).await {
                Ok(origin) => {
                    let relaying = self.relay(&pass, origin, datagrams);
                    return self.entry.follow(&pass, relaying).await;
                }
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }

    async fn relay(
        &self,
        pass: &Pass,
        origin: UdpSocket,
        mut datagrams: mpsc::Receiver<Datagram>,
    ) -> Result<(), Failure> {
        let to_guest = self.sandbox.network.reply_socket(self.dialled)?;
        loop {
            tokio::select! {
                Some(Datagram { bytes, _room }) = datagrams.recv() => {
                    if let Some(reply) = quic::refusal(&bytes)
                        && !self.sandbox.gate.allows_quic(pass)
                    {
                        to_guest.send_to(&reply, self.guest).await?;
                        return Err(Refusal::new(Reason::Quic).into());
                    }
                    pass.carry(Direction::Up, bytes.len()).await?;
                    origin.send(&bytes).await?;
                    self.entry.count(Direction::Up, bytes.len());
                    self.sandbox.gate.slots.touch();
                }
                ready = origin.ready(Interest::READABLE | Interest::ERROR) => {
                    if ready?.is_error() {
                        let error = origin.take_error()?;
                        return Err(error.unwrap_or(io::ErrorKind::Other.into()).into());
                    }
                    // Allocated late, so that quiet flows hold no buffer.
                    let mut bytes = Vec::with_capacity(MAX_DATAGRAM);
                    match origin.try_recv_buf(&mut bytes) {
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                        received => received?,
                    };
                    pass.carry(Direction::Down, bytes.len()).await?;
                    to_guest.send_to(&bytes, self.guest).await?;
                    self.entry.count(Direction::Down, bytes.len());
                }
                () = sleep(IDLE_TIMEOUT) => return Ok(()),
            }
        }
    }
}

async fn open(pass: &Pass) -> io::Result<UdpSocket> {
    if pass.claim().peer().is_some() {
        return Err(io::Error::other("a private network carries only TCP"));
    }
    if is_stand_in(pass.address().ip()) {
        return Err(io::Error::other(
            "only the upstream proxy can resolve this name, and it carries no UDP",
        ));
    }
    let any: IpAddr = match pass.address() {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(pass.address()).await?;
    Ok(socket)
}

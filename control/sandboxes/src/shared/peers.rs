//! Private networks. One is only a name that sandboxes of one owner have in common.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::libc;
use postern_common::names::{Qualified, SandboxId, check_name};
use postern_common::{Error, Result};
use postern_netpolicy::{PeerConnection, Peers, peer_host};
use postern_protocol::{AGENT_PORT, INTERPRETER_PORT};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::Nodes;
use crate::{NewSandbox, Sandbox, Sandboxes};

const MAX_NETWORKS: usize = 16;
/// How often a peer may leave this node under one connection.
const MAX_MOVES: usize = 4;
const RECHECK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct PrivateNetworks {
    sandboxes: Arc<Sandboxes>,
    nodes: Option<Arc<dyn Nodes>>,
    /// When the last catching up began. Guests cause it, so one serves all who wait.
    caught_up: tokio::sync::Mutex<Instant>,
}

impl Sandbox {
    pub fn networks(&self) -> BTreeSet<String> {
        self.status.lock().settings.networks.clone()
    }

    fn is_peer_of(&self, other: &Sandbox) -> bool {
        self.owner == other.owner
            && !self.networks().is_disjoint(&other.networks())
            && self.shares_its_binding_with(other)
            && other.shares_its_binding_with(self)
    }

    /// A bound key could otherwise get out through a peer with a wider policy.
    fn shares_its_binding_with(&self, other: &Sandbox) -> bool {
        self.binding().is_none_or(|it| other.is_bound_to(&it))
    }

    fn binding(&self) -> Option<Qualified> {
        self.status.lock().settings.narrowing.binding.clone()
    }
}

impl PrivateNetworks {
    pub fn new(sandboxes: Arc<Sandboxes>, nodes: Option<Arc<dyn Nodes>>) -> PrivateNetworks {
        PrivateNetworks {
            sandboxes,
            nodes,
            caught_up: Instant::now().into(),
        }
    }

    async fn find(&self, caller: &str, peer: &str) -> Option<Arc<Sandbox>> {
        let all = &self.sandboxes;
        let caller = all.by_id(caller).filter(|it| !it.networks().is_empty())?;
        let known = || {
            let named = all.by_name(&Qualified::new(&caller.owner, peer));
            all.by_id(peer)
                .into_iter()
                .chain(named)
                .find(|it| it.is_peer_of(&caller))
        };
        if let (None, Some(nodes)) = (known(), &self.nodes) {
            let asked = Instant::now();
            let mut caught_up = self.caught_up.lock().await;
            if *caught_up < asked {
                *caught_up = Instant::now();
                nodes.clone().catch_up().await;
            }
        }
        known()
    }
}

#[async_trait::async_trait]
impl Peers for PrivateNetworks {
    async fn exists(&self, caller: &str, peer: &str) -> bool {
        self.find(caller, peer).await.is_some()
    }

    async fn connect(&self, caller: &str, peer: &str, port: u16) -> io::Result<PeerConnection> {
        let peer = self.find(caller, peer).await.ok_or_else(unknown)?;
        let connection = self.reach(&peer.id, port).await?;
        let caller = self.sandboxes.by_id(caller).ok_or_else(unknown)?;
        if caller.binding().is_none() && peer.binding().is_none() {
            return Ok(connection);
        }
        // Another policy can take either of them out of the other's binding.
        let (all, ids) = (self.sandboxes.clone(), [caller.id.clone(), peer.id.clone()]);
        reset_when(connection.stream, async move {
            let _in_use = connection.in_use;
            while let [Some(caller), Some(peer)] = ids.each_ref().map(|id| all.by_id(id))
                && caller.is_peer_of(&peer)
            {
                drop((caller, peer));
                tokio::time::sleep(RECHECK_EVERY).await;
            }
        })
    }
}

impl PrivateNetworks {
    async fn reach(&self, id: &SandboxId, port: u16) -> io::Result<PeerConnection> {
        for _ in 0..MAX_MOVES {
            if let Some(nodes) = self.nodes.clone()
                && let Some(remote) = nodes.connect(id, port).await?
            {
                return Ok(remote);
            }
            let peer = self.sandboxes.by_id(id).ok_or_else(unknown)?;
            match connect_to_peer(&peer, port).await {
                Err(_) if !peer.is_here() => {}
                outcome => return outcome,
            }
        }
        Err(ErrorKind::HostUnreachable.into())
    }
}

fn unknown() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "no such peer")
}

/// To a sandbox of this node. As on any network, a server that is bound to loopback stays out of reach.
pub async fn connect_to_peer(peer: &Sandbox, port: u16) -> io::Result<PeerConnection> {
    // Both trust whoever reaches them.
    if [AGENT_PORT, INTERPRETER_PORT].contains(&port) {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let lease = peer.lease().await.map_err(|cause| {
        // The cause may name hosts and paths, which the caller should not see.
        tracing::debug!("sandbox {}: not woken for a peer: {cause}", peer.id);
        io::Error::other(format!(
            "the peer did not wake; `postern wake {}` shows why",
            peer.id
        ))
    })?;
    let stream = lease.connect_from_outside(port).await?;
    reset_when(stream, async move { lease.ended().cancelled().await })
}

/// `end` is dropped once the connection is no longer in use.
fn reset_when(
    stream: TcpStream,
    end: impl Future<Output = ()> + Send + 'static,
) -> io::Result<PeerConnection> {
    let socket = stream.as_fd().try_clone_to_owned()?;
    let unused = CancellationToken::new();
    let in_use = unused.clone().drop_guard();
    tokio::spawn(async move {
        if unused.run_until_cancelled(end).await.is_some() {
            reset(&socket);
        }
    });
    Ok(PeerConnection { stream, in_use })
}

/// For every descriptor of the socket. A frozen guest would neither answer nor close it.
fn reset(socket: &OwnedFd) {
    let nowhere = libc::sockaddr {
        sa_family: libc::AF_UNSPEC as _,
        sa_data: [0; 14],
    };
    // SAFETY: the call reads one address of the given size.
    unsafe {
        libc::connect(
            socket.as_raw_fd(),
            &raw const nowhere,
            size_of_val(&nowhere) as _,
        )
    };
}

pub(super) fn check(new: &NewSandbox) -> Result<()> {
    let networks = &new.settings.networks;
    if networks.len() > MAX_NETWORKS {
        return Err(Error::Invalid(format!(
            "a sandbox joins at most {MAX_NETWORKS} networks"
        )));
    }
    networks
        .iter()
        .try_for_each(|name| check_name("network", name))?;
    match &new.name {
        Some(name) if !networks.is_empty() && peer_host(name).is_none() => {
            Err(Error::Invalid(format!(
                "on a network, {name:?} would be a host's name; choose one in lower case, with no dot, and not \"host\""
            )))
        }
        _ => Ok(()),
    }
}

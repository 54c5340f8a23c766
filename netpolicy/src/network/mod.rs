//! A sandbox's network: a namespace with one link, one nftables table and no way out.
//!
//! Whatever the table admits arrives at sockets that the gateway holds, so without the gateway
//! nothing passes.

mod addresses;
mod error;
mod firewall;
mod host;
mod link;
mod names;
mod namespace;
mod netlink;
mod nft;
mod openings;
mod packet;
mod peers;
mod ranges;
mod refusals;
mod ruleset;
mod services;
mod setup;
mod sockets;
mod spare;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use chrono::Utc;
use parking_lot::Mutex;
use socket2::Type;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio_util::sync::CancellationToken;

pub use self::addresses::{
    GATEWAY_MAC, GATEWAY_V4, GATEWAY_V6, GUEST_MAC, GUEST_V4, GUEST_V6, INFO_HOST, VOLUME_PORT,
};
pub use self::error::NetworkError;
use self::error::cannot;
pub(crate) use self::firewall::{Admission, Firewall};
pub use self::host::HostAddresses;
pub use self::names::SavedNames;
pub use self::namespace::Namespace;
pub use self::packet::{Attempt, parse_packet};
pub use self::peers::{PeerConnection, Peers, peer_host};
use self::refusals::Recorder;
pub(crate) use self::ruleset::is_deliverable;
pub use self::services::Services;
use self::setup::{Device, LinkDescriptors};
use self::sockets::RelaySockets;
use self::spare::SpareKind;
pub use self::spare::Spares;
use crate::dns::{Filter, serve};
use crate::log::Feed;
use crate::tasks::Tasks;
use crate::{Hostname, Rules};

/// How the guest is attached.
pub enum Link {
    /// For a VM: see [`Network::take_tap`].
    Tap,
    /// To a new namespace: see [`Network::guest_namespace`].
    Veth,
    /// For a guarded command: to its namespace, in place of a former gateway's link, or as `Veth`.
    Command(Option<Namespace>),
    /// The namespace of a VM that outlived its gateway.
    Adopt(Namespace),
}

pub struct Network {
    namespace: Namespace,
    guest_namespace: Option<Namespace>,
    tap: Mutex<Option<OwnedFd>>,
    firewall: Arc<Firewall>,
    relay: ArcSwapOption<RelaySockets>,
    tasks: Tasks,
    /// Taken by the teardown, which closes their sockets where it may block.
    recorders: Mutex<Option<Vec<Arc<Recorder>>>>,
    torn_down: CancellationToken,
    is_commands: bool,
    /// What its teardown refills.
    spares: Option<(Arc<Spares>, SpareKind)>,
}

impl Network {
    /// The rules are in force on return. On an error no link exists for a guest to use.
    pub async fn start(
        sandbox: &str,
        link: Link,
        rules: Arc<Rules>,
        names: SavedNames,
        services: Services,
    ) -> Result<Network, NetworkError> {
        let create = async || {
            let created = Namespace::create().await;
            created.map_err(cannot("create a network namespace"))
        };
        let plan = rules.kernel_plan(Utc::now());
        let is_commands = matches!(link, Link::Command(_));
        let spares = match link {
            Link::Command(None) => Some((services.spares.clone(), SpareKind::Veth)),
            Link::Tap => Some((services.spares.clone(), SpareKind::Tap)),
            Link::Veth | Link::Command(Some(_)) | Link::Adopt(_) => None,
        };
        let spare = spares
            .as_ref()
            .and_then(|(spares, kind)| spares.take(*kind, &plan));
        let (namespace, device) = match link {
            _ if let Some(spare) = spare => (
                spare.namespace,
                Device::Spare(spare.guest, spare.descriptors),
            ),
            Link::Tap => (create().await?, Device::Tap),
            Link::Veth | Link::Command(None) => (create().await?, Device::VethTo(create().await?)),
            Link::Command(Some(guest)) => {
                let removed = guest.run(link::remove_veth).await;
                removed.map_err(cannot("remove the command's former link"))?;
                (create().await?, Device::VethTo(guest))
            }
            Link::Adopt(namespace) => (namespace, Device::Existing),
        };
        let guest_namespace = match &device {
            Device::VethTo(guest) => Some(guest.clone()),
            Device::Spare(guest, _) => guest.clone(),
            Device::Tap | Device::Existing => None,
        };
        let (descriptors, firewall) = namespace
            .run(move || Ok(setup::fill(device, rules, &plan, names)))
            .await
            .map_err(cannot("enter the sandbox's network namespace"))??;

        let network = Network {
            namespace,
            guest_namespace,
            tap: Mutex::default(),
            firewall: Arc::new(firewall),
            relay: ArcSwapOption::empty(),
            tasks: Tasks::default(),
            recorders: Mutex::new(Some(Vec::new())),
            torn_down: CancellationToken::new(),
            is_commands,
            spares,
        };
        let served = network.serve(sandbox, descriptors, services);
        served.map_err(cannot("watch the sandbox's sockets"))?;
        Ok(network)
    }

    /// The gateway's side of the link, where the worker runs.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The tap, once: non-blocking, with `IFF_NO_PI` and `IFF_VNET_HDR`.
    pub fn take_tap(&self) -> Option<OwnedFd> {
        self.tap.lock().take()
    }

    /// The far side of a veth link, with its addresses, routes and loopback set up.
    pub fn guest_namespace(&self) -> Option<&Namespace> {
        self.guest_namespace.as_ref()
    }

    /// Connects to a port of the guest.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.until_closed(async {
            let socket = self.namespace.run(TcpSocket::new_v4).await?;
            socket.set_nodelay(true)?;
            socket.connect((GUEST_V4, port).into()).await
        })
        .await
    }

    /// Replaces the rules atomically. The kernel and the DNS filter enforce them on return; open
    /// TCP connections are the relay's to close. On an error the old rules stay.
    pub async fn apply(&self, rules: Arc<Rules>) -> Result<(), NetworkError> {
        self.firewall.replace(&self.namespace, rules).await
    }

    /// The next admitted connection, and what the guest dialled. Cancel-safe.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let relay = self.relay.load_full().ok_or_else(closed)?;
        self.until_closed(relay.accept()).await
    }

    /// The next admitted datagram: its length, its sender, and what that dialled. Cancel-safe.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr, SocketAddr)> {
        let relay = self.relay.load_full().ok_or_else(closed)?;
        self.until_closed(relay.receive(buffer)).await
    }

    /// A socket whose datagrams seem to come from `dialled`. Use `send_to`: once connected, it
    /// would take the flow's datagrams away from [`Network::receive`].
    pub fn reply_socket(&self, dialled: SocketAddr) -> io::Result<UdpSocket> {
        let open = || sockets::transparent(dialled, Type::DGRAM);
        UdpSocket::from_std(self.namespace.run_blocking(open)?.into())
    }

    /// The names that an address was handed out for, newest first. The rules may have changed
    /// since.
    pub fn names_for(&self, address: IpAddr) -> Vec<Hostname> {
        self.firewall.names_for(address)
    }

    pub fn saved_names(&self) -> SavedNames {
        self.firewall.saved_names()
    }

    /// Ends every task and closes every socket, as dropping does without waiting. The namespace
    /// goes with its last user: this value, a worker, or a connection that it gave out.
    ///
    /// A command waits for this as it exits, so its netfilter sockets close afterwards.
    pub async fn close(&self) {
        self.start_teardown();
        self.torn_down.cancelled().await;
    }

    fn serve(
        &self,
        sandbox: &str,
        descriptors: LinkDescriptors,
        services: Services,
    ) -> io::Result<()> {
        *self.tap.lock() = descriptors.tap;
        let relay = RelaySockets::register(descriptors.relay)?;
        self.relay.store(Some(Arc::new(relay)));

        let (tcp, udp) = descriptors.dns.register()?;
        let filter = Filter::new(sandbox, self.firewall.clone(), services.clone());
        serve(filter, tcp, udp, &self.tasks);

        for socket in descriptors.refusals {
            let recorder =
                Recorder::register(sandbox, socket, self.firewall.clone(), services.clone())?;
            self.recorders
                .lock()
                .get_or_insert_default()
                .push(recorder.clone());
            self.tasks.spawn(recorder.run());
        }
        Ok(())
    }

    async fn until_closed<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.tasks.until_stopped(work).await.ok_or_else(closed)?
    }

    /// Closing a tap or a netfilter socket blocks for tens of milliseconds.
    fn start_teardown(&self) {
        let Some(recorders) = self.recorders.lock().take() else {
            return;
        };
        self.tasks.stop();
        self.relay.store(None);
        let (tap, firewall, tasks) = (self.take_tap(), self.firewall.clone(), self.tasks.clone());
        let done = self.torn_down.clone().drop_guard();
        let (is_commands, spares) = (self.is_commands, self.spares.clone());
        let started = self.namespace.run_detached(move || {
            tasks.wait_blocking();
            recorders.iter().for_each(|recorder| recorder.catch_up());
            let done = (!is_commands).then_some(done);
            firewall.close();
            recorders.into_iter().for_each(Recorder::close);
            drop(tap);
            link::hasten_teardown()?;
            drop(done);
            if let Some((spares, kind)) = spares {
                spares.refill(kind, &firewall.rules().kernel_plan(Utc::now()));
            }
            Ok(())
        });
        if let Err(error) = started {
            tracing::warn!("closed a sandbox's network on the calling thread: {error}");
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.start_teardown();
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, NetworkError::Closed)
}

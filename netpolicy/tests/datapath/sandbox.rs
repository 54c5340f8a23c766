//! A sandbox's network, seen from both of its ends.

use std::fs::File;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;
use std::process::Output;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hickory_proto::op::{Edns, Message, Query};
use hickory_proto::rr::{Name, RecordType};
use postern_harness::{World, within_deadline};
use postern_netpolicy::{
    DecisionLog, GATEWAY_V4, HostAddresses, Link, LogConfig, LogQuery, Namespace, Network, Policy,
    Record, Resolver, Rules, SavedNames, Services,
};
use prometheus::Registry;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

pub const ID: &str = "sb1";

pub fn rules(policy: &str) -> Result<Arc<Rules>> {
    Ok(Arc::new(
        Policy::parse("test.yaml", policy.as_bytes())?.into(),
    ))
}

pub fn ip(address: &str) -> IpAddr {
    address.parse().unwrap()
}

/// Runs a test body in the host namespace of a new world.
pub fn in_world(body: impl AsyncFnOnce(&World) -> Result<()>) -> Result<()> {
    let world = World::start()?;
    world.run(async { within_deadline("the test", body(&world)).await? })
}

pub fn services(world: &World, upstream: SocketAddr, registry: &Registry) -> Result<Services> {
    // By a descriptor, so that a record that comes after the test cannot make the folder again.
    let dir = File::open(tempfile::tempdir_in(world.dir())?.keep())?.into_raw_fd();
    let dir = PathBuf::from(format!("/proc/self/fd/{dir}"));
    Ok(Services {
        resolver: Resolver::new(&[upstream])?,
        log: DecisionLog::open(&dir, LogConfig::default(), registry)?,
        host: Arc::new(HostAddresses::new()?),
        spares: Default::default(),
        peers: Default::default(),
    })
}

pub struct Sandbox {
    pub network: Network,
    pub guest: Namespace,
    pub services: Services,
}

impl Sandbox {
    pub async fn start(world: &World, policy: &str) -> Result<Sandbox> {
        let services = services(world, world.dns().address(), &Registry::new())?;
        Sandbox::with(services, policy, SavedNames::default()).await
    }

    pub async fn with(services: Services, policy: &str, names: SavedNames) -> Result<Sandbox> {
        let network =
            Network::start(ID, Link::Veth, rules(policy)?, names, services.clone()).await?;
        Ok(Sandbox {
            guest: network.guest_namespace().context("no guest")?.clone(),
            network,
            services,
        })
    }

    pub async fn apply(&self, policy: &str) -> Result<()> {
        Ok(self.network.apply(rules(policy)?).await?)
    }

    pub async fn dial(&self, destination: SocketAddr) -> std::io::Result<TcpStream> {
        let open = if destination.is_ipv4() {
            TcpSocket::new_v4
        } else {
            TcpSocket::new_v6
        };
        self.guest.run(open).await?.connect(destination).await
    }

    pub async fn udp_to(&self, destination: SocketAddr) -> Result<UdpSocket> {
        let any = if destination.is_ipv4() {
            IpAddr::from([0; 4])
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = self
            .guest
            .run(move || std::net::UdpSocket::bind((any, 0)))
            .await?;
        socket.set_nonblocking(true)?;
        socket.connect(destination)?;
        Ok(UdpSocket::from_std(socket)?)
    }

    /// True if `ip:port` or `udp://ip:port` reaches the gateway, false if it is refused at once.
    pub async fn admits(&self, target: &str) -> Result<bool> {
        if let Some(destination) = target.strip_prefix("udp://") {
            return self
                .datagram_passes(&self.udp_to(destination.parse()?).await?)
                .await;
        }
        let destination = target.parse()?;
        match self.dial(destination).await {
            Ok(_client) => {
                let (_, dialled) = self.network.accept().await?;
                ensure!(dialled == destination, "{destination} arrived as {dialled}");
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(false),
            Err(error) => bail!("{target}: {error}"),
        }
    }

    pub async fn datagram_passes(&self, socket: &UdpSocket) -> Result<bool> {
        socket.send(b"ping").await?;
        let mut buffer = [0; 16];
        tokio::select! {
            received = self.network.receive(&mut buffer) => {
                ensure!(received? == (4, socket.local_addr()?, socket.peer_addr()?));
                Ok(true)
            }
            ready = socket.ready(tokio::io::Interest::ERROR) => {
                ready?;
                let error = socket.take_error()?.context("no error")?;
                ensure!(error.kind() == ErrorKind::ConnectionRefused, error);
                Ok(false)
            }
        }
    }

    pub async fn expect(&self, admitted: &[&str], refused: &[&str]) -> Result<()> {
        for target in admitted {
            ensure!(self.admits(target).await?, "{target} was refused");
        }
        for target in refused {
            ensure!(!self.admits(target).await?, "{target} was admitted");
        }
        Ok(())
    }

    pub async fn ask(&self, name: &str, kind: RecordType) -> Result<Message> {
        self.ask_udp(&query(Name::from_ascii(name)?, kind).to_vec()?)
            .await
    }

    pub async fn ask_udp(&self, query: &[u8]) -> Result<Message> {
        let socket = self.udp_to((GATEWAY_V4, 53).into()).await?;
        socket.send(query).await?;
        read_reply(&socket).await
    }

    pub async fn ask_tcp(&self, name: &str, kind: RecordType) -> Result<Message> {
        let mut stream = self.dial((GATEWAY_V4, 53).into()).await?;
        let query = query(Name::from_ascii(name)?, kind).to_vec()?;
        stream.write_u16(query.len().try_into()?).await?;
        stream.write_all(&query).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        Ok(Message::from_vec(&reply)?)
    }

    pub async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>> {
        let mut found = addresses(&self.ask(name, RecordType::A).await?);
        found.extend(addresses(&self.ask(name, RecordType::AAAA).await?));
        Ok(found)
    }

    /// Runs a program in the guest, with the filter as its DNS server.
    pub async fn run(&self, world: &World, program: &str, arguments: &[&str]) -> Result<Output> {
        let mut command = postern_harness::Namespace::from_fd(&self.guest)?.command(program);
        world.use_dns_server(command.args(arguments), GATEWAY_V4.into())?;
        Ok(tokio::process::Command::from(command)
            .kill_on_drop(true)
            .output()
            .await?)
    }

    /// Waits for the first record of a target.
    pub async fn record_of(&self, target: &str) -> Result<Record> {
        within_deadline(target, async {
            loop {
                let records = self.services.log.query(&LogQuery::default()).await?;
                if let Some(record) = records.into_iter().find(|record| record.target == target) {
                    return Ok(record);
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await?
    }
}

pub fn query(name: Name, kind: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(name, kind));
    let mut edns = Edns::new();
    edns.set_max_payload(4096);
    message.set_edns(edns);
    message
}

pub async fn read_reply(socket: &UdpSocket) -> Result<Message> {
    let mut reply = [0; 4096];
    let length = socket.recv(&mut reply).await?;
    Ok(Message::from_vec(&reply[..length])?)
}

pub fn addresses(reply: &Message) -> Vec<IpAddr> {
    reply
        .answers
        .iter()
        .filter_map(|record| record.data.ip_addr())
        .collect()
}

/// The sum of a counter's series that carry a label value.
pub fn counted(registry: &Registry, metric: &str, label: &str) -> u64 {
    let families = registry.gather();
    let family = families
        .iter()
        .find(|family| family.name() == metric)
        .unwrap();
    let series = family.get_metric().iter();
    series
        .filter(|series| series.get_label().iter().any(|pair| pair.value() == label))
        .map(|series| series.get_counter().get_value() as u64)
        .sum()
}

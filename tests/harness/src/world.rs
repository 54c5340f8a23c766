//! The two namespaces and the link between them.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpSocket, UdpSocket};
use tokio::runtime::Runtime;
use tokio::task::AbortHandle;

use crate::{DnsServer, Namespace, TestCa, process, wait_until_blocking};

/// The host's own IPv4 address.
pub const HOST_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 254);
/// The host's own IPv6 address.
pub const HOST_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 0xfe);

const PUBLIC_V4: [&str; 3] = ["192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"];
const PUBLIC_V6: &str = "2001:db8::/32";
const DNS_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 53)), 53);
const HOST_MAC: &str = "02:77:00:00:00:01";
const INTERNET_MAC: &str = "02:77:00:00:00:02";
/// Names without a chosen address get 198.51.100.128 and up.
const FIRST_ALLOCATED_OCTET: usize = 128;

/// A host and an internet with no route out. See the [crate] documentation.
pub struct World {
    host: Namespace,
    pub(crate) internet: Internet,
    dns: DnsServer,
    ca: TestCa,
    allocated: Mutex<HashMap<String, IpAddr>>,
    added_hosts: AtomicU8,
    dir: TempDir,
}

impl World {
    pub fn start() -> Result<Self> {
        let (host, internet) = (Namespace::create()?, Namespace::create()?);
        join(&host, &internet)?;
        let internet = Internet {
            runtime: Some(internet.runtime()?),
            namespace: internet,
        };
        let dir = TempDir::with_prefix("postern-world-")?;
        Ok(Self {
            dns: DnsServer::start(&internet, DNS_SERVER)?,
            ca: TestCa::new()?,
            allocated: Mutex::default(),
            added_hosts: AtomicU8::new(0),
            host,
            internet,
            dir,
        })
    }

    /// Where the gateway runs.
    pub fn host(&self) -> &Namespace {
        &self.host
    }

    /// Where the mocks listen.
    pub fn internet(&self) -> &Namespace {
        &self.internet.namespace
    }

    /// Runs an async test body with all its threads in the host namespace.
    pub fn run<F: Future>(&self, body: F) -> F::Output {
        self.host.run(body)
    }

    /// The DNS server at 192.0.2.53.
    pub fn dns(&self) -> &DnsServer {
        &self.dns
    }

    /// The authority that signs the TLS origins' certificates.
    pub fn ca(&self) -> &TestCa {
        &self.ca
    }

    /// A scratch folder, removed with the world.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A second DNS server, with a zone of its own.
    pub fn add_dns_server(&self, address: SocketAddr) -> Result<DnsServer> {
        DnsServer::start(&self.internet, address)
    }

    /// Gives `command` an `/etc/resolv.conf` of its own, which names `server`.
    pub fn use_dns_server(&self, command: &mut Command, server: IpAddr) -> Result<()> {
        let (_, file) = tempfile::NamedTempFile::new_in(self.dir())?.keep()?;
        std::fs::write(&file, format!("nameserver {server}\n"))?;
        std::fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        process::replace_resolv_conf(command, &file)
    }

    /// Gives the internet side one more address, such as 10.1.2.3, and the host a route to it.
    pub fn add_private_address(&self, address: IpAddr) -> Result<()> {
        let next_hop = if address.is_ipv6() { "via fe80::1" } else { "" };
        self.internet()
            .ip(&format!("route replace local {address} dev lo"))?;
        self.host
            .ip(&format!("route replace {address} {next_hop} dev uplink"))
    }

    /// One more host, which reaches the others through the internet. It has only IPv4.
    pub fn add_host(&self) -> Result<(Namespace, Ipv4Addr)> {
        let number = self.added_hosts.fetch_add(1, Ordering::Relaxed);
        ensure!(number < 10, "too many hosts");
        let (host, address) = (
            Namespace::create()?,
            Ipv4Addr::new(203, 0, 113, 240 + number),
        );
        let mut near = format!(
            "link set lo up
             link add uplink index 100 type veth peer name downlink{number} index 11{number} netns {}
             link set uplink up
             address add {address}/32 dev uplink",
            self.internet().path()
        );
        for range in PUBLIC_V4 {
            near += &format!(
                "\nroute add {range} via {} dev uplink onlink",
                DNS_SERVER.ip()
            );
        }
        host.ip(&near)?;
        self.internet().ip(&format!(
            "link set downlink{number} up
             route add unicast {address} dev downlink{number} table local"
        ))?;
        self.internet().set("ipv4/ip_forward", "1")?;
        // The first host takes every address for a neighbour's.
        self.internet().set("ipv4/conf/downlink/proxy_arp", "1")?;
        self.internet()
            .set("ipv4/neigh/downlink/proxy_delay", "0")?;
        Ok((host, address))
    }

    /// The IPv4 address of `name`: chosen and put in DNS on first use, the same ever after.
    pub fn address_of(&self, name: &str) -> Result<IpAddr> {
        let mut allocated = self.allocated.lock().unwrap();
        if let Some(address) = allocated.get(name) {
            return Ok(*address);
        }
        let octet = FIRST_ALLOCATED_OCTET + allocated.len();
        ensure!(octet < 255, "too many names; choose addresses for some");
        let address = IpAddr::from([198, 51, 100, u8::try_from(octet)?]);
        self.dns.add(name, address);
        allocated.insert(name.to_owned(), address);
        Ok(address)
    }
}

/// The host gets routes to the documentation ranges only, and the internet only to the host.
fn join(host: &Namespace, internet: &Namespace) -> Result<()> {
    for side in [host, internet] {
        side.set("ipv6/conf/default/disable_ipv6", "0")?;
        side.set("ipv6/conf/default/accept_dad", "0")?;
    }
    // IPv6, unlike IPv4, cannot otherwise bind an address that only a local route covers.
    internet.set("ipv6/ip_nonlocal_bind", "1")?;

    // The kernel reports carrier late when both ends of a pair have the same index.
    let mut near = format!(
        "link set lo up
         link add uplink index 100 address {HOST_MAC} type veth \
           peer name downlink index 101 address {INTERNET_MAC} netns {}
         link set uplink up
         address add {HOST_V4}/32 dev uplink
         address add {HOST_V6}/128 dev uplink nodad
         neighbour add fe80::1 lladdr {INTERNET_MAC} dev uplink
         route add {PUBLIC_V6} via fe80::1 dev uplink",
        internet.path()
    );
    // The routes to the host go in the local table, to win over the ranges that contain it.
    let mut far = format!(
        "link set lo up
         link set downlink up
         address add {}/32 dev downlink
         neighbour add {HOST_V6} lladdr {HOST_MAC} dev downlink
         route add unicast {HOST_V4} dev downlink table local
         route add unicast {HOST_V6} dev downlink table local
         address add 2001:db8::53/128 dev downlink nodad
         route add local {PUBLIC_V6} dev lo",
        DNS_SERVER.ip()
    );
    for range in PUBLIC_V4 {
        near += &format!("\nroute add {range} dev uplink");
        far += &format!("\nroute add local {range} dev lo");
    }
    host.ip(&near)?;
    internet.ip(&far)?;
    // Even without DAD, a worker of the kernel routes an IPv6 address only a moment later.
    let mut route = host.command("ip");
    route.args(["route", "get", &HOST_V6.to_string()]);
    wait_until_blocking("the host's IPv6 address", || {
        route
            .output()
            .is_ok_and(|it| it.stdout.starts_with(b"local"))
    })
}

/// The internet namespace and the threads that serve its mocks.
pub(crate) struct Internet {
    namespace: Namespace,
    runtime: Option<Runtime>,
}

impl Internet {
    pub fn listen(&self, address: SocketAddr) -> Result<TcpListener> {
        let _context = self.runtime().enter();
        let socket = self.namespace.enter(|| match address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        })?;
        socket.set_reuseaddr(true)?;
        socket.set_nodelay(true)?;
        let listener = socket.bind(address).and_then(|()| socket.listen(1024));
        listener.with_context(|| format!("cannot listen on {address}"))
    }

    pub fn bind_udp(&self, address: SocketAddr) -> Result<UdpSocket> {
        let _context = self.runtime().enter();
        let socket = self.namespace.enter(|| std::net::UdpSocket::bind(address));
        let socket = socket.with_context(|| format!("cannot bind {address}"))?;
        socket.set_nonblocking(true)?;
        Ok(UdpSocket::from_std(socket)?)
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(self.runtime().spawn(work).abort_handle())
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("taken only on drop")
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        // A plain drop would panic inside an async test.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A mock's work, stopped on drop.
pub(crate) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

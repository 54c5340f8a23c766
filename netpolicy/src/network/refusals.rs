//! Turns the packets that the kernel refused into decision records, through nflog.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::nflog::{
    ConfigCmd, ConfigMode, ConfigNla, PacketNla, ULogMessage, config_request,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{setsockopt, sockopt};
use nix::time::ClockId;
use parking_lot::Mutex;
use postern_common::RateLimiter;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::firewall::Firewall;
use super::packet::{Attempt, parse_packet};
use super::{Services, netlink};
use crate::log::{Feed, Loss};
use crate::{Layer, NameSource, Protocol, Record, Target};

/// Enough of a packet for its headers.
const COPIED_BYTES: u32 = 256;
const MESSAGE_BYTES: usize = 1024;
const BUFFER_BYTES: usize = 1 << 20;
const RECORDS_PER_SECOND: u32 = 500;
const RECORD_BURST: u32 = 2000;
/// Catching up blocks its caller, and a large policy decides slowly. So it may take a twentieth of
/// a core, and 100 ms at once.
const CATCH_UP_COST: u32 = 20;
const CATCH_UP_BURST: Duration = Duration::from_secs(2);

/// The rule named for traffic that no policy can open: other protocols, and the link itself.
const BUILT_IN: &str = "built-in";

/// Subscribes to an nflog group in the namespace of the calling thread.
pub(super) fn subscribe(group: u16) -> io::Result<Socket> {
    let socket = netlink::open(NETLINK_NETFILTER)?;
    // Going past the host's limit takes a capability that a container may lack.
    setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER_BYTES))?;
    socket.set_no_enobufs(true)?;
    let settings = vec![
        ConfigCmd::Bind.into(),
        ConfigMode::new_packet(COPIED_BYTES).into(),
        // One packet a message, sent at once.
        ConfigNla::QThresh(1),
    ];
    let request = config_request(NetfilterProtoFamily::Unspec, group, settings);
    netlink::exchange(&socket, &[request])?;
    Ok(socket)
}

/// What comes faster than the quota overflows the socket's buffer, and is counted as lost.
pub(super) struct Recorder {
    sandbox: String,
    firewall: Arc<Firewall>,
    services: Services,
    socket: AsyncFd<Socket>,
    /// Held from reading a packet until it is recorded, so that catching up misses none.
    reading: Mutex<Reading>,
    catching_up: Mutex<RateLimiter>,
}

struct Reading {
    quota: RateLimiter,
    /// How many of the kernel's drops have been counted.
    counted: u32,
}

impl Recorder {
    pub fn register(
        sandbox: &str,
        socket: Socket,
        firewall: Arc<Firewall>,
        services: Services,
    ) -> io::Result<Arc<Recorder>> {
        let recorder = Arc::new(Recorder {
            sandbox: sandbox.to_owned(),
            firewall,
            services,
            // SAFETY: the socket owns its descriptor, and keeps it open until it is dropped.
            socket: unsafe { AsyncFd::register(socket) }?,
            reading: Mutex::new(Reading {
                quota: RateLimiter::new(RECORDS_PER_SECOND, RECORD_BURST),
                counted: 0,
            }),
            catching_up: Mutex::new(RateLimiter::by_cost(CATCH_UP_BURST, Instant::now())),
        });
        let feed = Arc::downgrade(&recorder);
        recorder.services.log.add_feed(sandbox, feed);
        Ok(recorder)
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            let recording = self
                .socket
                .async_io(Interest::READABLE, |_| self.record_next());
            match recording.await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => tracing::warn!(self.sandbox, "cannot read refused packets: {error}"),
            }
            tokio::time::sleep(Duration::from_secs(1) / RECORDS_PER_SECOND).await;
        }
    }

    /// Once its task has ended. It blocks, so that no reader of the log is left to close the socket.
    pub fn close(mut self: Arc<Self>) {
        while let Err(shared) = Arc::try_unwrap(self) {
            self = shared;
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// False if the quota is used up.
    fn record_next(&self) -> io::Result<bool> {
        let (socket, mut reading, now) =
            (self.socket.get_ref(), self.reading.lock(), Instant::now());
        if reading.quota.spare(now) == 0 {
            return Ok(false);
        }
        let mut message = Vec::with_capacity(MESSAGE_BYTES);
        socket.recv(&mut message, 0)?;
        reading.quota.try_take(now);
        self.record(&message);
        if let Ok(overflowed) = overflowed(socket) {
            let lost = overflowed.wrapping_sub(reading.counted);
            self.services.log.count_lost(Loss::Kernel, lost.into());
            reading.counted = overflowed;
        }
        Ok(true)
    }

    fn record(&self, message: &[u8]) {
        let record = match logged_packet(message).as_deref().and_then(parse_packet) {
            Some(Attempt::Port(protocol, address, port)) => self.explain(protocol, address, port),
            Some(Attempt::Other(protocol, address)) => self.other_protocol(protocol, address),
            None => return self.services.log.count_lost(Loss::Kernel, 1),
        };
        self.services.log.record(record);
    }

    /// The kernel does not say which rule refused a packet, so the decision is asked again.
    fn explain(&self, protocol: Protocol, address: IpAddr, port: u16) -> Record {
        let name = self.firewall.names_for(address).into_iter().next();
        let target = Target::Connection {
            protocol,
            name: name.map(|name| (name, NameSource::Dns)),
            address: Some(self.services.host.destination(address)),
            port,
            opaque: false,
        };
        let decision = self.firewall.rules().decide(&target, Utc::now());
        if decision.is_err() {
            return Record::of(&self.sandbox, Layer::Kernel, &target, &decision);
        }
        Record {
            address: Some(address),
            ..Record::denial(&self.sandbox, Layer::Kernel, target.to_string(), BUILT_IN)
        }
    }

    fn other_protocol(&self, protocol: u8, address: IpAddr) -> Record {
        let scheme = match i32::from(protocol) {
            libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6 => "icmp".to_owned(),
            _ => format!("ip-{protocol}"),
        };
        let target = match (self.firewall.names_for(address).first(), address) {
            (Some(name), _) => format!("{scheme}://{name}"),
            (None, IpAddr::V4(_)) => format!("{scheme}://{address}"),
            (None, IpAddr::V6(_)) => format!("{scheme}://[{address}]"),
        };
        Record {
            address: Some(address),
            outcome: Some("only TCP and UDP leave a sandbox".into()),
            ..Record::denial(&self.sandbox, Layer::Kernel, target, BUILT_IN)
        }
    }
}

impl Feed for Recorder {
    fn catch_up(&self) {
        loop {
            let now = Instant::now();
            if self.catching_up.lock().wait(Duration::ZERO, now).is_some() {
                return;
            }
            let before = cpu_time();
            let recorded = self.record_next();
            let cost = cpu_time().saturating_sub(before) * CATCH_UP_COST;
            self.catching_up.lock().spend(cost, now);
            if !recorded.unwrap_or(false) {
                return;
            }
        }
    }
}

/// Of this thread, so that a busy host uses up nobody's share.
fn cpu_time() -> Duration {
    let time = ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    time.map(Duration::from).unwrap_or_default()
}

/// The guest's packet, out of the kernel's message.
fn logged_packet(message: &[u8]) -> Option<Vec<u8>> {
    let message = NetlinkMessage::<NetfilterMessage>::deserialize(message).ok()?;
    let NetlinkPayload::InnerMessage(NetfilterMessage {
        inner: NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)),
        ..
    }) = message.payload
    else {
        return None;
    };
    let mut attributes = attributes.into_iter();
    attributes.find_map(|attribute| match attribute {
        PacketNla::Payload(packet) => Some(packet),
        _ => None,
    })
}

/// How many messages the kernel has dropped because the socket's buffer was full.
fn overflowed(socket: &Socket) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut counters = [0u32; DROPS + 1];
    let mut length = size_of_val(&counters) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `counters`.
    nix::Error::result(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            counters.as_mut_ptr().cast(),
            &mut length,
        )
    })?;
    Ok(counters[DROPS])
}

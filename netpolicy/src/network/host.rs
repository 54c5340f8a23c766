//! Which addresses are the host's own. They count as internal even when they are public.

use std::io;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};

use super::addresses::Family;
use super::netlink;
use crate::Destination;

/// Asks the routing table about each address, so that there is no list to go stale and ranges
/// that are routed to the host as a whole count too.
pub struct HostAddresses(Mutex<Socket>);

impl HostAddresses {
    /// The host is the network namespace of the calling thread.
    pub fn new() -> io::Result<HostAddresses> {
        Ok(HostAddresses(Mutex::new(netlink::open(NETLINK_ROUTE)?)))
    }

    pub fn destination(&self, ip: IpAddr) -> Destination {
        let host_owned = self.owns(ip.to_canonical()).unwrap_or_else(|error| {
            tracing::warn!("treating {ip} as the host's own: its route is unknown: {error}");
            true
        });
        Destination { ip, host_owned }
    }

    fn owns(&self, ip: IpAddr) -> io::Result<bool> {
        let family = Family::of(ip);
        let mut route = RouteMessage::default();
        route.header.address_family = family.pick(AddressFamily::Inet, AddressFamily::Inet6);
        route.header.destination_prefix_length = family.pick(32, 128);
        route.attributes = vec![RouteAttribute::Destination(ip.into())];
        let request = netlink::request(RouteNetlinkMessage::GetRoute(route), 0);

        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match netlink::exchange(&socket, &[request]).as_deref() {
            Ok([RouteNetlinkMessage::NewRoute(route)]) => Ok(matches!(
                route.header.kind,
                RouteType::Local | RouteType::Anycast | RouteType::Broadcast
            )),
            Ok(_) => Err(io::Error::other("the kernel sent no route")),
            Err(error) if means_unroutable(error) => Ok(false),
            Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
        }
    }
}

/// No route; an unreachable, prohibited or black-holed one; or a kernel without the family.
fn means_unroutable(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL | libc::EOPNOTSUPP
        )
    )
}

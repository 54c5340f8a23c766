//! The two ends of a sandbox's link. They are the same for every sandbox, so that a saved guest
//! can wake in any namespace without being renumbered.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

pub const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const GUEST_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x6f73, 0x7465, 0, 0, 0, 0, 1);
pub const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x6f73, 0x7465, 0, 0, 0, 0, 2);
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x70, 0, 0, 0, 1];
pub const GUEST_MAC: [u8; 6] = [0x02, 0x70, 0, 0, 0, 2];

/// The name under which a guest finds its gateway.
pub const INFO_HOST: &str = "postern.internal";

pub(super) const LINK_V4: IpNet = IpNet::V4(Ipv4Net::new_assert(GATEWAY_V4, 30));
pub(super) const LINK_V6: IpNet = IpNet::V6(Ipv6Net::new_assert(GATEWAY_V6, 64));

pub(super) const DNS_PORT: u16 = 53;
pub(super) const INFO_PORT: u16 = 80;
/// Where a guest's mounts reach its volumes.
pub const VOLUME_PORT: u16 = 7049;

/// Where tproxy delivers, on loopback, which the guest cannot address. The port is privileged so
/// that a worker cannot take it while the gateway is down.
pub(super) const RELAY_PORT: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Family; 2] = [Family::V4, Family::V6];

    pub fn of(address: IpAddr) -> Family {
        match address {
            IpAddr::V4(_) => Family::V4,
            IpAddr::V6(_) => Family::V6,
        }
    }

    /// The families that this kernel has: it may have been booted without IPv6.
    pub fn available() -> &'static [Family] {
        if std::path::Path::new("/proc/sys/net/ipv6/conf").exists() {
            &Family::BOTH
        } else {
            &[Family::V4]
        }
    }

    pub fn gateway(self) -> IpAddr {
        self.pick(GATEWAY_V4.into(), GATEWAY_V6.into())
    }

    pub fn guest(self) -> IpAddr {
        self.pick(GUEST_V4.into(), GUEST_V6.into())
    }

    pub fn link(self) -> IpNet {
        self.pick(LINK_V4, LINK_V6).trunc()
    }

    pub fn loopback(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Family::V4 => v4,
            Family::V6 => v6,
        }
    }
}

//! The two ends of the guest's link.

use std::net::{Ipv4Addr, Ipv6Addr};

pub(crate) const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub(crate) const GUEST_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub(crate) const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x6f73, 0x7465, 0, 0, 0, 0, 1);
pub(crate) const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x6f73, 0x7465, 0, 0, 0, 0, 2);
/// The gateway's, for volumes.
pub(crate) const VOLUME_PORT: u16 = 7049;

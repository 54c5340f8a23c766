//! The client at the other end of a connection, as limits and trust see it.

use std::net::{IpAddr, Ipv6Addr};

/// The other end of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Peer {
    pub address: IpAddr,
    pub is_local: bool,
    pub is_trusted_proxy: bool,
    pub uses_tls: bool,
    /// How many nodes its request has come through.
    pub hops: u8,
}

impl Peer {
    pub fn is_trusted(&self) -> bool {
        self.is_local || self.is_trusted_proxy
    }
}

/// What counts as one client: an IPv4 address, or the /64 that an IPv6 host can pick from.
pub(crate) fn client_key(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

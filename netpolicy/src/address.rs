//! Which addresses belong to the public internet.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::{IpNet, Ipv4Net, Ipv4Subnets};

/// The name under which a guest reaches the loopback of the gateway's host.
pub const HOST_ALIAS: &str = "host.postern.internal";

/// Stands in for the addresses of names that wait for a person, or that only an upstream proxy can
/// resolve. It counts as public, and no host has been there since RFC 7526.
pub(crate) const STAND_INS: Ipv4Net = net([192, 88, 99, 0], 24);

/// In ascending order. The documentation ranges count as public.
const INTERNAL_V4: [Ipv4Net; 11] = [
    net([0, 0, 0, 0], 8),
    net([10, 0, 0, 0], 8),
    net([100, 64, 0, 0], 10),
    net([127, 0, 0, 0], 8),
    net([168, 63, 129, 16], 32),
    net([169, 254, 0, 0], 16),
    net([172, 16, 0, 0], 12),
    net([192, 0, 0, 0], 24),
    net([192, 168, 0, 0], 16),
    net([198, 18, 0, 0], 15),
    net([224, 0, 0, 0], 3),
];

/// Cloud metadata services that live outside the link-local range.
const METADATA_V4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];
const METADATA_V6: [[u16; 8]; 2] = [
    [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254],
    [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254],
];

/// Disjoint ranges that hold every public address.
pub(crate) static PUBLIC_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let gaps = INTERNAL_V4.windows(2).flat_map(|pair| {
        let first = u32::from(pair[0].broadcast()) + 1;
        let last = u32::from(pair[1].network()) - 1;
        Ipv4Subnets::new(first.into(), last.into(), 0)
    });
    let nat64 = IpNet::new_assert([0x64, 0xff9b, 0, 0, 0, 0, 0, 0].into(), 96);
    let global = IpNet::new_assert([0x2000, 0, 0, 0, 0, 0, 0, 0].into(), 3);
    gaps.map(IpNet::V4).chain([nat64, global]).collect()
});

const fn net([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// Private, loopback, link-local, CGNAT, multicast or reserved, in any spelling.
pub fn is_internal(address: IpAddr) -> bool {
    match embedded_v4(address).unwrap_or(address) {
        IpAddr::V4(address) => INTERNAL_V4.iter().any(|range| range.contains(&address)),
        IpAddr::V6(address) => address.segments()[0] & 0xe000 != 0x2000,
    }
}

pub fn is_stand_in(address: IpAddr) -> bool {
    IpNet::V4(STAND_INS).contains(&address)
}

/// Link-local and cloud metadata addresses, which `internal: true` never opens.
pub(crate) fn is_link_local(address: IpAddr) -> bool {
    match embedded_v4(address).unwrap_or(address) {
        IpAddr::V4(v4) => v4.is_link_local() || METADATA_V4.contains(&v4.octets()),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || METADATA_V6.contains(&v6.segments()),
    }
}

/// Whether the range holds internal addresses only.
pub(crate) fn is_internal_range(range: &IpNet) -> bool {
    if range.prefix_len() == range.max_prefix_len() {
        return is_internal(range.addr());
    }
    let overlaps = |public: &IpNet| public.contains(range) || range.contains(public);
    !PUBLIC_RANGES.iter().any(overlaps)
}

/// The IPv4 address that a mapped, NAT64, 6to4 or Teredo address leads to.
pub(crate) fn embedded_v4(address: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(address) = address else {
        return None;
    };
    let (high, low) = match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => (high, low),
        [0x2001, 0, .., high, low] => (!high, !low),
        _ => return None,
    };
    Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
}

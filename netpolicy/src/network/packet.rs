//! Reads where a refused packet was going. The bytes are the guest's, and may be cut short.

use std::net::IpAddr;

use crate::Protocol;

/// What a guest tried to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    Port(Protocol, IpAddr, u16),
    /// Another IP protocol, by its number, or TCP or UDP whose port is not in these bytes.
    Other(u8, IpAddr),
}

const IPV6_HEADER: usize = 40;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

/// `None` unless the bytes start with an IP header.
pub fn parse_packet(packet: &[u8]) -> Option<Attempt> {
    let (address, protocol, transport) = match packet.first()? >> 4 {
        4 => ipv4(packet)?,
        6 => ipv6(packet)?,
        _ => return None,
    };
    let port = transport.and_then(|offset| bytes(packet, offset + 2));
    Some(match (i32::from(protocol), port.map(u16::from_be_bytes)) {
        (libc::IPPROTO_TCP, Some(port)) => Attempt::Port(Protocol::Tcp, address, port),
        (libc::IPPROTO_UDP, Some(port)) => Attempt::Port(Protocol::Udp, address, port),
        _ => Attempt::Other(protocol, address),
    })
}

/// The destination, the protocol, and the offset of that protocol's header if it has one here.
type Headers = (IpAddr, u8, Option<usize>);

fn ipv4(packet: &[u8]) -> Option<Headers> {
    let address = IpAddr::from(bytes::<4>(packet, 16)?);
    let length = usize::from(packet.first()? & 0x0f) * 4;
    let first_fragment = u16::from_be_bytes(bytes(packet, 6)?) & 0x1fff == 0;
    let transport = (first_fragment && length >= 20).then_some(length);
    Some((address, *packet.get(9)?, transport))
}

fn ipv6(packet: &[u8]) -> Option<Headers> {
    let address = IpAddr::from(bytes::<16>(packet, 24)?);
    let (mut protocol, mut offset) = (*packet.get(6)?, IPV6_HEADER);
    // Each turn advances at least eight bytes, so the packet's length bounds the loop.
    while matches!(
        protocol,
        HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS
    ) {
        let Some([next, length, high, low]) = bytes(packet, offset) else {
            return Some((address, protocol, None));
        };
        offset += match protocol {
            FRAGMENT if u16::from_be_bytes([high, low]) >> 3 != 0 => {
                return Some((address, next, None));
            }
            FRAGMENT => 8,
            _ => (usize::from(length) + 1) * 8,
        };
        protocol = next;
    }
    Some((address, protocol, Some(offset)))
}

fn bytes<const N: usize>(packet: &[u8], offset: usize) -> Option<[u8; N]> {
    packet.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn finds_the_port_behind_ipv4_options() {
        let mut packet = vec![0; 24];
        (packet[0], packet[9]) = (0x46, 6);
        packet[16..20].copy_from_slice(&[192, 0, 2, 7]);
        packet.extend([0x30, 0x39, 0x01, 0xbb]);
        let address = IpAddr::from([192, 0, 2, 7]);
        assert_eq!(
            parse_packet(&packet),
            Some(Attempt::Port(Protocol::Tcp, address, 443))
        );

        packet[7] = 1;
        assert_eq!(parse_packet(&packet), Some(Attempt::Other(6, address)));
    }

    #[test]
    fn finds_the_port_behind_ipv6_extensions_unless_it_is_cut_off() {
        let address: Ipv6Addr = "2001:db8::7".parse().unwrap();
        let mut packet = vec![0; 24];
        (packet[0], packet[6]) = (0x60, DESTINATION_OPTIONS);
        packet.extend(address.octets());
        packet.extend([17, 0, 0, 0, 0, 0, 0, 0, 0x30, 0x39, 0, 53]);
        let whole = Attempt::Port(Protocol::Udp, address.into(), 53);
        assert_eq!(parse_packet(&packet), Some(whole));

        for length in 0..packet.len() {
            match parse_packet(&packet[..length]) {
                None => assert!(length < IPV6_HEADER),
                Some(attempt) => assert!(matches!(attempt, Attempt::Other(..))),
            }
        }
    }
}

//! A tap, driven frame by frame as a VM would.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use postern_harness::World;
use postern_netpolicy::{GATEWAY_MAC, GATEWAY_V4, GUEST_MAC, GUEST_V4, Link, Network, SavedNames};
use prometheus::Registry;

use crate::sandbox::{ID, in_world, rules, services};

const VNET_HEADER: usize = 10;
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const PUBLIC: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

struct Vm {
    network: Network,
    tap: File,
}

#[derive(Debug, PartialEq)]
struct Segment {
    from: Ipv4Addr,
    to_port: u16,
    flags: u8,
}

impl Vm {
    async fn start(world: &World, policy: &str) -> Result<Vm> {
        let services = services(world, world.dns().address(), &Registry::new())?;
        let network = Network::start(
            ID,
            Link::Tap,
            rules(policy)?,
            SavedNames::default(),
            services,
        )
        .await?;
        let tap = network.take_tap().context("no tap")?.into();
        assert!(network.take_tap().is_none());
        Ok(Vm { network, tap })
    }

    fn send(&self, kind: [u8; 2], payload: &[u8]) -> Result<()> {
        let frame = [
            &[0; VNET_HEADER][..],
            &GATEWAY_MAC,
            &GUEST_MAC,
            &kind,
            payload,
        ]
        .concat();
        Ok((&self.tap).write_all(&frame)?)
    }

    fn send_tcp(&self, from: (Ipv4Addr, u16), to: (Ipv4Addr, u16), flags: u8) -> Result<()> {
        let addresses = [from.0.octets(), to.0.octets()].concat();
        let mut ip = [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0][..], &addresses].concat();
        let ports = [from.1.to_be_bytes(), to.1.to_be_bytes()].concat();
        let mut tcp = [
            &ports[..],
            &[0, 0, 0, 1, 0, 0, 0, 1, 0x50, flags, 4, 0, 0, 0, 0, 0],
        ]
        .concat();
        let sums = (
            checksum(&ip),
            checksum(&[&addresses[..], &[0, 6, 0, 20], &tcp].concat()),
        );
        ip[10..12].copy_from_slice(&sums.0);
        tcp[16..18].copy_from_slice(&sums.1);
        self.send(IPV4, &[ip, tcp].concat())
    }

    /// The next frame, leaving out IPv6's multicast announcements.
    async fn receive(&self) -> Result<([u8; 2], Vec<u8>)> {
        let mut buffer = [0; 2048];
        loop {
            match (&self.tap).read(&mut buffer) {
                Ok(length) => {
                    let frame = &buffer[VNET_HEADER..length];
                    if frame[12..14] != IPV6 {
                        assert_eq!(frame[..12], [GUEST_MAC, GATEWAY_MAC].concat());
                        return Ok(([frame[12], frame[13]], frame[14..].to_vec()));
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn receive_tcp(&self) -> Result<Segment> {
        let (kind, packet) = self.receive().await?;
        assert_eq!((kind, packet[9]), (IPV4, 6));
        Ok(Segment {
            from: Ipv4Addr::new(packet[12], packet[13], packet[14], packet[15]),
            to_port: u16::from_be_bytes([packet[22], packet[23]]),
            flags: packet[33],
        })
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    (!((sum % 0xffff) as u16)).to_be_bytes()
}

#[test]
fn the_gateway_connects_without_asking_for_the_guests_mac() -> Result<()> {
    in_world(async |world| {
        let vm = Vm::start(world, "{}").await?;
        let first = tokio::select! {
            segment = vm.receive_tcp() => segment?,
            outcome = vm.network.connect(3000) => panic!("nobody answered, yet: {outcome:?}"),
        };
        assert_eq!(
            first,
            Segment {
                from: GATEWAY_V4,
                to_port: 3000,
                flags: SYN
            }
        );
        Ok(())
    })
}

#[test]
fn arp_is_answered_for_the_gateways_address_only() -> Result<()> {
    in_world(async |world| {
        let vm = Vm::start(world, "{}").await?;
        for wanted in [PUBLIC, GATEWAY_V4] {
            let header = [0, 1, 8, 0, 6, 4, 0, 1];
            vm.send(
                ARP,
                &[
                    &header[..],
                    &GUEST_MAC,
                    &GUEST_V4.octets(),
                    &[0; 6],
                    &wanted.octets(),
                ]
                .concat(),
            )?;
        }
        let (kind, reply) = vm.receive().await?;
        assert_eq!((kind, &reply[14..18]), (ARP, &GATEWAY_V4.octets()[..]));
        Ok(())
    })
}

#[test]
fn connections_from_before_a_freeze_are_reset() -> Result<()> {
    in_world(async |world| {
        let vm = Vm::start(world, "allow: [192.0.2.1:443]").await?;
        for peer in [(PUBLIC, 443), (PUBLIC, 22), (GATEWAY_V4, 40_000)] {
            vm.send_tcp((GUEST_V4, 5000), peer, ACK)?;
            assert_eq!(
                vm.receive_tcp().await?,
                Segment {
                    from: peer.0,
                    to_port: 5000,
                    flags: RST
                }
            );
        }
        Ok(())
    })
}

#[test]
fn packets_with_a_wrong_source_or_for_loopback_reach_nothing() -> Result<()> {
    in_world(async |world| {
        let vm = Vm::start(world, "default: allow").await?;
        vm.send_tcp((Ipv4Addr::new(192, 0, 2, 9), 5001), (PUBLIC, 443), SYN)?;
        vm.send_tcp((GUEST_V4, 5002), (Ipv4Addr::LOCALHOST, 1), SYN)?;
        vm.send_tcp((GUEST_V4, 5003), (PUBLIC, 443), SYN)?;
        assert_eq!(
            vm.receive_tcp().await?,
            Segment {
                from: PUBLIC,
                to_port: 5003,
                flags: SYN | ACK
            }
        );

        let table = vm
            .network
            .namespace()
            .run(|| std::fs::read_to_string("/proc/thread-self/net/tcp"));
        let half_open = table
            .await?
            .lines()
            .filter(|line| line.split_whitespace().nth(3) == Some("03"))
            .count();
        assert_eq!(half_open, 1);
        Ok(())
    })
}

//! The UDP relay.

use std::net::{Ipv6Addr, UdpSocket};

use anyhow::{Result, ensure};
use postern_netpolicy::Layer;

use crate::fixture::Fixture;

fn round_trip(socket: &UdpSocket, datagram: &[u8]) -> Result<Vec<u8>> {
    socket.send(datagram)?;
    let mut reply = vec![0; 65536];
    let length = socket.recv(&mut reply)?;
    Ok(reply[..length].to_vec())
}

fn echoes(socket: &UdpSocket, datagram: &[u8]) -> Result<()> {
    ensure!(round_trip(socket, datagram)? == datagram);
    Ok(())
}

#[test]
fn datagrams_pass_whole_by_name_and_by_range() -> Result<()> {
    let fixture =
        Fixture::start("allow: ['udp://time.example.test:123', 'udp://[2001:db8::10]:123']")?;
    let world = &fixture.world;
    let _servers = (
        world.udp_echo((world.address_of("time.example.test")?, 123))?,
        world.udp_echo(("2001:db8::10".parse::<Ipv6Addr>()?, 123))?,
    );
    for host in ["time.example.test", "2001:db8::10"] {
        let sockets = [fixture.udp(host, 123)?, fixture.udp(host, 123)?];
        for length in [0, 48, 9000] {
            sockets
                .iter()
                .try_for_each(|socket| echoes(socket, &vec![1; length]))?;
        }
    }
    assert_eq!(
        fixture.record("udp://time.example.test:123", "open")?.layer,
        Layer::Udp
    );
    Ok(())
}

#[test]
fn a_change_or_max_upload_ends_a_flow() -> Result<()> {
    let limited = "{host: 'udp://192.0.2.11:123', max_upload: 8}";
    let fixture = Fixture::start(&format!("allow: ['udp://192.0.2.10:123', {limited}]"))?;
    let echo = |last| fixture.world.udp_echo(([192, 0, 2, last], 123));
    let servers = [echo(10)?, echo(11)?];
    let (removed, kept) = (
        fixture.udp("192.0.2.10", 123)?,
        fixture.udp("192.0.2.11", 123)?,
    );
    echoes(&removed, b"ping")?;
    echoes(&kept, b"ping")?;

    fixture.apply(&format!("allow: [{limited}]"))?;
    removed.send(b"late")?;
    fixture.record("udp://192.0.2.10:123", "cut off")?;
    echoes(&kept, b"ping")?;
    kept.send(b"over")?;
    fixture.record("udp://192.0.2.11:123", "max_upload")?;
    assert_eq!(servers.map(|server| server.datagrams().len()), [1, 2]);
    Ok(())
}

#[test]
fn the_oldest_flow_gives_way_to_a_new_one() -> Result<()> {
    let fixture = Fixture::start("allow: ['udp://192.0.2.10:123']\nlimits: {connections: 2}")?;
    let _server = fixture.world.udp_echo(([192, 0, 2, 10], 123))?;
    let open = || fixture.udp("192.0.2.10", 123);
    let sockets = [open()?, open()?, open()?];
    sockets
        .iter()
        .try_for_each(|socket| echoes(socket, b"ping"))?;
    fixture.record("udp://192.0.2.10:123", "to make room")?;
    echoes(&sockets[0], b"again")
}

#[test]
fn quic_passes_only_where_names_play_no_part() -> Result<()> {
    let mut initial = vec![0xc0, 0, 0, 0, 1, 2, 0xaa, 0xbb, 1, 0xcc];
    initial.resize(1200, 0);
    let version_negotiation = [
        0xc0, 0, 0, 0, 0, 1, 0xcc, 2, 0xaa, 0xbb, 0x1a, 0x2a, 0x3a, 0x4a,
    ];
    for (policy, passes) in [
        ("allow: ['udp://a.example.test:4433']", false),
        ("default: allow\ndeny: [b.example.test]", false),
        (
            "allow: [a.example.test, 'udp://198.51.100.0/24:4433']",
            true,
        ),
        ("default: allow", true),
    ] {
        let fixture = Fixture::start(policy)?;
        let server = fixture
            .world
            .udp_echo((fixture.world.address_of("a.example.test")?, 4433))?;
        let socket = fixture.udp("a.example.test", 4433)?;
        echoes(&socket, b"something else first")?;
        let expected = if passes {
            &initial[..]
        } else {
            &version_negotiation
        };
        assert_eq!(round_trip(&socket, &initial)?, expected, "{policy}");
        assert_eq!(server.datagrams().len(), 1 + usize::from(passes));
    }
    Ok(())
}

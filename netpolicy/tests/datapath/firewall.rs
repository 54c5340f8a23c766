//! What the kernel admits, refuses and logs.

use std::fmt::Write;
use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr};

use anyhow::Result;
use postern_harness::{HOST_V4, HOST_V6, World, wait_until};
use postern_netpolicy::{
    GATEWAY_V4, GUEST_V4, HostAddresses, Layer, LogQuery, SavedNames, Verdict,
};
use prometheus::Registry;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::runtime::Builder;

use crate::sandbox::{ID, Sandbox, counted, in_world, ip, services};

#[test]
fn admits_only_the_listed_addresses_ports_and_protocols() -> Result<()> {
    in_world(async |world| {
        let policy = r#"allow: [192.0.2.1:443, 203.0.113.0/25, "[2001:db8::1]:443",
                                "udp://192.0.2.1:123", "udp://[2001:db8::1]:123"]"#;
        let admitted = [
            "192.0.2.1:443",
            "203.0.113.127:1",
            "203.0.113.0:65535",
            "[2001:db8::1]:443",
            "udp://192.0.2.1:123",
            "udp://[2001:db8::1]:123",
        ];
        let refused = [
            "192.0.2.1:80",
            "192.0.2.1:123",
            "192.0.2.2:443",
            "203.0.113.128:1",
            "[2001:db8::2]:443",
            "[2001:db8::1]:80",
            "udp://192.0.2.1:443",
            "udp://203.0.113.1:123",
            "udp://[2001:db8::1]:124",
        ];
        Sandbox::start(world, policy)
            .await?
            .expect(&admitted, &refused)
            .await
    })
}

#[test]
fn deny_wins_over_overlapping_ranges() -> Result<()> {
    in_world(async |world| {
        let policy = "allow: [192.0.2.0/24, 192.0.2.0/25, 192.0.2.7:22, 192.0.2.128/25]\n\
                      deny: [192.0.2.64/26, 192.0.2.64/27, 192.0.2.7:22]";
        let admitted = ["192.0.2.7:23", "192.0.2.63:22", "192.0.2.128:22"];
        let refused = ["192.0.2.7:22", "192.0.2.64:80", "192.0.2.127:80"];
        Sandbox::start(world, policy)
            .await?
            .expect(&admitted, &refused)
            .await
    })
}

#[test]
fn the_gateway_offers_only_dns_and_its_info_page_even_when_all_is_allowed() -> Result<()> {
    in_world(async |world| {
        let policy = "default: allow\nallow: [192.0.0.0/24, 'udp://192.0.0.0/24:1', 'fd70::/16']";
        let admitted = ["192.0.0.1:80", "192.0.2.1:1", "[2001:db8::1]:1"];
        let refused = [
            "192.0.0.1:1",
            "192.0.0.1:443",
            "192.0.0.1:7070",
            "udp://192.0.0.1:1",
            "udp://192.0.0.1:80",
            "[fd70:6f73:7465::1]:1",
            "[fd70:6f73:7465::1]:80",
        ];
        Sandbox::start(world, policy)
            .await?
            .expect(&admitted, &refused)
            .await
    })
}

#[test]
fn private_addresses_stay_closed_under_default_allow() -> Result<()> {
    in_world(async |world| {
        world.add_private_address(ip("10.1.2.3"))?;
        let sandbox = Sandbox::start(world, "default: allow").await?;
        sandbox
            .expect(&[], &["10.1.2.3:80", "udp://10.1.2.3:80"])
            .await?;
        sandbox.apply("allow: [10.1.2.0/24]").await?;
        sandbox.expect(&["10.1.2.3:80"], &[]).await
    })
}

#[test]
fn a_process_beside_the_tap_cannot_use_the_gateways_sockets() -> Result<()> {
    in_world(async |world| {
        let sandbox = Sandbox::start(world, "default: allow").await?;
        let mut attempts = tokio::task::JoinSet::new();
        for target in ["127.0.0.1:1", "192.0.2.1:1", "192.0.0.1:53"] {
            let socket = sandbox.network.namespace().run(TcpSocket::new_v4).await?;
            attempts.spawn(socket.connect(target.parse()?));
        }
        tokio::task::yield_now().await;
        // An accepted attempt would be ahead of these in the listener's queue.
        sandbox
            .expect(&["192.0.2.2:80", "192.0.2.3:80"], &[])
            .await?;
        assert!(attempts.try_join_next().is_none());
        Ok(())
    })
}

#[test]
fn udp_replies_come_from_the_dialled_address() -> Result<()> {
    in_world(async |world| {
        let policy = r#"allow: ["udp://192.0.2.1:123", "udp://[2001:db8::1]:123"]"#;
        let sandbox = Sandbox::start(world, policy).await?;
        for destination in ["192.0.2.1:123", "[2001:db8::1]:123"] {
            let client = sandbox.udp_to(destination.parse()?).await?;
            let mut reply_sockets = Vec::new();
            // Later datagrams still arrive, also those that need fragments.
            for size in [1, 1000, 9000] {
                let mut buffer = vec![0; 65_536];
                client.send(&vec![7; size]).await?;
                let (length, guest, dialled) = sandbox.network.receive(&mut buffer).await?;
                let reply = sandbox.network.reply_socket(dialled)?;
                reply.send_to(&buffer[..length], guest).await?;
                assert_eq!(client.recv(&mut buffer).await?, size);
                reply_sockets.push(reply);
            }
        }
        Ok(())
    })
}

#[test]
fn apply_cuts_off_flowing_udp_and_leaves_open_connections_to_the_relay() -> Result<()> {
    in_world(async |world| {
        let sandbox = Sandbox::start(world, "allow: [192.0.2.1:22, 'udp://192.0.2.1:123']").await?;
        let flow = sandbox.udp_to("192.0.2.1:123".parse()?).await?;
        assert!(sandbox.datagram_passes(&flow).await?);
        let mut client = sandbox.dial("192.0.2.1:22".parse()?).await?;
        let (mut relayed, _) = sandbox.network.accept().await?;

        sandbox.apply("allow: [192.0.2.2:22]").await?;
        assert!(!sandbox.datagram_passes(&flow).await?);
        sandbox.expect(&["192.0.2.2:22"], &["192.0.2.1:22"]).await?;
        client.write_u8(7).await?;
        assert_eq!(relayed.read_u8().await?, 7);
        Ok(())
    })
}

#[test]
fn reloads_leave_no_gap_for_what_both_policies_agree_on() -> Result<()> {
    in_world(async |world| {
        world.dns().add("*.example.test", ip("192.0.2.10"));
        let policies = [
            "allow: ['*.example.test', 192.0.2.1:22]",
            "allow: ['*.example.test', 192.0.2.0/31]",
        ];
        let sandbox = Sandbox::start(world, policies[0]).await?;
        let reloads = async {
            for round in 0..20 {
                sandbox.apply(policies[round % 2]).await?;
            }
            anyhow::Ok(())
        };
        let traffic = async {
            for host in 10..110 {
                let (name, address) = (format!("n{host}.example.test"), format!("192.0.2.{host}"));
                world.dns().add(&name, ip(&address));
                sandbox.resolve(&name).await?;
                let admitted = ["192.0.2.1:22", &format!("{address}:443")];
                sandbox.expect(&admitted, &["192.0.2.2:22"]).await?;
            }
            anyhow::Ok(())
        };
        tokio::try_join!(reloads, traffic).map(drop)
    })
}

#[test]
fn enforces_a_hundred_thousand_address_rules() -> Result<()> {
    in_world(async |world| {
        let address = |index: u32| {
            Ipv6Addr::new(
                0x2001,
                0xdb8,
                1,
                0,
                0,
                (index >> 16) as u16,
                index as u16,
                1,
            )
        };
        // Most share a port. The rest have more ports between them than the kernel gets rules.
        let port = |index: u32| {
            if index.is_multiple_of(50) {
                1000 + (index / 50) as u16
            } else {
                443
            }
        };
        let target = |index, port| SocketAddr::from((address(index), port)).to_string();
        let mut policy = String::from("allow:\n");
        for index in 0..100_000 {
            writeln!(policy, "- '{}'", target(index, port(index)))?;
        }
        let admitted = [0, 1, 50, 54_321, 99_950, 99_999].map(|index| target(index, port(index)));
        let refused = [target(1, 80), target(100_000, 443)];
        let sandbox = Sandbox::start(world, &policy).await?;
        let (admitted, refused) = (admitted.each_ref(), refused.each_ref());
        sandbox
            .expect(&admitted.map(String::as_str), &refused.map(String::as_str))
            .await
    })
}

#[test]
fn refusals_are_logged_with_their_rule_and_name() -> Result<()> {
    in_world(async |world| {
        world.dns().add("a.example.test", ip("192.0.2.10"));
        let policy = "allow: [a.example.test]\ndeny: [{name: no lab, host: '2001:db8::/64'}]";
        let sandbox = Sandbox::start(world, policy).await?;
        sandbox.resolve("a.example.test").await?;
        let refused = ["192.0.2.10:22", "udp://192.0.2.10:443", "[2001:db8::7]:80"];
        sandbox.expect(&[], &refused).await?;

        let ssh = sandbox.record_of("a.example.test:22").await?;
        assert_eq!((ssh.layer, ssh.verdict), (Layer::Kernel, Verdict::Deny));
        assert_eq!((ssh.sandbox.as_str(), ssh.rule.as_str()), (ID, "default"));
        assert_eq!(ssh.address, Some(ip("192.0.2.10")));
        assert!(ssh.suggestion.unwrap().contains("a.example.test:22"));
        sandbox.record_of("udp://a.example.test:443").await?;
        assert!(
            sandbox
                .record_of("[2001:db8::7]:80")
                .await?
                .rule
                .contains("no lab")
        );
        Ok(())
    })
}

#[test]
fn a_refusal_is_in_the_log_once_the_guest_knows_of_it() -> Result<()> {
    // With one thread, which the guest blocks, no task has a turn to record it.
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let world = World::start()?;
    let sandbox = world
        .host()
        .enter(|| runtime.block_on(Sandbox::start(&world, "allow: []")))?;
    let refuse = |target: &str| {
        let target: SocketAddr = target.parse().unwrap();
        let dialled = sandbox
            .guest
            .run_blocking(move || std::net::TcpStream::connect(target));
        assert_eq!(dialled.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    };
    let log = &sandbox.services.log;
    refuse("192.0.2.1:1");
    assert!(log.has_records(ID));
    refuse("192.0.2.1:2");
    assert_eq!(log.recent_denials(ID).len(), 2);
    refuse("192.0.2.1:3");
    assert_eq!(runtime.block_on(log.query(&LogQuery::default()))?.len(), 3);
    refuse("192.0.2.1:4");
    runtime.block_on(sandbox.network.close());
    assert_eq!(log.recent_denials(ID).len(), 4);
    Ok(())
}

#[test]
fn a_flood_under_a_policy_that_decides_slowly_does_not_hold_the_logs_reader() -> Result<()> {
    const FLOOD: u64 = 300;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let (world, registry) = (World::start()?, Registry::new());
    // No index finds a rule with many ports.
    let mut policy = String::from("allow:\n");
    for last in 2000..62_000 {
        writeln!(policy, "- 'udp://192.0.2.1:1000-{last}'")?;
    }
    let sandbox = world.host().enter(|| {
        runtime.block_on(async {
            let services = services(&world, world.dns().address(), &registry)?;
            Sandbox::with(services, &policy, SavedNames::default()).await
        })
    })?;
    sandbox.guest.run_blocking(|| {
        let socket = std::net::UdpSocket::bind((GUEST_V4, 0))?;
        (0..FLOOD).try_for_each(|_| socket.send_to(b"x", "192.0.2.1:9").map(drop))
    })?;
    assert!(sandbox.services.log.has_records(ID));
    let count = |metric| counted(&registry, metric, "kernel");
    let handled = count("postern_decisions_total") + count("postern_decision_log_dropped_total");
    assert!(handled < FLOOD, "{handled}");
    Ok(())
}

#[test]
fn ping_is_refused_rather_than_answered_by_the_gateway() -> Result<()> {
    in_world(async |world| {
        let sandbox = Sandbox::start(world, "default: allow").await?;
        let open = || {
            Socket::new(
                Domain::IPV4,
                Type::RAW.nonblocking(),
                Some(Protocol::ICMPV4),
            )
        };
        let socket = tokio::net::UdpSocket::from_std(sandbox.guest.run(open).await?.into())?;
        socket
            .send_to(&[8, 0, 0xf7, 0xff, 0, 0, 0, 0], "192.0.2.1:0")
            .await?;
        let mut reply = [0; 128];
        socket.recv(&mut reply).await?;
        assert_eq!(
            reply[20..22],
            [3, 13],
            "unreachable: administratively prohibited"
        );
        assert_eq!(
            sandbox.record_of("icmp://192.0.2.1").await?.verdict,
            Verdict::Deny
        );
        Ok(())
    })
}

#[test]
fn a_flood_of_refused_packets_is_counted_and_hides_nothing_new() -> Result<()> {
    const FLOOD: u64 = 20_000;
    in_world(async |world| {
        let registry = Registry::new();
        let services = services(world, world.dns().address(), &registry)?;
        let sandbox = Sandbox::with(services, "allow: []", SavedNames::default()).await?;
        let flood = || {
            let socket = std::net::UdpSocket::bind((GUEST_V4, 0))?;
            (0..FLOOD).try_for_each(|_| socket.send_to(b"x", "192.0.2.1:9").map(drop))?;
            socket.send_to(b"x", "192.0.2.2:9")
        };
        sandbox.guest.run(flood).await?;

        sandbox.record_of("udp://192.0.2.2:9").await?;
        let lost = || counted(&registry, "postern_decision_log_dropped_total", "kernel");
        let recorded = || counted(&registry, "postern_decisions_total", "kernel");
        wait_until("every packet is accounted for", || {
            lost() + recorded() == FLOOD + 1
        })
        .await?;
        // The flood has not used up the errors that the guest may be sent.
        sandbox
            .expect(&[], &["udp://192.0.2.3:9", "udp://[2001:db8::3]:9"])
            .await
    })
}

#[test]
fn the_gateway_reaches_each_guest_and_no_other() -> Result<()> {
    in_world(async |world| {
        let (one, other) = (
            Sandbox::start(world, "{}").await?,
            Sandbox::start(world, "{}").await?,
        );
        let listener = one
            .guest
            .run(|| std::net::TcpListener::bind((GUEST_V4, 3000)))
            .await?;
        let _client = one.network.connect(3000).await?;
        assert_eq!(listener.accept()?.1.ip(), GATEWAY_V4);
        let error = other.network.connect(3000).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        Ok(())
    })
}

#[test]
fn the_hosts_own_addresses_are_known_as_soon_as_it_has_them() -> Result<()> {
    in_world(async |world| {
        let host = HostAddresses::new()?;
        let owned = |address| host.destination(address).host_owned;
        assert!(owned(HOST_V4.into()) && owned(HOST_V6.into()));
        assert!(owned(HOST_V4.to_ipv6_mapped().into()));
        assert!(!owned(ip("192.0.2.77")) && !owned(ip("2001:db8::77")));
        assert!(!owned(ip("3fff::1")), "an address with no route");

        world.host().ip("address add 192.0.2.77/32 dev uplink")?;
        world.host().ip("route add local 198.51.100.0/28 dev lo")?;
        assert!(owned(ip("192.0.2.77")) && owned(ip("198.51.100.9")));
        Ok(())
    })
}

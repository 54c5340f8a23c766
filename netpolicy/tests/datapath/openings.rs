//! What the DNS filter's answers open in the firewall, and for how long.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType::{A, AAAA};
use postern_harness::DnsRecord;

use crate::sandbox::{Sandbox, addresses, in_world, ip};

#[test]
fn an_answer_opens_its_names_ports_and_nothing_else() -> Result<()> {
    in_world(async |world| {
        world.dns().add(
            "a.example.test",
            DnsRecord::Cname("cdn.example.test".into()),
        );
        world.dns().set(
            "cdn.example.test",
            60,
            [ip("192.0.2.10"), ip("2001:db8::10")],
        );
        let sandbox = Sandbox::start(world, "allow: [a.example.test:443]").await?;
        let open = ["192.0.2.10:443", "[2001:db8::10]:443"];
        sandbox.expect(&[], &open).await?;

        assert_eq!(sandbox.resolve("A.example.test").await?.len(), 2);
        let closed = [
            "192.0.2.10:22",
            "192.0.2.11:443",
            "udp://192.0.2.10:443",
            "[2001:db8::10]:80",
        ];
        sandbox.expect(&open, &closed).await?;
        assert_eq!(
            sandbox.network.names_for(ip("192.0.2.10")),
            ["a.example.test".parse()?]
        );
        let alias = sandbox.ask("cdn.example.test", A).await?;
        assert_eq!(alias.response_code, ResponseCode::NXDomain);

        let elsewhere = [
            "udp://192.0.2.53:53",
            "192.0.2.53:53",
            "udp://192.0.2.10:53",
            "192.0.2.53:853",
        ];
        sandbox.expect(&[], &elsewhere).await
    })
}

#[test]
fn addresses_outlast_their_ttl_a_reload_and_a_freeze() -> Result<()> {
    in_world(async |world| {
        let policy = "allow: [api.example.test]";
        let sandbox = Sandbox::start(world, policy).await?;
        for host in 1..=100 {
            let address = IpAddr::from([192, 0, 2, host]);
            world.dns().set("api.example.test", 0, [address]);
            assert_eq!(
                addresses(&sandbox.ask("api.example.test", A).await?),
                [address]
            );
            sandbox.expect(&[&format!("{address}:443")], &[]).await?;
        }
        sandbox.apply("allow: [api.example.test:5432]").await?;
        sandbox
            .expect(&["192.0.2.1:5432"], &["192.0.2.1:443"])
            .await?;
        sandbox.apply("allow: []").await?;
        sandbox.expect(&[], &["192.0.2.1:5432"]).await?;
        assert_eq!(
            sandbox.ask("api.example.test", A).await?.response_code,
            ResponseCode::NXDomain
        );

        let saved = serde_json::to_string(&sandbox.network.saved_names())?;
        let woken = Sandbox::with(
            sandbox.services.clone(),
            policy,
            serde_json::from_str(&saved)?,
        )
        .await?;
        woken
            .expect(&["192.0.2.1:443", "192.0.2.100:80"], &["192.0.2.101:443"])
            .await
    })
}

#[test]
fn a_sandbox_keeps_a_bounded_number_of_addresses_and_those_in_use() -> Result<()> {
    in_world(async |world| {
        let address =
            |name, host| IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, name, host));
        let sandbox = Sandbox::start(world, "allow: ['*.example.test']").await?;
        for index in 1..=45 {
            let name = format!("n{index}.example.test");
            world
                .dns()
                .set(&name, 60, (0..100).map(|host| address(index, host)));
            assert!(sandbox.ask(&name, AAAA).await?.truncation);
            assert_eq!(sandbox.ask_tcp(&name, AAAA).await?.answers.len(), 100);
            assert_eq!(sandbox.network.names_for(address(1, 7)).len(), 1);
        }
        let kept = ["[2001:db8:1::1:7]:443", "[2001:db8:1::2d:0]:443"];
        sandbox.expect(&kept, &["[2001:db8:1::1:8]:443"]).await?;
        assert_eq!(sandbox.network.names_for(address(1, 8)), []);
        Ok(())
    })
}

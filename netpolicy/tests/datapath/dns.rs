//! What the DNS filter answers.

use std::net::IpAddr;

use anyhow::Result;
use hickory_proto::op::{Message, OpCode, ResponseCode};
use hickory_proto::rr::RecordType::{A, AAAA, ANY, AXFR, HTTPS, MX, PTR, SRV, TXT};
use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption};
use hickory_proto::rr::rdata::svcb::{
    Alpn, EchConfigList, IpHint, Mandatory, SvcParamKey, SvcParamValue,
};
use hickory_proto::rr::{Name, RData, rdata};
use postern_harness::{DnsRecord, HOST_V4, Outage};
use postern_netpolicy::{GATEWAY_V4, Layer, ResolveError, Resolver, SavedNames, Verdict, fuzzing};
use prometheus::Registry;

use crate::sandbox::{
    Sandbox, addresses, counted, in_world, ip, query, read_reply, rules, services,
};

const BLOCKED: u16 = 15;

fn extended_error(reply: &Message) -> (u16, String) {
    match reply
        .edns
        .as_ref()
        .and_then(|edns| edns.option(EdnsCode::from(15)))
    {
        Some(EdnsOption::Unknown(_, bytes)) => (
            u16::from_be_bytes([bytes[0], bytes[1]]),
            String::from_utf8_lossy(&bytes[2..]).into(),
        ),
        other => panic!("no extended error: {other:?}"),
    }
}

#[test]
fn denied_names_never_go_upstream_whatever_the_type_or_transport() -> Result<()> {
    in_world(async |world| {
        world.dns().add("*.example.test", ip("192.0.2.10"));
        let policy =
            "allow: ['*.cdn.example.test']\ndeny: [{name: no secrets, host: s.cdn.example.test}]";
        let sandbox = Sandbox::start(world, policy).await?;
        for (name, rule) in [
            ("x.other.example.test", "default"),
            ("cdn.example.test", "default"),
            ("badcdn.example.test", "default"),
            ("S.CDN.example.test.", "no secrets"),
        ] {
            for kind in [A, AAAA, TXT, MX, SRV, HTTPS, ANY, AXFR] {
                for reply in [
                    sandbox.ask(name, kind).await?,
                    sandbox.ask_tcp(name, kind).await?,
                ] {
                    assert_eq!(reply.response_code, ResponseCode::NXDomain, "{name} {kind}");
                    let (code, text) = extended_error(&reply);
                    assert!(code == BLOCKED && text.contains(rule), "{code} {text}");
                }
            }
        }
        assert_eq!(world.dns().queries(), []);
        assert_eq!(
            sandbox.resolve("a.b.cdn.example.test").await?,
            [ip("192.0.2.10")]
        );

        let record = sandbox.record_of("x.other.example.test").await?;
        assert_eq!((record.layer, record.verdict), (Layer::Dns, Verdict::Deny));
        assert_eq!(
            sandbox.record_of("a.b.cdn.example.test").await?.verdict,
            Verdict::Allow
        );
        Ok(())
    })
}

#[test]
fn a_label_cannot_pose_as_an_allowed_suffix() -> Result<()> {
    in_world(async |world| {
        let sandbox = Sandbox::start(world, "allow: ['*.a.example.test']").await?;
        let names: [&[&[u8]]; 3] = [
            &[b"x.a", b"example", b"test"],
            &[b"x\x1b[2J\0", b"a", b"example", b"test"],
            &[],
        ];
        for labels in names {
            let name = Name::from_labels(labels.iter().copied())?;
            let reply = sandbox.ask_udp(&query(name, A).to_vec()?).await?;
            assert_eq!(reply.response_code, ResponseCode::NXDomain);
        }
        assert_eq!(world.dns().queries(), []);
        assert_eq!(
            sandbox
                .services
                .log
                .recent_denials(crate::sandbox::ID)
                .len(),
            3
        );
        Ok(())
    })
}

#[test]
fn addresses_that_the_policy_refuses_are_withheld() -> Result<()> {
    in_world(async |world| {
        world.add_private_address(ip("10.1.2.3"))?;
        let refused = [
            ip("10.1.2.3"),
            ip("::ffff:10.1.2.3"),
            HOST_V4.into(),
            ip("198.51.100.9"),
        ];
        world.dns().set("bad.example.test", 60, refused);
        world.dns().set(
            "mixed.example.test",
            60,
            refused.into_iter().chain([ip("192.0.2.10")]),
        );
        world.dns().add("corp.example.test", ip("10.1.2.3"));
        let policy = "allow: ['*.example.test', {host: corp.example.test, internal: true}]\n\
                      deny: [198.51.100.0/24]";
        let sandbox = Sandbox::start(world, policy).await?;

        assert_eq!(
            sandbox.resolve("mixed.example.test").await?,
            [ip("192.0.2.10")]
        );
        let reply = sandbox.ask("bad.example.test", A).await?;
        assert!(reply.answers.is_empty());
        assert_eq!(extended_error(&reply).0, BLOCKED);
        assert_eq!(
            sandbox.record_of("bad.example.test").await?.verdict,
            Verdict::Deny
        );
        sandbox
            .expect(&[], &["10.1.2.3:443", "203.0.113.254:443"])
            .await?;

        assert_eq!(
            sandbox.resolve("corp.example.test").await?,
            [ip("10.1.2.3")]
        );
        sandbox.expect(&["10.1.2.3:443"], &["10.1.2.3:22"]).await
    })
}

#[test]
fn https_records_lose_ech_quic_and_hints() -> Result<()> {
    use {SvcParamKey as Key, SvcParamValue as Value};
    let alpn = |names: &[&str]| {
        (
            Key::Alpn,
            Value::Alpn(Alpn(names.iter().map(|name| name.to_string()).collect())),
        )
    };
    let service = |priority, params| {
        RData::HTTPS(rdata::HTTPS(rdata::SVCB::new(
            priority,
            Name::root(),
            params,
        )))
    };
    in_world(async |world| {
        let rich = vec![
            (
                Key::Mandatory,
                Value::Mandatory(Mandatory(vec![Key::EchConfigList])),
            ),
            alpn(&["h3", "h3-29", "h2"]),
            (
                Key::Ipv4Hint,
                Value::Ipv4Hint(IpHint(vec![rdata::A::new(192, 0, 2, 9)])),
            ),
            (
                Key::EchConfigList,
                Value::EchConfigList(EchConfigList(vec![0, 2, 0xfe, 0x0d])),
            ),
        ];
        let quic_only = vec![alpn(&["h3"]), (Key::NoDefaultAlpn, Value::NoDefaultAlpn)];
        let records = [service(1, rich), service(2, quic_only)].map(DnsRecord::Other);
        world.dns().set("a.example.test", 60, records);

        let sandbox = Sandbox::start(world, "allow: [a.example.test]").await?;
        let answers = sandbox.ask("a.example.test", HTTPS).await?.answers;
        let answers: Vec<RData> = answers.into_iter().map(|record| record.data).collect();
        assert_eq!(answers, [service(1, vec![alpn(&["h2"])])]);
        Ok(())
    })
}

#[test]
fn allowed_names_get_the_upstreams_other_answers() -> Result<()> {
    in_world(async |world| {
        let text = RData::TXT(rdata::TXT::try_from(String::from("hello"))?);
        world.dns().add("v4.example.test", ip("192.0.2.10"));
        world
            .dns()
            .add("_x._tcp.example.test", DnsRecord::Other(text.clone()));
        let sandbox = Sandbox::start(world, "allow: ['*.example.test']").await?;

        let v6 = sandbox.ask("v4.example.test", AAAA).await?;
        assert_eq!(
            (v6.response_code, v6.answers.len()),
            (ResponseCode::NoError, 0)
        );
        assert_eq!(
            sandbox.ask("none.example.test", A).await?.response_code,
            ResponseCode::NXDomain
        );
        assert_eq!(
            sandbox.ask("_x._tcp.example.test", TXT).await?.answers[0].data,
            text
        );
        assert_eq!(
            sandbox.ask("v4.example.test", ANY).await?.response_code,
            ResponseCode::NotImp
        );
        Ok(())
    })
}

#[test]
fn the_gateways_name_and_private_reverse_lookups_are_answered_locally() -> Result<()> {
    in_world(async |world| {
        for policy in ["allow: []", "default: allow"] {
            let sandbox = Sandbox::start(world, policy).await?;
            assert_eq!(sandbox.resolve("Postern.Internal").await?, [GATEWAY_V4]);
            let reverse = sandbox.ask("2.0.0.192.in-addr.arpa.", PTR).await?;
            assert_eq!(reverse.response_code, ResponseCode::NXDomain);
        }
        assert_eq!(world.dns().queries(), []);
        Ok(())
    })
}

#[test]
fn observe_answers_and_says_so() -> Result<()> {
    in_world(async |world| {
        world.dns().add("a.example.test", ip("192.0.2.10"));
        let sandbox = Sandbox::start(world, "mode: observe").await?;
        assert_eq!(sandbox.resolve("a.example.test").await?, [ip("192.0.2.10")]);
        assert_eq!(
            sandbox.record_of("a.example.test").await?.verdict,
            Verdict::Observe
        );
        Ok(())
    })
}

#[test]
fn a_silent_upstream_gives_servfail_and_delays_no_denial() -> Result<()> {
    in_world(async |world| {
        let silent = world
            .internet()
            .enter(|| std::net::UdpSocket::bind("192.0.2.54:53"))?;
        let services = services(world, silent.local_addr()?, &Registry::new())?;
        let sandbox =
            Sandbox::with(services, "allow: ['*.example.test']", SavedNames::default()).await?;
        let socket = sandbox.udp_to((GATEWAY_V4, 53).into()).await?;
        // More than may wait at once. Each denial comes back ahead of every lookup that waits.
        let mut failed = 0;
        for index in 0..600 {
            for name in [format!("n{index}.example.test"), "denied.test".to_owned()] {
                socket
                    .send(&query(Name::from_ascii(name)?, A).to_vec()?)
                    .await?;
            }
            while read_reply(&socket).await?.response_code == ResponseCode::ServFail {
                failed += 1;
            }
        }
        assert!(failed > 0);
        assert_eq!(
            read_reply(&socket).await?.response_code,
            ResponseCode::ServFail
        );
        Ok(())
    })
}

#[test]
fn sandboxes_and_the_relay_share_one_cache_but_no_openings() -> Result<()> {
    in_world(async |world| {
        world.dns().set(
            "a.example.test",
            300,
            [ip("2001:db8::10"), ip("192.0.2.10")],
        );
        let policy = "allow: [a.example.test]";
        let one = Sandbox::start(world, policy).await?;
        let other = Sandbox::with(one.services.clone(), policy, SavedNames::default()).await?;
        let expected = one.resolve("a.example.test").await?;
        other.expect(&[], &["192.0.2.10:443"]).await?;

        world.dns().remove("a.example.test");
        assert_eq!(other.resolve("a.example.test").await?, expected);
        assert_eq!(
            one.services
                .resolver
                .lookup(&"a.example.test".parse()?)
                .await?,
            expected
        );
        Ok(())
    })
}

#[test]
fn a_repeated_query_is_logged_each_time_and_meets_a_new_policy_at_once() -> Result<()> {
    in_world(async |world| {
        world.dns().add("a.example.test", ip("192.0.2.10"));
        let registry = Registry::new();
        let services = services(world, world.dns().address(), &registry)?;
        let policy = "allow: [a.example.test]";
        let sandbox = Sandbox::with(services, policy, SavedNames::default()).await?;
        let mut asked = query("a.example.test.".parse()?, A);
        for id in 1..=20 {
            asked.metadata.id = id;
            let reply = sandbox.ask_udp(&asked.to_vec()?).await?;
            assert_eq!((reply.id, addresses(&reply)), (id, vec![ip("192.0.2.10")]));
        }
        assert_eq!(counted(&registry, "postern_decisions_total", "allow"), 20);

        sandbox.apply("allow: []").await?;
        let reply = sandbox.ask_udp(&asked.to_vec()?).await?;
        assert_eq!(reply.response_code, ResponseCode::NXDomain);
        Ok(())
    })
}

#[test]
fn the_resolver_asks_for_exactly_the_name() -> Result<()> {
    in_world(async |world| {
        let resolver = Resolver::new(&[world.dns().address()])?;
        assert_eq!(
            resolver.lookup(&"intranet".parse()?).await,
            Err(ResolveError::NotFound)
        );
        let asked = world.dns().queries();
        assert!(!asked.is_empty() && asked.iter().all(|query| query.name == "intranet"));
        Ok(())
    })
}

#[test]
fn a_later_resolver_is_asked_only_when_those_before_it_fail() -> Result<()> {
    let world = postern_harness::World::start()?;
    let (company, public) = (
        world.dns(),
        world.add_dns_server(([192, 0, 2, 54], 53).into())?,
    );
    let [inside, outside] = [[10, 1, 2, 3], [203, 0, 113, 7]].map(IpAddr::from);
    world.run(async {
        let resolver = Resolver::new(&[company.address(), public.address()])?;
        for number in 0..20 {
            let name = format!("app{number}.corp.example.test");
            company.add(&name, inside);
            assert_eq!(resolver.lookup(&name.parse()?).await, Ok(vec![inside]));
        }
        public.add("missing.corp.example.test", outside);
        let missing = resolver.lookup(&"missing.corp.example.test".parse()?).await;
        assert_eq!(missing, Err(ResolveError::NotFound));
        assert_eq!(public.queries(), []);

        for (name, outage) in [
            ("a.example.test", Outage::ServerFailure),
            ("b.example.test", Outage::Silence),
        ] {
            company.set_outage(Some(outage));
            public.add(name, outside);
            assert_eq!(resolver.lookup(&name.parse()?).await, Ok(vec![outside]));
        }
        company.set_outage(None);
        company.add("late.corp.example.test", inside);
        resolver.lookup(&"late.corp.example.test".parse()?).await?;
        assert!(!public.was_asked_for("late.corp.example.test"));
        Ok(())
    })
}

#[test]
fn malformed_queries_get_an_error_and_leave_the_filter_working() -> Result<()> {
    in_world(async |world| {
        let sandbox = Sandbox::start(world, "default: allow").await?;
        let good = query(Name::from_ascii("a.example.test")?, A);
        let (mut two, mut update, mut future) = (good.clone(), good.clone(), good.clone());
        two.add_query(good.queries[0].clone());
        update.metadata.op_code = OpCode::Update;
        future.edns.as_mut().unwrap().set_version(1);
        for (bytes, code) in [
            (good.to_vec()?[..20].to_vec(), ResponseCode::FormErr),
            (
                [good.to_vec()?, vec![0; 3000]].concat(),
                ResponseCode::FormErr,
            ),
            (two.to_vec()?, ResponseCode::FormErr),
            (update.to_vec()?, ResponseCode::NotImp),
            (future.to_vec()?, ResponseCode::BADVERS),
        ] {
            assert_eq!(
                u16::from(sandbox.ask_udp(&bytes).await?.response_code),
                u16::from(code)
            );
        }
        assert_eq!(world.dns().queries(), []);
        assert_eq!(sandbox.resolve("postern.internal").await?, [GATEWAY_V4]);
        Ok(())
    })
}

#[test]
fn mangled_queries_get_a_valid_reply_or_none() -> Result<()> {
    let rules = rules("allow: ['*.example.test']")?;
    let good = query(Name::from_ascii("a.example.test")?, A).to_vec()?;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut bytes = good.clone();
        for _ in 0..random.usize(1..4) {
            bytes[random.usize(..good.len())] = random.u8(..);
        }
        bytes.truncate(random.usize(..good.len() * 4));
        if let Some(reply) = fuzzing::dns_reply(&rules, &bytes) {
            assert_eq!(Message::from_vec(&reply)?.id.to_be_bytes(), bytes[..2]);
        }
    }
    Ok(())
}

#[test]
fn curl_fails_at_once_on_a_denied_name_or_port() -> Result<()> {
    const NOT_RESOLVED: i32 = 6;
    const NOT_CONNECTED: i32 = 7;
    in_world(async |world| {
        world.dns().add("*.example.test", ip("192.0.2.10"));
        let sandbox = Sandbox::start(world, "allow: [a.example.test]").await?;
        for (url, code) in [
            ("http://b.example.test/", NOT_RESOLVED),
            ("http://a.example.test:81/", NOT_CONNECTED),
        ] {
            assert_eq!(
                sandbox.run(world, "curl", &[url]).await?.status.code(),
                Some(code),
                "{url}"
            );
        }
        Ok(())
    })
}

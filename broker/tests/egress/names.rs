//! Connections that name their host are judged by that name and dialled by it.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::Result;
use postern_harness::{DnsRecord, HOST_V4};
use postern_netpolicy::{Layer, Verdict};

use crate::fixture::{Fixture, GATEWAY_PORT};
use crate::wire::{ACCESS_DENIED, ask, ask_for, expect_reset};

const SHARED: [u8; 4] = [192, 0, 2, 10];

#[test]
fn uninspected_tls_is_spliced_and_logged() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test]")?;
    let _origin = fixture.world.https("a.example.test").start()?;
    let only_the_origins_ca = fixture.world.ca().file().display();
    let (_, body) = fixture.curl(&format!(
        "--cacert {only_the_origins_ca} https://a.example.test"
    ))?;
    assert_eq!(body, "hello from a.example.test");

    fixture.record("a.example.test:443", "")?;
    fixture.block_on(fixture.egress.close())?;
    let record = fixture.records()?.pop().expect("a record");
    assert_eq!((record.layer, record.verdict), (Layer::Tls, Verdict::Allow));
    assert_eq!(record.rule, "a.example.test");
    assert!(record.bytes_up > 100 && record.bytes_down > 100);
    Ok(())
}

#[test]
fn an_allowed_name_does_not_open_its_neighbours() -> Result<()> {
    let fixture = Fixture::start("allow: ['a.example.test:443']")?;
    let world = &fixture.world;
    let both = world.ca().leaf(&["a.example.test", "b.example.test"])?;
    let cdn = world.https("cdn.example.test").address(SHARED);
    let cdn = cdn.certificate(both).start()?;
    let ssh = world.tcp_greeter((SHARED, 22), b"SSH-2.0-mock\r\n")?;
    (world.dns()).add(
        "a.example.test",
        DnsRecord::Cname("cdn.example.test".into()),
    );

    assert_eq!(fixture.status("https://a.example.test")?, 200);
    let error =
        fixture.fails("curl -sS --resolve b.example.test:443:192.0.2.10 https://b.example.test")?;
    assert!(error.contains("access denied"), "{error}");
    assert!(fixture.connect("192.0.2.10", 22).is_err());
    assert_eq!((cdn.connections(), ssh.connections()), (1, 0));
    assert!(!world.dns().was_asked_for("b.example.test"));
    let record = fixture.record("b.example.test:443", "no rule")?;
    assert_eq!(record.suggestion.as_deref(), Some("b.example.test:443"));
    Ok(())
}

#[test]
fn a_name_is_dialled_at_its_own_address_not_the_guests() -> Result<()> {
    for default in ["allow", "deny"] {
        let fixture = Fixture::start(&format!("default: {default}\nallow: ['*.example.test']"))?;
        let world = &fixture.world;
        let _origins = (
            world.https("a.example.test").start()?,
            world.http("a.example.test").start()?,
        );
        let chosen = world.address_of("chosen.example.test")?;
        fixture.resolve("chosen.example.test")?;
        for (scheme, port) in [("https", 443), ("http", 80)] {
            let decoy = world.tcp_echo((chosen, port))?;
            let arguments =
                format!("--resolve a.example.test:{port}:{chosen} {scheme}://a.example.test");
            assert_eq!(fixture.curl(&arguments)?.1, "hello from a.example.test");
            assert_eq!(decoy.connections(), 0);
        }
    }
    Ok(())
}

#[test]
fn a_range_admits_any_name_at_that_address_without_a_lookup() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.0/28]\ndeny: [b.example.test]")?;
    let _origin = fixture
        .world
        .https("a.example.test")
        .address(SHARED)
        .start()?;
    let at_the_address = |name| format!("--resolve {name}:443:192.0.2.10 https://{name}");
    assert_eq!(fixture.status(&at_the_address("a.example.test"))?, 200);
    assert!(!fixture.world.dns().was_asked_for("a.example.test"));
    fixture.fails(&format!("curl -k {}", at_the_address("b.example.test")))?;
    assert_eq!(
        fixture.record("b.example.test:443", "denies")?.rule,
        "b.example.test"
    );
    Ok(())
}

#[test]
fn wildcards_mean_the_same_in_sni_and_host() -> Result<()> {
    let fixture = Fixture::start("allow: ['*.example.test']")?;
    let world = &fixture.world;
    let table = [
        ("a.example.test", true),
        ("a.b.example.test", true),
        ("example.test", false),
        ("badexample.test", false),
    ];
    let leaf = world.ca().leaf(&table.map(|(name, _)| name))?;
    let _origins = (
        world.https("192.0.2.10").certificate(leaf).start()?,
        world.http("192.0.2.10").start()?,
    );
    for (name, allowed) in table {
        world.dns().add(name, IpAddr::from(SHARED));
        assert_eq!(fixture.resolve(name).is_ok(), allowed, "{name}");
        let mut tls = fixture.tls_over(fixture.connect("192.0.2.10", 443)?, name)?;
        assert_eq!(ask_for(&mut tls, name, "/").is_ok(), allowed, "{name}");
        let status = ask_for(&mut fixture.connect("192.0.2.10", 80)?, name, "/")?;
        assert_eq!(status, if allowed { 200 } else { 403 }, "{name}");
    }
    Ok(())
}

#[test]
fn other_addresses_and_the_other_family_are_tried() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test]")?;
    let working: Ipv6Addr = "2001:db8::10".parse()?;
    for closed in [[192, 0, 2, 1], [192, 0, 2, 2]] {
        fixture
            .world
            .dns()
            .add("a.example.test", IpAddr::from(closed));
    }
    let _origin = fixture
        .world
        .http("a.example.test")
        .address(working)
        .start()?;
    // First, since the relay waits only briefly for an IPv6 answer that is not cached.
    assert_eq!(fixture.status("-6 http://a.example.test")?, 200);
    assert_eq!(fixture.status("-4 http://a.example.test")?, 200);
    let record = fixture.record("GET http://a.example.test/", "completed")?;
    assert_eq!(record.address, Some(working.into()));
    Ok(())
}

#[test]
fn a_cached_address_still_works_after_the_name_has_moved() -> Result<()> {
    let policy = "allow: [a.example.test, 'a.example.test:5432']";
    let mut fixture = Fixture::start(policy)?;
    (fixture.world.dns()).set("a.example.test", 0, [IpAddr::from([192, 0, 2, 1])]);
    assert_eq!(fixture.resolve("a.example.test")?.to_string(), "192.0.2.1");
    fixture.restart(policy)?;

    let world = &fixture.world;
    world.dns().set("a.example.test", 0, [IpAddr::from(SHARED)]);
    let new_owner = world.tcp_echo(([192, 0, 2, 1], 5432))?;
    let _moved = (
        world.http("192.0.2.10").start()?,
        world.tcp_echo((SHARED, 5432))?,
    );
    postern_harness::wait_until_blocking("the resolver's cache to expire", || {
        (fixture.resolve("a.example.test")).is_ok_and(|address| address == IpAddr::from(SHARED))
    })?;
    assert_eq!(
        ask_for(
            &mut fixture.connect("192.0.2.1", 80)?,
            "a.example.test",
            "/"
        )?,
        200
    );
    crate::wire::echoes(&mut fixture.connect("192.0.2.1", 5432)?)?;
    assert_eq!(new_owner.connections(), 0);
    Ok(())
}

#[test]
fn a_name_that_resolves_to_a_denied_or_internal_address_is_not_dialled() -> Result<()> {
    let fixture =
        Fixture::start("default: allow\nallow: ['*.example.test']\ndeny: [203.0.113.0/28]")?;
    let world = &fixture.world;
    let private = IpAddr::from([10, 1, 2, 3]);
    world.add_private_address(private)?;
    let mocks = [
        world.tcp_echo((private, 80))?,
        world.tcp_echo(([203, 0, 113, 9], 80))?,
    ];
    let on_the_host = world.host().enter(|| TcpListener::bind((HOST_V4, 80)))?;
    for (name, address, rule) in [
        ("private.example.test", "10.1.2.3", "internal"),
        ("host.example.test", &*HOST_V4.to_string(), "internal"),
        ("denied.example.test", "203.0.113.9", "203.0.113.0/28"),
        (
            "mapped.example.test",
            "::ffff:203.0.113.9",
            "203.0.113.0/28",
        ),
    ] {
        world.dns().add(name, address.parse::<IpAddr>()?);
        let refusal = fixture.refusal(403, &format!("-H 'Host: {name}' http://192.0.2.10"))?;
        assert_eq!(refusal["rule"], rule, "{name}");
    }
    assert_eq!(mocks.map(|mock| mock.connections()), [0, 0]);
    on_the_host.set_nonblocking(true)?;
    assert!(on_the_host.accept().is_err());
    Ok(())
}

#[test]
fn an_internal_rule_opens_the_host_but_never_the_gateways_listener() -> Result<()> {
    let fixture = Fixture::start(
        "allow: [{host: 'host.example.test:7070', internal: true},\
                 {host: 'host.example.test:7071', internal: true}]",
    )?;
    let world = &fixture.world;
    world.dns().add("host.example.test", IpAddr::from(HOST_V4));
    let listen = |port| {
        world
            .host()
            .enter(|| TcpListener::bind(SocketAddr::from((HOST_V4, port))))
    };
    let (gateway, other) = (listen(GATEWAY_PORT)?, listen(7071)?);
    gateway.set_nonblocking(true)?;
    other.set_nonblocking(true)?;

    let _open = fixture.connect("host.example.test", 7071)?;
    postern_harness::wait_until_blocking("a connection", || other.accept().is_ok())?;
    assert_eq!(
        fixture.refusal(403, "http://host.example.test:7070")?["rule"],
        "gateway"
    );
    expect_reset(&mut fixture.connect("host.example.test", GATEWAY_PORT)?)?;
    assert!(gateway.accept().is_err());
    Ok(())
}

/// `hello` with one more extension, in records of `size` bytes.
fn reframe(hello: &[u8], extension: &[u8], size: usize) -> Vec<u8> {
    let mut message = [&hello[5..], extension].concat();
    let ciphers = 39 + usize::from(message[38]);
    let extensions = ciphers + 2 + usize::from(message[ciphers + 1]) + 2;
    for at in [2, extensions] {
        let length = (message.len() - at - 2) as u16;
        message[at..at + 2].copy_from_slice(&length.to_be_bytes());
    }
    let record =
        |part: &[u8]| [&[0x16, 3, 1], &(part.len() as u16).to_be_bytes()[..], part].concat();
    message.chunks(size).flat_map(record).collect()
}

#[test]
fn a_name_on_the_hosts_loopback_is_reached_only_under_an_internal_rule() -> Result<()> {
    let rule =
        |internal| format!("allow: [{{host: 'db.example.test:5000', internal: {internal}}}]");
    let fixture = Fixture::start(&rule(true))?;
    let listener = fixture
        .world
        .host()
        .enter(|| std::net::TcpListener::bind("127.0.0.1:5000"))?;
    fixture
        .world
        .dns()
        .add("db.example.test", std::net::IpAddr::from([127, 0, 0, 1]));
    let mut stream = fixture.connect("db.example.test", 5000)?;
    listener.accept()?.0.write_all(b"hello\n")?;
    assert_eq!(crate::wire::read_through(&mut stream, "\n")?, "hello\n");

    fixture.apply(&rule(false))?;
    fixture.fails("getent hosts db.example.test").map(drop)
}

#[test]
fn a_hello_is_judged_by_its_outer_name_however_it_is_split() -> Result<()> {
    let fixture = Fixture::start("allow: ['a.example.test:443']")?;
    let origin = fixture
        .world
        .tcp_echo((fixture.world.address_of("a.example.test")?, 443))?;
    let ech = [0xfe, 0x0d, 0, 4, 0, 0, 1, 0];
    let reply_to = |name, length| {
        let hello = reframe(&fixture.client_hello(name)?, &ech, 9);
        let mut stream = fixture.connect("a.example.test", 443)?;
        hello
            .chunks(4)
            .try_for_each(|part| stream.write_all(part))?;
        let mut reply = vec![0; if length == 0 { hello.len() } else { length }];
        stream.read_exact(&mut reply)?;
        anyhow::Ok((hello, reply))
    };
    assert_eq!(reply_to("front.example.test", 7)?.1, ACCESS_DENIED);
    // A client that connects to an address sends no name at all.
    assert_eq!(reply_to("192.0.2.10", 7)?.1, ACCESS_DENIED);
    assert_eq!(origin.connections(), 0);
    let (hello, echoed) = reply_to("a.example.test", 0)?;
    assert_eq!(hello, echoed);
    Ok(())
}

#[test]
fn every_spelling_of_a_host_is_judged_alike() -> Result<()> {
    let fixture = Fixture::start("default: allow\ndeny: [b.example.test]")?;
    let origin = fixture
        .world
        .http("b.example.test")
        .address(SHARED)
        .start()?;
    for (host, status) in [
        ("B.Example.TEST", 403),
        ("b.example.test.", 403),
        ("b.example.test:80", 403),
        ("a.example.test@b.example.test", 400),
        ("%62.example.test", 400),
        ("b.example.test:x", 400),
        ("a.example.test\r\nHost: b.example.test", 400),
    ] {
        assert_eq!(
            ask_for(&mut fixture.connect("192.0.2.10", 80)?, host, "/")?,
            status,
            "{host}"
        );
    }
    let absolute = "GET http://b.example.test/ HTTP/1.0\r\n\r\n";
    assert_eq!(ask(&mut fixture.connect("192.0.2.10", 80)?, absolute)?, 403);
    assert_eq!(origin.connections(), 0);
    Ok(())
}

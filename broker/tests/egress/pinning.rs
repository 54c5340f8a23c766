//! Which server answers: the one that the guest dialled, the name's, or the gateway's host.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener};

use anyhow::Result;

use crate::fixture::{Fixture, GATEWAY_PORT};

#[test]
fn an_address_that_is_allowed_in_itself_is_dialled_unless_the_name_has_a_rule() -> Result<()> {
    let fixture = Fixture::start("default: allow")?;
    let world = &fixture.world;
    let usual = world.https("www.example.test").start()?;
    let leaf = world
        .ca()
        .leaf(&["www.example.test", "unlisted.example.test"])?;
    let pinned = world.https("203.0.113.20").certificate(leaf).start()?;
    let _plain = world.http("203.0.113.20").start()?;
    let fetch = |url: &str| {
        fixture
            .curl(&format!("--connect-to ::203.0.113.20: {url}"))
            .map(|it| it.1)
    };
    for url in [
        "https://www.example.test",
        "https://unlisted.example.test",
        "http://www.example.test",
    ] {
        assert_eq!(fetch(url)?, "hello from 203.0.113.20");
    }
    assert_eq!(usual.connections(), 0);

    fixture.apply("{default: allow, allow: [{host: www.example.test, max_upload: 1M}]}")?;
    assert_eq!(
        fetch("https://www.example.test")?,
        "hello from www.example.test"
    );
    assert_eq!(pinned.connections(), 2);
    Ok(())
}

#[test]
fn an_address_of_the_name_that_is_unreachable_gives_way_to_its_others() -> Result<()> {
    let fixture = Fixture::start("default: allow")?;
    let _origin = fixture.world.https("www.example.test").start()?;
    fixture
        .world
        .dns()
        .add("www.example.test", "2001:db8::dead".parse::<IpAddr>()?);
    assert_eq!(fixture.status("-6 https://www.example.test")?, 200);
    Ok(())
}

#[test]
fn a_rule_for_the_hosts_alias_reaches_one_port_of_its_loopback() -> Result<()> {
    let fixture = Fixture::start("default: allow")?;
    let server = fixture
        .world
        .host()
        .enter(|| TcpListener::bind("127.0.0.1:11434"))?;
    let url = "http://host.postern.internal:11434/";
    fixture.fails(&format!("curl -sS {url}"))?;

    fixture.apply(&format!(
        "allow: ['host.postern.internal:11434,{GATEWAY_PORT}']"
    ))?;
    let serving = std::thread::spawn(move || -> Result<()> {
        for greets in [false, true] {
            let (mut client, _) = server.accept()?;
            // For a client that is slow to speak the relay dials twice.
            if !greets && !client.read(&mut [0; 1024]).is_ok_and(|length| length > 0) {
                (client, _) = server.accept()?;
                assert!(client.read(&mut [0; 1024])? > 0);
            }
            client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nmodel")?;
        }
        Ok(())
    });
    assert_eq!(fixture.curl(url)?, (200, "model".into()));
    let mut greeting = String::new();
    fixture
        .connect("host.postern.internal", 11434)?
        .read_to_string(&mut greeting)?;
    assert!(greeting.ends_with("model"));
    serving.join().unwrap()?;
    fixture.fails("curl -sS http://host.postern.internal:11435/")?;
    fixture.refusal(
        403,
        &format!("http://host.postern.internal:{GATEWAY_PORT}/"),
    )?;
    assert!(!fixture.world.dns().was_asked_for("host.postern.internal"));
    Ok(())
}

//! Outbound TCP through a corporate proxy.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use postern_harness::TcpMock;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

use crate::fixture::{Fixture, KEY, allowing};
use crate::wire::{echoes, read_through};

fn fixture(policy: &str, password: &str) -> Result<Fixture> {
    let proxy = format!("http://me:{password}@192.0.2.80:3128").parse()?;
    Fixture::start_with(policy, |config| config.upstream_proxy = Some(proxy))
}

/// A proxy that wants `me:sesame`, and the targets that it has tunnelled to.
fn proxy(fixture: &Fixture) -> Result<(TcpMock, Arc<Mutex<Vec<String>>>)> {
    let targets = Arc::<Mutex<Vec<String>>>::default();
    let seen = targets.clone();
    let mock = fixture
        .world
        .tcp_server(([192, 0, 2, 80], 3128), move |mut client| {
            let seen = seen.clone();
            async move {
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") {
                    head.push(client.read_u8().await?.into());
                }
                if !head.contains("Proxy-Authorization: Basic bWU6c2VzYW1l\r\n") {
                    return Ok(client.write_all(b"HTTP/1.1 407 No\r\n\r\n").await?);
                }
                let target = head.split(' ').nth(1).context("no target")?;
                seen.lock().push(target.to_owned());
                let mut origin = TcpStream::connect(target).await?;
                let mut reply = b"HTTP/1.1 200 OK\r\n\r\n".to_vec();
                if target.ends_with(":22") {
                    origin.read_buf(&mut reply).await?;
                }
                client.write_all(&reply).await?;
                copy_bidirectional(&mut client, &mut origin).await?;
                Ok(())
            }
        })?;
    Ok((mock, targets))
}

#[test]
fn tunnels_go_through_the_proxy_to_the_address_that_was_judged() -> Result<()> {
    let rules = "a.example.test, 'a.example.test:22', {host: api.example.test, credential: api}";
    let fixture = fixture(&allowing(rules), "sesame")?;
    let (_proxy, targets) = proxy(&fixture)?;
    let world = &fixture.world;
    let spliced = world.https("a.example.test").start()?;
    let api = world.https("api.example.test").requiring_key(KEY).start()?;
    let ssh = world.tcp_greeter((spliced.address().ip(), 22), b"hi\n")?;

    for url in ["https://a.example.test", "https://api.example.test"] {
        assert_eq!(fixture.status(url)?, 200);
    }
    assert_eq!(
        read_through(&mut fixture.connect("a.example.test", 22)?, "\n")?,
        "hi\n"
    );
    let addresses = [spliced.address(), api.address(), ssh.address()];
    assert_eq!(
        *targets.lock(),
        addresses.map(|address| address.to_string())
    );
    Ok(())
}

#[test]
fn internal_addresses_are_refused_or_dialled_directly() -> Result<()> {
    let fixture = fixture(
        "default: allow\nallow: ['10.1.2.3:22', private.example.test]",
        "sesame",
    )?;
    let (proxy, _) = proxy(&fixture)?;
    let private = IpAddr::from([10, 1, 2, 3]);
    fixture.world.add_private_address(private)?;
    fixture.world.dns().add("private.example.test", private);
    let _server = fixture.world.tcp_echo((private, 22))?;
    fixture.refusal(403, "-H 'Host: private.example.test' http://192.0.2.10")?;
    echoes(&mut fixture.connect("10.1.2.3", 22)?)?;
    assert_eq!(proxy.connections(), 0);
    Ok(())
}

#[test]
fn a_refusal_by_the_proxy_is_reported_without_its_password() -> Result<()> {
    let fixture = fixture("allow: [a.example.test]", "outdated")?;
    let _proxy = proxy(&fixture)?;
    let origin = fixture.world.http("a.example.test").start()?;
    let failure = fixture.refusal(502, "http://a.example.test")?.to_string();
    assert!(
        failure.contains("407") && !failure.contains("outdated"),
        "{failure}"
    );
    assert_eq!(origin.connections(), 0);
    Ok(())
}

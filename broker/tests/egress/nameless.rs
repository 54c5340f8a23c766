//! Protocols that do not say which host they want.

use std::io::{Read, Write};
use std::net::Shutdown;

use anyhow::Result;
use postern_harness::wait_until_blocking;
use postern_netpolicy::{Layer, Verdict};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{Fixture, allowing};
use crate::wire::{ACCESS_DENIED, ask, ask_for, echoes, expect_reset, read_through};

#[test]
fn a_server_may_speak_first_and_shows_in_the_log_while_open() -> Result<()> {
    let fixture = Fixture::start("allow: ['db.example.test:3306']")?;
    let address = fixture.world.address_of("db.example.test")?;
    let _server = fixture.world.tcp_greeter((address, 3306), b"hi\n")?;
    assert!(fixture.egress.idle_since().is_some());

    let mut stream = fixture.connect("db.example.test", 3306)?;
    assert_eq!(read_through(&mut stream, "\n")?, "hi\n");
    echoes(&mut stream)?;
    let open = fixture.record("db.example.test:3306", "open")?;
    assert_eq!((open.layer, open.verdict), (Layer::Tcp, Verdict::Allow));
    assert_eq!(fixture.egress.idle_since(), None);

    drop(stream);
    let closed = fixture.record("db.example.test:3306", "closed")?;
    assert_eq!((closed.bytes_up, closed.bytes_down), (6, 9));
    wait_until_blocking("idleness", || fixture.egress.idle_since().is_some())
}

#[test]
fn a_half_close_is_passed_on_in_both_directions() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.10]")?;
    let _counter = fixture
        .world
        .tcp_server(([192, 0, 2, 10], 1000), async |mut stream| {
            let length = stream.read_to_end(&mut Vec::new()).await?;
            Ok(stream.write_all(length.to_string().as_bytes()).await?)
        })?;
    let mut stream = fixture.connect("192.0.2.10", 1000)?;
    // One endless line, which could be the start of a request until it stops.
    stream.write_all(&[b'x'; 300_000])?;
    stream.shutdown(Shutdown::Write)?;
    assert_eq!(std::io::read_to_string(stream)?, "300000");

    let (sender, heard) = std::sync::mpsc::channel();
    let _listener = fixture
        .world
        .tcp_server(([192, 0, 2, 10], 1001), move |mut stream| {
            let sender = sender.clone();
            async move {
                stream.shutdown().await?;
                Ok(sender.send(stream.read_u8().await?)?)
            }
        })?;
    let mut stream = fixture.connect("192.0.2.10", 1001)?;
    assert_eq!(stream.read(&mut [0])?, 0);
    stream.write_all(&[7])?;
    assert_eq!(heard.recv_timeout(postern_harness::TIMEOUT)?, 7);
    Ok(())
}

#[test]
fn resets_and_refused_connections_are_passed_on() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.10]")?;
    let (sender, seen) = std::sync::mpsc::channel();
    let _server = fixture
        .world
        .tcp_server(([192, 0, 2, 10], 1000), move |mut stream| {
            let sender = sender.clone();
            async move {
                stream.write_all(b"hi\n").await?;
                sender.send(stream.read_u8().await.map_err(|error| error.kind()))?;
                Ok(SockRef::from(&stream).set_linger(Some(Default::default()))?)
            }
        })?;
    let mut resetting = fixture.connect("192.0.2.10", 1000)?;
    read_through(&mut resetting, "\n")?;
    SockRef::from(&resetting).set_linger(Some(Default::default()))?;
    drop(resetting);
    let reset = Err(std::io::ErrorKind::ConnectionReset);
    assert_eq!(seen.recv_timeout(postern_harness::TIMEOUT)?, reset);

    let mut stream = fixture.connect("192.0.2.10", 1000)?;
    stream.write_all(&[0])?;
    expect_reset(&mut stream)?;
    expect_reset(&mut fixture.connect("192.0.2.10", 1001)?)?;
    fixture.record("192.0.2.10:1001", "refused")?;
    Ok(())
}

#[test]
fn a_bare_name_admits_only_clients_that_say_it() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test]")?;
    let origin = fixture
        .world
        .tcp_echo((fixture.world.address_of("a.example.test")?, 443))?;
    let mut stream = fixture.connect("a.example.test", 443)?;
    stream.write_all(b"SSH-2.0-client\r\n")?;
    expect_reset(&mut stream)?;
    assert_eq!(origin.connections(), 0);
    let record = fixture.record("a.example.test:443", "names no port")?;
    assert_eq!(record.suggestion.as_deref(), Some("a.example.test:443"));
    Ok(())
}

#[test]
fn waiting_or_trickling_does_not_get_another_name_past_the_relay() -> Result<()> {
    let fixture = Fixture::start("allow: ['a.example.test:8443']")?;
    let address = fixture.world.address_of("a.example.test")?;
    let origin = fixture.world.tcp_greeter((address, 8443), b"hi\n")?;
    let relayed_connection = || {
        let mut stream = fixture.connect("a.example.test", 8443)?;
        read_through(&mut stream, "hi\n")?;
        anyhow::Ok(stream)
    };

    let mut stream = relayed_connection()?;
    stream.write_all(&fixture.client_hello("b.example.test")?)?;
    let mut alert = [0; 7];
    stream.read_exact(&mut alert)?;
    assert_eq!(alert, ACCESS_DENIED);

    let mut stream = relayed_connection()?;
    stream.write_all(b"\r\nGET / HT")?;
    read_through(&mut stream, "HT")?;
    assert_eq!(
        ask(&mut stream, "TP/1.1\r\nHost: b.example.test\r\n\r\n")?,
        403
    );
    assert_eq!(origin.received(), b"\r\nGET / HT");
    Ok(())
}

#[test]
fn a_slow_client_is_still_served_by_its_name() -> Result<()> {
    let fixture = Fixture::start("allow: ['a.example.test:8443']")?;
    let origin = fixture.world.https("a.example.test").port(8443).start()?;
    let stream = fixture.connect("a.example.test", 8443)?;
    wait_until_blocking("the relay to stop waiting", || origin.connections() == 1)?;
    let mut tls = fixture.tls_over(stream, "a.example.test")?;
    assert_eq!(ask_for(&mut tls, "a.example.test", "/")?, 200);
    Ok(())
}

#[test]
fn http_rules_cannot_be_escaped_by_leaving_the_name_out() -> Result<()> {
    let rule = allowing("{host: 'a.example.test:8443', methods: [GET]}");
    let fixture = Fixture::start(&format!("default: allow\n{rule}"))?;
    let address = fixture.world.address_of("a.example.test")?;
    let origin = fixture.world.tcp_greeter((address, 8443), b"hi\n")?;

    expect_reset(&mut fixture.connect("a.example.test", 8443)?)?;
    let mut binary = fixture.connect("a.example.test", 8443)?;
    binary.write_all(b"\0\x01")?;
    expect_reset(&mut binary)?;
    let error = fixture.fails(&format!("curl -sSk -X POST https://{address}:8443"))?;
    assert!(error.contains("access denied"), "{error}");
    let refusal = fixture.refusal(403, &format!("-X POST http://{address}:8443"))?;
    assert!(refusal["message"].to_string().contains("a.example.test"));
    assert_eq!(origin.connections(), 0);
    Ok(())
}

#[test]
fn a_port_denied_for_a_name_is_denied_at_its_address() -> Result<()> {
    let fixture = Fixture::start("default: allow\ndeny: ['db.example.test:5432']")?;
    let address = fixture.world.address_of("db.example.test")?;
    let denied = fixture.world.tcp_echo((address, 5432))?;
    let _open = fixture.world.tcp_echo((address, 5433))?;
    expect_reset(&mut fixture.connect("db.example.test", 5432)?)?;
    echoes(&mut fixture.connect("db.example.test", 5433)?)?;
    assert_eq!(denied.connections(), 0);
    Ok(())
}

#[test]
fn observed_traffic_is_logged_under_its_name() -> Result<()> {
    let fixture = Fixture::start("mode: observe")?;
    let _server = fixture
        .world
        .tcp_echo((fixture.world.address_of("db.example.test")?, 5432))?;
    echoes(&mut fixture.connect("db.example.test", 5432)?)?;
    let record = fixture.record("db.example.test:5432", "closed")?;
    assert_eq!(record.verdict, Verdict::Observe);
    Ok(())
}

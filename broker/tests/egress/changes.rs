//! New rules and expiring ones close what they forbid, and nothing else.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use chrono::{SecondsFormat, TimeDelta, Utc};
use http::{Request, Response};
use http_body_util::BodyExt;
use postern_harness::{body, wait_until_blocking};
use postern_netpolicy::Verdict;

use crate::fixture::{Fixture, allowing};
use crate::wire::{
    ask, ask_for, echoes, expect_reset, get, mirror, upgrade_request, websocket_echo,
};

#[test]
fn a_removed_host_is_reset_and_the_others_go_on() -> Result<()> {
    let fixture = Fixture::start("allow: ['a.example.test:22', 'b.example.test:22']")?;
    let echo = |name| {
        fixture
            .world
            .tcp_echo((fixture.world.address_of(name)?, 22))
    };
    let (a_server, _b_server) = (echo("a.example.test")?, echo("b.example.test")?);
    let mut a = fixture.connect("a.example.test", 22)?;
    let mut b = fixture.connect("b.example.test", 22)?;
    echoes(&mut a)?;
    echoes(&mut b)?;

    fixture.apply("allow: ['b.example.test:22']")?;
    let _ = a.write_all(b"too late");
    assert!(echoes(&mut a).is_err());
    echoes(&mut b)?;
    wait_until_blocking("the server's side to close", || {
        a_server.open_connections() == 0
    })?;
    assert_eq!(a_server.received(), b"\0ping\n");
    let cut = fixture.record("a.example.test:22", "cut off")?;
    assert_eq!((cut.verdict, cut.bytes_up), (Verdict::Allow, 6));

    // Another rule that admits the same connection keeps it open.
    fixture.apply("allow: [198.51.100.0/24]")?;
    echoes(&mut b)
}

#[test]
fn a_spliced_connection_is_closed_when_its_host_needs_inspection() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test, b.example.test]")?;
    let _origins = (
        fixture.world.https("a.example.test").start()?,
        fixture.world.https("b.example.test").start()?,
    );
    let (mut a, mut b) = (
        fixture.tls("a.example.test")?,
        fixture.tls("b.example.test")?,
    );
    assert_eq!(ask_for(&mut a, "a.example.test", "/")?, 200);
    assert_eq!(ask_for(&mut b, "b.example.test", "/")?, 200);
    fixture.apply("allow: [{host: a.example.test, methods: [GET]}, b.example.test]")?;
    expect_reset(&mut a)?;
    assert_eq!(ask_for(&mut b, "b.example.test", "/")?, 200);
    Ok(())
}

#[test]
fn only_the_forbidden_stream_of_a_connection_ends() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: a.example.test, paths: [/kept, /dropped]}]")?;
    let _origin = fixture.world.https("a.example.test").serve(mirror)?;
    let mut client = fixture.http2("a.example.test")?;
    let (sender, body) = body::channel();
    let kept = Request::post("https://a.example.test/kept").body(body)?;
    let kept = fixture.block_on(client.send_request(kept))??;
    let dropped =
        fixture.block_on(client.send_request(get("https://a.example.test/dropped")))??;

    fixture.apply("allow: [{host: a.example.test, paths: [/kept]}]")?;
    assert!(fixture.block_on(dropped.collect())?.is_err());
    fixture.block_on(sender.send("still here"))??;
    drop(sender);
    assert_eq!(fixture.block_on(kept.collect())??.to_bytes(), "still here");
    Ok(())
}

#[test]
fn a_guest_that_stops_reading_cannot_delay_a_change() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: a.example.test, methods: [GET]}]")?;
    let origin = fixture.world.https("a.example.test").serve(async |_| {
        let (sender, body) = body::channel();
        tokio::spawn(async move {
            for _ in 0..1000 {
                sender.send(vec![0; 64 * 1024]).await?;
            }
            anyhow::Ok(())
        });
        Response::new(body)
    })?;
    let mut http1 = fixture.tls("a.example.test")?;
    assert_eq!(ask_for(&mut http1, "a.example.test", "/1")?, 200);
    let mut client = fixture.http2("a.example.test")?;
    let http2 = fixture.block_on(client.send_request(get("https://a.example.test/2")))??;
    fixture.record("GET https://a.example.test/2", "open")?;

    fixture.apply("allow: [{host: a.example.test, methods: [POST]}]")?;
    expect_reset(&mut http1)?;
    assert!(fixture.block_on(http2.collect())?.is_err());
    fixture.apply("allow: []")?;
    assert!(fixture.egress.idle_since().is_some());
    wait_until_blocking("the origin's side to close", || {
        origin.open_connections() == 0
    })
}

#[test]
fn a_request_that_awaits_its_answer_is_refused() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: a.example.test, paths: [/slow]}]")?;
    let origin = fixture
        .world
        .https("a.example.test")
        .serve(|_| std::future::pending())?;
    let waiting = fixture
        .http2("a.example.test")?
        .send_request(get("https://a.example.test/slow"));
    wait_until_blocking("the request", || origin.requests().len() == 1)?;
    fixture.apply("allow: [{host: a.example.test, paths: [/other]}]")?;
    assert_eq!(fixture.block_on(waiting)??.status(), 403);
    Ok(())
}

#[test]
fn a_tunnel_ends_with_the_credential_that_opened_it() -> Result<()> {
    let fixture = Fixture::start(&allowing("{host: api.example.test, credential: api}"))?;
    let _origin = fixture
        .world
        .https("api.example.test")
        .serve(websocket_echo)?;
    let mut stream = fixture.tls("api.example.test")?;
    assert_eq!(
        ask(
            &mut stream,
            &upgrade_request("api.example.test", "websocket")
        )?,
        101
    );
    fixture.apply(&allowing(
        "{name: renamed, host: '*.example.test', credential: api}",
    ))?;
    echoes(&mut stream)?;
    fixture.apply(&allowing("api.example.test"))?;
    expect_reset(&mut stream)
}

#[test]
fn idle_http_connections_are_closed_too() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: a.example.test, methods: [GET]}]")?;
    let _origins = (
        fixture.world.https("a.example.test").start()?,
        fixture.world.http("a.example.test").start()?,
    );
    let (mut secure, mut plain) = (
        fixture.tls("a.example.test")?,
        fixture.connect("a.example.test", 80)?,
    );
    assert_eq!(ask_for(&mut secure, "a.example.test", "/")?, 200);
    assert_eq!(ask_for(&mut plain, "a.example.test", "/")?, 200);
    fixture.apply("allow: []")?;
    expect_reset(&mut secure)?;
    expect_reset(&mut plain)
}

#[test]
fn an_expiring_rule_closes_its_connections_by_itself() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.10, 192.0.2.11]")?;
    let echo = |last| fixture.world.tcp_echo(([192, 0, 2, last], 22));
    let _servers = (echo(10)?, echo(11)?);
    let (mut expiring, mut lasting) = (
        fixture.connect("192.0.2.10", 22)?,
        fixture.connect("192.0.2.11", 22)?,
    );
    echoes(&mut expiring)?;
    echoes(&mut lasting)?;

    let until = Utc::now() + TimeDelta::seconds(1);
    let text = until.to_rfc3339_opts(SecondsFormat::Millis, true);
    fixture.apply(&format!(
        "allow: [{{host: 192.0.2.10, until: '{text}'}}, 192.0.2.11]"
    ))?;
    expect_reset(&mut expiring)?;
    assert!(Utc::now() >= until - TimeDelta::milliseconds(1));
    wait_until_blocking("the kernel to refuse", || {
        fixture.connect("192.0.2.10", 22).is_err()
    })?;
    echoes(&mut lasting)
}

#[test]
fn no_connection_slips_through_while_the_rules_change() -> Result<()> {
    let fixture = Fixture::start("allow: []")?;
    let server = fixture.world.tcp_echo(([192, 0, 2, 10], 22))?;
    for _ in 0..10 {
        fixture.apply("allow: [192.0.2.10]")?;
        let (before, applied) = (server.connections(), AtomicBool::new(false));
        let connect = || {
            let mut stream = fixture.connect("192.0.2.10", 22).ok()?;
            stream.write_all(b"\0").ok().map(|()| stream)
        };
        let streams: Vec<TcpStream> = std::thread::scope(|scope| {
            let attempts = (0..200).take_while(|_| !applied.load(Ordering::SeqCst));
            let connecting = scope.spawn(|| attempts.filter_map(|_| connect()).collect());
            wait_until_blocking("a first connection", || server.connections() > before)?;
            fixture.apply("allow: []")?;
            applied.store(true, Ordering::SeqCst);
            connecting.join().ok().context("the client panicked")
        })?;
        for mut stream in streams {
            expect_reset(&mut stream)?;
        }
        wait_until_blocking("the server's side to close", || {
            server.open_connections() == 0
        })?;
    }
    Ok(())
}

#[test]
fn closing_ends_every_connection() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: a.example.test, methods: [GET]}, 192.0.2.10]")?;
    let origin = fixture.world.https("a.example.test").serve(mirror)?;
    let server = fixture.world.tcp_echo(([192, 0, 2, 10], 22))?;
    let (mut events, mut raw) = (
        fixture.tls("a.example.test")?,
        fixture.connect("192.0.2.10", 22)?,
    );
    assert_eq!(ask_for(&mut events, "a.example.test", "/")?, 200);
    echoes(&mut raw)?;

    fixture.block_on(fixture.egress.close())?;
    assert!(fixture.egress.idle_since().is_some());
    expect_reset(&mut raw)?;
    assert_eq!(fixture.record("192.0.2.10:22", "stopped")?.bytes_up, 6);
    wait_until_blocking("the origins' sides to close", || {
        origin.open_connections() + server.open_connections() == 0
    })
}

//! `max_upload`, and the sandbox's bandwidth and connection limits.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use postern_harness::wait_until_blocking;

use crate::fixture::Fixture;
use crate::wire::{ask_for, echoes, expect_reset, get, mirror};

#[test]
fn max_upload_counts_heads_and_bodies_across_changes_and_restarts() -> Result<()> {
    let policy =
        "allow: [{name: small, host: a.example.test, methods: [GET, POST], max_upload: 10K}]";
    let mut fixture = Fixture::start(policy)?;
    let origin = fixture.world.https("a.example.test").start()?;
    let filler = "x".repeat(3000);
    assert_eq!(
        fixture.status(&format!("https://a.example.test/?{filler}"))?,
        200
    );
    fixture.apply("allow: []")?;
    fixture.apply(policy)?;
    assert_eq!(
        fixture.status(&format!("-H 'Note: {filler}' https://a.example.test"))?,
        200
    );
    fixture.restart(policy)?;
    let post = format!("-d {filler} https://a.example.test");
    assert_eq!(fixture.status(&post)?, 200);

    let refusal = fixture.refusal(403, &post)?;
    assert_eq!(
        [&refusal["error"], &refusal["rule"]],
        ["upload_limit", "small"]
    );
    assert_eq!(origin.requests().len(), 3);
    fixture.refusal(
        403,
        &format!("--http1.1 -H 'Transfer-Encoding: chunked' {post}"),
    )?;
    assert!(
        origin.requests()[3..]
            .iter()
            .all(|request| request.body.len() < 1240)
    );
    Ok(())
}

#[test]
fn max_upload_is_shared_by_connections_and_binds_those_already_open() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.10]")?;
    let server = fixture.world.tcp_echo(([192, 0, 2, 10], 22))?;
    let mut first = fixture.connect("192.0.2.10", 22)?;
    echoes(&mut first)?;
    fixture.apply("allow: [{host: 192.0.2.10, max_upload: 12}]")?;
    echoes(&mut first)?;
    echoes(&mut fixture.connect("192.0.2.10", 22)?)?;

    first.write_all(b"x")?;
    expect_reset(&mut first)?;
    expect_reset(&mut fixture.connect("192.0.2.10", 22)?)?;
    assert_eq!((server.connections(), server.received().len()), (2, 18));
    Ok(())
}

#[test]
fn bandwidth_is_shared_by_all_connections() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.10]\nlimits: {bandwidth: 40K}")?;
    let _server = fixture
        .world
        .tcp_greeter(([192, 0, 2, 10], 22), &[0; 30 * 1024])?;
    let start = Instant::now();
    for mut stream in [
        fixture.connect("192.0.2.10", 22)?,
        fixture.connect("192.0.2.10", 22)?,
    ] {
        stream.read_exact(&mut [0; 30 * 1024])?;
    }
    // A lower bound, which a slow machine cannot break.
    assert!(start.elapsed() >= Duration::from_millis(1400));
    Ok(())
}

#[test]
fn a_connection_over_the_limit_is_told_so() -> Result<()> {
    let fixture = Fixture::start("allow: [192.0.2.10]\nlimits: {connections: 2}")?;
    let server = fixture.world.tcp_echo(([192, 0, 2, 10], 22))?;
    let _origin = fixture.world.http("192.0.2.10").start()?;
    let mut held = [
        fixture.connect("192.0.2.10", 22)?,
        fixture.connect("192.0.2.10", 22)?,
    ];
    held.iter_mut().try_for_each(echoes)?;

    assert_eq!(fixture.refusal(429, "http://192.0.2.10")?["rule"], "limits");
    expect_reset(&mut fixture.connect("192.0.2.10", 22)?)?;
    assert!(
        fixture
            .curl("http://postern.internal/")?
            .1
            .contains("limit of 2 connections")
    );
    assert_eq!(server.connections(), 2);

    drop(held);
    wait_until_blocking("free slots", || fixture.egress.idle_since().is_some())?;
    assert_eq!(
        ask_for(&mut fixture.connect("192.0.2.10", 80)?, "192.0.2.10", "/")?,
        200
    );
    Ok(())
}

#[test]
fn http2_streams_cannot_multiply_upstream_connections_past_the_limit() -> Result<()> {
    let fixture = Fixture::start(
        "allow: [{host: a.example.test, methods: [GET]}]\nlimits: {connections: 2}",
    )?;
    let origin = fixture
        .world
        .https("a.example.test")
        .http1_only()
        .serve(mirror)?;
    let mut client = fixture.http2("a.example.test")?;
    let mut open =
        || anyhow::Ok(fixture.block_on(client.send_request(get("https://a.example.test/")))??);
    let answers = [open()?, open()?, open()?];
    assert_eq!(answers.map(|answer| answer.status()), [200, 200, 429]);
    assert_eq!(origin.connections(), 2);
    Ok(())
}

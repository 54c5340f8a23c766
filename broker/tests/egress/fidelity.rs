//! Interception changes nothing that clients and origins rely on.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::BodyExt;
use postern_harness::{TcpMock, body, wait_until_blocking};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{Fixture, KEY, allowing};
use crate::wire::{
    ask, ask_for, echoes, get, mirror, read_through, upgrade_request, websocket_echo,
};

fn fixture() -> Result<Fixture> {
    Fixture::start(&allowing("{host: api.example.test, credential: api}"))
}

#[test]
fn large_bodies_pass_unchanged_between_any_two_versions() -> Result<()> {
    for origin_speaks_http2 in [false, true] {
        let fixture = fixture()?;
        let mut origin = fixture.world.https("api.example.test").requiring_key(KEY);
        if !origin_speaks_http2 {
            origin = origin.http1_only();
        }
        let origin = origin.serve(async |request| {
            let whole = request.into_body().collect().await.expect("a whole body");
            Response::new(body::full(whole.to_bytes()))
        })?;
        fixture.run("head -c 5000000 /dev/urandom | gzip -1 > sent")?;
        let length = fixture
            .world
            .dir()
            .join("sent")
            .metadata()?
            .len()
            .to_string();
        for version in ["--http1.1", "--http2"] {
            for (source, length) in [("sent", Some(&*length)), ("- < sent", None)] {
                fixture.run(&format!(
                    "curl -sSf {version} -H 'Content-Encoding: gzip' -T {source} -o received \
                     https://api.example.test/file && cmp sent received"
                ))?;
                let request = origin.requests().pop().context("no request")?;
                assert_eq!(request.version == Version::HTTP_2, origin_speaks_http2);
                let lengths = request.headers.get_all("content-length").iter();
                assert!(lengths.eq(length), "{:?}", request.headers);
            }
            let head = fixture.run(&format!("curl -sSfI {version} https://api.example.test/"))?;
            assert!(head.contains(" 200"), "{head}");
        }
    }
    Ok(())
}

#[test]
fn a_two_way_stream_keeps_its_pace_and_its_trailers() -> Result<()> {
    let fixture = fixture()?;
    let origin = fixture
        .world
        .https("api.example.test")
        .requiring_key(KEY)
        .serve(mirror)?;
    let mut client = fixture.http2("api.example.test")?;
    let trailers = HeaderMap::from_iter([("grpc-status".parse()?, "0".parse()?)]);
    fixture.block_on(async {
        for _ in 0..2 {
            let (sender, body) = body::channel();
            let request = Request::post("https://api.example.test/Chat").header("te", "trailers");
            let mut answer = client.send_request(request.body(body)?).await?.into_body();
            for message in ["one", "two"] {
                sender.send(message).await?;
                let frame = answer.frame().await.context("no frame")??;
                assert_eq!(frame.data_ref().context("no data")?, message);
            }
            sender.send_trailers(trailers.clone()).await?;
            assert_eq!(answer.collect().await?.trailers(), Some(&trailers));
        }
        anyhow::Ok(())
    })??;
    assert_eq!(origin.requests()[1].header("te"), Some("trailers"));
    assert_eq!(origin.connections(), 1);
    Ok(())
}

#[test]
fn http1_trailers_pass_both_ways() -> Result<()> {
    let fixture = fixture()?;
    let origin = fixture.world.https("api.example.test").http1_only();
    let _origin = origin.serve(async |request| {
        let response = Response::builder().header("trailer", "sum");
        response.body(request.into_body()).expect("valid headers")
    })?;
    let mut stream = fixture.tls("api.example.test")?;
    let request = "POST / HTTP/1.1\r\nHost: api.example.test\r\nTE: trailers\r\nTrailer: sum\r\n\
                   Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nsum: 7\r\n\r\n";
    assert_eq!(ask(&mut stream, request)?, 200);
    assert_eq!(
        read_through(&mut stream, "\r\n\r\n")?,
        "2\r\nhi\r\n0\r\nsum: 7\r\n\r\n"
    );
    Ok(())
}

#[test]
fn concurrent_streams_reach_an_http1_origin_with_their_cookies_joined() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: api.example.test, methods: [GET]}]")?;
    let origin = fixture
        .world
        .https("api.example.test")
        .http1_only()
        .start()?;
    let mut client = fixture.http2("api.example.test")?;
    let answers = (0..20).map(|_| {
        let mut request = get("https://api.example.test/");
        for cookie in ["a=1", "b=2"] {
            (request.headers_mut()).append("cookie", http::HeaderValue::from_static(cookie));
        }
        client.send_request(request)
    });
    let answers = fixture.block_on(try_join_all(answers))??;
    assert!(answers.iter().all(|answer| answer.status() == 200));
    assert_eq!(origin.requests()[19].header("cookie"), Some("a=1; b=2"));
    Ok(())
}

#[test]
fn the_http2_listener_announces_finite_limits() -> Result<()> {
    let fixture = fixture()?;
    fixture.world.address_of("api.example.test")?;
    let mut stream = fixture.connect("api.example.test", 80)?;
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")?;
    let mut header = [0; 9];
    std::io::Read::read_exact(&mut stream, &mut header)?;
    let mut settings = vec![0; header[2].into()];
    std::io::Read::read_exact(&mut stream, &mut settings)?;
    let (streams, header_list) = ([0, 3, 0, 0, 0, 100], [0, 6, 0, 1, 0, 0]);
    for wanted in [streams, header_list] {
        assert!(
            settings.chunks(6).any(|setting| setting == wanted),
            "{settings:?}"
        );
    }
    Ok(())
}

#[test]
fn websockets_carry_the_key_and_then_bytes_unchanged() -> Result<()> {
    let fixture = fixture()?;
    let _origin = fixture
        .world
        .https("api.example.test")
        .requiring_key(KEY)
        .serve(websocket_echo)?;
    let address = fixture.resolve("api.example.test")?.to_string();
    for _ in 0..50 {
        let mut stream = fixture.tls_over(fixture.connect(&address, 443)?, "api.example.test")?;
        assert_eq!(
            ask(
                &mut stream,
                &upgrade_request("api.example.test", "websocket")
            )?,
            101
        );
        echoes(&mut stream)?;
    }
    wait_until_blocking("the tunnels to close", || {
        fixture.egress.idle_since().is_some()
    })
}

/// An origin that sends `replies` in turn, one a request, and closes on an empty or a last one.
fn scripted(fixture: &Fixture, replies: &'static [&str]) -> Result<(TcpMock, Arc<AtomicUsize>)> {
    let requests = Arc::<AtomicUsize>::default();
    let counter = requests.clone();
    let address = fixture.world.address_of("api.example.test")?;
    let origin = fixture.world.tcp_server((address, 80), move |mut stream| {
        let counter = counter.clone();
        async move {
            while stream.read(&mut [0; 1000]).await? > 0 {
                let position = counter.fetch_add(1, Ordering::SeqCst);
                stream.write_all(replies[position].as_bytes()).await?;
                if replies[position].is_empty() || position + 1 == replies.len() {
                    break;
                }
            }
            Ok(())
        }
    })?;
    Ok((origin, requests))
}

#[test]
fn only_a_safe_request_is_repeated_when_a_reused_connection_fails() -> Result<()> {
    const OK: &str = "HTTP/1.1 204 No Content\r\n\r\n";
    let fixture = fixture()?;
    let (_origin, requests) = scripted(&fixture, &[OK, "", OK, "", OK])?;
    let mut stream = fixture.connect("api.example.test", 80)?;
    assert_eq!(ask_for(&mut stream, "api.example.test", "/")?, 204);
    assert_eq!(ask_for(&mut stream, "api.example.test", "/")?, 204);
    assert_eq!(
        ask(
            &mut stream,
            "POST / HTTP/1.1\r\nHost: api.example.test\r\n\r\n"
        )?,
        502
    );
    assert_eq!(requests.load(Ordering::SeqCst), 4);
    Ok(())
}

#[test]
fn a_body_that_the_origin_cuts_short_does_not_look_whole() -> Result<()> {
    let fixture = fixture()?;
    let cut_short = &["HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"];
    let _origin = scripted(&fixture, cut_short)?;
    fixture.fails("curl -sS http://api.example.test")?;
    fixture.record("GET http://api.example.test/", "failed")?;
    Ok(())
}

#[test]
fn a_body_that_ends_with_its_connection_is_whole() -> Result<()> {
    let fixture = fixture()?;
    let _origin = scripted(
        &fixture,
        &["HTTP/1.0 200 Fine\r\nX-MiXed: 1\r\n\r\nold style"],
    )?;
    let (_, answer) = fixture.curl("-i http://api.example.test")?;
    assert!(
        answer.starts_with("HTTP/1.1 200 Fine\r\nX-MiXed: 1"),
        "{answer}"
    );
    assert!(answer.ends_with("old style"), "{answer}");
    Ok(())
}

#[test]
fn a_client_that_leaves_a_silent_stream_frees_the_origin() -> Result<()> {
    let fixture = fixture()?;
    let origin = fixture.world.https("api.example.test").serve(mirror)?;
    let mut stream = fixture.tls("api.example.test")?;
    assert_eq!(ask_for(&mut stream, "api.example.test", "/events")?, 200);
    read_through(&mut stream, "started\n")?;
    fixture.record("GET https://api.example.test/events", "open")?;
    drop(stream);
    fixture.record("GET https://api.example.test/events", "abandoned")?;
    wait_until_blocking("the origin's side to close", || {
        origin.open_connections() == 0
    })
}

#[test]
fn a_post_after_the_origins_goodbye_takes_a_new_connection() -> Result<()> {
    let fixture = fixture()?;
    let mut config = fixture
        .world
        .ca()
        .leaf(&["api.example.test"])?
        .server_config()?;
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let address = fixture.world.address_of("api.example.test")?;
    let origin = fixture.world.tcp_server((address, 443), move |stream| {
        let accepting = acceptor.accept(stream);
        async move {
            let served = tokio::sync::Notify::new();
            let service =
                hyper::service::service_fn(|request: http::Request<hyper::body::Incoming>| {
                    served.notify_one();
                    let request = request.map(|body| body.map_err(std::io::Error::other).boxed());
                    async { anyhow::Ok(crate::wire::mirror(request).await) }
                });
            let server =
                hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
            let stream = hyper_util::rt::TokioIo::new(accepting.await?);
            let mut connection = std::pin::pin!(server.serve_connection(stream, service));
            tokio::select! {
                // So that GOAWAY leaves before the answer, and the next request knows of it.
                biased;
                () = served.notified() => connection.as_mut().graceful_shutdown(),
                _ = connection.as_mut() => return Ok(()),
            }
            Ok(connection.await?)
        }
    })?;
    let mut client = fixture.http2("api.example.test")?;
    fixture.block_on(async {
        let url = "https://api.example.test/";
        let mut endless = client
            .send_request(crate::wire::get(url))
            .await?
            .into_body();
        endless.frame().await.transpose()?;
        let post = http::Request::post(url).body(body::full("once"))?;
        let echoed = client
            .send_request(post)
            .await?
            .into_body()
            .collect()
            .await?;
        assert_eq!(echoed.to_bytes(), "once");
        anyhow::Ok(())
    })??;
    assert_eq!(origin.connections(), 2);
    Ok(())
}

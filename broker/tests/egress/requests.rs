//! Each HTTP request is judged on its own, and a refusal explains itself.

use std::io::Read;

use anyhow::Result;
use http::Response;
use postern_harness::body;
use serde_json::{Value, json};

use crate::fixture::{Fixture, allowing};
use crate::wire::{ask, ask_for, get, upgrade_request};

const READ_ONLY: &str =
    "{name: read, host: api.example.test, methods: [GET], paths: ['/repos/**']}";

#[test]
fn every_plain_request_of_a_connection_is_judged() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test, c.example.test]")?;
    let a = fixture.world.http("a.example.test").start()?;
    let b = fixture.world.http("b.example.test").start()?;
    let c = fixture.world.http("c.example.test").start()?;
    let mut stream = fixture.connect("a.example.test", 80)?;
    for (host, status) in [("a", 200), ("a", 200), ("b", 403), ("c", 200)] {
        assert_eq!(
            ask_for(&mut stream, &format!("{host}.example.test"), "/")?,
            status
        );
    }
    let counts = [a, b, c].map(|origin| (origin.requests().len(), origin.connections()));
    assert_eq!(counts, [(2, 1), (0, 0), (1, 1)]);
    Ok(())
}

#[test]
fn methods_and_paths_are_enforced_in_every_protocol() -> Result<()> {
    let fixture = Fixture::start(&allowing(READ_ONLY))?;
    let secure = fixture.world.https("api.example.test").start()?;
    let plain = fixture.world.http("api.example.test").start()?;
    for base in [
        "--http1.1 https",
        "--http2 https",
        "http",
        "--http2-prior-knowledge http",
    ] {
        let base = format!("--path-as-is {base}://api.example.test");
        assert_eq!(fixture.status(&format!("{base}/repos/a%20b"))?, 200);
        for (rest, status) in [
            ("/admin", 403),
            ("/repos/a -d x", 403),
            ("/repos/../admin", 400),
            ("/repos/%2e%2e/admin", 400),
            ("/repos/a -H 'X-HTTP-Method-Override: DELETE'", 400),
        ] {
            fixture.refusal(status, &format!("{base}{rest}"))?;
        }
    }
    for origin in [secure, plain] {
        let paths = origin
            .requests()
            .into_iter()
            .map(|request| request.uri.path().to_owned());
        assert_eq!(Vec::from_iter(paths), ["/repos/a%20b"; 2]);
    }
    Ok(())
}

#[test]
fn a_denial_names_the_rule_that_would_allow_it() -> Result<()> {
    let fixture = Fixture::start(&allowing(READ_ONLY))?;
    let _origin = fixture.world.https("api.example.test").start()?;
    let request = "-X DELETE 'https://api.example.test/repos/a?key=hunter2'";
    let refusal = fixture.refusal(403, request)?;
    assert_eq!(refusal["rule"], "read");
    assert_eq!(refusal["target"], "DELETE https://api.example.test/repos/a");

    let info: Value = serde_json::from_str(&fixture.curl("http://postern.internal/")?.1)?;
    assert_eq!(info["policy"]["allow"][0]["methods"], json!(["GET"]));
    assert_eq!(info["denied"][0]["target"], refusal["target"]);

    let suggestion = refusal["suggestion"].as_str().expect("a suggestion");
    fixture.apply(&allowing(&format!("{READ_ONLY}, {suggestion}")))?;
    assert_eq!(fixture.status(request)?, 200);
    fixture.record("DELETE https://api.example.test/repos/a", "completed")?;
    assert!(!format!("{:?}", fixture.records()?).contains("hunter2"));
    Ok(())
}

#[test]
fn a_client_that_uploads_before_it_reads_gets_its_denial() -> Result<()> {
    let fixture = Fixture::start(&allowing(READ_ONLY))?;
    fixture.world.address_of("api.example.test")?;
    let head = "PUT /repos/a HTTP/1.1\r\nHost: api.example.test\r\nContent-Length: 8000000\r\n\r\n";
    let request = head.to_owned() + &"x".repeat(8_000_000);
    assert_eq!(
        ask(&mut fixture.connect("api.example.test", 80)?, &request)?,
        403
    );
    Ok(())
}

#[test]
fn http_rules_on_an_address_are_enforced_too() -> Result<()> {
    let fixture = Fixture::start("allow: [{host: '192.0.2.10:443', methods: [GET]}]")?;
    let origin = fixture.world.https("192.0.2.10").start()?;
    assert_eq!(fixture.status("https://192.0.2.10")?, 200);
    fixture.refusal(403, "-d x https://192.0.2.10")?;
    assert_eq!(origin.requests().len(), 1);
    Ok(())
}

#[test]
fn a_request_must_name_the_host_of_its_tls_connection() -> Result<()> {
    let fixture = Fixture::start(&allowing(
        "{host: api.example.test, credential: api}, b.example.test",
    ))?;
    let api = fixture.world.https("api.example.test").start()?;
    let other = fixture.world.https("b.example.test").start()?;

    let mut stream = fixture.tls("api.example.test")?;
    assert_eq!(ask_for(&mut stream, "API.example.test:443", "/")?, 200);
    assert_eq!(ask_for(&mut stream, "b.example.test", "/")?, 421);
    assert_eq!(ask_for(&mut stream, "api.example.test:8443", "/")?, 421);

    let mut client = fixture.http2("api.example.test")?;
    let mut status =
        |request| anyhow::Ok(fixture.block_on(client.send_request(request))??.status());
    assert_eq!(status(get("https://api.example.test/"))?, 200);
    assert_eq!(status(get("https://b.example.test/"))?, 421);
    let mut two_faced = get("https://api.example.test/");
    two_faced
        .headers_mut()
        .insert("host", "b.example.test".parse()?);
    assert_eq!(status(two_faced)?, 400);
    assert_eq!((api.requests().len(), other.connections()), (2, 0));
    Ok(())
}

#[test]
fn a_request_of_ambiguous_length_gets_400_and_a_close() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test]")?;
    let origin = fixture.world.http("a.example.test").start()?;
    for framing in [
        "1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked",
        "1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 5",
        "1.1\r\nContent-Length: 5\r\nContent-Length: 4",
        "1.1\r\nTransfer-Encoding: identity, chunked",
        "1.1\r\nTransfer-Encoding : chunked",
        "1.0\r\nTransfer-Encoding: chunked",
    ] {
        let mut stream = fixture.connect("a.example.test", 80)?;
        assert_eq!(ask_for(&mut stream, "a.example.test", "/")?, 200);
        let request = format!("POST / HTTP/{framing}\r\nHost: a.example.test\r\n\r\n0\r\n\r\n");
        assert_eq!(ask(&mut stream, &request)?, 400, "{framing}");
        assert_eq!(stream.read(&mut [0])?, 0, "{framing}");
    }
    assert!(
        origin
            .requests()
            .iter()
            .all(|request| request.method == "GET")
    );
    Ok(())
}

#[test]
fn an_oversized_head_is_refused() -> Result<()> {
    let fixture = Fixture::start("allow: [a.example.test]")?;
    let origin = fixture.world.http("a.example.test").start()?;
    let header = "x".repeat(70_000);
    assert_eq!(
        fixture.status(&format!("-H 'Big: {header}' http://a.example.test"))?,
        431
    );
    assert_eq!(origin.connections(), 0);
    Ok(())
}

#[test]
fn nothing_is_tunnelled_unless_the_origin_agrees_to_a_websocket() -> Result<()> {
    let fixture = Fixture::start(&allowing("{host: a.example.test, paths: [/ws, /eager]}"))?;
    let origin = fixture
        .world
        .http("a.example.test")
        .serve(async |request| {
            let status = if request.uri() == "/eager" { 101 } else { 200 };
            let response = Response::builder().status(status).header("upgrade", "h2c");
            response.body(body::full("")).expect("valid headers")
        })?;
    let mut stream = fixture.connect("a.example.test", 80)?;
    for protocol in ["websocket", "h2c"] {
        assert_eq!(
            ask(&mut stream, &upgrade_request("a.example.test", protocol))?,
            200
        );
        assert_eq!(ask_for(&mut stream, "a.example.test", "/admin")?, 403);
    }
    let requests = origin.requests();
    let upgrades = requests.iter().map(|request| request.header("upgrade"));
    assert_eq!(Vec::from_iter(upgrades), [Some("websocket"), None]);

    let eager = upgrade_request("a.example.test", "websocket").replace("/ws", "/eager");
    assert_eq!(ask(&mut stream, &eager)?, 502);
    let connect = "CONNECT a.example.test:80 HTTP/1.1\r\nHost: a.example.test:80\r\n\r\n";
    assert_eq!(
        ask(&mut fixture.connect("a.example.test", 80)?, connect)?,
        403
    );
    Ok(())
}

//! A credential goes to its own rule's requests, over verified TLS, and nowhere else.

use anyhow::Result;
use http::Response;
use postern_harness::{TestCa, body};

use crate::fixture::{Fixture, KEY, allowing};
use crate::wire::ask_for;

fn fixture() -> Result<Fixture> {
    Fixture::start(&allowing(
        "{host: api.example.test, credential: api}, cdn.example.test",
    ))
}

#[test]
fn the_key_replaces_whatever_the_guest_sent() -> Result<()> {
    let fixture = fixture()?;
    let api = fixture
        .world
        .https("api.example.test")
        .requiring_key(KEY)
        .start()?;
    for arguments in [
        "",
        "-H 'Authorization: Bearer mine' -H 'authorization: Basic eDp5'",
        "--http1.1 -H 'Connection: authorization, host'",
        "-d 'the history mentions postern-placeholder'",
    ] {
        assert_eq!(
            fixture.status(&format!("{arguments} https://api.example.test/me"))?,
            200
        );
    }
    assert_eq!(
        api.requests()[3].body,
        b"the history mentions postern-placeholder"
    );
    let record = fixture.record("POST https://api.example.test/me", "completed")?;
    assert_eq!(
        (record.credential.as_deref(), record.status),
        (Some("api"), Some(200))
    );
    assert!(!format!("{:?}", fixture.records()?).contains(KEY));
    assert!(!fixture.curl("http://postern.internal/")?.1.contains(KEY));
    Ok(())
}

#[test]
fn strict_clients_accept_the_certificate() -> Result<()> {
    let fixture = fixture()?;
    let _api = fixture
        .world
        .https("api.example.test")
        .requiring_key(KEY)
        .start()?;
    let python = fixture.run(
        r#"python3 -c '
import ssl, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen("https://api.example.test/", context=context).status)'"#,
    )?;
    assert_eq!(python, "200\n");
    for version in ["-tls1_2", "-tls1_3"] {
        let openssl = fixture.run(&format!(
            "openssl s_client {version} -connect api.example.test:443 -x509_strict \
             -verify_return_error -verify_hostname api.example.test -purpose sslserver"
        ))?;
        assert!(openssl.contains("Postern gateway CA"), "{openssl}");
    }
    Ok(())
}

#[test]
fn a_client_that_rejects_the_certificate_is_logged_as_that() -> Result<()> {
    let fixture = fixture()?;
    let api = fixture.world.https("api.example.test").start()?;
    let origins_ca = fixture.world.ca().file().display();
    fixture.fails(&format!(
        "curl --cacert {origins_ca} https://api.example.test"
    ))?;
    fixture.record("api.example.test:443", "the gateway's certificate")?;
    fixture.fails(&format!(
        "curl --tls-max 1.2 --cacert {origins_ca} https://api.example.test"
    ))?;
    fixture.record("api.example.test:443", "rejected the gateway's certificate")?;
    assert_eq!(api.connections(), 0);
    Ok(())
}

#[test]
fn the_key_stays_off_other_rules_plain_http_and_redirects() -> Result<()> {
    let fixture = Fixture::start(&allowing(
        "{host: api.example.test, paths: ['/v1/**'], credential: api}, \
         {host: api.example.test, paths: ['/public/**']}, cdn.example.test",
    ))?;
    let world = &fixture.world;
    let api = world.https("api.example.test").serve(async |_| {
        let response = Response::builder().status(302);
        let response = response.header("location", "https://cdn.example.test/file");
        response.body(body::full("")).expect("valid headers")
    })?;
    let plain = world.http("api.example.test").start()?;
    let cdn = world.https("cdn.example.test").start()?;

    let mut stream = fixture.tls("api.example.test")?;
    assert_eq!(ask_for(&mut stream, "api.example.test", "/v1/file")?, 302);
    assert_eq!(
        ask_for(&mut stream, "api.example.test", "/public/file")?,
        302
    );
    assert_eq!(cdn.connections(), 0);
    assert_eq!(fixture.status("-L https://api.example.test/v1/file")?, 200);
    assert_eq!(fixture.status("http://api.example.test/v1/file")?, 200);

    let keyed = |origin: &postern_harness::Origin| -> Vec<bool> {
        let requests = origin.requests().into_iter();
        requests
            .map(|request| request.headers.contains_key("authorization"))
            .collect()
    };
    assert_eq!(keyed(&api), [true, false, true]);
    assert_eq!([keyed(&plain), keyed(&cdn)], [[false], [false]]);
    Ok(())
}

#[test]
fn nothing_is_sent_to_an_origin_that_fails_verification() -> Result<()> {
    let fixture = Fixture::start(&allowing(
        "{host: 'api.example.test:1', credential: api}, {host: 'api.example.test:2', credential: api}, \
         {host: 'api.example.test:3', credential: api}",
    ))?;
    let (ca, stranger) = (fixture.world.ca(), TestCa::new()?);
    let expired = ca.leaf_with(&["api.example.test"], |params| {
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    })?;
    for (port, leaf) in [
        (1, stranger.leaf(&["api.example.test"])?),
        (2, ca.leaf(&["other.example.test"])?),
        (3, expired),
    ] {
        let origin = fixture.world.https("api.example.test").port(port);
        let origin = origin.certificate(leaf).start()?;
        let failure = fixture.refusal(502, &format!("https://api.example.test:{port}"))?;
        assert!(
            failure["message"].to_string().contains("certificate"),
            "{failure}"
        );
        assert!(origin.requests().is_empty());
    }
    Ok(())
}

#[test]
fn a_secret_that_cannot_be_used_fails_the_request_before_any_connection() -> Result<()> {
    let fixture = Fixture::start(&allowing("{host: '*.example.test', credential: api}"))?;
    let api = fixture.world.https("api.example.test").start()?;
    let other = fixture.world.https("other.example.test").start()?;
    let message = |arguments| anyhow::Ok(fixture.refusal(403, arguments)?["message"].to_string());

    assert!(message("https://other.example.test")?.contains("not set for other.example.test"));
    assert!(message("-X TRACE https://api.example.test")?.contains("TRACE"));
    assert!(message("-H x-http-method-override:trace https://api.example.test")?.contains("TRACE"));
    (fixture.secrets.0.lock()).insert("api.example.test".into(), format!("{KEY}\r\nEvil: 1"));
    let unusable = message("https://api.example.test")?;
    assert!(unusable.contains("control character") && !unusable.contains(KEY));
    fixture.secrets.0.lock().clear();
    assert!(message("https://api.example.test")?.contains("postern secret set token"));
    assert_eq!((api.connections(), other.connections()), (0, 0));
    Ok(())
}

#[test]
fn a_changed_secret_holds_from_the_next_request_of_an_open_connection() -> Result<()> {
    let fixture = fixture()?;
    let api = fixture
        .world
        .https("api.example.test")
        .requiring_key("newer")
        .start()?;
    let mut stream = fixture.tls("api.example.test")?;
    assert_eq!(ask_for(&mut stream, "api.example.test", "/")?, 401);
    (fixture.secrets.0.lock()).insert("api.example.test".into(), "newer".into());
    assert_eq!(ask_for(&mut stream, "api.example.test", "/")?, 200);
    fixture.secrets.0.lock().clear();
    assert_eq!(ask_for(&mut stream, "api.example.test", "/")?, 403);
    assert_eq!(api.requests().len(), 2);
    Ok(())
}

//! Each kind of credential takes the place of the guest's own.

use anyhow::Result;
use postern_harness::{Origin, RecordedRequest};

use crate::fixture::{Fixture, KEY};

pub fn fixture_with(kind: &str) -> Result<Fixture> {
    Fixture::start(&format!(
        "allow: [{{host: api.example.test, credential: api}}]\n\
         credentials: {{api: {{secret: token, {kind}}}}}"
    ))
}

pub fn with_origin(kind: &str) -> Result<(Fixture, Origin)> {
    let fixture = fixture_with(kind)?;
    let origin = fixture.world.https("api.example.test").start()?;
    Ok((fixture, origin))
}

pub fn sent(fixture: &Fixture, origin: &Origin, arguments: &str) -> Result<RecordedRequest> {
    assert_eq!(fixture.status(arguments)?, 200);
    Ok(origin.requests().pop().expect("a request"))
}

#[test]
fn basic_replaces_an_encoded_placeholder() -> Result<()> {
    for (username, expected) in [
        ("agent", "Basic YWdlbnQ6ay03ZjNhOWM="),
        ("'{secret}'", "Basic ay03ZjNhOWM6"),
    ] {
        let (fixture, origin) = with_origin(&format!("as: basic, username: {username}"))?;
        let request = sent(
            &fixture,
            &origin,
            "https://me:postern-placeholder@api.example.test/",
        )?;
        assert!(
            request
                .headers
                .get_all("authorization")
                .iter()
                .eq([expected])
        );
    }
    Ok(())
}

#[test]
fn a_header_replaces_every_spelling_of_the_guests() -> Result<()> {
    let (fixture, origin) = with_origin("as: header, header: X-Api-Key, value: 'Key {secret};'")?;
    for version in ["--http1.1 -H connection:x-api-key", "--http2"] {
        let own = "-H x-api-key:mine -H X-API-KEY:mine -H x_api_key:mine -d postern-placeholder";
        let request = sent(
            &fixture,
            &origin,
            &format!("{version} {own} https://api.example.test/"),
        )?;
        assert_eq!(request.header("x-api-key"), Some(&*format!("Key {KEY};")));
        assert!(request.headers.values().all(|value| value != "mine"));
        assert_eq!(request.body, b"postern-placeholder");
    }
    Ok(())
}

#[test]
fn a_query_parameter_is_replaced_and_stays_out_of_the_log() -> Result<()> {
    let (fixture, origin) = with_origin("as: query, parameter: key")?;
    for version in ["--http1.1", "--http2"] {
        let request = sent(
            &fixture,
            &origin,
            &format!("{version} 'https://api.example.test/m?key=mine&q=a%20b&k%65y=2'"),
        )?;
        assert_eq!(request.uri.query(), Some(&*format!("q=a%20b&key={KEY}")));
    }
    fixture.record("GET https://api.example.test/m", "completed")?;
    assert!(!format!("{:?}", fixture.records()?).contains(KEY));
    Ok(())
}

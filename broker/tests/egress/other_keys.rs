//! A guest cannot send a key of its own beside ours, unless the policy says so.

use anyhow::Result;

use crate::fixture::{Fixture, KEY, allowing};
use crate::kinds::{sent, with_origin};

const OWN: &str = "-H 'Authorization: Bearer OTHER' -H api_key:OTHER -H X-Goog-Api-Key:OTHER -H Private-Token:OTHER \
    -b session=OTHER -H Idempotency-Key:7 'https://api.example.test/m?key=colour&access%5Ftoken=OTHER;a=1&API-KEY[]=OTHER&page_token=2'";

#[test]
fn its_other_keys_are_removed_and_the_log_says_so() -> Result<()> {
    let (fixture, origin) = with_origin("as: header, header: x-api-key")?;
    for version in ["--http1.1", "--http2"] {
        let request = sent(&fixture, &origin, &format!("{version} {OWN}"))?;
        assert!(!format!("{request:?}").contains("OTHER"), "{request:?}");
        assert_eq!(request.header("x-api-key"), Some(KEY));
        assert_eq!(request.header("idempotency-key"), Some("7"));
        assert_eq!(request.uri.query(), Some("key=colour&a=1&page_token=2"));
    }
    let record = fixture.record("GET https://api.example.test/m", "removed the guest's own")?;
    let outcome = record.outcome.unwrap();
    assert!(outcome.contains("authorization") && outcome.contains("access_token"));
    assert!(!outcome.contains("OTHER"));

    sent(
        &fixture,
        &origin,
        "-H 'Authorization: Bearer postern-placeholder' https://api.example.test/n",
    )?;
    let record = fixture.record("GET https://api.example.test/n", "completed")?;
    assert_eq!(record.outcome.unwrap(), "completed");
    Ok(())
}

#[test]
fn so_are_googles_parameters_and_keys_among_subprotocols() -> Result<()> {
    let (fixture, origin) = with_origin("as: header, header: x-goog-api-key")?;
    let own = "-H 'Sec-WebSocket-Protocol: realtime, openai-insecure-api-key.OTHER' \
        'https://api.example.test/?key=OTHER&%24key=OTHER&alt=sse'";
    let request = sent(&fixture, &origin, own)?;
    assert_eq!(request.uri.query(), Some("alt=sse"));
    assert_eq!(request.header("sec-websocket-protocol"), Some("realtime"));
    Ok(())
}

#[test]
fn a_form_with_a_key_is_refused_and_other_bodies_are_unharmed() -> Result<()> {
    let (fixture, origin) = with_origin("as: bearer")?;
    let refusal = fixture.refusal(
        403,
        "-d 'text=hi&+access_token=OTHER' https://api.example.test/",
    )?;
    assert!(
        refusal["message"].to_string().contains("form_field"),
        "{refusal}"
    );
    assert!(!format!("{:?}", origin.requests()).contains("OTHER"));
    fixture.refusal(
        400,
        "-H content-encoding:gzip -d a https://api.example.test/",
    )?;
    let script = "export MY_API_KEY=1 && echo token=2";
    let request = sent(
        &fixture,
        &origin,
        &format!("-d '{script}' https://api.example.test/"),
    )?;
    assert_eq!(request.body, script.as_bytes());
    Ok(())
}

#[test]
fn what_the_credential_keeps_passes() -> Result<()> {
    let (fixture, origin) =
        with_origin("as: header, header: x-api-key, keep: [Cookie, authorization]")?;
    let request = sent(&fixture, &origin, OWN)?;
    assert_eq!(request.header("authorization"), Some("Bearer OTHER"));
    assert_eq!(request.header("cookie"), Some("session=OTHER"));
    assert_eq!(request.header("private-token"), None);
    Ok(())
}

#[test]
fn its_own_token_passes_where_the_credential_is_none() -> Result<()> {
    let fixture = Fixture::start(&allowing(
        "{host: api.example.test, credential: api}, \
         {host: api.example.test, paths: ['/sessions/*/poll'], credential: none}",
    ))?;
    let origin = fixture.world.https("api.example.test").start()?;
    for (path, token) in [
        ("/sessions", KEY),
        ("/sessions/7/poll", "issued"),
        ("/sessions/7", KEY),
    ] {
        let arguments = format!("-H 'Authorization: Bearer issued' https://api.example.test{path}");
        let request = sent(&fixture, &origin, &arguments)?;
        assert_eq!(
            request.header("authorization"),
            Some(&*format!("Bearer {token}"))
        );
    }
    let climbing = "--path-as-is https://api.example.test/sessions/%2e%2e/poll";
    fixture.refusal(400, climbing)?;
    Ok(())
}

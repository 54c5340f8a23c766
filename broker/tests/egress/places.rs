//! Secrets in a path or a form, short ones, and ones of several lines.

use anyhow::Result;
use http::{Request, Response};
use postern_harness::body::{self, Body};

use crate::fixture::{Fixture, KEY};
use crate::kinds::{fixture_with, sent, with_origin};

fn set_secret(fixture: &Fixture, value: &str) {
    (fixture.secrets.0.lock()).insert("api.example.test".into(), value.into());
}

async fn echo(request: Request<Body>) -> Response<Body> {
    let header = |name| request.headers().get(name).map(|it| it.to_str().unwrap());
    let seen = serde_json::json!({
        "role": "administrator",
        "url": request.uri().path_and_query().unwrap().as_str(),
        "user": "admin",
        "next": "/administrator?spin=admin",
        "authorization": header("authorization"),
        "x-api-key": header("x-api-key"),
    });
    let response = Response::builder().header("x-admin-role", "admin");
    response.body(body::full(seen.to_string())).unwrap()
}

#[test]
fn a_token_in_the_path_takes_the_place_of_the_guests() -> Result<()> {
    let fixture = fixture_with("as: path, prefix: '/bot{secret}/'")?;
    set_secret(&fixture, "1234:AbC-9f/x y");
    let origin = fixture.world.https("api.example.test").serve(echo)?;
    for own in ["postern-placeholder", "999:OTHER", ""] {
        let (_, reply) =
            fixture.curl(&format!("'https://api.example.test/bot{own}/send?to=bot1'"))?;
        let request = origin.requests().pop().unwrap();
        assert_eq!(
            request.uri.path_and_query().unwrap(),
            "/bot1234:AbC-9f/x%20y/send?to=bot1"
        );
        assert!(reply.contains("/bot*****************/send"), "{reply}");
    }
    fixture.refusal(403, "https://api.example.test/file/bot999:OTHER/a")?;
    fixture.refusal(403, "https://api.example.test/%62ot999:OTHER/send")?;
    fixture.refusal(
        400,
        "--path-as-is https://api.example.test/botx/../bot999:OTHER/send",
    )?;
    assert_eq!(origin.requests().len(), 3);
    assert!(!format!("{:?}", fixture.records()?).contains("AbC"));
    Ok(())
}

#[test]
fn only_the_named_field_of_a_form_is_filled_in() -> Result<()> {
    let (fixture, origin) = with_origin("as: bearer, form_field: token, placeholder: xoxb-dummy")?;
    let post = |arguments: &str| format!("{arguments} 'https://api.example.test/?token=OTHER'");
    for framing in [
        "--http2",
        "--http1.1",
        "--http1.1 -H transfer-encoding:chunked",
    ] {
        let form =
            format!("{framing} -d 'token=xoxb-dummy&text=xoxb-dummy%26token%3D&TOKEN=OTHER'");
        let request = sent(&fixture, &origin, &post(&form))?;
        assert_eq!(
            request.body,
            format!("text=xoxb-dummy%26token%3D&token={KEY}").as_bytes()
        );
        assert_eq!(request.uri.query(), None);
    }
    for (kind, body) in [
        ("application/x-www-form-urlencoded", "text=token"),
        (
            "application/json",
            r#"{"token": "xoxb-dummy", "a": {"token": "x"}}"#,
        ),
        (
            "text/plain; x=application/x-www-form-urlencoded",
            "token=xoxb-dummy",
        ),
    ] {
        let request = sent(
            &fixture,
            &origin,
            &post(&format!("-H 'content-type: {kind}' -d '{body}'")),
        )?;
        assert_eq!(request.body, body.as_bytes());
    }
    sent(&fixture, &origin, &post("-F token=xoxb-dummy -F text=hi"))?;
    let part =
        |name: &str| format!("--b\r\nContent-Disposition: form-data;{name}\r\n\r\nOTHER\r\n--b--");
    for (kind, body) in [
        ("", "text=hi&token=OTHER".into()),
        ("text/plain", "access_token=OTHER".into()),
        ("application/json", r#"{"api_key": "OTHER"}"#.into()),
        ("multipart/form-data;boundary=b", part("\r\n name=token")),
        ("multipart/form-data;boundary=b", part("name*=utf-8''token")),
        ("multipart/form-data;boundary=b", part("name=\"token[]\"")),
    ] {
        std::fs::write(fixture.world.dir().join("body"), body)?;
        fixture.refusal(
            403,
            &post(&format!("-H 'content-type:{kind}' --data-binary @body")),
        )?;
    }
    let stored = sent(&fixture, &origin, &post("-X PUT -d token=xoxb-dummy"))?;
    assert_eq!(stored.body, b"token=xoxb-dummy"[..]);
    std::fs::write(fixture.world.dir().join("body"), "a&".repeat(200_000))?;
    fixture.refusal(400, &post("--data-binary @body"))?;
    fixture.refusal(403, &post("-F text=hi -F token=OTHER"))?;
    fixture.refusal(
        403,
        &post(r#"-H content-type:application/json -d '{"token": "OTHER", "token": "xoxb-dummy"}'"#),
    )?;
    Ok(())
}

#[test]
fn a_short_secret_is_masked_only_as_the_whole_credential() -> Result<()> {
    for (kind, whole) in [
        ("as: bearer", r#""authorization":"Bearer *****""#),
        (
            "as: basic, username: me",
            r#""authorization":"Basic ***********=""#,
        ),
        ("as: header, header: x-api-key", r#""x-api-key":"*****""#),
        ("as: query, parameter: pin", r#""url":"/x/?pin=*****""#),
        ("as: path, prefix: '/{secret}/'", r#""url":"/*****/""#),
    ] {
        let fixture = fixture_with(kind)?;
        set_secret(&fixture, "admin");
        let _origin = fixture.world.https("api.example.test").serve(echo)?;
        let (_, reply) = fixture.curl("-i https://api.example.test/x/")?;
        for part in [
            whole,
            r#""administrator""#,
            r#""user":"admin""#,
            "/administrator?spin=admin",
            "x-admin-role: admin",
        ] {
            assert!(reply.contains(part), "{part} is not in {reply}");
        }
    }
    Ok(())
}

#[test]
fn a_secret_of_several_lines_goes_where_it_fits_and_is_masked() -> Result<()> {
    const PEM: &str = "-----BEGIN MADE UP-----\nbm90IGEga2V5\n-----END MADE UP-----";
    let fixture = fixture_with("as: query, parameter: key")?;
    set_secret(&fixture, PEM);
    let reply =
        |_| async { Response::new(body::full(format!("{PEM} {}", serde_json::json!(PEM)))) };
    let origin = fixture.world.https("api.example.test").serve(reply)?;
    assert!(
        !fixture
            .curl("https://api.example.test/")?
            .1
            .contains("bm90")
    );
    assert!(
        origin.requests()[0]
            .uri
            .query()
            .unwrap()
            .contains("%0Abm90IGEga2V5%0A")
    );

    fixture.apply(&crate::fixture::allowing(
        "{host: api.example.test, credential: api}",
    ))?;
    let refusal = fixture
        .refusal(403, "https://api.example.test/")?
        .to_string();
    assert!(
        refusal.contains("several lines") && !refusal.contains("bm90"),
        "{refusal}"
    );
    Ok(())
}

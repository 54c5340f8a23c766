//! An origin that echoes a secret, in every place and coding.

use std::io::{Read, Write};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use postern_harness::body::{self, Body};

use crate::fixture::KEY;
use crate::kinds::fixture_with;
use crate::wire::{get, mirror, read_through};

const BLANKED: &str = "********";

fn compressed(coding: &str, plain: &[u8]) -> Vec<u8> {
    let level = flate2::Compression::best();
    let mut reader: Box<dyn Read> = match coding {
        "gzip" => Box::new(flate2::read::GzEncoder::new(plain, level)),
        "deflate" => Box::new(flate2::read::ZlibEncoder::new(plain, level)),
        "br" => Box::new(brotli::CompressorReader::new(plain, 4096, 5, 22)),
        "zstd" => Box::new(zstd::stream::read::Encoder::new(plain, 3).unwrap()),
        _ => Box::new(plain),
    };
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

/// `/CODING/whole` and `/CODING/trickled` echo the request's target and credential.
async fn echo(request: Request<Body>) -> Response<Body> {
    let seen = format!(
        "{} {:?}",
        request.uri(),
        request.headers().get("authorization")
    );
    let coding = request.uri().path().split('/').nth(1).unwrap();
    let bytes = compressed(coding, format!("you sent {seen} and {KEY}").as_bytes());
    let response = Response::builder()
        .header("x-seen", seen)
        .header(format!("x-{KEY}"), "1");
    let response = response.header("content-encoding", coding);
    if request.uri().path().ends_with("whole") {
        return response.body(body::full(bytes)).unwrap();
    }
    let (sender, body) = body::channel();
    tokio::spawn(async move {
        for piece in bytes.chunks(3) {
            sender.send(piece.to_vec()).await?;
            tokio::task::yield_now().await;
        }
        let trailer = (http::HeaderName::from_static("x-late"), KEY.parse()?);
        sender.send_trailers(HeaderMap::from_iter([trailer])).await
    });
    response.header("trailer", "x-late").body(body).unwrap()
}

#[test]
fn an_echo_is_blanked_in_headers_trailers_and_every_coding() -> Result<()> {
    let fixture = fixture_with("as: basic, username: agent")?;
    let _origin = fixture.world.https("api.example.test").serve(echo)?;
    for coding in ["identity", "gzip", "deflate", "br", "zstd"] {
        for (version, pace) in [
            ("1.1", "whole"),
            ("1.1", "trickled"),
            ("2", "whole"),
            ("2", "trickled"),
        ] {
            let url = format!("https://api.example.test/{coding}/{pace}");
            let seen = fixture.run(&format!(
                "curl -sSi --compressed --http{version} -H te:trailers {url}"
            ))?;
            assert!(seen.contains(&format!("=\") and {BLANKED}")), "{seen}");
            assert!(!seen.contains(KEY) && !seen.contains("YWdlbnQ6"), "{seen}");
        }
    }
    Ok(())
}

#[test]
fn a_key_in_a_query_is_blanked_as_it_was_sent() -> Result<()> {
    let fixture = fixture_with("as: query, parameter: key")?;
    (fixture.secrets.0.lock()).insert("api.example.test".into(), "se/cr+et=".into());
    let _origin = fixture.world.https("api.example.test").serve(echo)?;
    let seen = fixture.run("curl -sSi https://api.example.test/identity/whole")?;
    assert_eq!(seen.matches("?key=*************** ").count(), 2, "{seen}");
    Ok(())
}

#[test]
fn a_coding_that_cannot_be_read_is_neither_asked_for_nor_passed_on() -> Result<()> {
    let fixture = fixture_with("as: bearer")?;
    let origin = fixture.world.https("api.example.test").serve(echo)?;
    let failure = fixture.refusal(
        502,
        "-H 'accept-encoding: compress, br, gzip, *' https://api.example.test/compress/whole",
    )?;
    assert!(
        failure["message"].to_string().contains("cannot be checked"),
        "{failure}"
    );
    assert_eq!(origin.requests()[0].header("accept-encoding"), Some("gzip"));
    Ok(())
}

#[test]
fn a_stored_compressed_object_keeps_its_bytes_unless_it_holds_the_secret() -> Result<()> {
    let fixture = fixture_with("as: bearer")?;
    let mut noise = vec![0; 2 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let telling = [&noise, KEY.as_bytes()].concat();
    let objects =
        [&noise[..1000], &noise, &telling].map(|plain| Bytes::from(compressed("gzip", plain)));
    let served = objects.clone();
    let _origin = fixture
        .world
        .https("api.example.test")
        .serve(move |request| {
            let object = served[request.uri().path()[1..].parse::<usize>().unwrap()].clone();
            let response = Response::builder().header("content-encoding", "gzip");
            async { response.body(body::full(object)).unwrap() }
        })?;
    for (index, object) in objects[..2].iter().enumerate() {
        let head = fixture.run(&format!(
            "curl -sS -D - -o got https://api.example.test/{index}"
        ))?;
        assert_eq!(
            head.matches(&format!("content-length: {}", object.len()))
                .count(),
            1
        );
        assert!(std::fs::read(fixture.world.dir().join("got"))? == *object);
    }
    fixture.fails("curl -sS --compressed -o got https://api.example.test/2")?;
    assert!(noise.starts_with(&std::fs::read(fixture.world.dir().join("got"))?));
    fixture
        .record("GET https://api.example.test/2", "echoed the credential")
        .map(drop)
}

#[test]
fn events_and_messages_are_blanked_without_waiting_for_the_next() -> Result<()> {
    let fixture = fixture_with("as: bearer")?;
    let _origin = fixture
        .world
        .https("api.example.test")
        .serve(async |request| {
            let kind = request.headers()["content-type"].clone();
            let mut response = mirror(request).await;
            response.headers_mut().insert("content-type", kind);
            response
        })?;
    let mut client = fixture.http2("api.example.test")?;
    for (kind, turns) in [
        (
            "text/event-stream",
            [format!("data: {KEY}\n\n"), "data: k-7f\n\n".into()],
        ),
        ("text/plain", [format!("a {KEY}"), " half a wor".into()]),
        (
            "application/grpc",
            [format!("\0\0\0\0\x08{KEY}"), "\0\0\0\0\x04k-7f".into()],
        ),
    ] {
        let (sender, body) = body::channel();
        let request = Request::post("https://api.example.test/").header("content-type", kind);
        fixture.block_on(async {
            let mut replies = client.send_request(request.body(body)?).await?.into_body();
            for turn in turns {
                sender.send(turn.clone()).await?;
                let mut heard = Vec::new();
                while heard.len() < turn.len() {
                    heard.extend(replies.frame().await.unwrap()?.into_data().unwrap());
                }
                assert_eq!(String::from_utf8(heard)?, turn.replace(KEY, BLANKED));
            }
            anyhow::Ok(())
        })??;
    }
    Ok(())
}

#[test]
fn a_compressed_event_arrives_while_its_stream_stays_open() -> Result<()> {
    let fixture = fixture_with("as: bearer")?;
    let _origin = fixture.world.https("api.example.test").serve(async |_| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        write!(gzip, "data: {KEY}\n\n")
            .and_then(|()| gzip.flush())
            .unwrap();
        let (sender, body) = body::channel();
        tokio::spawn(async move {
            let _ = sender.send(gzip.get_ref().clone()).await;
            sender.closed().await;
        });
        Response::builder()
            .header("content-encoding", "gzip")
            .body(body)
            .unwrap()
    })?;
    let mut client = fixture.http2("api.example.test")?;
    let first = fixture.block_on(async {
        let response = client
            .send_request(get("https://api.example.test/"))
            .await?;
        anyhow::Ok(
            response
                .into_body()
                .frame()
                .await
                .unwrap()?
                .into_data()
                .unwrap(),
        )
    })??;
    let event = read_through(&mut flate2::read::GzDecoder::new(&first[..]), "\n\n")?;
    assert_eq!(event, format!("data: {BLANKED}\n\n"));
    Ok(())
}

#[test]
fn a_status_line_cannot_carry_the_secret() -> Result<()> {
    let fixture = fixture_with("as: bearer")?;
    let _origin = fixture
        .world
        .https("api.example.test")
        .http1_only()
        .serve(async |_| {
            let phrase = hyper::ext::ReasonPhrase::try_from(format!("Bad key {KEY}")).unwrap();
            Response::builder()
                .status(401)
                .extension(phrase)
                .body(body::full(""))
                .unwrap()
        })?;
    let seen = fixture.run("curl -sSi --http1.1 https://api.example.test/")?;
    assert!(
        seen.starts_with("HTTP/1.1 401") && !seen.contains(KEY),
        "{seen}"
    );
    Ok(())
}

//! Each kind of credential takes the place of the guest's own.

use anyhow::Result;
use postern_harness::{Origin, RecordedRequest};
use ring::digest::{SHA256, digest};
use ring::hmac;

use crate::scene::{KEY, Scene};

pub fn scene_with(kind: &str) -> Result<Scene> {
    Scene::start(&format!(
        "allow: [{{host: api.example.test, credential: api}}]\n\
         credentials: {{api: {{secret: token, {kind}}}}}"
    ))
}

fn with_origin(kind: &str) -> Result<(Scene, Origin)> {
    let scene = scene_with(kind)?;
    let origin = scene.world.https("api.example.test").start()?;
    Ok((scene, origin))
}

fn sent(scene: &Scene, origin: &Origin, arguments: &str) -> Result<RecordedRequest> {
    assert_eq!(scene.status(arguments)?, 200);
    Ok(origin.requests().pop().expect("a request"))
}

#[test]
fn basic_replaces_an_encoded_placeholder() -> Result<()> {
    for (username, expected) in [
        ("agent", "Basic YWdlbnQ6ay03ZjNhOWM="),
        ("'{secret}'", "Basic ay03ZjNhOWM6"),
    ] {
        let (scene, origin) = with_origin(&format!("as: basic, username: {username}"))?;
        let request = sent(
            &scene,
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
    let (scene, origin) = with_origin("as: header, header: X-Api-Key, value: 'Key {secret};'")?;
    for version in ["--http1.1 -H connection:x-api-key", "--http2"] {
        let own = "-H x-api-key:mine -H X-API-KEY:mine -H x_api_key:mine -d postern-placeholder";
        let request = sent(
            &scene,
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
    let (scene, origin) = with_origin("as: query, parameter: key")?;
    for version in ["--http1.1", "--http2"] {
        let request = sent(
            &scene,
            &origin,
            &format!("{version} 'https://api.example.test/m?key=mine&q=a%20b&k%65y=2'"),
        )?;
        assert_eq!(request.uri.query(), Some(&*format!("q=a%20b&key={KEY}")));
    }
    scene.record("GET https://api.example.test/m", "completed")?;
    assert!(!format!("{:?}", scene.records()?).contains(KEY));
    Ok(())
}

/// Checks a signature as AWS documents it. `target` is the canonical path and query.
fn is_signed(request: &RecordedRequest, scope: &str, target: &str) -> bool {
    let hex = |bytes: &[u8]| -> String { bytes.iter().map(|byte| format!("{byte:02x}")).collect() };
    let hash = |bytes: &[u8]| hex(digest(&SHA256, bytes).as_ref());
    let header = |name: &str| request.header(name).unwrap_or("api.example.test");
    let (authorization, time) = (header("authorization"), header("x-amz-date"));
    let names = authorization
        .split_once("SignedHeaders=")
        .unwrap()
        .1
        .split(',')
        .next()
        .unwrap();
    let fields: String = names
        .split(';')
        .map(|name| format!("{name}:{}\n", header(name)))
        .collect();
    let payload = request
        .header("x-amz-content-sha256")
        .map_or(hash(&request.body), String::from);
    let canonical = format!("{}\n{target}\n{fields}\n{names}\n{payload}", request.method);
    let scope = format!("{}/{scope}/aws4_request", &time[..8]);
    let text = format!(
        "AWS4-HMAC-SHA256\n{time}\n{scope}\n{}",
        hash(canonical.as_bytes())
    );
    let mac = |key: Vec<u8>, part: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes())
            .as_ref()
            .to_vec()
    };
    let signature = scope
        .split('/')
        .chain([&*text])
        .fold(format!("AWS4{KEY}").into_bytes(), mac);
    authorization
        == format!(
            "AWS4-HMAC-SHA256 Credential=REALID/{scope}, SignedHeaders={names}, Signature={}",
            hex(&signature)
        )
}

#[test]
fn s3_requests_are_signed_afresh_unless_their_chunks_are() -> Result<()> {
    let (scene, origin) =
        with_origin("as: aws, access_key_id: REALID, region: eu-west-1, service: s3")?;
    let dummy = "--aws-sigv4 aws:amz:us-east-1:s3 -u dummy:dummy -H x-amz-security-token:mine -H x-amz-meta-a:1";
    let put = sent(
        &scene,
        &origin,
        &format!("{dummy} -X PUT -d data 'https://api.example.test/b/a%20b?z=1&a'"),
    )?;
    assert!(
        is_signed(&put, "eu-west-1/s3", "/b/a%20b\na=&z=1"),
        "{put:?}"
    );
    assert_eq!(
        (put.header("x-amz-security-token"), &put.body[..]),
        (None, &b"data"[..])
    );

    let presigned =
        "'https://api.example.test/b/k?X-Amz-Credential=mine&X-Amz-Signature=00&versionId=7'";
    let get = sent(&scene, &origin, presigned)?;
    assert!(
        is_signed(&get, "eu-west-1/s3", "/b/k\nversionId=7"),
        "{get:?}"
    );

    let chunked = "-H x-amz-content-sha256:STREAMING-AWS4-HMAC-SHA256-PAYLOAD -d x https://api.example.test/b/k";
    assert_eq!(
        scene.refusal(403, chunked)?["error"],
        "aws_signing_unsupported"
    );
    assert_eq!(origin.requests().len(), 2);
    Ok(())
}

#[test]
fn other_services_get_their_body_hashed_and_may_name_their_own_scope() -> Result<()> {
    let (scene, origin) = with_origin("as: aws, access_key_id: REALID")?;
    scene.run("head -c 300000 /dev/urandom >body; truncate -s 33M huge")?;
    let dummy = "--aws-sigv4 aws:amz:ap-south-1:bedrock -u dummy:dummy";
    for framing in ["--http2", "--http1.1 -H transfer-encoding:chunked"] {
        let arguments =
            format!("{dummy} {framing} --data-binary @body https://api.example.test/model/a%3A0");
        let request = sent(&scene, &origin, &arguments)?;
        assert_eq!(request.body, std::fs::read(scene.world.dir().join("body"))?);
        assert!(is_signed(
            &request,
            "ap-south-1/bedrock",
            "/model/a%253A0\n"
        ));
    }
    for (arguments, why) in [
        (String::new(), "`region`"),
        (format!("{dummy} --http1.1 --data-binary @huge"), "32 MiB"),
    ] {
        let refusal = scene.refusal(403, &format!("{arguments} https://api.example.test/"))?;
        assert!(refusal["message"].to_string().contains(why), "{refusal}");
    }
    Ok(())
}

//! AWS requests are signed afresh.

use anyhow::Result;
use postern_harness::RecordedRequest;
use ring::digest::{SHA256, digest};
use ring::hmac;

use crate::fixture::KEY;
use crate::kinds::{sent, with_origin};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn hash(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

fn sign(scope: &str, text: &str) -> String {
    let mac = |key: Vec<u8>, part: &str| {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
        hmac::sign(&key, part.as_bytes()).as_ref().to_vec()
    };
    hex(&scope
        .split('/')
        .chain([text])
        .fold(format!("AWS4{KEY}").into_bytes(), mac))
}

/// Checks a signature as AWS documents it. `target` is the canonical path and query.
fn is_signed(request: &RecordedRequest, scope: &str, target: &str) -> bool {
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
    authorization
        == format!(
            "AWS4-HMAC-SHA256 Credential=REALID/{scope}, SignedHeaders={names}, Signature={}",
            sign(&scope, &text)
        )
}

#[test]
fn s3_requests_are_signed_afresh() -> Result<()> {
    let (fixture, origin) =
        with_origin("as: aws, access_key_id: REALID, region: eu-west-1, service: s3")?;
    let dummy = "--aws-sigv4 aws:amz:us-east-1:s3 -u dummy:dummy -H x-amz-security-token:mine -H x-amz-meta-a:1";
    let put = sent(
        &fixture,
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
    let get = sent(&fixture, &origin, presigned)?;
    assert!(
        is_signed(&get, "eu-west-1/s3", "/b/k\nversionId=7"),
        "{get:?}"
    );

    let chunked = "-H x-amz-content-sha256:STREAMING-AWS4-ECDSA-P256-SHA256-PAYLOAD -d x https://api.example.test/b/k";
    assert_eq!(
        fixture.refusal(403, chunked)?["error"],
        "aws_signing_unsupported"
    );
    assert_eq!(origin.requests().len(), 2);
    Ok(())
}

#[test]
fn other_services_get_their_body_hashed_and_may_name_their_own_scope() -> Result<()> {
    let (fixture, origin) = with_origin("as: aws, access_key_id: REALID")?;
    fixture.run("head -c 300000 /dev/urandom >body; truncate -s 33M huge")?;
    let dummy = "--aws-sigv4 aws:amz:ap-south-1:bedrock -u dummy:dummy";
    for framing in ["--http2", "--http1.1 -H transfer-encoding:chunked"] {
        let arguments =
            format!("{dummy} {framing} --data-binary @body https://api.example.test/model/a%3A0");
        let request = sent(&fixture, &origin, &arguments)?;
        assert_eq!(
            request.body,
            std::fs::read(fixture.world.dir().join("body"))?
        );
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
        let refusal = fixture.refusal(403, &format!("{arguments} https://api.example.test/"))?;
        assert!(refusal["message"].to_string().contains(why), "{refusal}");
    }
    Ok(())
}

#[test]
fn a_global_service_keeps_its_own_region() -> Result<()> {
    let (fixture, origin) = with_origin("as: aws, access_key_id: REALID, region: eu-west-1")?;
    for (service, region) in [("iam", "us-east-1"), ("sqs", "eu-west-1")] {
        let dummy = format!("--aws-sigv4 aws:amz:us-east-1:{service} -u dummy:dummy");
        let request = sent(
            &fixture,
            &origin,
            &format!("{dummy} -d Action=List https://api.example.test/"),
        )?;
        assert!(is_signed(&request, &format!("{region}/{service}"), "/\n"));
    }
    Ok(())
}

#[test]
fn an_action_that_issues_a_key_needs_a_rule_that_names_it() -> Result<()> {
    let (fixture, origin) = with_origin("as: aws, access_key_id: REALID")?;
    let call = |service: &str, arguments: &str| {
        format!("--aws-sigv4 aws:amz:us-east-1:{service} -u dummy:dummy {arguments}")
    };
    let assume = call(
        "sts",
        "-d 'Version=1&Action=AssumeRole' https://api.example.test/",
    );
    for (request, action) in [
        (&assume, "sts:AssumeRole"),
        (
            &call(
                "sts",
                "'https://api.example.test/?Action=GetSession%54oken'",
            ),
            "sts:GetSessionToken",
        ),
        (
            &call(
                "iam",
                "-H x-amz-content-sha256:UNSIGNED-PAYLOAD -d 'Action=ListUsers&Action=CreateAccessKey' https://api.example.test/",
            ),
            "iam:CreateAccessKey",
        ),
        (
            &call(
                "ecr",
                "-H x-amz-target:Registry_V1.GetAuthorizationToken -d {} https://api.example.test/",
            ),
            "ecr:GetAuthorizationToken",
        ),
        (
            &call("s3express", "'https://api.example.test/?session'"),
            "s3express:CreateSession",
        ),
    ] {
        let refusal = fixture.refusal(403, request)?;
        assert!(refusal["message"].to_string().contains(action), "{refusal}");
    }
    assert_eq!(origin.connections(), 0);
    sent(
        &fixture,
        &origin,
        &call(
            "sts",
            "-d Action=GetCallerIdentity https://api.example.test/",
        ),
    )?;

    fixture.apply(
        "allow: [{host: api.example.test, credential: api, aws_actions: ['sts:AssumeRole']}]
credentials: {api: {secret: token, as: aws, access_key_id: REALID}}",
    )?;
    assert!(is_signed(
        &sent(&fixture, &origin, &assume)?,
        "us-east-1/sts",
        "/\n"
    ));
    Ok(())
}

#[test]
fn a_body_in_signed_chunks_gets_our_signatures_and_keeps_its_length() -> Result<()> {
    let (fixture, origin) = with_origin("as: aws, access_key_id: REALID")?;
    let (theirs, data) = ("0".repeat(64), "a".repeat(0x14000));
    let chunk = format!("14000;chunk-signature={theirs}\r\n{data}\r\n");
    let body = format!("{}0;chunk-signature={theirs}\r\n\r\n", chunk.repeat(3));
    std::fs::write(fixture.world.dir().join("body"), &body)?;
    let upload = "--aws-sigv4 aws:amz:eu-west-1:s3 -u dummy:dummy -T body https://api.example.test/b/k \
                  -H x-amz-content-sha256:STREAMING-AWS4-HMAC-SHA256-PAYLOAD";
    let request = sent(&fixture, &origin, upload)?;
    assert!(is_signed(&request, "eu-west-1/s3", "/b/k\n"));
    assert_eq!(request.body.len(), body.len());

    let time = request.header("x-amz-date").unwrap();
    let scope = format!("{}/eu-west-1/s3/aws4_request", &time[..8]);
    let mut previous = request
        .header("authorization")
        .unwrap()
        .rsplit('=')
        .next()
        .unwrap();
    let mut lines = str::from_utf8(&request.body)?.split("\r\n");
    for expected in [&*data, &data, &data, ""] {
        let (_, signature) = lines.next().unwrap().split_once('=').unwrap();
        assert_eq!(lines.next(), Some(expected));
        let hashes = [hash(b""), hash(expected.as_bytes())].join("\n");
        let text = format!("AWS4-HMAC-SHA256-PAYLOAD\n{time}\n{scope}\n{previous}\n{hashes}");
        assert_eq!(signature, sign(&scope, &text));
        previous = signature;
    }
    Ok(())
}

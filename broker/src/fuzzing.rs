//! The code that reads a guest's bytes, as functions for fuzz targets. Each panics if the input
//! breaks a property that the relay relies on.

use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING};
use http::uri::Scheme;
use http::{Request, request};
use postern_netpolicy::{CallKind, Dialect, Operation, Target};
use serde_json::{Value, json};

use crate::http::Version;
use crate::http::framing::Framing;
use crate::http::git::commands::Reader;
use crate::http::mcp::{Events, without_tools};
use crate::http::{calls, head};
use crate::postgres::Packet;
use crate::sniff::{MAX_OPENING, Opening, Watch, WatchVerdict, classify, quic};

/// The first bytes of a connection or flow, arriving in two parts.
pub fn opening(bytes: &[u8], cut: usize) {
    let bytes = &bytes[..bytes.len().min(MAX_OPENING - 1)];
    let (first, second) = bytes.split_at(cut.min(bytes.len()));
    let (early, whole) = (classify(first), classify(bytes));
    if !matches!(early, Opening::Undecided | Opening::PartialTls) {
        assert_eq!(early, whole, "more bytes changed a verdict");
    }
    let mut watch = Watch::default();
    let passes = [first, second].map(|part| watch.see(part) == WatchVerdict::Harmless);
    let is_nameless = matches!(whole, Opening::Undecided | Opening::Opaque);
    let is_harmless = passes == [true; 2];
    assert_eq!(is_harmless, is_nameless, "waiting changed a verdict");
    if let Some(reply) = quic::refusal(bytes) {
        assert!(reply.len() < bytes.len());
    }
}

/// A PostgreSQL client's first packet, without its length.
pub fn postgres(bytes: &[u8]) {
    let Some(Packet::Startup(startup)) = Packet::parse(bytes) else {
        return;
    };
    std::hint::black_box((startup.summary(), startup.stays_in_database()));
    let sent = startup.encode();
    let names = || sent[8..].split(|byte| *byte == 0).step_by(2);
    for name in [&b"user"[..], b"database"] {
        assert_eq!(names().filter(|it| *it == name).count(), 1);
    }
    assert!(matches!(Packet::parse(&sent[4..]), Some(Packet::Startup(read)) if read == startup));
}

/// The start of a git push, arriving in two parts.
pub fn push(bytes: &[u8], cut: usize) {
    let (first, second) = bytes.split_at(cut.min(bytes.len()));
    let whole = Reader::default().feed(bytes);
    let mut reader = Reader::default();
    let parted = match reader.feed(first) {
        Ok(None) => reader.feed(second),
        early => early,
    };
    assert_eq!(whole, parted);
    if let Ok(Some(commands)) = whole {
        commands.report("why", commands.updates.first());
        for update in commands.updates {
            let target: Target = format!("PUSH https://a.test/r {update}")
                .parse()
                .expect("a target");
            assert_eq!(target.push(), Some(&update), "the log names another ref");
        }
    }
}

/// A stream of HTTP/1 requests, arriving in two parts. Returns what the first one asks for.
pub fn requests(bytes: &[u8], cut: usize) -> Option<Target> {
    let (first, second) = bytes.split_at(cut.min(bytes.len()));
    let (mut whole, mut parted) = (Framing::default(), Framing::default());
    whole.feed(bytes);
    parted.feed(first);
    parted.feed(second);
    assert_eq!(whole.first_ambiguous(), parted.first_ambiguous());

    let sent = parse_head(bytes)?;
    head::upgrade(&sent, false);
    head::has_override(&sent.headers);
    let (Ok(Some(addressee)), Ok(())) = (head::addressee(&sent), head::check_form(&sent)) else {
        return None;
    };
    for (version, length) in [(Version::Http1, None), (Version::Http2, Some(1))] {
        let mut out = sent.clone();
        let authority = &addressee.authority;
        if head::for_origin(&mut out, authority, Scheme::HTTPS, version, length).is_ok() {
            let named = head::addressee(&out).ok().flatten().map(|named| named.host);
            assert_eq!(named.as_ref(), Some(&addressee.host));
            assert_eq!(out.uri.path(), sent.uri.path());
            let count = |name| out.headers.get_all(name).iter().count();
            assert_eq!(count(CONTENT_LENGTH) + count(TRANSFER_ENCODING), 1);
            assert_eq!(count(HOST), usize::from(version == Version::Http1));
            crate::mask::narrow_request(&mut out.headers);
            crate::credentials::rewrite_every_way(out, authority.as_str());
        }
    }
    Some(Target::Request {
        tls: true,
        host: addressee.host,
        address: None,
        port: 443,
        method: sent.method.to_string(),
        path: sent.uri.path().to_owned(),
        operation: None,
    })
}

/// The body of a POST to an MCP endpoint. What is read must be what another parser finds.
pub fn mcp(bytes: &[u8], cut: usize) {
    let (first, second) = bytes.split_at(cut.min(bytes.len()));
    let mut parted = Events::default();
    let events = [first, second]
        .into_iter()
        .flat_map(|part| parted.feed(part));
    assert!(
        events
            .map(|it| it.0)
            .eq(Events::default().feed(bytes).into_iter().map(|it| it.0))
    );
    if let Ok(listing) = str::from_utf8(bytes)
        && let Some(filtered) = without_tools(listing, |name| name.starts_with('d'))
    {
        assert_eq!(without_tools(&filtered, |_| false), Some(filtered.clone()));
    }

    let Some(operations) = read_calls(Dialect::Mcp, bytes) else {
        return;
    };
    // This parser has a limit on depth, and takes no lone surrogate or huge number.
    let Ok(parsed) = serde_json::from_slice::<Value>(bytes) else {
        return;
    };
    for message in parsed.as_array().unwrap_or(&vec![parsed.clone()]) {
        let expected = match message["method"].as_str() {
            Some("tools/call") => format!(
                "tools/call {}",
                message["params"]["name"].as_str().expect("a name")
            ),
            method => method.unwrap_or("response").into(),
        };
        assert!(operations.iter().any(|it| it.to_string() == expected));
    }
}

/// A GraphQL document, or the body that carries one. Returns its root fields.
pub fn graphql(bytes: &[u8]) -> Option<Vec<Operation>> {
    read_calls(Dialect::GraphQl, bytes);
    let document = str::from_utf8(bytes).ok()?;
    let read = |text: &str| {
        read_calls(
            Dialect::GraphQl,
            json!({"query": text}).to_string().as_bytes(),
        )
    };
    let operations = read(document)?;
    // Nothing that was left open in it may swallow what follows.
    let longer = read(&format!("{document}\nmutation {{ appended }}")).unwrap_or_default();
    let is_appended = |it: &Operation| {
        it.call()
            .is_some_and(|call| (call.kind(), call.name()) == (CallKind::Mutation, "appended"))
    };
    assert!(longer.is_empty() || longer.iter().any(is_appended));
    Some(operations)
}

fn read_calls(dialect: Dialect, body: &[u8]) -> Option<Vec<Operation>> {
    let request = Request::post("/")
        .header(CONTENT_TYPE, "application/json")
        .body(());
    let head = request.expect("a valid request").into_parts().0;
    let operations = calls::read(&[dialect], &head, body).ok()?.operations;
    assert!(
        !operations.is_empty(),
        "a POST passed for one without calls"
    );
    for operation in &operations {
        let target = "POST https://a.test/"
            .parse::<Target>()
            .expect("a target")
            .performing(operation.clone());
        assert_eq!(
            target.to_string().parse(),
            Ok(target),
            "the log names another call"
        );
    }
    Some(operations)
}

/// The same steps as hyper's own, which is not public.
fn parse_head(bytes: &[u8]) -> Option<request::Parts> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(bytes).ok()?.is_complete().then_some(())?;
    let mut request = Request::builder().method(parsed.method?).uri(parsed.path?);
    for header in parsed.headers {
        request = request.header(header.name, header.value);
    }
    Some(request.body(()).ok()?.into_parts().0)
}

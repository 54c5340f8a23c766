//! Tells a plain request from one that is pingora's to read.

use std::mem::MaybeUninit;

use bytes::{BufMut, Bytes, BytesMut};
use http::Method;
use pingora_core::protocols::http::authority::validate_request_authority;
use pingora_http::RequestHeader;

use super::{decimal, share};
use crate::framing::LARGEST_HEAD;

const MOST_HEADERS: usize = 64;
/// Room for the forwarding headers.
const ADDED_HEADERS: usize = 3;

/// Headers that frame a body or concern one hop, which pingora has rules for.
const NOT_PLAIN: [&str; 12] = [
    "connection",
    "content-length",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Default)]
pub(crate) struct Sighting {
    /// Of the request with its body, where the head settles that beyond doubt.
    pub length: Option<usize>,
    /// A whole `GET` or `HEAD` of HTTP/1.1, without its `Connection: keep-alive`.
    pub plain: Option<RequestHeader>,
}

/// Looks at the request that `input` starts with.
pub(crate) fn sight(input: &[u8]) -> Sighting {
    let mut headers = [const { MaybeUninit::uninit() }; MOST_HEADERS];
    let mut parsed = httparse::Request::new(&mut []);
    // A longer head is pingora's to refuse.
    let input = &input[..input.len().min(LARGEST_HEAD)];
    let Ok(httparse::Status::Complete(size)) =
        parsed.parse_with_uninit_headers(input, &mut headers)
    else {
        return Sighting::default();
    };
    match plain(&parsed, &input[..size]) {
        Some(request) => Sighting {
            length: Some(size),
            plain: Some(request),
        },
        None => Sighting {
            length: body_length(parsed.headers).and_then(|body| body.checked_add(size)),
            plain: None,
        },
    }
}

pub(crate) fn write(request: &RequestHeader, output: &mut BytesMut) {
    output.put_slice(request.method.as_str().as_bytes());
    output.put_u8(b' ');
    output.put_slice(request.raw_path());
    output.put_slice(b" HTTP/1.1\r\n");
    request.header_to_h1_wire(output);
    output.put_slice(b"\r\n");
}

fn plain(parsed: &httparse::Request, original: &[u8]) -> Option<RequestHeader> {
    let method = match (parsed.method?, parsed.version?) {
        ("GET", 1) => Method::GET,
        ("HEAD", 1) => Method::HEAD,
        _ => return None,
    };
    let path = parsed.path?.as_bytes();
    let is_ordinary = |byte: &u8| byte.is_ascii_graphic() && *byte != b'#';
    if !path.starts_with(b"/") || !path.iter().all(is_ordinary) {
        return None;
    }
    let room = parsed.headers.len() + ADDED_HEADERS;
    let mut request = RequestHeader::build(method, path, Some(room)).ok()?;
    let head = Bytes::copy_from_slice(original);
    for header in parsed.headers.iter() {
        let is = |name: &&str| header.name.eq_ignore_ascii_case(name);
        if !NOT_PLAIN.iter().any(is) {
            let (name, value) = share(&head, original, header);
            request.append_header(name, value).ok()?;
        } else if !is(&"connection") || !header.value.eq_ignore_ascii_case(b"keep-alive") {
            return None;
        }
    }
    validate_request_authority(&request).ok()?;
    Some(request)
}

fn body_length(headers: &[httparse::Header]) -> Option<usize> {
    let named = |name| (headers.iter()).filter(move |it| it.name.eq_ignore_ascii_case(name));
    let mut lengths = named("content-length");
    let other = named("transfer-encoding").chain(named("upgrade")).next();
    match (lengths.next(), lengths.next().or(other)) {
        (None, None) => Some(0),
        (Some(length), None) => decimal(length.value)?.try_into().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_request_keeps_its_spelling() {
        let head = "GET /a?b HTTP/1.1\r\nhOsT: a\r\nConnection: Keep-Alive\r\nEmpty:\r\n\r\n";
        let sighting = sight(format!("{head}GET /next").as_bytes());
        assert_eq!(sighting.length, Some(head.len()));
        let mut output = BytesMut::new();
        write(&sighting.plain.unwrap(), &mut output);
        assert_eq!(output, "GET /a?b HTTP/1.1\r\nhOsT: a\r\nEmpty: \r\n\r\n");
    }

    #[test]
    fn a_head_over_the_limit_is_not_plain() {
        let head = |padding| format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(padding));
        let room = LARGEST_HEAD - head(0).len();
        assert!(sight(head(room).as_bytes()).plain.is_some());
        assert!(sight(head(room + 1).as_bytes()).plain.is_none());
    }

    #[test]
    fn other_requests_have_a_length_only_if_it_is_certain() {
        let get = "GET / HTTP/1.1";
        for (line, headers, body) in [
            ("POST / HTTP/1.1", "Content-Length: 5", Some(5)),
            ("GET / HTTP/1.0", "A: b", Some(0)),
            ("GET http://a/ HTTP/1.1", "A: b", Some(0)),
            (get, "Connection: close", Some(0)),
            (get, "Host: b", Some(0)),
            (get, "Content-Length: +5", None),
            (get, "Content-Length: 5\r\nContent-Length: 5", None),
            (get, "Content-Length: 18446744073709551615", None),
            (get, "Transfer-Encoding: chunked", None),
            (get, "Upgrade: websocket", None),
            (get, "A: b\r\n c", None),
        ] {
            let head = format!("{line}\r\nHost: a\r\n{headers}\r\n\r\n");
            let sighting = sight(head.as_bytes());
            assert!(sighting.plain.is_none(), "{head}");
            assert_eq!(sighting.length, body.map(|it| it + head.len()), "{head}");
        }
    }
}

//! Checks the head of a guest's request, and rewrites heads for the next hop.

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, HOST, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, request};
use postern_netpolicy::Host;

use super::Version;
use crate::gate::{Reason, Refusal};

/// Headers with which some frameworks act on another method or path than the request's.
const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// The server that a request names.
pub(crate) struct Addressee {
    pub host: Host,
    /// As the guest spelled it, which signatures may cover.
    pub authority: Authority,
}

/// `None` for an HTTP/1.0 request that names no host.
pub(crate) fn addressee(head: &request::Parts) -> Result<Option<Addressee>, Refusal> {
    let invalid = || Refusal::malformed("the request's host is not valid");
    let mut values = head.headers.get_all(HOST).iter();
    let header = match (values.next(), values.next()) {
        (None, _) => None,
        (Some(value), None) => Some(Authority::try_from(value.as_bytes()).map_err(|_| invalid())?),
        _ => return Err(Refusal::malformed("the request has several Host headers")),
    };
    let authority = match (head.uri.authority().cloned(), header) {
        (Some(in_uri), Some(header)) if in_uri != header => {
            return Err(Refusal::malformed("the request's URL and Host disagree"));
        }
        (_, Some(authority)) | (Some(authority), None) => authority,
        (None, None) if head.version == http::Version::HTTP_10 => return Ok(None),
        (None, None) => return Err(Refusal::malformed("the request names no host")),
    };
    let is_host_and_port = match authority.as_str().strip_prefix(authority.host()) {
        Some("") => true,
        Some(port) => port.starts_with(':') && authority.port().is_some(),
        None => false,
    };
    if !is_host_and_port || authority.as_str().contains(['@', '%']) {
        return Err(invalid());
    }
    let host = authority.host().parse().map_err(|_| invalid())?;
    Ok(Some(Addressee { host, authority }))
}

/// Refuses what cannot be forwarded with one meaning.
pub(crate) fn check_form(head: &request::Parts) -> Result<(), Refusal> {
    if head.method.as_str().eq_ignore_ascii_case("CONNECT") {
        return Err(Refusal::new(Reason::Connect));
    }
    let path = head.uri.path();
    if !(path.starts_with('/') || (path == "*" && head.method == Method::OPTIONS)) {
        return Err(Refusal::malformed("the request's path must start with /"));
    }
    let mut codings = head.headers.get_all(TRANSFER_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => Ok(()),
        (Some(coding), None) if coding.as_bytes().eq_ignore_ascii_case(b"chunked") => Ok(()),
        _ => Err(Refusal::malformed("Transfer-Encoding can only be chunked")),
    }
}

pub(crate) fn has_override(headers: &HeaderMap) -> bool {
    headers.keys().any(is_override)
}

fn is_override(name: &HeaderName) -> bool {
    // CGI and its heirs do not tell `_` from `-`.
    let name = name.as_str();
    name.starts_with('x') && OVERRIDES.contains(&name.replace('_', "-").as_str())
}

/// Whether the request has this method, or asks the origin to treat it so.
pub(crate) fn may_act_as(head: &request::Parts, method: &str) -> bool {
    let overrides = head.headers.iter().filter(|(name, _)| is_override(name));
    let mut claimed = overrides
        .map(|(_, value)| value.as_bytes())
        .chain([head.method.as_str().as_bytes()]);
    claimed.any(|claimed| claimed.trim_ascii().eq_ignore_ascii_case(method.as_bytes()))
}

/// The protocol that the guest wants to switch to, if the relay may carry it.
pub(crate) fn upgrade(head: &request::Parts, inspected: bool) -> Option<HeaderValue> {
    let protocol = head.headers.get(UPGRADE)?;
    let name = protocol.to_str().ok()?.to_ascii_lowercase();
    // Inside these the guest could send requests that nobody judges.
    let carries_requests = ["h2", "http", "tls"].iter().any(|part| name.contains(part));
    let is_allowed = name == "websocket" || !(inspected || carries_requests);
    let is_asked_for =
        head.version == http::Version::HTTP_11 && has_token(&head.headers, CONNECTION, "upgrade");
    (is_allowed && is_asked_for).then(|| protocol.clone())
}

/// Rewrites `head` for the origin. `length` is the body's, where it is known.
pub(crate) fn for_origin(
    head: &mut request::Parts,
    authority: &Authority,
    scheme: Scheme,
    version: Version,
    length: Option<u64>,
) -> Result<(), http::Error> {
    let headers = &mut head.headers;
    let wants_trailers = has_token(headers, TE, "trailers");
    let host = HeaderValue::from_str(authority.as_str())?;
    strip_hop_by_hop(headers);
    headers.remove(PROXY_AUTHORIZATION);
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    match length {
        Some(0) if !headers.contains_key(CONTENT_LENGTH) => None,
        Some(length) => headers.insert(CONTENT_LENGTH, length.into()),
        None => headers.remove(CONTENT_LENGTH),
    };
    // An absolute URL may have no path, for which `path` gives the `/` that was judged.
    let query = head.uri.query().map(|query| format!("?{query}"));
    let uri =
        Uri::builder().path_and_query(format!("{}{}", head.uri.path(), query.unwrap_or_default()));
    if version == Version::Http2 {
        headers.remove(HOST);
        head.version = http::Version::HTTP_2;
        head.uri = uri.scheme(scheme).authority(authority.clone()).build()?;
        return Ok(());
    }
    headers.insert(HOST, host);
    if length.is_none() {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if wants_trailers {
        headers.insert(CONNECTION, HeaderValue::from_static("te"));
    }
    // HTTP/2 may split a cookie header; HTTP/1 must have it whole.
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(AsRef::as_ref).collect();
    if cookies.len() > 1 {
        let joined: Vec<u8> = <[&[u8]]>::join(&cookies, &b"; "[..]);
        headers.insert(COOKIE, HeaderValue::from_bytes(&joined)?);
    }
    head.version = http::Version::HTTP_11;
    head.uri = uri.build()?;
    Ok(())
}

pub(super) fn ask_for_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, protocol);
}

pub(super) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    for name in Vec::from_iter(tokens(headers, CONNECTION.as_str()).map(str::to_owned)) {
        headers.remove(name);
    }
    if headers.remove(TRANSFER_ENCODING).is_some() {
        headers.remove(CONTENT_LENGTH);
    }
    for name in [
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "upgrade",
    ] {
        headers.remove(name);
    }
}

/// Some servers merge trailers into the headers, which were judged without them.
pub(super) fn strip_request_trailers(trailers: &mut HeaderMap) {
    for name in ["host", "authorization"].into_iter().chain(OVERRIDES) {
        trailers.remove(name);
    }
}

/// The size of a head in HTTP/1's form, as it counts against `max_upload`.
pub(super) fn size(head: &request::Parts) -> usize {
    let target = head.uri.path_and_query().map_or("", PathAndQuery::as_str);
    let authority = head.uri.authority().map_or("", Authority::as_str);
    let method = head.method.as_str();
    let line = [method, " ", authority, target, " HTTP/1.1\r\n"];
    line.map(str::len).iter().sum::<usize>() + fields_size(&head.headers)
}

pub(super) fn fields_size(fields: &HeaderMap) -> usize {
    let sizes = (fields.iter()).map(|(name, value)| name.as_str().len() + value.len() + 4);
    sizes.sum::<usize>() + 2
}

pub(super) fn has_token(headers: &HeaderMap, name: HeaderName, wanted: &str) -> bool {
    tokens(headers, name.as_str()).any(|token| token.eq_ignore_ascii_case(wanted))
}

/// The items of a list header. A value that is not text counts as one unknown item.
pub(crate) fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter();
    (values.map(|value| value.to_str().unwrap_or("?")))
        .flat_map(|list| list.split(',').map(str::trim))
}

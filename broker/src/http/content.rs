//! What a person is shown of a request, and what a yes for one use is bound to.

use http::{HeaderName, request};
use postern_common::names::new_id;
use postern_common::text::multi_line;
use postern_netpolicy::Target;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::credentials::holds_key;

const MAX_SHOWN_BODY: usize = 4096;
/// Of the query, and of the headers.
const MAX_SHOWN_HEAD: usize = 1024;
/// Headers that do not say what a request does. Many differ in a retry.
const INCIDENTAL: [&str; 21] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "baggage",
    "connection",
    "content-length",
    "date",
    "expect",
    "host",
    "idempotency-key",
    "mcp-session-id",
    "sec-websocket-key",
    "traceparent",
    "tracestate",
    "transfer-encoding",
    "user-agent",
    "x-amz-date",
    "x-request-id",
    "x-stainless-retry-count",
];

/// What tells one request for a target from another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Content {
    pub query: Option<String>,
    /// A line each, without the incidental ones and the guest's keys.
    pub headers: String,
    /// Its start. Of an MCP message, the parameters.
    pub body: String,
    /// Whether the target and these fields show all of it.
    pub is_whole: bool,
    /// False if its body was not read to the end, so that no retry can be told to be the same.
    pub is_repeatable: bool,
    /// Equal for equal requests that are repeatable.
    pub digest: String,
}

impl Content {
    pub(super) fn of(head: &request::Parts, body: &[u8], is_complete: bool) -> Content {
        let (path, query) = (head.uri.path(), head.uri.query());
        let headers = telling_headers(head);
        let mut digest = Context::new(&SHA256);
        for part in [
            path.as_bytes(),
            query.unwrap_or_default().as_bytes(),
            &headers,
            body,
        ] {
            digest.update(&part.len().to_be_bytes());
            digest.update(part);
        }
        let mut is_whole = is_complete && path.len() <= Target::MAX_SHOWN_PATH;
        let mut shown = |bytes: &[u8], limit: usize| {
            let mut text = multi_line(&String::from_utf8_lossy(&bytes[..bytes.len().min(limit)]));
            is_whole &= bytes.len().max(text.len()) <= limit;
            text.truncate(text.floor_char_boundary(limit));
            text
        };
        Content {
            query: query.map(|it| shown(it.as_bytes(), MAX_SHOWN_HEAD)),
            headers: shown(&headers, MAX_SHOWN_HEAD),
            body: shown(body, MAX_SHOWN_BODY),
            is_whole,
            is_repeatable: is_complete,
            digest: if is_complete {
                hex::encode(digest.finish())
            } else {
                new_id()
            },
        }
    }
}

fn telling_headers(head: &request::Parts) -> Vec<u8> {
    let tells = |name: &HeaderName| !INCIDENTAL.contains(&name.as_str()) && !holds_key(name);
    let mut headers = Vec::from_iter(head.headers.iter().filter(|(name, _)| tells(name)));
    headers.sort_by_key(|(name, _)| name.as_str());
    let lines = headers
        .into_iter()
        .map(|(name, value)| [name.as_ref(), b": ".as_slice(), value.as_bytes()].concat());
    Vec::from_iter(lines).join(&b'\n')
}

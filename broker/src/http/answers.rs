//! What the gateway itself says to a guest whose request is refused or fails.

use bytes::Bytes;

use http::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::{Either, Full};
use postern_netpolicy::Record;
use serde_json::{Value, json};

use super::body::Outgoing;
use crate::dial::Failure;

pub(super) type Answer = Response<Either<Outgoing, Full<Bytes>>>;

pub(super) fn status_of(failure: &Failure) -> (StatusCode, &'static str) {
    match failure {
        Failure::Refused(refusal) => refusal.http_form(),
        Failure::Broken(_) => (StatusCode::BAD_GATEWAY, "upstream_failed"),
    }
}

/// Tells the guest what the log says about its request.
pub(super) fn explain(
    failure: &Failure,
    record: &Record,
    request: &HeaderMap,
    is_graphql: bool,
) -> Answer {
    let (status, code) = status_of(failure);
    let mut document = details(code, record);
    if is_graphql {
        document["errors"] = json!([{"message": sentence(record)}]);
    }
    let mut answer = json_answer(&document);
    *answer.status_mut() = status;
    let headers = answer.headers_mut();
    headers.insert("postern-error", HeaderValue::from_static(code));
    // Git shows its user the body of an error only if that is plain text.
    if (request.get(USER_AGENT)).is_some_and(|agent| agent.as_bytes().starts_with(b"git/")) {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    }
    let is_answer = matches!(failure, Failure::Refused(refusal) if refusal.is_answer());
    if is_answer
        || matches!(
            status,
            StatusCode::BAD_REQUEST | StatusCode::TOO_MANY_REQUESTS
        )
    {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    answer
}

pub(super) fn details(code: &str, record: &Record) -> Value {
    json!({
        "error": code,
        "message": record.outcome,
        "target": record.target,
        "rule": record.rule,
        "suggestion": record.suggestion,
        "help": "http://postern.internal/",
    })
}

/// For a client that shows nothing but a message.
pub(super) fn sentence(record: &Record) -> String {
    let outcome = record.outcome.as_deref().unwrap_or_default();
    format!(
        "The sandbox's gateway did not send {}: {outcome}",
        record.target
    )
}

/// Git reads why a push failed only from a successful response.
pub(super) fn git_report(report: Vec<u8>) -> Answer {
    uncached("application/x-git-receive-pack-result", report.into())
}

pub(super) fn json_answer(document: &Value) -> Answer {
    uncached("application/json", format!("{document:#}\n").into())
}

pub(super) fn uncached(content_type: &'static str, body: Bytes) -> Answer {
    let mut answer = Response::new(Either::Right(body.into()));
    let headers = answer.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    answer
}

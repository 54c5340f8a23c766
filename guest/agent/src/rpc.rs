//! The Connect protocol with JSON messages: errors, envelopes and request headers.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, Bytes, BytesMut};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use postern_protocol::connect::{
    Code, END_OF_STREAM, MESSAGE, PREFIX_BYTES, STREAMING, UNARY, envelope,
};
use postern_protocol::process::Environment;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub(crate) type Request = http::Request<Incoming>;
pub(crate) type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

const MAX_MESSAGE_BYTES: usize = 16 << 20;

#[derive(Clone, Serialize)]
pub(crate) struct Error {
    code: Code,
    pub message: String,
}

impl Error {
    pub(crate) fn new(code: Code, message: impl Display) -> Error {
        let message = message.to_string();
        Error { code, message }
    }

    pub(crate) fn invalid(message: impl Display) -> Error {
        Error::new(Code::InvalidArgument, message)
    }

    pub(crate) fn internal(message: impl Display) -> Error {
        Error::new(Code::Internal, message)
    }

    pub(crate) fn timed_out() -> Error {
        Error::new(Code::DeadlineExceeded, "the call's timeout has passed")
    }

    /// As the answer to a unary call.
    pub(crate) fn into_response(self) -> Response {
        json_response(self.status(), &json!(self))
    }

    /// As the answer to a request outside Connect, where the code is the status.
    pub(crate) fn into_plain_response(self) -> Response {
        match self.code {
            Code::DiskFull => refusal(StatusCode::INSUFFICIENT_STORAGE, &self.message),
            _ => refusal(self.status(), &self.message),
        }
    }

    /// As the whole answer to a streaming call.
    pub(crate) fn into_stream(self) -> Response {
        stream(Full::new(end_of_stream(Err(self))))
    }

    fn status(&self) -> StatusCode {
        match self.code {
            Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::ResourceExhausted | Code::DiskFull => StatusCode::TOO_MANY_REQUESTS,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Internal | Code::Unknown => StatusCode::INTERNAL_SERVER_ERROR,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        }
    }
}

pub(crate) fn refusal(status: StatusCode, message: &str) -> Response {
    let refusal = json!({ "code": status.as_u16(), "message": message });
    json_response(status, &refusal)
}

pub(crate) fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

/// Through a `Value`, which sorts the fields.
pub(crate) fn unary(message: impl Serialize) -> Response {
    json_response(StatusCode::OK, &json!(message))
}

pub(crate) fn json_response(status: StatusCode, message: &Value) -> Response {
    let mut response = respond(UNARY, Full::from(message.to_string()));
    *response.status_mut() = status;
    response
}

/// A stream is always answered with 200; its last envelope carries the outcome.
pub(crate) fn stream(
    envelopes: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    respond(STREAMING, envelopes)
}

pub(crate) fn respond(
    content_type: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.map_err(|never| match never {}).boxed_unsync());
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub(crate) fn message(json: &str) -> Bytes {
    envelope(MESSAGE, json)
}

pub(crate) fn end_of_stream(outcome: Result<(), Error>) -> Bytes {
    let trailer = match outcome {
        Ok(()) => json!({}),
        Err(error) => json!({ "error": error }),
    };
    envelope(END_OF_STREAM, &trailer.to_string())
}

/// A request's body, read no further than the caller asks.
pub(crate) struct Messages {
    body: Incoming,
    buffer: BytesMut,
}

impl Messages {
    pub(crate) fn new(body: Incoming) -> Messages {
        let buffer = BytesMut::new();
        Messages { body, buffer }
    }

    /// The bare message of a unary call.
    pub(crate) async fn whole<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        check_size(self.body.size_hint().lower() as usize)?;
        self.fill(MAX_MESSAGE_BYTES + 1).await?;
        check_size(self.buffer.len())?;
        parse(&self.buffer)
    }

    /// The one enveloped message of a server-streaming call.
    pub(crate) async fn only<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        let message = self.next().await?;
        match (message, self.fill(1).await?) {
            (Some(message), false) => Ok(message),
            _ => Err(Error::invalid("this call takes exactly one message")),
        }
    }

    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let cut_short = || Error::invalid("the request ends in the middle of a message");
        if !self.fill(1).await? {
            return Ok(None);
        }
        if !self.fill(PREFIX_BYTES).await? {
            return Err(cut_short());
        }
        let (flag, length) = (self.buffer.get_u8(), self.buffer.get_u32() as usize);
        if flag != MESSAGE {
            return Err(Error::invalid(
                "each message must be uncompressed, after a zero byte and its four-byte length",
            ));
        }
        check_size(length)?;
        if !self.fill(length).await? {
            return Err(cut_short());
        }
        parse(&self.buffer.split_to(length)).map(Some)
    }

    /// Whether `wanted` bytes could be buffered before the body ended.
    async fn fill(&mut self, wanted: usize) -> Result<bool, Error> {
        while self.buffer.len() < wanted {
            let Some(frame) = self.body.frame().await else {
                return Ok(false);
            };
            if let Ok(data) = frame.map_err(Error::invalid)?.into_data() {
                self.buffer.extend_from_slice(&data);
            }
        }
        Ok(true)
    }
}

fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes <= MAX_MESSAGE_BYTES {
        return Ok(());
    }
    let mib = MAX_MESSAGE_BYTES >> 20;
    let message = format!("a message is limited to {mib} MiB; send input in several parts");
    Err(Error::new(Code::ResourceExhausted, message))
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::invalid(format!("bad request: {error}")))
}

/// The variant of `T` that has the name of the method which `path` calls on `service`.
pub(crate) fn method<T: DeserializeOwned>(path: &str, service: &str) -> Option<T> {
    serde_json::from_value(path.strip_prefix(service)?.into()).ok()
}

pub(crate) fn has_content_type(headers: &HeaderMap, expected: &str) -> bool {
    let value = headers.get(CONTENT_TYPE).and_then(|v| v.to_str().ok());
    let essence = value.and_then(|value| value.split(';').next());
    essence.is_some_and(|essence| essence.trim().eq_ignore_ascii_case(expected))
}

/// The user that Basic authorization selects. It proves nothing: the gateway checks tokens.
pub(crate) fn user_name(headers: &HeaderMap) -> Result<Option<String>, Error> {
    let Some(value) = headers.get(AUTHORIZATION) else {
        return Ok(None);
    };
    let (scheme, encoded) = value.as_bytes().split_at_checked(6).unwrap_or_default();
    if !scheme.eq_ignore_ascii_case(b"basic ") {
        return Ok(None);
    }
    let decoded = STANDARD.decode(encoded).ok();
    let pair = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
    let pair =
        pair.ok_or_else(|| Error::invalid("Basic authorization must be base64 of `user:`"))?;
    // Before the last colon, so that it may be `user:group`.
    let name = pair.rsplit_once(':').map_or(&*pair, |(name, _)| name);
    let name = Some(name).filter(|name| !name.is_empty());
    Ok(name.map(String::from))
}

pub(crate) fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, Error> {
    Ok(positive(headers, "Connect-Timeout-Ms")?.map(Duration::from_millis))
}

pub(crate) async fn within_timeout<T>(
    headers: &HeaderMap,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let Some(timeout) = timeout(headers)? else {
        return call.await;
    };
    let outcome = tokio::time::timeout(timeout, call).await;
    outcome.map_err(|_| Error::timed_out())?
}

pub(crate) fn keepalive_interval(headers: &HeaderMap) -> Result<Option<Duration>, Error> {
    Ok(positive(headers, "Keepalive-Ping-Interval")?.map(Duration::from_secs))
}

/// Zero counts as absent. The ten digits are Connect's limit, and keep deadlines from overflowing.
fn positive(headers: &HeaderMap, name: &str) -> Result<Option<u64>, Error> {
    let Some(value) = headers.get(name) else {
        return Ok(None);
    };
    let text = value.to_str().ok().filter(|text| text.len() <= 10);
    match text.and_then(|text| text.parse().ok()) {
        Some(0) => Ok(None),
        Some(number) => Ok(Some(number)),
        None => Err(Error::invalid(format!(
            "{name} must be a whole number of at most ten digits"
        ))),
    }
}

pub(crate) fn check_environment(environment: &Environment) -> Result<(), Error> {
    for (name, value) in environment {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::invalid(format!(
                "cannot set the variable {name:?}: it needs a name without `=`, and no NUL"
            )));
        }
    }
    Ok(())
}

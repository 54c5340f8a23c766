//! The answers that the front door gives in place of a guest.

use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderName, RETRY_AFTER};
use pingora_http::RequestHeader;
use serde_json::{Value, json};

use crate::admission::is_agent_call;
use crate::browser::{self, Site};
use crate::framing::{MAX_HEAD, is_grpc};
use crate::reply::Reply;
use crate::route::{AGENT_PORT, Target};
use crate::{Listener, WakeError, page};

const SHOULD_RETRY: HeaderName = HeaderName::from_static("should-retry");

/// The E2B SDKs look for `was not found` and `port is not open` in these messages.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("Bad request: {0}")]
    Malformed(&'static str),
    #[error("The request line and headers exceed {MAX_HEAD} bytes")]
    HeadTooLarge,
    #[error(
        "The sandbox is private; send its traffic token in the Postern-Traffic-Token header, or open a link from `postern url`"
    )]
    TrafficToken,
    #[error(
        "The interpreter's contexts are never public; send the sandbox's traffic token in the E2B-Traffic-Access-Token header, or upgrade the SDK"
    )]
    ContextToken,
    #[error("The link is not valid for this port; it may have been cut short or revoked")]
    BadLink,
    #[error("The link has expired; ask for a new one")]
    LinkExpired,
    #[error("The request came from a page that may not use this address")]
    OtherSite,
    #[error("This gateway speaks HTTPS; use https:// in its URL")]
    NeedsTls,
    #[error("The sandbox is asleep, and requests like this one do not wake it")]
    Asleep,
    #[error("The sandbox is waking up")]
    StillWaking,
    #[error("The sandbox has been woken too often; try again in {0} s")]
    WokenTooOften(u64),
    #[error("The access token is missing or wrong; send it in the X-Access-Token header")]
    AccessToken,
    #[error("The URL's signature is wrong; ask for a new URL")]
    Signature,
    #[error("signature is already expired")]
    SignatureExpired,
    #[error("Too many wrong signatures have been tried; try again shortly")]
    TooManyGuesses,
    #[error("The sandbox cannot wake, because its owner has reached a limit ({0})")]
    OverLimit(&'static str),
    #[error("The sandbox's agent does not serve this path")]
    UnknownAgentPath,
    #[error("The sandbox was not found")]
    NotFound,
    #[error(
        "The sandbox was not found among those that wake for traffic; resume it with `postern wake`"
    )]
    Paused,
    #[error("The sandbox cannot take more requests now; try again shortly")]
    Busy,
    #[error("The sandbox could not be woken; the gateway's log has the cause")]
    WakeFailed(String),
    #[error("The sandbox is running but the port is not open; start a server on port {0}")]
    PortClosed(u16, Option<Vec<Listener>>),
    #[error("The sandbox did not accept a connection on port {0}")]
    Unreachable(u16),
    #[error("The sandbox was frozen or stopped before it answered")]
    Interrupted,
    #[error("The server closed the connection, or did not answer in HTTP")]
    BadAnswer,
}

impl From<WakeError> for Refusal {
    fn from(error: WakeError) -> Self {
        match error {
            WakeError::NotFound => Self::NotFound,
            WakeError::Busy => Self::Busy,
            WakeError::OverLimit { code } => Self::OverLimit(code),
            WakeError::Failed(cause) => Self::WakeFailed(cause),
        }
    }
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Malformed(_) | Self::NeedsTls => StatusCode::BAD_REQUEST,
            Self::HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::TrafficToken
            | Self::ContextToken
            | Self::BadLink
            | Self::LinkExpired
            | Self::OtherSite => StatusCode::FORBIDDEN,
            Self::AccessToken | Self::Signature | Self::SignatureExpired => {
                StatusCode::UNAUTHORIZED
            }
            Self::TooManyGuesses | Self::WokenTooOften(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::OverLimit(_) => StatusCode::PAYMENT_REQUIRED,
            Self::UnknownAgentPath => StatusCode::NOT_FOUND,
            Self::Busy | Self::Asleep | Self::StillWaking => StatusCode::SERVICE_UNAVAILABLE,
            // Not 404 for a missing sandbox, which the SDKs would take for a missing file.
            Self::NotFound
            | Self::Paused
            | Self::WakeFailed(_)
            | Self::PortClosed(..)
            | Self::Unreachable(_)
            | Self::Interrupted
            | Self::BadAnswer => StatusCode::BAD_GATEWAY,
        }
    }

    pub fn metric_label(&self) -> &'static str {
        match self {
            Self::Malformed(_) | Self::HeadTooLarge => "malformed",
            Self::TrafficToken | Self::ContextToken => "traffic_token",
            Self::BadLink | Self::LinkExpired => "link",
            Self::OtherSite => "other_site",
            Self::NeedsTls => "needs_tls",
            Self::Asleep => "asleep",
            Self::StillWaking => "still_waking",
            Self::WokenTooOften(_) => "wake_rate",
            Self::AccessToken => "access_token",
            Self::Signature | Self::SignatureExpired | Self::TooManyGuesses => "signature",
            Self::OverLimit(_) => "over_limit",
            Self::UnknownAgentPath => "agent_path",
            Self::NotFound | Self::Paused => "not_found",
            Self::Busy => "busy",
            Self::WakeFailed(_) => "wake_failed",
            Self::PortClosed(..) => "port_closed",
            Self::Unreachable(_) => "unreachable",
            Self::Interrupted => "interrupted",
            Self::BadAnswer => "bad_answer",
        }
    }

    /// A page for a person, a status for gRPC, and JSON for any other program.
    pub fn reply(&self, request: &RequestHeader, site: Option<Site<'_>>) -> Reply {
        let reply = if is_grpc(request) {
            self.grpc_status()
        } else if browser::accepts_html(&request.headers) || *self == Self::StillWaking {
            page::refusal(self, request, site)
        } else {
            let body = self.body(site.map(|site| site.target), request.uri.path());
            Reply::new(self.status()).with_body("application/json", format!("{body}\n"))
        };
        match self {
            Self::Busy | Self::TooManyGuesses | Self::StillWaking => reply.with(RETRY_AFTER, "1"),
            Self::WokenTooOften(seconds) => reply.with(RETRY_AFTER, seconds.to_string()),
            Self::OverLimit(_) => reply.with(SHOULD_RETRY, "false"),
            _ => reply,
        }
    }

    fn grpc_status(&self) -> Reply {
        let code = match self.status().as_u16() {
            400 | 431 => "3",
            401 => "16",
            402 | 429 => "8",
            403 => "7",
            404 => "12",
            _ => "14",
        };
        Reply::new(StatusCode::OK)
            .with(CONTENT_TYPE, "application/grpc")
            .with(HeaderName::from_static("grpc-status"), code)
            .with(HeaderName::from_static("grpc-message"), self.to_string())
    }

    fn body(&self, target: Option<&Target>, path: &str) -> Value {
        let mut body = json!({"code": self.status().as_u16(), "message": self.to_string()});
        let Some(target) = target else { return body };
        body["sandboxId"] = json!(target.id);
        let is_for_agent = target.port == AGENT_PORT;
        match self {
            Self::PortClosed(port, Some(listeners)) => {
                let describe = |listener: &Listener| {
                    let Listener {
                        port,
                        address,
                        process,
                    } = listener;
                    json!({"port": port, "address": address, "process": process})
                };
                body["port"] = json!(port);
                body["listening"] = listeners.iter().map(describe).collect();
            }
            Self::PortClosed(port, None) | Self::Unreachable(port) => body["port"] = json!(port),
            Self::OverLimit(code) => body["error_code"] = json!(code),
            // Connect clients expect a named code.
            Self::AccessToken if is_for_agent && is_agent_call(path) => {
                body["code"] = json!("unauthenticated");
            }
            // The cause may describe the host, so only the sandbox's owner sees it.
            Self::WakeFailed(cause) if is_for_agent => {
                body["message"] = json!(format!("The sandbox could not be woken: {cause}"));
            }
            _ => {}
        }
        body
    }
}

//! The answers that the front door gives in place of a guest.

use http::StatusCode;
use http::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS,
};
use pingora_core::Result;
use pingora_http::ResponseHeader;
use pingora_proxy::Session;
use serde_json::{Value, json};

use crate::WakeError;
use crate::admission::is_agent_call;
use crate::framing::LARGEST_HEAD;
use crate::route::{AGENT_PORT, Target};

/// The E2B SDKs look for `was not found` and `port is not open` in these messages.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("Bad request: {0}")]
    Malformed(&'static str),
    #[error("The request line and headers exceed {LARGEST_HEAD} bytes")]
    HeadTooLarge,
    #[error("The sandbox is private; send its traffic token in the Postern-Traffic-Token header")]
    TrafficToken,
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
    #[error("The sandbox cannot take more requests now; try again shortly")]
    Busy,
    #[error("The sandbox could not be woken; the gateway's log has the cause")]
    WakeFailed(String),
    #[error("The sandbox is running but the port is not open; start a server on port {0}")]
    PortClosed(u16),
    #[error("The sandbox did not accept a connection on port {0}")]
    Unreachable(u16),
    #[error("The sandbox was frozen or stopped before it answered")]
    Interrupted,
    #[error("The server closed the connection, or did not answer in HTTP/1")]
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
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::TrafficToken => StatusCode::FORBIDDEN,
            Self::AccessToken | Self::Signature | Self::SignatureExpired => {
                StatusCode::UNAUTHORIZED
            }
            Self::TooManyGuesses => StatusCode::TOO_MANY_REQUESTS,
            Self::OverLimit(_) => StatusCode::PAYMENT_REQUIRED,
            Self::UnknownAgentPath => StatusCode::NOT_FOUND,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            // Not 404 for a missing sandbox, which the SDKs would take for a missing file.
            Self::NotFound
            | Self::WakeFailed(_)
            | Self::PortClosed(_)
            | Self::Unreachable(_)
            | Self::Interrupted
            | Self::BadAnswer => StatusCode::BAD_GATEWAY,
        }
    }

    pub fn metric_label(&self) -> &'static str {
        match self {
            Self::Malformed(_) | Self::HeadTooLarge => "malformed",
            Self::TrafficToken => "traffic_token",
            Self::AccessToken => "access_token",
            Self::Signature | Self::SignatureExpired | Self::TooManyGuesses => "signature",
            Self::OverLimit(_) => "over_limit",
            Self::UnknownAgentPath => "agent_path",
            Self::NotFound => "not_found",
            Self::Busy => "busy",
            Self::WakeFailed(_) => "wake_failed",
            Self::PortClosed(_) => "port_closed",
            Self::Unreachable(_) => "unreachable",
            Self::Interrupted => "interrupted",
            Self::BadAnswer => "bad_answer",
        }
    }

    pub async fn send(&self, session: &mut Session, target: Option<&Target>) -> Result<()> {
        let body = self.body(target, session.req_header().uri.path());
        let body = format!("{body}\n");
        let mut head = ResponseHeader::build(self.status(), None)?;
        head.insert_header(CONTENT_TYPE, "application/json")?;
        head.insert_header(CONTENT_LENGTH, body.len())?;
        head.insert_header(CACHE_CONTROL, "no-store")?;
        head.insert_header(X_CONTENT_TYPE_OPTIONS, "nosniff")?;
        match self {
            Self::Busy | Self::TooManyGuesses => head.insert_header(RETRY_AFTER, "1")?,
            Self::OverLimit(_) => head.insert_header("Should-Retry", "false")?,
            Self::Malformed(_) | Self::HeadTooLarge => session.set_keepalive(None),
            _ => {}
        }
        session.write_response_header(Box::new(head), false).await?;
        session.write_response_body(Some(body.into()), true).await
    }

    fn body(&self, target: Option<&Target>, path: &str) -> Value {
        let mut body = json!({"code": self.status().as_u16(), "message": self.to_string()});
        let Some(target) = target else { return body };
        body["sandboxId"] = json!(target.id);
        let is_for_agent = target.port == AGENT_PORT;
        match self {
            Self::PortClosed(port) | Self::Unreachable(port) => body["port"] = json!(port),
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

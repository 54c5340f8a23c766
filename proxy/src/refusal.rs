//! Why the front door answers in place of a guest.

use http::StatusCode;

use crate::fields::MAX_HEAD;
use crate::{Listener, WakeError};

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
    #[error("A sandbox's address starts with its port, a dash and its id; ask for the link again")]
    Mistyped,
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
    #[error("The server refused the request for its Host or Origin; send it again")]
    Misaddressed,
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
        self.status_and_label().0
    }

    /// The label is the `reason` of the metric `refusals_total`.
    pub fn status_and_label(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Malformed(_) => (StatusCode::BAD_REQUEST, "malformed"),
            Self::NeedsTls => (StatusCode::BAD_REQUEST, "needs_tls"),
            Self::HeadTooLarge => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "malformed"),
            Self::TrafficToken | Self::ContextToken => (StatusCode::FORBIDDEN, "traffic_token"),
            Self::BadLink | Self::LinkExpired => (StatusCode::FORBIDDEN, "link"),
            Self::OtherSite => (StatusCode::FORBIDDEN, "other_site"),
            Self::AccessToken => (StatusCode::UNAUTHORIZED, "access_token"),
            Self::Signature | Self::SignatureExpired => (StatusCode::UNAUTHORIZED, "signature"),
            Self::TooManyGuesses => (StatusCode::TOO_MANY_REQUESTS, "signature"),
            Self::WokenTooOften(_) => (StatusCode::TOO_MANY_REQUESTS, "wake_rate"),
            Self::OverLimit(_) => (StatusCode::PAYMENT_REQUIRED, "over_limit"),
            Self::Mistyped => (StatusCode::NOT_FOUND, "not_found"),
            Self::UnknownAgentPath => (StatusCode::NOT_FOUND, "agent_path"),
            Self::Busy => (StatusCode::SERVICE_UNAVAILABLE, "busy"),
            Self::Asleep => (StatusCode::SERVICE_UNAVAILABLE, "asleep"),
            Self::StillWaking => (StatusCode::SERVICE_UNAVAILABLE, "still_waking"),
            // Not 404 for a missing sandbox, which the SDKs would take for a missing file.
            Self::NotFound | Self::Paused => (StatusCode::BAD_GATEWAY, "not_found"),
            Self::WakeFailed(_) => (StatusCode::BAD_GATEWAY, "wake_failed"),
            Self::PortClosed(..) => (StatusCode::BAD_GATEWAY, "port_closed"),
            Self::Unreachable(_) => (StatusCode::BAD_GATEWAY, "unreachable"),
            Self::Interrupted => (StatusCode::BAD_GATEWAY, "interrupted"),
            Self::BadAnswer => (StatusCode::BAD_GATEWAY, "bad_answer"),
            Self::Misaddressed => (StatusCode::TEMPORARY_REDIRECT, "misaddressed"),
        }
    }
}

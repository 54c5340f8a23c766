//! Every failure leaves as `{code, message}`, which the E2B SDKs depend on.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use postern_common::Error;
use serde::de::DeserializeOwned;

use crate::{Reply, wire};

/// On a reply which says that nothing was done, because the sandbox has left the node.
pub(crate) const MOVED: &str = "postern-moved";

const RETRY_SOON: (&str, &str) = ("retry-after", "1");
/// A message may quote the request, which can be far larger.
const MAX_MESSAGE_BYTES: usize = 64 << 10;

pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// For programs, where the status says too little.
    code: Option<&'static str>,
    headers: Vec<(&'static str, &'static str)>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> ApiError {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        ApiError {
            status,
            message,
            code: None,
            headers: Vec::new(),
        }
    }

    pub fn invalid(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::CONFLICT, message)
    }

    pub fn revoked() -> ApiError {
        let message = "the API key was deleted or expired during this request";
        ApiError::new(StatusCode::UNAUTHORIZED, message)
    }

    /// For a field of E2B's that asks for what this gateway cannot do.
    pub fn unsupported(field: &str, remedy: &str) -> ApiError {
        let refusal = ApiError::invalid(format!("{field} is not supported; {remedy}"));
        ApiError {
            code: Some("unsupported"),
            ..refusal
        }
    }

    pub fn internal(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let status = match error {
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Invalid(_) | Error::Step(..) => StatusCode::BAD_REQUEST,
            Error::Conflict(_) | Error::Incompatible(_) => StatusCode::CONFLICT,
            Error::Unavailable(_) | Error::Moved => StatusCode::SERVICE_UNAVAILABLE,
            Error::Busy(_) | Error::CapReached(_) => StatusCode::TOO_MANY_REQUESTS,
            Error::BudgetExhausted(_) => StatusCode::PAYMENT_REQUIRED,
            Error::Failed(_) | Error::Damaged(_) | Error::VmEnded(_) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        ApiError {
            code: error.limit_code(),
            headers: match error {
                Error::Moved => vec![RETRY_SOON, (MOVED, "true")],
                Error::Unavailable(_) | Error::Busy(_) => vec![RETRY_SOON],
                _ => Vec::new(),
            },
            ..ApiError::new(status, error.to_string())
        }
    }
}

impl From<postern_store::StoreError> for ApiError {
    fn from(error: postern_store::StoreError) -> ApiError {
        Error::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let failure = wire::Failure {
            code: self.status.as_u16(),
            message: self.message,
            error_code: self.code.map(str::to_owned),
        };
        let is_final = self.code.map(|_| [("should-retry", "false")]);
        let headers = AppendHeaders(self.headers);
        (self.status, headers, is_final, Json(failure)).into_response()
    }
}

/// Gives the router's own plain-text refusals the same shape.
pub(crate) async fn as_json(response: Response) -> Response {
    let status = response.status();
    let content_type = response.headers().get(header::CONTENT_TYPE);
    if !status.is_client_error() || content_type.is_some_and(|kind| kind == "application/json") {
        return response;
    }
    let allowed = response.headers().get(header::ALLOW).cloned();
    let text = axum::body::to_bytes(response.into_body(), 4096).await;
    let message = match text {
        Ok(text) if !text.is_empty() => String::from_utf8_lossy(&text).into_owned(),
        _ => status.canonical_reason().unwrap_or_default().to_lowercase(),
    };
    let allowed = allowed.map(|methods| [(header::ALLOW, methods)]);
    (allowed, ApiError::new(status, message)).into_response()
}

/// Reads a JSON body whatever its content type says; an empty one is `{}`.
pub(crate) fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
        .map_err(|error| ApiError::invalid(format!("the request body is not accepted: {error}")))
}

/// For a body that holds a secret, which the parser's own message could quote.
pub(crate) fn parse_secret_body<T: DeserializeOwned>(body: &[u8], shape: &str) -> Reply<T> {
    serde_json::from_slice(body).map_err(|error| {
        let problem = error.to_string();
        let problem = problem.split(',').next().unwrap_or_default();
        if problem.starts_with("unknown field") || problem.starts_with("missing field") {
            return ApiError::invalid(format!("{problem}; the body must be {shape}"));
        }
        ApiError::invalid(format!("the body must be {shape}"))
    })
}

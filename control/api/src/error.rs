//! Every failure leaves as `{code, message}`, which the E2B SDKs depend on.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use postern_sandboxes::Error;
use serde::de::DeserializeOwned;

use crate::wire;

/// On a reply which says that nothing was done, because the sandbox has left the node.
pub(crate) const MOVED: &str = "postern-moved";

/// A message may quote the request, which can be far larger.
const MAX_MESSAGE_BYTES: usize = 64 << 10;

pub(crate) struct ApiError {
    status: StatusCode,
    pub message: String,
    /// For programs, where the status says too little.
    code: Option<&'static str>,
    has_moved: bool,
    is_busy: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> ApiError {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message = format!(
                "{}…",
                &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]
            );
        }
        ApiError {
            status,
            message,
            code: None,
            has_moved: false,
            is_busy: false,
        }
    }

    pub fn invalid(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::FORBIDDEN, message)
    }

    /// The caller holds all that it may, until some of its requests end.
    pub fn busy(message: String) -> ApiError {
        ApiError {
            is_busy: true,
            ..ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        }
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
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Conflict(_) | Error::Incompatible(_) => StatusCode::CONFLICT,
            Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::Failed(_) | Error::Damaged(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Error::OverLimit { code, message } => {
                let status = match code {
                    "budget_exhausted" => StatusCode::PAYMENT_REQUIRED,
                    _ => StatusCode::TOO_MANY_REQUESTS,
                };
                return ApiError {
                    code: Some(code),
                    ..ApiError::new(status, message)
                };
            }
            Error::Moved => {
                return ApiError {
                    has_moved: true,
                    ..ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
                };
            }
        };
        ApiError::new(status, error.to_string())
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
        let mut response = (self.status, Json(failure)).into_response();
        if self.is_busy || self.status == StatusCode::SERVICE_UNAVAILABLE {
            let headers = response.headers_mut();
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if self.has_moved {
            let headers = response.headers_mut();
            headers.insert(MOVED, HeaderValue::from_static("true"));
        }
        if self.code.is_some() {
            let headers = response.headers_mut();
            headers.insert("should-retry", HeaderValue::from_static("false"));
        }
        response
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
    (
        allowed.map(|methods| [(header::ALLOW, methods)]),
        ApiError::new(status, message),
    )
        .into_response()
}

/// Reads a JSON body whatever its content type says; an empty one is `{}`.
pub(crate) fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
        .map_err(|error| ApiError::invalid(format!("the request body is not accepted: {error}")))
}

/// For a body that holds a secret, which the parser's own message could quote.
pub(crate) fn parse_secret_body<T: DeserializeOwned>(
    body: &[u8],
    shape: &str,
) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|error| {
        let problem = error.to_string();
        let is_about_a_field = ["unknown field", "missing field"]
            .iter()
            .any(|start| problem.starts_with(start));
        let problem = problem.split(',').next().filter(|_| is_about_a_field);
        ApiError::invalid(format!(
            "{}the body must be {shape}",
            problem
                .map(|problem| format!("{problem}; "))
                .unwrap_or_default()
        ))
    })
}

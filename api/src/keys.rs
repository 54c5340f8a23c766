//! Who may call the API.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use postern_sandboxes::Error;

use crate::{ApiError, Reply, Shared};

pub(crate) async fn require_key(api: Shared, request: Request, next: Next) -> Reply<Response> {
    let refusal = match presented_key(request.headers()) {
        None => "this route needs an API key in X-API-Key",
        Some(key) => match api.sandboxes.host.store.is_api_key(key).await {
            Ok(true) => return Ok(next.run(request).await),
            Ok(false) => "the API key is not valid for this gateway",
            Err(error) => return Err(Error::from(error).into()),
        },
    };
    let message = format!("{refusal}; `sudo postern env` on its host prints the key");
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message))
}

/// Prometheus and most HTTP clients find a bearer token easier than a header of our own.
fn presented_key(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || {
        headers
            .get(header::AUTHORIZATION)?
            .as_bytes()
            .strip_prefix(b"Bearer ")
    };
    headers
        .get("x-api-key")
        .map(|key| key.as_bytes())
        .or_else(bearer)
}

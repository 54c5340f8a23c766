//! Routes about the gateway itself.

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus::TextEncoder;

use crate::{ApiError, Reply, Shared, wire};

pub(crate) async fn health() -> Json<serde_json::Value> {
    Json(serde_json::json!({"status": "ok"}))
}

pub(crate) async fn info(api: Shared) -> Json<wire::Gateway> {
    Json(wire::Gateway {
        building: api.templates.progress(),
        ..api.info.clone()
    })
}

pub(crate) async fn metrics(api: Shared) -> Reply<impl IntoResponse> {
    let text = TextEncoder::new().encode_to_string(&api.metrics.gather());
    let text = text.map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

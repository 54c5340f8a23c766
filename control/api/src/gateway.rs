//! Routes about the gateway itself.

use std::sync::LazyLock;

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use postern_common::Error;
use postern_sandboxes::Shortage;
use prometheus::TextEncoder;
use serde_json::json;

use crate::routes::JSON;
use crate::{ApiError, Caller, Reply, Route, Scope, Shared, all_routes, openapi, wire};

pub(crate) fn routes() -> Vec<Route> {
    // It needs no key, so it must cost little.
    static DOCUMENT: LazyLock<String> =
        LazyLock::new(|| openapi::document(&all_routes()).to_string());
    let document = async || ([(header::CONTENT_TYPE, JSON)], DOCUMENT.as_str());

    vec![
        Route::open("/health", health)
            .about("Check that the gateway answers")
            .reply::<serde_json::Value>(200),
        Route::open("/openapi.json", document)
            .about("This document")
            .reply::<serde_json::Value>(200),
        Route::get("/gateway", Scope::Read, info)
            .about("Show the gateway's version, worker and addresses")
            .for_any_key()
            .reply::<wire::Gateway>(200),
        Route::get("/gateway/damage", Scope::Admin, damage)
            .about("List the stored rows and files that cannot be read")
            .reply::<Vec<String>>(200),
        Route::get("/metrics", Scope::Read, metrics)
            .about("Prometheus metrics of the whole gateway")
            .reply_as(200, "text/plain"),
    ]
}

async fn health(api: Shared) -> Reply<Json<serde_json::Value>> {
    // So that a load balancer leaves out a node that is cut off.
    api.cluster().map_or(Ok(()), |it| it.lease().check())?;
    let degraded = |reason: &str| json!({"status": "degraded", "reason": reason});
    Ok(Json(match api.host.shortage() {
        None => json!({"status": "ok"}),
        Some(Shortage::Disk) => degraded("the host has less disk free than --reserve-disk"),
        Some(Shortage::Memory) => degraded("the host has less memory free than --reserve-memory"),
        Some(Shortage::FullDisk) => {
            let reason = "the host's disk is full, so guests that write wait; make room on it";
            return Err(Error::Unavailable(reason.into()).into());
        }
    }))
}

async fn damage(api: Shared) -> Json<Vec<String>> {
    Json([api.store.damage(), api.log.damage()].concat())
}

async fn info(api: Shared) -> Json<wire::Gateway> {
    Json(wire::Gateway {
        building: api.templates.progress(),
        ..api.info.clone()
    })
}

async fn metrics(api: Shared, caller: Caller) -> Reply<impl IntoResponse> {
    if caller.owner != postern_common::names::DEFAULT_OWNER {
        caller.require(Scope::Admin, "reading the metrics of all owners")?;
    }
    if let Some(cluster) = api.cluster() {
        cluster.update_gauges();
    }
    api.sandboxes.update_gauges();
    let text = TextEncoder::new().encode_to_string(&api.metrics.gather());
    let text = text.map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

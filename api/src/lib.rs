//! REST routes and API keys, and the local socket behind `postern guard`.
//!
//! Shapes follow E2B's wire protocol; what E2B lacks is added as further fields and routes.

mod error;
mod gateway;
pub mod guard;
mod keys;
mod log;
mod policies;
mod sandboxes;
mod secrets;
mod templates;
mod versions;
pub mod wire;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Router, http::StatusCode};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use postern_netpolicy::{DecisionLog, Policy};
use postern_sandboxes::Sandboxes;
use postern_templates::Templates;
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use error::ApiError;

/// Room for the largest policy.
const LARGEST_BODY: usize = Policy::MAX_BYTES + 1024 * 1024;

pub struct Api {
    pub sandboxes: Arc<Sandboxes>,
    pub templates: Templates,
    pub backups: Option<postern_backup::Backups>,
    pub log: Arc<DecisionLog>,
    pub metrics: prometheus::Registry,
    pub info: wire::Gateway,
    pub require_private: bool,
    /// Ends the streams that would otherwise hold up a shutdown.
    pub closing: CancellationToken,
    pub transient: Transient,
}

/// What the API remembers between requests, until the gateway stops.
#[derive(Default)]
pub struct Transient {}

type Shared = axum::extract::State<Arc<Api>>;
type Reply<T> = Result<T, ApiError>;

impl Api {
    /// A function that serves the API on each connection that the front door hands over.
    pub fn connection_handler(self: &Arc<Api>) -> Arc<dyn Fn(UnixStream) + Send + Sync> {
        let service = TowerToHyperService::new(self.router());
        Arc::new(move |stream| {
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
        })
    }

    fn router(self: &Arc<Api>) -> Router {
        let collection = || post(sandboxes::create).get(sandboxes::list);
        Router::new()
            .route("/sandboxes", collection())
            .route("/v2/sandboxes", collection())
            .route(
                "/sandboxes/{id}",
                get(sandboxes::show).delete(sandboxes::kill),
            )
            .route("/sandboxes/{id}/freeze", post(sandboxes::freeze))
            .route("/sandboxes/{id}/wake", post(sandboxes::wake))
            .route("/sandboxes/{id}/token", post(sandboxes::rotate_token))
            .route(
                "/sandboxes/{id}/policy",
                get(policies::of_sandbox).put(policies::apply),
            )
            .route(
                "/sandboxes/{id}/versions",
                get(versions::list).post(versions::snapshot),
            )
            .route(
                "/sandboxes/{id}/versions/{version}",
                delete(versions::forget),
            )
            .route(
                "/sandboxes/{id}/versions/{version}/rollback",
                post(versions::roll_back),
            )
            .route("/sandboxes/{id}/reset", post(versions::reset))
            .route("/sandboxes/{id}/forks", post(versions::fork))
            .route("/sandboxes/{id}/backups", post(versions::back_up))
            .route("/backups", get(versions::list_backups))
            .route("/backups/{id}/restore", post(versions::restore))
            .route("/build-cache", delete(templates::clear_cache))
            .route("/templates", get(templates::list))
            .route("/templates/{name}", delete(templates::remove))
            .route("/templates/{name}/builds", post(templates::build))
            .route("/policies", get(policies::list))
            .route(
                "/policies/{name}",
                get(policies::show)
                    .put(policies::set)
                    .delete(policies::remove),
            )
            .route("/secrets", get(secrets::list))
            .route("/secrets/{name}", put(secrets::set).delete(secrets::remove))
            .route("/log", get(log::read))
            .route("/gateway", get(gateway::info))
            .route("/metrics", get(gateway::metrics))
            .layer(middleware::from_fn(finish_regardless))
            .layer(middleware::from_fn_with_state(
                self.clone(),
                keys::require_key,
            ))
            .route("/health", get(gateway::health))
            .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
            .layer(middleware::map_response(error::as_json))
            .layer(DefaultBodyLimit::max(LARGEST_BODY))
            .with_state(self.clone())
    }
}

/// A caller that hangs up must not leave a change half made, so handlers run as tasks.
async fn finish_regardless(request: Request, next: Next) -> Response {
    tokio::spawn(next.run(request)).await.unwrap_or_else(|_| {
        ApiError::internal("the request failed; the gateway's log says why").into_response()
    })
}

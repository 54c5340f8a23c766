//! REST routes, API keys and their scopes, the console, and the local socket behind `postern guard`.
//!
//! Shapes follow E2B's wire protocol; what E2B lacks is added as further fields and routes.

mod accounts;
mod approvals;
mod audit;
mod backups;
mod body;
mod builds;
mod caller;
mod connection;
mod console;
mod creating;
mod error;
mod gateway;
pub mod guard;
mod identity;
mod jobs;
mod keys;
mod lifecycle;
mod log;
mod network;
mod nodes;
mod openapi;
mod paging;
mod policies;
mod ports;
mod private_networks;
mod revisions;
mod route_target;
mod routes;
mod sandboxes;
mod secrets;
mod snapshots;
mod tags;
mod templates;
mod tokens;
pub mod tunnel;
mod uploads;
mod versions;
mod volumes;
mod who_can;
pub mod wire;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::{Extension, Router, middleware};
use postern_broker::Broker;
use postern_cluster::Cluster;
use postern_netpolicy::{DecisionLog, Policy};
use postern_sandboxes::{Builds, Change, Host, Sandboxes, Settings, SharedVolumes};
use postern_store::Store;
use postern_templates::Templates;
use postern_tenants::{Accounts, ApiKeys, Creations, Issuer, Policies, Quotas, Secrets};
use postern_versions::Versions;
use postern_versions::backup::Backups;
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

pub use audit::Audit;
use caller::{Caller, PathSandbox};
use connection::serve;
use error::ApiError;
use route_target::RouteTarget;
use routes::Route;
use wire::Scope;

/// Room for the largest policy.
const MAX_BODY: usize = Policy::MAX_BYTES + 1024 * 1024;

/// The services that the routes call.
pub struct Api {
    pub store: Arc<Store>,
    pub keys: ApiKeys,
    pub quotas: Quotas,
    pub creations: Creations,
    pub accounts: Arc<Accounts>,
    pub policies: Arc<Policies>,
    pub secrets: Arc<Secrets>,
    pub issuer: Arc<Issuer>,
    pub broker: Arc<Broker>,
    pub versions: Arc<Versions>,
    pub backups: Option<Backups>,
    pub host: Arc<Host>,
    pub sandboxes: Arc<Sandboxes>,
    pub volumes: Arc<SharedVolumes>,
    pub builds: Arc<Builds>,
    pub templates: Arc<Templates>,
    /// `None` for a gateway on its own.
    pub cluster: Option<Arc<Cluster>>,
    pub log: Arc<DecisionLog>,
    pub audit: Audit,
    pub metrics: prometheus::Registry,
    pub info: wire::Gateway,
    pub require_private: bool,
    /// Ends the streams that would otherwise hold up a shutdown.
    pub closing: CancellationToken,
}

type Shared = axum::extract::State<Arc<Api>>;
type Reply<T> = Result<T, ApiError>;
type Created<T> = Reply<(StatusCode, axum::Json<T>)>;

/// A change of a sandbox's settings that cannot fail.
fn edit(change: impl FnOnce(&mut Settings) + Send + 'static) -> Change {
    Box::new(|settings: &mut Settings| {
        change(settings);
        Ok(())
    })
}

fn all_routes() -> Vec<Route> {
    let modules = [
        creating::routes(),
        sandboxes::routes(),
        lifecycle::routes(),
        jobs::routes(),
        ports::routes(),
        tunnel::routes(),
        network::routes(),
        policies::routes(),
        revisions::routes(),
        who_can::routes(),
        approvals::routes(),
        versions::routes(),
        snapshots::routes(),
        volumes::routes(),
        private_networks::routes(),
        backups::routes(),
        templates::routes(),
        builds::routes(),
        uploads::routes(),
        tags::routes(),
        secrets::routes(),
        identity::routes(),
        log::routes(),
        keys::routes(),
        accounts::routes(),
        audit::routes(),
        nodes::routes(),
        gateway::routes(),
        console::routes(),
    ];
    modules.into_iter().flatten().collect()
}

impl Api {
    /// A function that serves the API on each connection that the front door hands over.
    pub fn connection_handler(self: &Arc<Api>) -> Arc<dyn Fn(UnixStream) + Send + Sync> {
        let router = self.router();
        if let Err(error) = self.quotas.register(&self.metrics) {
            tracing::warn!("cannot register the API's metrics: {error}");
        }
        let api = self.clone();
        tokio::spawn(async move {
            if let Err(error) = api.shut_out_damaged_keys().await {
                tracing::warn!("cannot check the stored keys: {}", error.message);
            }
        });
        if let Some(cluster) = self.cluster() {
            let router = router.clone().layer(Extension(route_target::PassedOn));
            cluster.serve_api(move |tunnel| serve(&router, tunnel));
        }
        Arc::new(move |stream| serve(&router, stream))
    }

    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.cluster.as_ref()
    }

    fn router(self: &Arc<Api>) -> Router {
        let routes = all_routes().into_iter();
        routes
            .fold(Router::new(), |router, route| route.add_to(router, self))
            .fallback(async || ApiError::not_found("there is no such route"))
            .layer(middleware::map_response(error::as_json))
            // Each route has a limit of its own.
            .layer(DefaultBodyLimit::disable())
            .with_state(self.clone())
    }
}

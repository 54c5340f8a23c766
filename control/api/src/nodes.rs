//! Routes for the nodes of a cluster.

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_cluster::{Cluster, Listing};
use postern_sandboxes::{Error, Sandbox};

use crate::{Api, Reply, Route, Scope, Shared, wire};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/nodes",
            Scope::Admin,
            "List the nodes; a gateway on its own has none",
            list,
        )
        .reply::<Vec<wire::Node>>(200),
        Route::post(
            "/nodes/{node}/drain",
            Scope::Admin,
            "Begin to move a node's sandboxes to the others, and give it no new ones",
            drain,
        )
        .reply::<wire::Node>(202),
        Route::delete(
            "/nodes/{node}/drain",
            Scope::Admin,
            "Let a node take sandboxes again",
            undrain,
        ),
        Route::delete(
            "/nodes/{node}",
            Scope::Admin,
            "Forget a node that has no lease and no sandboxes",
            remove,
        ),
    ]
}

async fn list(api: Shared) -> Reply<Json<Vec<wire::Node>>> {
    let nodes = match api.cluster() {
        Some(cluster) => cluster.nodes().await?,
        None => Vec::new(),
    };
    Ok(Json(nodes.into_iter().map(describe).collect()))
}

async fn drain(api: Shared, node: Path<String>) -> Reply<(StatusCode, Json<wire::Node>)> {
    let cluster = api.require_cluster()?;
    let id = cluster.set_draining(&node, true).await?;
    cluster.nudge().await;
    let drained = cluster.nodes().await?.into_iter().find(|it| it.id == id);
    let drained = drained.ok_or_else(|| Error::NotFound("the node has been removed".into()))?;
    Ok((StatusCode::ACCEPTED, Json(describe(drained))))
}

async fn undrain(api: Shared, node: Path<String>) -> Reply<StatusCode> {
    let cluster = api.require_cluster()?;
    cluster.set_draining(&node, false).await?;
    cluster.nudge().await;
    Ok(StatusCode::NO_CONTENT)
}

async fn remove(api: Shared, node: Path<String>) -> Reply<StatusCode> {
    api.require_cluster()?.remove_node(&node).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(node: Listing) -> wire::Node {
    wire::Node {
        id: node.id,
        name: node.name,
        address: node.address,
        release: node.release,
        worker: node.worker,
        state: node.standing.as_str().into(),
        draining: node.is_draining,
        free_bytes: node.free_memory,
        sandboxes: node.sandboxes,
        running: node.running,
        unsent: node.unsent_layers,
        obstacle: node.obstacle,
        divergent: node.has_other_policies,
    }
}

impl Api {
    /// `None` outside a cluster.
    pub(crate) fn whereabouts(&self, sandbox: &Sandbox) -> Option<wire::Whereabouts> {
        let cluster = self.cluster()?;
        let recovery = sandbox.recovery().map(|it| wire::Recovery {
            at: it.at,
            lost_node: cluster.name_of(&it.lost_node),
            version: it.version.clone(),
            saved_at: it.saved_at,
        });
        Some(wire::Whereabouts {
            node: sandbox.node().map(|id| cluster.name_of(id)),
            version: sandbox.current_version(),
            safe_version: sandbox.safe_version(&self.sandboxes.host),
            recovery,
        })
    }

    fn require_cluster(&self) -> Reply<&Arc<Cluster>> {
        let alone =
            "this gateway has no nodes; a cluster needs --database postgres://… and --backup-store";
        Ok(self
            .cluster()
            .ok_or_else(|| Error::NotFound(alone.into()))?)
    }
}

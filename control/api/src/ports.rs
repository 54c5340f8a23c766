//! Routes for a sandbox's ports, and the tokens and links that open them.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::http::StatusCode;
use chrono::{SubsecRound, Utc};
use postern_protocol::machine::Listener;
use postern_proxy::{Link, port_host};

use crate::error::parse_body;
use crate::{ApiError, Caller, Created, PathSandbox, Reply, Route, Scope, Shared, edit, wire};

const USUAL_TTL: u32 = 3600;
const MAX_LINKED_PORTS: usize = 64;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/sandboxes/{id}/ports", Scope::Read, list)
            .about("List the ports that a running VM listens on")
            .reply::<Vec<Listener>>(200),
        Route::post("/sandboxes/{id}/links", Scope::Exec, link)
            .about("Make a link that opens a port in a browser")
            .body::<wire::NewLink>()
            .reply::<wire::Link>(201),
        Route::post("/sandboxes/{id}/token", Scope::Exec, rotate)
            .about("Replace the traffic token, which ends every link")
            .audited()
            .body::<wire::Rotate>()
            .reply::<wire::Sandbox>(200),
    ]
}

async fn list(sandbox: PathSandbox) -> Reply<Json<Vec<Listener>>> {
    Ok(Json(sandbox.ports().await?))
}

async fn link(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Created<wire::Link> {
    let asked: wire::NewLink = parse_body(&body)?;
    if asked.ttl == Some(0) {
        return Err(ApiError::invalid("a link's ttl must be at least 1 second"));
    }
    let end = Utc::now() + Duration::from_secs(asked.ttl.unwrap_or(USUAL_TTL).into());
    let end = end.round_subsecs(0);
    // No link outlasts the key that made it.
    let expires_at = caller
        .expires_at
        .map_or(end, |key_ends| key_ends.trunc_subsecs(0).min(end));
    let link = Link {
        port: asked.port,
        also: asked.also,
        path: asked.path.unwrap_or("/".into()),
        expires: expires_at.into(),
    };
    let tokens = api.tokens(&caller, &sandbox).await?;
    let tokens = tokens.ok_or_else(|| ApiError::forbidden("the key has just been deleted"))?;
    let signed = link.sign(&sandbox.id, &tokens.traffic);
    let signed = signed.map_err(|problem| ApiError::invalid(problem.to_string()))?;
    let mut calls = Vec::from_iter(link.also.iter().map(|also| (link.port, *also)));
    let settings = sandbox.settings();
    calls.retain(|call| settings.public && !settings.ingress.linked_ports.contains(call));
    if !calls.is_empty() {
        let add = edit(move |settings| {
            let linked = &mut settings.ingress.linked_ports;
            linked.splice(..0, calls);
            linked.truncate(MAX_LINKED_PORTS);
        });
        sandbox.change(add).await?;
    }
    let host = port_host(asked.port, &sandbox.id, &api.info.domain);
    let url = format!("{}://{host}{signed}", api.info.scheme);
    Ok((StatusCode::CREATED, Json(wire::Link { url, expires_at })))
}

async fn rotate(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Reply<Json<wire::Sandbox>> {
    let asked: wire::Rotate = parse_body(&body)?;
    sandbox.rotate_tokens(asked.access).await?;
    if !sandbox.settings().ingress.linked_ports.is_empty() {
        let unlink = edit(|settings| settings.ingress.linked_ports.clear());
        sandbox.change(unlink).await?;
    }
    Ok(Json(api.detail(&caller, &sandbox).await?))
}

//! In a cluster: which node handles a call, and passing it there.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use postern_cluster::{Cluster, Need, Tunnel};
use postern_common::Error;
use postern_sandboxes::Sandbox;
use postern_templates::{BASE, build_id};

use crate::connection::HungUp;
use crate::error::{MOVED, parse_body};
use crate::{Api, ApiError, Caller, Reply, wire};

/// How often a sandbox may move under one call.
const MAX_MOVES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum RouteTarget {
    Here,
    /// Here, and answered once it holds on all nodes.
    Everywhere,
    /// The node of the sandbox, or the request, in its path.
    Sandbox(Need),
    /// The best node for the sandbox that its body asks for.
    Creation,
    WithRoom,
    /// The node that remembers the builds and uploads of the caller's owner.
    Builder,
}

/// An extension of a request that another node has passed on. It goes no further.
#[derive(Clone)]
pub(crate) struct PassedOn;

/// An extension of another node's reply.
#[derive(Clone)]
struct Relayed;

/// Such a call is audited where it is handled.
pub(crate) fn is_handled_elsewhere(response: &Response) -> bool {
    response.extensions().get::<Relayed>().is_some() || response.headers().contains_key(MOVED)
}

impl Api {
    pub(crate) async fn handle_at(
        &self,
        route_target: RouteTarget,
        caller: &Caller,
        request: Request,
        next: Next,
    ) -> Response {
        let Some(cluster) = self.cluster() else {
            return next.run(request).await;
        };
        // The caller may just have heard of a change from another node.
        cluster.refresh().await;
        if request.extensions().get::<PassedOn>().is_some() {
            return next.run(request).await;
        }
        let node = match route_target {
            RouteTarget::Here => Ok(None),
            RouteTarget::Everywhere => {
                let response = next.run(request).await;
                if response.status().is_success() {
                    cluster.spread().await;
                }
                return response;
            }
            RouteTarget::Sandbox(_) | RouteTarget::Creation => {
                let following = self.follow_sandbox(cluster, route_target, caller, request, next);
                return following.await.into_response();
            }
            RouteTarget::WithRoom => cluster.api_with_room(None, None).await,
            RouteTarget::Builder => {
                let subject = format!("builds {}", caller.owner);
                cluster.api_in_charge_of(&subject).await
            }
        };
        match node {
            Ok(node) => self.handle_on(node, request, next).await,
            Err(error) => ApiError::from(error).into_response(),
        }
    }

    pub(crate) async fn pass_on(&self, tunnel: Tunnel, mut request: Request) -> Reply<Response> {
        let cut_off = || {
            let problem = "the node that had this call hung up; see whether it took effect, and `postern node ls`";
            ApiError::new(StatusCode::BAD_GATEWAY, problem)
        };
        let client = request.extensions_mut().remove::<OnUpgrade>();
        let hung_up = request.extensions_mut().remove::<HungUp>();
        let hung_up = hung_up.map(|it| it.0).unwrap_or_default();
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(tunnel));
        let (mut sender, connection) = handshake.await.map_err(|_| cut_off())?;
        tokio::spawn(connection.with_upgrades());
        let answered = hung_up
            .run_until_cancelled(sender.send_request(request))
            .await;
        let mut response = answered.and_then(Result::ok).ok_or_else(cut_off)?;
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client)) = (response.status(), client) {
            let joining = join(client, hyper::upgrade::on(&mut response));
            tokio::spawn(self.closing.clone().run_until_cancelled_owned(joining));
        }
        response.extensions_mut().insert(Relayed);
        Ok(response.map(Body::new))
    }

    async fn handle_on(&self, node: Option<Tunnel>, request: Request, next: Next) -> Response {
        match node {
            Some(tunnel) => self.pass_on(tunnel, request).await.into_response(),
            None => next.run(request).await,
        }
    }

    /// Keeps the body, to send it again should the sandbox move meanwhile.
    async fn follow_sandbox(
        &self,
        cluster: &Arc<Cluster>,
        mut route_target: RouteTarget,
        caller: &Caller,
        request: Request,
        next: Next,
    ) -> Reply<Response> {
        let (mut head, body) = request.into_parts();
        let body = Bytes::from_request(Request::from_parts(head.clone(), body), &()).await;
        let body = body.map_err(|refusal| ApiError::new(refusal.status(), refusal.body_text()))?;
        for _ in 0..MAX_MOVES {
            let (node, may_repeat) = match route_target {
                RouteTarget::Sandbox(need) => (
                    self.node_in_path(cluster, caller, &mut head, need).await?,
                    true,
                ),
                _ => {
                    self.node_for_creation(cluster, caller, &head, &body)
                        .await?
                }
            };
            let request = Request::from_parts(head.clone(), body.clone().into());
            let response = self.handle_on(node, request, next.clone()).await;
            if !may_repeat || !response.headers().contains_key(MOVED) {
                return Ok(response);
            }
            // Even looking may change it, by recording the key as a token holder.
            if let RouteTarget::Sandbox(need @ Need::Look) = &mut route_target {
                *need = Need::Change;
            }
            cluster.refresh().await;
        }
        Err(Error::Moved.into())
    }

    /// The one that the path names, itself or by one of its requests.
    pub(crate) async fn sandbox_in_path(
        &self,
        caller: &Caller,
        head: &mut Parts,
    ) -> Option<Arc<Sandbox>> {
        let is_of_sandbox = head
            .uri
            .path()
            .trim_start_matches("/v2")
            .starts_with("/sandboxes/");
        let parameters = RawPathParams::from_request_parts(head, &()).await.ok()?;
        parameters.iter().find_map(|(name, value)| match name {
            "id" if is_of_sandbox => self.sandbox(caller, value).ok(),
            "request" => Some(self.request(caller, value).ok()?.0),
            _ => None,
        })
    }

    /// The handler here says what is wrong with a path that names none.
    async fn node_in_path(
        &self,
        cluster: &Arc<Cluster>,
        caller: &Caller,
        head: &mut Parts,
        need: Need,
    ) -> Reply<Option<Tunnel>> {
        match self.sandbox_in_path(caller, head).await {
            Some(sandbox) => Ok(cluster.api_of_sandbox(&sandbox.id, need).await?),
            None => Ok(None),
        }
    }

    /// Also says whether sending the request twice makes one sandbox.
    async fn node_for_creation(
        &self,
        cluster: &Arc<Cluster>,
        caller: &Caller,
        head: &Parts,
        body: &[u8],
    ) -> Reply<(Option<Tunnel>, bool)> {
        let asked: wire::CreateSandbox = parse_body(body)?;
        let name = asked.name.as_ref().filter(|_| asked.if_missing);
        if let Some(existing) = name.and_then(|name| self.sandbox(caller, name).ok()) {
            let node = cluster.api_of_sandbox(&existing.id, Need::Change).await?;
            return Ok((node, true));
        }
        let template = caller.template(asked.template.as_deref().unwrap_or(BASE))?;
        let template = self.templates.unaliased(template).await?;
        let version = self.templates.peek(&template).await?;
        let key = head.headers.get("idempotency-key");
        let key = key.map(|it| build_id(&String::from_utf8_lossy(it.as_bytes())));
        let subject = key.map(|key| format!("creation {} {key}", caller.id));
        let node = cluster.api_with_room(version.as_ref(), subject.as_deref());
        Ok((node.await?, name.is_some()))
    }
}

async fn join(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
        let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    }
}

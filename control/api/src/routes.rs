//! One table entry for each route. The router, the check of scopes, the bounds, the audit and the
//! OpenAPI document are all made from it, so no route can be missing from one of them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::handler::Handler;
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{self, MethodRouter};
use postern_cluster::Need;
use postern_tenants::Resource;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use tokio_util::sync::CancellationToken;

use crate::audit::Series;
use crate::body::{BodyKind, paced};
use crate::connection::{Connection, HungUp};
use crate::route_target::is_handled_elsewhere;
use crate::wire::Action;
use crate::{Api, ApiError, Caller, Reply, RouteTarget, Scope};

pub(crate) const JSON: &str = "application/json";
pub(crate) const JSON_LINES: &str = "application/x-ndjson";
/// A reply up to this size is bounded by the count of requests.
const SMALL_REPLY_BYTES: usize = 16 << 10;
/// For a stream to end in its own way, before its connection is cut.
const REVOKED_GRACE: Duration = Duration::from_secs(3);

pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(crate) struct Route {
    pub method: Method,
    pub path: String,
    pub summary: &'static str,
    /// `None` if it needs no key.
    pub gate: Option<Gate>,
    pub query: Option<Describe>,
    pub body: Option<Content>,
    /// None stands for a 204.
    pub replies: Vec<(u16, Option<Content>)>,
    body_kind: BodyKind,
    handler: MethodRouter<Arc<Api>>,
}

#[derive(Clone)]
pub(crate) struct Gate {
    /// A key needs all of them.
    pub scopes: Vec<Scope>,
    /// One that does in their place.
    pub other_scope: Option<Scope>,
    /// Whether a key that is limited to some sandboxes may use it.
    pub admits_limited_keys: bool,
    audited_as: Option<Series>,
    route_target: RouteTarget,
}

/// What a request of a route may hold.
#[derive(Clone, Copy)]
struct Bounds {
    counts_as: Resource,
    body: BodyKind,
}

pub(crate) struct Content {
    pub media_type: &'static str,
    pub schema: Option<Describe>,
}

impl Route {
    pub fn get<T: 'static>(path: &str, scope: Scope, serve: impl Handler<T, Arc<Api>>) -> Route {
        Route::new(Method::GET, path, Some(scope), routing::get(serve))
    }

    pub fn post<T: 'static>(path: &str, scope: Scope, serve: impl Handler<T, Arc<Api>>) -> Route {
        Route::new(Method::POST, path, Some(scope), routing::post(serve))
    }

    pub fn put<T: 'static>(path: &str, scope: Scope, serve: impl Handler<T, Arc<Api>>) -> Route {
        Route::new(Method::PUT, path, Some(scope), routing::put(serve))
    }

    pub fn patch<T: 'static>(path: &str, scope: Scope, serve: impl Handler<T, Arc<Api>>) -> Route {
        Route::new(Method::PATCH, path, Some(scope), routing::patch(serve))
    }

    pub fn delete<T: 'static>(path: &str, scope: Scope, serve: impl Handler<T, Arc<Api>>) -> Route {
        Route::new(Method::DELETE, path, Some(scope), routing::delete(serve))
    }

    /// A `GET` that needs no key.
    pub fn open<T: 'static>(path: &str, handler: impl Handler<T, Arc<Api>>) -> Route {
        Route::new(Method::GET, path, None, routing::get(handler))
    }

    pub fn new(
        method: Method,
        path: &str,
        scope: Option<Scope>,
        handler: MethodRouter<Arc<Api>>,
    ) -> Route {
        let unversioned = path.trim_start_matches("/v2");
        let is_of_sandbox = unversioned.starts_with("/sandboxes/{id}");
        let gate = scope.map(|scope| Gate {
            scopes: vec![scope],
            other_scope: None,
            admits_limited_keys: is_of_sandbox,
            route_target: match (is_of_sandbox, method == Method::GET) {
                (true, true) => RouteTarget::Sandbox(Need::Look),
                (true, false) => RouteTarget::Sandbox(Need::Change),
                (false, _) => RouteTarget::Here,
            },
            audited_as: (method != Method::GET
                && matches!(
                    scope,
                    Scope::Policy | Scope::Secrets | Scope::Approve | Scope::Admin
                ))
            .then_some(Series::Administration),
        });
        Route {
            method,
            path: path.into(),
            summary: "",
            gate,
            query: None,
            body: None,
            replies: Vec::new(),
            body_kind: BodyKind::Unread,
            handler,
        }
    }

    pub fn about(self, summary: &'static str) -> Route {
        Route { summary, ..self }
    }

    pub fn also_needs(self, scope: Scope) -> Route {
        self.gated(|gate| gate.scopes.push(scope))
    }

    pub fn or_has(self, scope: Scope) -> Route {
        self.gated(|gate| gate.other_scope = Some(scope))
    }

    /// Every valid key may use it.
    pub fn for_any_key(self) -> Route {
        self.gated(|gate| gate.scopes.clear()).for_limited_keys()
    }

    pub fn for_limited_keys(self) -> Route {
        self.gated(|gate| gate.admits_limited_keys = true)
    }

    /// It makes something beside the sandbox in its path.
    pub fn not_for_limited_keys(self) -> Route {
        self.gated(|gate| gate.admits_limited_keys = false)
    }

    pub fn audited(self) -> Route {
        self.gated(|gate| gate.audited_as = Some(Series::Administration))
    }

    /// It makes, enters or ends a sandbox.
    pub fn audited_as_use(self) -> Route {
        self.gated(|gate| gate.audited_as = Some(Series::Use))
    }

    pub fn at(self, route_target: RouteTarget) -> Route {
        self.gated(|gate| gate.route_target = route_target)
    }

    /// It may wake the sandbox in its path.
    pub fn wakes(self) -> Route {
        self.at(RouteTarget::Sandbox(Need::Run))
    }

    pub fn query<Q: JsonSchema>(mut self) -> Route {
        self.query = Some(Q::json_schema);
        self
    }

    pub fn body<B: JsonSchema>(self) -> Route {
        self.takes(Content::json::<B>(), BodyKind::Json)
    }

    pub fn body_with_policy<B: JsonSchema>(self) -> Route {
        self.takes(Content::json::<B>(), BodyKind::JsonWithPolicy)
    }

    pub fn policy_body(self) -> Route {
        self.takes(Content::json::<serde_json::Value>(), BodyKind::Policy)
    }

    pub fn body_as(self, media_type: &'static str) -> Route {
        self.takes(Content::opaque(media_type), BodyKind::Streamed)
    }

    fn takes(mut self, content: Content, kind: BodyKind) -> Route {
        self.body = Some(content);
        self.body_kind = kind;
        self
    }

    /// `R` is `()` for a reply without a body.
    pub fn reply<R: JsonSchema>(mut self, status: u16) -> Route {
        let content = (R::schema_id() != <()>::schema_id()).then(Content::json::<R>);
        self.replies.push((status, content));
        self
    }

    pub fn reply_as(mut self, status: u16, media_type: &'static str) -> Route {
        let content = Content::opaque(media_type);
        self.replies.push((status, Some(content)));
        self
    }

    pub fn add_to(self, router: Router<Arc<Api>>, api: &Arc<Api>) -> Router<Arc<Api>> {
        let bounds = self.bounds();
        let Some(gate) = self.gate else {
            let admit = move |request: Request| async move {
                request.map(|body| match bounds.body {
                    BodyKind::Streamed => paced(body, std::future::pending()),
                    // Without a key, there is nobody to count it against.
                    _ => Body::empty(),
                })
            };
            let handler = self.handler.route_layer(middleware::map_request(admit));
            return router.route(&self.path, handler);
        };
        let api = api.clone();
        // A caller that hangs up must not leave a change half made, so handlers run as tasks.
        let guarded = move |mut request: Request, next| {
            let hung_up = CancellationToken::new();
            request.extensions_mut().insert(HungUp(hung_up.clone()));
            let waiting = hung_up.drop_guard();
            let passing = tokio::spawn(gate.clone().pass(api.clone(), bounds, request, next));
            async {
                let outcome = passing.await;
                waiting.disarm();
                let problem = "the request failed; the gateway's log says why";
                outcome.unwrap_or_else(|_| Err(ApiError::internal(problem)))
            }
        };
        let handler = self.handler.route_layer(middleware::from_fn(guarded));
        router.route(&self.path, handler)
    }

    fn bounds(&self) -> Bounds {
        let is_stream = self.replies.iter().any(|(status, content)| {
            *status == 101 || content.as_ref().map(|it| it.media_type) == Some(JSON_LINES)
        });
        let counts_as = if is_stream {
            Resource::Streams
        } else if self.method == Method::DELETE && self.body.is_none() {
            Resource::Deletions
        } else {
            Resource::Requests
        };
        Bounds {
            counts_as,
            body: self.body_kind,
        }
    }

    fn gated(mut self, edit: impl FnOnce(&mut Gate)) -> Route {
        if let Some(gate) = &mut self.gate {
            edit(gate);
        }
        self
    }
}

/// One line of a reply in [`JSON_LINES`].
pub(crate) fn json_line(value: &impl serde::Serialize) -> Bytes {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line.into()
}

impl Content {
    fn opaque(media_type: &'static str) -> Content {
        let schema = None;
        Content { media_type, schema }
    }

    fn json<T: JsonSchema>() -> Content {
        Content {
            media_type: JSON,
            schema: Some(SchemaGenerator::subschema_for::<T>),
        }
    }
}

impl Gate {
    async fn pass(
        self,
        api: Arc<Api>,
        bounds: Bounds,
        mut request: Request,
        next: Next,
    ) -> Reply<Response> {
        let caller = api
            .identify(request.uri().path(), request.headers())
            .await?;
        // Held here too, so that a handler whose caller has hung up still counts.
        let connection = request.extensions_mut().remove::<Arc<Connection>>();
        let connection = connection.unwrap_or_default();
        connection.hold(api.quotas.take(&caller, bounds.counts_as, 1)?);
        let is_repeatable = request.method() == Method::GET;
        let action = format!("{} {}", request.method(), request.uri().path());
        let require = |scope: &Scope| caller.require(*scope, "this route");
        let mut allowed = match self.other_scope {
            Some(scope) if caller.has(scope) => Ok(()),
            _ => self.scopes.iter().try_for_each(require),
        };
        if !self.admits_limited_keys {
            allowed = allowed.and_then(|()| caller.require_unlimited());
        }
        request.extensions_mut().insert(caller.clone());
        let hung_up = request.extensions().get::<HungUp>().cloned();
        let (mut head, body) = request.into_parts();
        // Beforehand, since it may be gone afterwards.
        let subject = match self.audited_as {
            Some(_) => api.sandbox_in_path(&caller, &mut head).await,
            None => None,
        };
        let watching = async {
            api.watch_key(&caller).await;
            if let Some(HungUp(token)) = hung_up {
                token.cancel();
            }
            std::future::pending::<Infallible>().await
        };
        let handling = async {
            allowed?;
            if bounds.body == BodyKind::Unread {
                // Another node must not wait for it.
                head.headers.remove(header::CONTENT_LENGTH);
            }
            let (body, _permit) = api.admit_body(&caller, bounds.body, body).await?;
            let request = Request::from_parts(head, body);
            let response = api.handle_at(self.route_target, &caller, request, next);
            Reply::Ok(response.await)
        };
        let response = tokio::select! {
            biased;
            outcome = handling => outcome.into_response(),
            never = watching => match never {},
        };
        if let Some(series) = self.audited_as.filter(|_| !is_handled_elsewhere(&response)) {
            let action = Action::of(&caller, &action, response.status());
            let action = action
                .about(subject.as_deref())
                .with(response.extensions().get());
            match series {
                Series::Administration => api.audit.record(action).await,
                Series::Use => api.audit.record_use(action),
            }
        }
        match api.bound_reply(&caller, &connection, &response) {
            // A request that has changed something gets its reply all the same.
            Err(refusal) if is_repeatable => Err(refusal),
            _ => Ok(response),
        }
    }
}

impl Api {
    /// Counts a large reply until it is read, and cuts off a long one when its key ends.
    fn bound_reply(
        self: &Arc<Api>,
        caller: &Caller,
        connection: &Connection,
        response: &Response,
    ) -> Reply<()> {
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            connection.set_upgraded();
            return Ok(());
        }
        let stated = response.headers().get(axum::http::header::CONTENT_LENGTH);
        let stated = stated.and_then(|value| value.to_str().ok()?.parse().ok());
        let length = response.body().size_hint().exact().or(stated);
        let length = length.map(|length| length.try_into().unwrap_or(usize::MAX));
        if length.is_some_and(|length| length <= SMALL_REPLY_BYTES) {
            return Ok(());
        }
        let permit = self.quotas.take_for_reply(caller, length.unwrap_or(0));
        let revoked = self.watch_key(caller);
        connection.close_on(async move {
            revoked.await;
            tokio::time::sleep(REVOKED_GRACE).await;
        });
        connection.hold(permit?);
        Ok(())
    }
}

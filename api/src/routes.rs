//! One table entry for each route. The router, the check of scopes, the audit and the OpenAPI
//! document are all made from it, so no route can be missing from one of them.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{self, MethodRouter};
use postern_cluster::Need;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use tokio_util::sync::CancellationToken;

use crate::venue::is_handled_elsewhere;
use crate::{Api, ApiError, Reply, Scope, Venue};

pub(crate) const JSON: &str = "application/json";

pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(crate) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    /// `None` if it needs no key.
    pub gate: Option<Gate>,
    pub query: Option<Describe>,
    pub body: Option<Content>,
    /// None stands for a 204.
    pub replies: Vec<(u16, Option<Content>)>,
    handler: MethodRouter<Arc<Api>>,
}

#[derive(Clone)]
pub(crate) struct Gate {
    /// A key needs all of them.
    pub scopes: Vec<Scope>,
    /// Whether a key that is limited to some sandboxes may use it.
    pub admits_grants: bool,
    is_audited: bool,
    venue: Venue,
}

/// An extension of each request, cancelled if its caller stops waiting for the reply.
#[derive(Clone)]
pub(crate) struct HungUp(pub CancellationToken);

pub(crate) struct Content {
    pub media_type: &'static str,
    pub schema: Option<Describe>,
}

impl Route {
    pub fn get<T: 'static>(
        path: &'static str,
        scope: Scope,
        summary: &'static str,
        handler: impl Handler<T, Arc<Api>>,
    ) -> Route {
        Route::new(
            Method::GET,
            path,
            Some(scope),
            summary,
            routing::get(handler),
        )
    }

    pub fn post<T: 'static>(
        path: &'static str,
        scope: Scope,
        summary: &'static str,
        handler: impl Handler<T, Arc<Api>>,
    ) -> Route {
        Route::new(
            Method::POST,
            path,
            Some(scope),
            summary,
            routing::post(handler),
        )
    }

    pub fn put<T: 'static>(
        path: &'static str,
        scope: Scope,
        summary: &'static str,
        handler: impl Handler<T, Arc<Api>>,
    ) -> Route {
        Route::new(
            Method::PUT,
            path,
            Some(scope),
            summary,
            routing::put(handler),
        )
    }

    pub fn patch<T: 'static>(
        path: &'static str,
        scope: Scope,
        summary: &'static str,
        handler: impl Handler<T, Arc<Api>>,
    ) -> Route {
        Route::new(
            Method::PATCH,
            path,
            Some(scope),
            summary,
            routing::patch(handler),
        )
    }

    pub fn delete<T: 'static>(
        path: &'static str,
        scope: Scope,
        summary: &'static str,
        handler: impl Handler<T, Arc<Api>>,
    ) -> Route {
        Route::new(
            Method::DELETE,
            path,
            Some(scope),
            summary,
            routing::delete(handler),
        )
    }

    /// A `GET` that needs no key.
    pub fn open<T: 'static>(
        path: &'static str,
        summary: &'static str,
        handler: impl Handler<T, Arc<Api>>,
    ) -> Route {
        Route::new(Method::GET, path, None, summary, routing::get(handler))
    }

    pub fn new(
        method: Method,
        path: &'static str,
        scope: Option<Scope>,
        summary: &'static str,
        handler: MethodRouter<Arc<Api>>,
    ) -> Route {
        let is_of_sandbox = path
            .trim_start_matches("/v2")
            .starts_with("/sandboxes/{id}");
        let gate = scope.map(|scope| Gate {
            scopes: vec![scope],
            admits_grants: is_of_sandbox,
            venue: match (is_of_sandbox, method == Method::GET) {
                (true, true) => Venue::Sandbox(Need::Look),
                (true, false) => Venue::Sandbox(Need::Change),
                (false, _) => Venue::Here,
            },
            is_audited: method != Method::GET
                && matches!(scope, Scope::Policy | Scope::Secrets | Scope::Admin),
        });
        Route {
            method,
            path,
            summary,
            gate,
            query: None,
            body: None,
            replies: Vec::new(),
            handler,
        }
    }

    pub fn also_needs(self, scope: Scope) -> Route {
        self.gated(|gate| gate.scopes.push(scope))
    }

    /// Every valid key may use it.
    pub fn for_any_key(self) -> Route {
        self.gated(|gate| gate.scopes.clear()).for_grants()
    }

    pub fn for_grants(self) -> Route {
        self.gated(|gate| gate.admits_grants = true)
    }

    /// It makes something beside the sandbox in its path.
    pub fn not_for_grants(self) -> Route {
        self.gated(|gate| gate.admits_grants = false)
    }

    pub fn audited(self) -> Route {
        self.gated(|gate| gate.is_audited = true)
    }

    pub fn at(self, venue: Venue) -> Route {
        self.gated(|gate| gate.venue = venue)
    }

    /// It may wake the sandbox in its path.
    pub fn wakes(self) -> Route {
        self.at(Venue::Sandbox(Need::Run))
    }

    pub fn query<Q: JsonSchema>(self) -> Route {
        Route {
            query: Some(Q::json_schema),
            ..self
        }
    }

    pub fn body<B: JsonSchema>(self) -> Route {
        Route {
            body: Some(Content::json::<B>()),
            ..self
        }
    }

    pub fn body_as(self, media_type: &'static str) -> Route {
        Route {
            body: Some(Content {
                media_type,
                schema: None,
            }),
            ..self
        }
    }

    /// `R` is `()` for a reply without a body.
    pub fn reply<R: JsonSchema>(mut self, status: u16) -> Route {
        let has_body = R::schema_id() != <()>::schema_id();
        self.replies
            .push((status, has_body.then(Content::json::<R>)));
        self
    }

    pub fn reply_as(mut self, status: u16, media_type: &'static str) -> Route {
        self.replies.push((
            status,
            Some(Content {
                media_type,
                schema: None,
            }),
        ));
        self
    }

    pub fn add_to(self, router: Router<Arc<Api>>, api: &Arc<Api>) -> Router<Arc<Api>> {
        let Some(gate) = self.gate else {
            return router.route(self.path, self.handler);
        };
        let api = api.clone();
        // A caller that hangs up must not leave a change half made, so handlers run as tasks.
        let guarded = move |mut request: Request, next| {
            let hung_up = CancellationToken::new();
            request.extensions_mut().insert(HungUp(hung_up.clone()));
            let waiting = hung_up.drop_guard();
            let passing = tokio::spawn(gate.clone().pass(api.clone(), request, next));
            async {
                let outcome = passing.await;
                waiting.disarm();
                outcome.unwrap_or_else(|_| {
                    Err(ApiError::internal(
                        "the request failed; the gateway's log says why",
                    ))
                })
            }
        };
        router.route(
            self.path,
            self.handler.route_layer(middleware::from_fn(guarded)),
        )
    }

    fn gated(mut self, edit: impl FnOnce(&mut Gate)) -> Route {
        if let Some(gate) = &mut self.gate {
            edit(gate);
        }
        self
    }
}

impl Content {
    fn json<T: JsonSchema>() -> Content {
        Content {
            media_type: JSON,
            schema: Some(SchemaGenerator::subschema_for::<T>),
        }
    }
}

impl Gate {
    async fn pass(self, api: Arc<Api>, mut request: Request, next: Next) -> Reply<Response> {
        let caller = api.identify(request.headers()).await?;
        let action = format!("{} {}", request.method(), request.uri().path());
        let mut allowed = self
            .scopes
            .iter()
            .try_for_each(|scope| caller.require(*scope, "this route"));
        if !self.admits_grants {
            allowed = allowed.and_then(|()| caller.require_no_grant());
        }
        request.extensions_mut().insert(caller.clone());
        let response = match allowed {
            Ok(()) => api.handle_at(self.venue, &caller, request, next).await,
            Err(refusal) => refusal.into_response(),
        };
        if self.is_audited && !is_handled_elsewhere(&response) {
            api.record(
                &caller,
                action,
                response.status(),
                response.extensions().get(),
            )
            .await;
        }
        Ok(response)
    }
}

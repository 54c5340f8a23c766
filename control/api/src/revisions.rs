//! Routes for the revisions of a stored policy.

use axum::Json;
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Response};
use postern_common::names::Qualified;
use serde_json::Value;

use crate::policies::{JSON, Precondition};
use crate::{Api, ApiError, Caller, Reply, Route, RouteTarget, Scope, Shared, wire};

type RevisionPath = Path<(String, String)>;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/policies/{name}/revisions", Scope::Read, list)
            .about("List a policy's revisions, newest first, also once it is deleted")
            .reply::<Vec<wire::Revision>>(200),
        Route::get("/policies/{name}/revisions/{revision}", Scope::Read, show)
            .about("Show a policy as it was at a revision")
            .reply::<Value>(200),
        Route::post(
            "/policies/{name}/revisions/{revision}/revert",
            Scope::Policy,
            revert,
        )
        .about("Store an earlier text as a new revision; returns once it is enforced")
        .at(RouteTarget::Everywhere)
        .query::<Precondition>(),
    ]
}

async fn list(api: Shared, caller: Caller, name: Path<String>) -> Reply<Json<Vec<wire::Revision>>> {
    let qualified = caller.qualified(&name)?;
    let revisions = api.store.policy_revisions(&qualified).await?;
    if revisions.is_empty() {
        return Err(ApiError::not_found(format!(
            "no policy {:?} was ever stored; `postern policy ls` lists those that are",
            *name
        )));
    }
    let exists = api.policies.exists(&qualified);
    let revisions = revisions
        .into_iter()
        .enumerate()
        .map(|(age, it)| wire::Revision {
            revision: it.number,
            author: it.author,
            written_at: it.written_at,
            current: exists && age == 0,
        });
    Ok(Json(revisions.collect()))
}

async fn show(
    api: Shared,
    caller: Caller,
    Path((name, revision)): RevisionPath,
) -> Reply<impl IntoResponse> {
    Ok((
        JSON,
        api.document_at(&caller.qualified(&name)?, &revision)
            .await?,
    ))
}

async fn revert(
    api: Shared,
    caller: Caller,
    Path((name, revision)): RevisionPath,
    Query(precondition): Query<Precondition>,
) -> Reply<Response> {
    let name = api.changeable(&caller, &name).await?;
    let document = api.document_at(&name, &revision).await?;
    api.store_policy(&caller, &name, document.into(), precondition)
        .await
}

impl Api {
    async fn document_at(&self, name: &Qualified, revision: &str) -> Reply<String> {
        let document = match revision.parse() {
            Ok(number) => self.store.policy_document(name, number).await?,
            Err(_) => None,
        };
        let unknown = || {
            format!(
                "the policy {:?} has no revision {revision:?}; `postern policy history` lists them",
                name.bare()
            )
        };
        document.ok_or_else(|| ApiError::not_found(unknown()))
    }
}

//! Routes for an owner's limits and usage.

use std::collections::BTreeSet;

use axum::body::Bytes;
use axum::extract::Path;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use postern_sandboxes::{Error, Limits, Statement, owner_and_name};
use postern_templates::{Listing, count_builds};
use serde_json::{Map, Value, json};

use crate::audit::Detail;
use crate::error::parse_body;
use crate::{Api, Caller, Reply, Route, RouteTarget, Scope, Shared};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/limits",
            Scope::Read,
            "Show the caller's caps, use and budget",
            own,
        )
        .reply::<Statement>(200),
        Route::get(
            "/owners",
            Scope::Admin,
            "Show every owner's caps, use and budget",
            all,
        )
        .reply::<Vec<Statement>>(200),
        Route::patch(
            "/owners/{owner}/limits",
            Scope::Admin,
            "Change the limits that are given; null lifts one",
            change,
        )
        .at(RouteTarget::Everywhere)
        .body::<Limits>()
        .reply::<Statement>(200),
    ]
}

async fn own(api: Shared, caller: Caller) -> Reply<Json<Statement>> {
    Ok(Json(
        api.statement(&caller.owner, &api.templates.list().await?),
    ))
}

async fn all(api: Shared) -> Reply<Json<Vec<Statement>>> {
    let templates = api.templates.list().await?;
    let mut owners = BTreeSet::from_iter(api.sandboxes.host.accounts.owners());
    owners.extend(api.keys().await?.into_iter().map(|key| key.owner));
    owners.extend(
        templates
            .iter()
            .map(|listing| owner_and_name(&listing.name).0.to_owned()),
    );
    Ok(Json(
        owners
            .iter()
            .map(|owner| api.statement(owner, &templates))
            .collect(),
    ))
}

async fn change(api: Shared, Path(owner): Path<String>, body: Bytes) -> Reply<impl IntoResponse> {
    let changes = Value::Object(parse_body::<Map<_, _>>(&body)?);
    let edit = |limits: &Limits| {
        let mut merged = json!(limits);
        merge(&mut merged, &changes);
        serde_json::from_value(merged)
            .map_err(|error| Error::Invalid(format!("the limits are not accepted: {error}")))
    };
    api.sandboxes
        .host
        .accounts
        .change_limits(&owner, edit)
        .await?;
    api.sandboxes.host.builds.review().await;
    let statement = api.statement(&owner, &api.templates.list().await?);
    Ok((Extension(Detail(changes)), Json(statement)))
}

fn merge(target: &mut Value, changes: &Value) {
    match (target, changes) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                merge(fields.entry(name).or_insert(Value::Null), change);
            }
        }
        (target, change) => target.clone_from(change),
    }
}

impl Api {
    fn statement(&self, owner: &str, templates: &[Listing]) -> Statement {
        let mut statement = self.sandboxes.host.accounts.statement(owner);
        statement.current.templates = count_builds(templates, owner) as u64;
        statement
    }
}

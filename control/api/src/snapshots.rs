//! E2B's snapshots, each of which is a template.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::Response;
use postern_sandboxes::{new_id, owner_and_name};
use postern_templates::split_tag;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::parse_body;
use crate::paging::{Order, Page, USUAL_LIMIT, dated};
use crate::sandboxes::is_template;
use crate::versions::{keep, template_name};
use crate::{Caller, Created, Reply, Route, Scope, Shared};

/// Leads the name of a snapshot that was given none.
const UNNAMED: &str = "unnamed-snapshot-";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    /// Perhaps with `:TAG`. It replaces a template of that name and tag.
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct Snapshot {
    /// Works as a `templateID`.
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/sandboxes/{id}/snapshots",
            Scope::Create,
            "Save a sandbox as a template",
            create,
        )
        .not_for_grants()
        .audited()
        .body::<NewSnapshot>()
        .reply::<Snapshot>(201),
        Route::get(
            "/snapshots",
            Scope::Read,
            "List the templates that are snapshots",
            list,
        )
        .query::<Filter>()
        .reply::<Vec<Snapshot>>(200),
    ]
}

async fn create(api: Shared, caller: Caller, id: Path<String>, body: Bytes) -> Created<Snapshot> {
    let sandbox = api.sandbox(&caller, &id)?;
    let asked: NewSnapshot = parse_body(&body)?;
    let name = template_name(
        &sandbox,
        &asked
            .name
            .unwrap_or_else(|| format!("{UNNAMED}{}", new_id())),
    )?;
    let (_, claim) = api.claim_template(&caller, &name).await?;
    api.templates
        .put_snapshot(&name, &claim, &sandbox, keep(asked.memory == Some(false)))
        .await?;
    Ok((StatusCode::CREATED, Json(describe(&caller, &name))))
}

async fn list(api: Shared, caller: Caller, Query(asked): Query<Filter>) -> Reply<Response> {
    let mut found = api.templates.list().await?;
    found.retain(|listing| {
        owner_and_name(&listing.name).0 == caller.owner
            && listing.snapshot_of.is_some()
            && crate::templates::may_use(&caller, listing)
            && (asked.sandbox.is_none() || asked.sandbox == listing.snapshot_of)
            && asked
                .name
                .as_ref()
                .is_none_or(|name| is_template(&listing.name, name))
    });
    let page = Page {
        limit: asked.limit.or(Some(USUAL_LIMIT)),
        next_token: asked.next_token,
    };
    page.of(
        found,
        Order::Desc,
        |listing| dated(listing.created_at.unwrap_or_default(), &listing.name),
        |listing| describe(&caller, &listing.name),
    )
}

fn describe(caller: &Caller, stored: &str) -> Snapshot {
    let (name, tag) = split_tag(stored);
    let id = format!("{}:{tag}", caller.shown(name));
    let is_named = !owner_and_name(name).1.starts_with(UNNAMED);
    Snapshot {
        names: Vec::from_iter(is_named.then(|| id.clone())),
        id,
    }
}

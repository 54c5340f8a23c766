//! E2B's snapshots, each of which is a template.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::Response;
use postern_common::names::{TemplateRef, new_id};
use postern_templates::Listing;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::parse_body;
use crate::paging::{Order, Page, USUAL_LIMIT, dated};
use crate::sandboxes::is_template;
use crate::versions::{keep, template_name};
use crate::{Caller, Created, PathSandbox, Reply, Route, Scope, Shared};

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
        Route::post("/sandboxes/{id}/snapshots", Scope::Create, create)
            .about("Save a sandbox as a template")
            .not_for_limited_keys()
            .audited()
            .body::<NewSnapshot>()
            .reply::<Snapshot>(201),
        Route::get("/snapshots", Scope::Read, list)
            .about("List the templates that are snapshots")
            .query::<Filter>()
            .reply::<Vec<Snapshot>>(200),
    ]
}

async fn create(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Created<Snapshot> {
    let asked: NewSnapshot = parse_body(&body)?;
    let unnamed = || format!("{UNNAMED}{}", new_id());
    let name = template_name(&sandbox, &asked.name.unwrap_or_else(unnamed))?;
    let (_, claim) = api.claim_template(&caller, &name).await?;
    api.templates
        .put_snapshot(&name, &claim, &sandbox, keep(asked.memory == Some(false)))
        .await?;
    Ok((StatusCode::CREATED, Json(describe(&caller, &name))))
}

async fn list(api: Shared, caller: Caller, Query(asked): Query<Filter>) -> Reply<Response> {
    let mut found = api.templates.list().await?;
    found.retain(|listing| {
        listing.name.owner() == caller.owner
            && listing.snapshot_of.is_some()
            && crate::templates::may_use(&caller, listing)
            && (asked.sandbox.is_none()
                || asked.sandbox.as_deref() == listing.snapshot_of.as_deref())
            && asked
                .name
                .as_ref()
                .is_none_or(|name| is_template(&listing.name, name))
    });
    let page = Page::new(asked.limit.or(Some(USUAL_LIMIT)), asked.next_token);
    let key = |it: &Listing| dated(it.created_at.unwrap_or_default(), &it.name);
    page.of(found, Order::Desc, key, |it| describe(&caller, &it.name))
}

fn describe(caller: &Caller, stored: &TemplateRef) -> Snapshot {
    let id = format!("{}:{}", caller.shown(&stored.untagged()), stored.tag());
    let is_named = !stored.bare().starts_with(UNNAMED);
    Snapshot {
        names: Vec::from_iter(is_named.then(|| id.clone())),
        id,
    }
}

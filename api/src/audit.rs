//! The record of administrative actions, refused ones too.

use axum::Json;
use axum::extract::Query;
use axum::http::StatusCode;
use chrono::Utc;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared, wire};

const LONGEST_ACTION: usize = 512;

/// What a handler adds to the record, as an extension of its response. It holds nothing secret.
#[derive(Clone)]
pub(crate) struct Detail(pub serde_json::Value);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// Only what this owner's keys did.
    owner: Option<String>,
    /// Only the last so many; 1000 unless given.
    limit: Option<u32>,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/audit",
            Scope::Admin,
            "List administrative actions, oldest first",
            list,
        )
        .query::<Parameters>()
        .reply::<Vec<wire::Action>>(200),
    ]
}

async fn list(api: Shared, Query(asked): Query<Parameters>) -> Reply<Json<Vec<wire::Action>>> {
    let store = &api.sandboxes.host.store;
    let entries = store
        .actions(asked.owner.as_deref(), asked.limit.unwrap_or(1000))
        .await?;
    let decode = |entry: &String| {
        serde_json::from_str(entry).map_err(|_| ApiError::internal("the audit is damaged"))
    };
    entries.iter().map(decode).collect::<Reply<_>>().map(Json)
}

impl Api {
    pub(crate) async fn record(
        &self,
        caller: &Caller,
        mut action: String,
        status: StatusCode,
        detail: Option<&Detail>,
    ) {
        action.truncate(action.floor_char_boundary(LONGEST_ACTION));
        let entry = serde_json::json!(wire::Action {
            time: Utc::now(),
            key: caller.id.clone(),
            owner: caller.owner.clone(),
            action,
            status: status.as_u16(),
            detail: detail.map(|detail| detail.0.clone()),
        })
        .to_string();
        if let Err(error) = self
            .sandboxes
            .host
            .store
            .record_action(&caller.id, &caller.owner, &entry)
            .await
        {
            tracing::error!("cannot record {entry}: {error}");
        }
    }
}

//! Counts over the whole decision log, by target or by host.

use axum::extract::Query;
use axum::{Extension, Json};
use chrono::{DateTime, Utc};
use postern_cluster::tally_log;
use postern_common::Error;
use postern_netpolicy::{Grouping, Record, TallyQuery};
use schemars::JsonSchema;
use serde::Serialize;

use crate::connection::HungUp;
use crate::log::{Parameters, visible_part};
use crate::{Api, Caller, Reply, Shared};

const USUAL_LIMIT: usize = 200;
const MAX_GROUPS: usize = postern_netpolicy::Tallies::MAX_GROUPS;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Tallies {
    groups: Vec<Tally>,
    /// How many groups there are, of which `groups` has the first.
    total: usize,
    /// False if there were too many to hold, or a node did not answer. Counts may then be too low.
    exact: bool,
    /// Records from this time on are not counted.
    until: DateTime<Utc>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Tally {
    /// Only by host.
    host: Option<String>,
    #[schemars(with = "serde_json::Value")]
    latest: Record,
    /// By host, without lookups and what only began to wait.
    count: u64,
    denied: u64,
    bytes_up: u64,
    bytes_down: u64,
    /// By host: whether the log has no record of it before the period.
    new: bool,
}

pub(super) async fn by_target(
    api: Shared,
    caller: Caller,
    Extension(hung_up): Extension<HungUp>,
    Query(asked): Query<Parameters>,
) -> Reply<Json<Tallies>> {
    tally(&api, &caller, &hung_up, &asked, Grouping::Target).await
}

pub(super) async fn by_host(
    api: Shared,
    caller: Caller,
    Extension(hung_up): Extension<HungUp>,
    Query(asked): Query<Parameters>,
) -> Reply<Json<Tallies>> {
    tally(&api, &caller, &hung_up, &asked, Grouping::Host).await
}

async fn tally(
    api: &Api,
    caller: &Caller,
    hung_up: &HungUp,
    asked: &Parameters,
    grouping: Grouping,
) -> Reply<Json<Tallies>> {
    let mut query = visible_part(api, caller, asked.search(api, caller).await?).await?;
    let limit = query.limit.take().unwrap_or(USUAL_LIMIT).min(MAX_GROUPS);
    let until = *query.until.get_or_insert_with(Utc::now);
    let searches = api.quotas.searches_of(&caller.owner);
    let turn = hung_up.0.run_until_cancelled(searches.acquire()).await;
    let _turn = turn.ok_or_else(|| Error::Unavailable("the caller has left".into()))?;

    let mut asked = TallyQuery {
        query,
        grouping,
        only: None,
    };
    let mut found = tally_log(&asked, &api.log, api.cluster.as_deref()).await?;
    let mut groups = found.take_ranked(grouping);
    let total = groups.len();
    groups.truncate(limit);
    let is_by_host = grouping == Grouping::Host;
    let mut past = postern_netpolicy::Tallies::default();
    if is_by_host && let Some(since) = asked.query.since.take() {
        asked.query.until = Some(since);
        asked.only = Some(groups.iter().map(|(host, _)| host.clone()).collect());
        past = tally_log(&asked, &api.log, api.cluster.as_deref()).await?;
    }
    let describe = |(key, postern_netpolicy::Tally { latest, sums }): (String, _)| Tally {
        new: is_by_host && !past.has(&key),
        host: is_by_host.then_some(key),
        latest,
        count: sums.count,
        denied: sums.denied,
        bytes_up: sums.bytes_up,
        bytes_down: sums.bytes_down,
    };
    Ok(Json(Tallies {
        groups: groups.into_iter().map(describe).collect(),
        total,
        exact: !found.is_partial && !past.is_partial,
        until,
    }))
}

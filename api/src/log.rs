//! The decision log as JSON Lines, optionally followed as it grows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Query;
use axum::http::header;
use axum::response::IntoResponse;
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::{Stream, StreamExt, stream};
use postern_netpolicy::{LogQuery, Record, Verdict};
use serde::Deserialize;
use tokio::sync::broadcast::{Receiver, error::RecvError};

use crate::caller::Owners;
use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared};

/// An empty line this often keeps proxies from closing a quiet stream.
const KEEPALIVE: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Parameters {
    sandbox: Option<String>,
    denied: bool,
    since: Option<DateTime<Utc>>,
    /// Like `since`, for a caller whose clock may differ from ours.
    within_ms: Option<u64>,
    limit: Option<usize>,
    follow: bool,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/log",
            Scope::Read,
            "Read or follow the decisions on the sandboxes that the key sees",
            read,
        )
        .for_grants()
        .query::<Parameters>()
        .reply_as(200, "application/x-ndjson"),
    ]
}

async fn read(
    api: Shared,
    caller: Caller,
    Query(asked): Query<Parameters>,
) -> Reply<impl IntoResponse> {
    let within = |ms| Utc::now().checked_sub_signed(TimeDelta::try_milliseconds(ms)?);
    let recently = asked
        .within_ms
        .and_then(|ms| within(i64::try_from(ms).ok()?));
    let query = LogQuery {
        sandbox: match &asked.sandbox {
            Some(reference) => Some(sandbox_id(&api, &caller, reference).await?),
            None => None,
        },
        denied: asked.denied,
        since: asked.since.max(recently),
        limit: asked.limit,
    };
    // Subscribed first, so that nothing falls between the past and the stream.
    let live = asked.follow.then(|| api.log.subscribe());
    let past = visible_past(&api, &caller, &query).await?;
    let (watcher, watching) = (api.0.clone(), caller.clone());
    let is_visible =
        move |id: &str| watching.has(Scope::Admin) || watcher.sandbox(&watching, id).is_ok();
    let live = live.map(|live| follow(live, query, is_visible, &past));
    let lines = stream::iter(past).map(|record| line(&record));
    let lines = lines.chain(stream::iter(live).flatten());
    let lines = lines
        .take_until(async move { api.closing.run_until_cancelled(api.revoked(&caller)).await });
    let body = Body::from_stream(lines.map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body))
}

async fn visible_past(api: &Api, caller: &Caller, query: &LogQuery) -> Reply<Vec<Record>> {
    let read = async |query: &LogQuery| {
        let records = api.log.query(query).await;
        records.map_err(|error| ApiError::internal(format!("cannot read the log: {error}")))
    };
    if query.sandbox.is_some() || caller.has(Scope::Admin) {
        return read(query).await;
    }
    let mut ids = Vec::from_iter(
        api.sandboxes_of(caller, &Owners::All)
            .iter()
            .map(|sandbox| sandbox.id.clone()),
    );
    if caller.sees_all_of(&caller.owner) {
        ids.extend(api.sandboxes.host.store.former_ids(&caller.owner).await?);
    }
    let (mut records, limit) = (
        Vec::new(),
        query.limit.unwrap_or(usize::MAX).min(LogQuery::MAX_RECORDS),
    );
    for id in ids {
        records.extend(
            read(&LogQuery {
                sandbox: Some(id),
                ..query.clone()
            })
            .await?,
        );
        records.sort_by_key(|record| record.time);
        records.drain(..records.len().saturating_sub(limit));
    }
    Ok(records)
}

/// Records outlive their sandbox, and even the gateway's memory of its name and owner.
async fn sandbox_id(api: &Api, caller: &Caller, reference: &str) -> Reply<String> {
    if let Ok(sandbox) = api.sandbox(caller, reference) {
        return Ok(sandbox.id.clone());
    }
    let unknown = match api.former(caller, reference).await {
        Ok((id, ..)) => return Ok(id),
        Err(unknown) if !caller.has(Scope::Admin) => return Err(unknown),
        Err(unknown) => unknown,
    };
    let any_record = LogQuery {
        sandbox: Some(reference.to_owned()),
        limit: Some(1),
        ..LogQuery::default()
    };
    match api.log.query(&any_record).await {
        Ok(records) if !records.is_empty() => Ok(reference.to_owned()),
        _ => Err(unknown),
    }
}

fn follow<V: Fn(&str) -> bool>(
    live: Receiver<Arc<Record>>,
    query: LogQuery,
    is_visible: V,
    past: &[Record],
) -> impl Stream<Item = Bytes> + use<V> {
    // What arrived while the past was read may be in both.
    let mut overlap: Vec<_> = past.iter().rev().take(live.len()).map(line).collect();
    let events = stream::unfold(live, async |mut live| {
        match tokio::time::timeout(KEEPALIVE, live.recv()).await {
            Ok(Err(RecvError::Closed)) => None,
            event => Some((event, live)),
        }
    });
    events.filter_map(move |event| {
        std::future::ready(match event {
            Ok(Ok(record))
                if wanted(&query, &record)
                    && (query.sandbox.is_some() || is_visible(&record.sandbox)) =>
            {
                let line = line(&record);
                let repeated = overlap.iter().position(|sent| *sent == line);
                repeated
                    .map(|at| overlap.swap_remove(at))
                    .is_none()
                    .then_some(line)
            }
            Ok(Ok(_) | Err(RecvError::Closed)) => None,
            Ok(Err(RecvError::Lagged(missed))) => Some(format!("{{\"missed\":{missed}}}\n").into()),
            Err(_quiet) => Some(Bytes::from_static(b"\n")),
        })
    })
}

fn wanted(query: &LogQuery, record: &Record) -> bool {
    query
        .sandbox
        .as_ref()
        .is_none_or(|id| *id == record.sandbox)
        && (!query.denied || record.verdict == Verdict::Deny)
}

fn line(record: &Record) -> Bytes {
    let mut line = serde_json::to_vec(record).unwrap_or_default();
    line.push(b'\n');
    line.into()
}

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

use crate::{Api, ApiError, Reply, Shared};

/// An empty line this often keeps proxies from closing a quiet stream.
const KEEPALIVE: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Parameters {
    sandbox: Option<String>,
    denied: bool,
    since: Option<DateTime<Utc>>,
    /// Like `since`, for a caller whose clock may differ from ours.
    within_ms: Option<u64>,
    limit: Option<usize>,
    follow: bool,
}

pub(crate) async fn read(api: Shared, Query(asked): Query<Parameters>) -> Reply<impl IntoResponse> {
    let within = |ms| Utc::now().checked_sub_signed(TimeDelta::try_milliseconds(ms)?);
    let recently = asked
        .within_ms
        .and_then(|ms| within(i64::try_from(ms).ok()?));
    let query = LogQuery {
        sandbox: match &asked.sandbox {
            Some(reference) => Some(sandbox_id(&api, reference).await?),
            None => None,
        },
        denied: asked.denied,
        since: asked.since.max(recently),
        limit: asked.limit,
    };
    // Subscribed first, so that nothing falls between the past and the stream.
    let live = asked.follow.then(|| api.log.subscribe());
    let past = api.log.query(&query).await;
    let past = past.map_err(|error| ApiError::internal(format!("cannot read the log: {error}")))?;
    let live = live.map(|live| follow(live, query, &past));
    let lines = stream::iter(past).map(|record| line(&record));
    let lines = lines.chain(stream::iter(live).flatten());
    let lines = lines.take_until(api.closing.clone().cancelled_owned());
    let body = Body::from_stream(lines.map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body))
}

/// Records outlive their sandbox, and even the gateway's memory of its name.
async fn sandbox_id(api: &Api, reference: &str) -> Reply<String> {
    let unknown = match api.sandboxes.recall(reference).await {
        Ok((id, _)) => return Ok(id),
        Err(unknown) => unknown,
    };
    let any_record = LogQuery {
        sandbox: Some(reference.to_owned()),
        limit: Some(1),
        ..LogQuery::default()
    };
    match api.log.query(&any_record).await {
        Ok(records) if !records.is_empty() => Ok(reference.to_owned()),
        _ => Err(unknown.into()),
    }
}

fn follow(
    live: Receiver<Arc<Record>>,
    query: LogQuery,
    past: &[Record],
) -> impl Stream<Item = Bytes> + use<> {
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
            Ok(Ok(record)) if wanted(&query, &record) => {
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

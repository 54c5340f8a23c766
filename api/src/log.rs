//! The decision log as JSON Lines, optionally followed as it grows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Query;
use axum::http::{HeaderValue, header};
use axum::response::IntoResponse;
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::{Stream, StreamExt, stream};
use postern_cluster::{Followed, LogSearch};
use postern_netpolicy::Record;
use serde::Deserialize;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::mpsc;

use crate::caller::Owners;
use crate::{Api, Caller, Reply, Route, Scope, Shared, wire};

/// An empty line this often keeps proxies from closing a quiet stream.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// How many of the other nodes' records may be on their way when the past has been read.
const IN_TRANSIT: usize = 1024;

/// The records that come from now on.
struct Live {
    own: broadcast::Receiver<Arc<Record>>,
    others: Option<mpsc::Receiver<Followed>>,
}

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
    let search = LogSearch {
        sandboxes: match &asked.sandbox {
            Some(reference) => Some(vec![sandbox_id(&api, &caller, reference).await?]),
            None => None,
        },
        denied: asked.denied,
        since: asked.since.max(recently),
        limit: asked.limit,
    };
    // Subscribed first, so that nothing falls between the past and the stream.
    let live = match asked.follow {
        true => Some(Live::subscribe(&api, &search).await),
        false => None,
    };
    let (past, missing) = visible_past(&api, &caller, search.clone()).await?;
    let (watcher, watching) = (api.0.clone(), caller.clone());
    let is_visible =
        move |id: &str| watching.has(Scope::Admin) || watcher.sandbox(&watching, id).is_ok();
    let live = live.map(|live| follow(live, search, is_visible, &past));
    let lines = stream::iter(past).map(|record| line(&record));
    let lines = lines.chain(stream::iter(live).flatten());
    let lines = lines
        .take_until(async move { api.closing.run_until_cancelled(api.revoked(&caller)).await });
    let body = Body::from_stream(lines.map(Ok::<_, Infallible>));
    let missing = HeaderValue::try_from(missing.join(", "))
        .ok()
        .filter(|it| !it.is_empty());
    let missing = missing.map(|names| [(wire::MISSING_NODES, names)]);
    Ok((
        [(header::CONTENT_TYPE, "application/x-ndjson")],
        missing,
        body,
    ))
}

async fn visible_past(
    api: &Api,
    caller: &Caller,
    mut search: LogSearch,
) -> Reply<(Vec<Record>, Vec<String>)> {
    if search.sandboxes.is_none() && !caller.has(Scope::Admin) {
        let present = api.sandboxes_of(caller, &Owners::All);
        let mut ids = Vec::from_iter(present.iter().map(|sandbox| sandbox.id.clone()));
        if caller.sees_all_of(&caller.owner) {
            ids.extend(api.sandboxes.host.store.former_ids(&caller.owner).await?);
        }
        search.sandboxes = Some(ids);
    }
    api.search_log(&search).await
}

impl Api {
    /// Also returns the names of the nodes whose records are missing.
    pub(crate) async fn search_log(&self, search: &LogSearch) -> Reply<(Vec<Record>, Vec<String>)> {
        Ok(match self.cluster() {
            Some(cluster) => cluster.search_log(search).await?,
            None => (search.run(&self.log).await?, Vec::new()),
        })
    }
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
    let any_record = LogSearch {
        sandboxes: Some(vec![reference.to_owned()]),
        limit: Some(1),
        ..LogSearch::default()
    };
    match api.search_log(&any_record).await {
        Ok((records, _)) if !records.is_empty() => Ok(reference.to_owned()),
        _ => Err(unknown),
    }
}

impl Live {
    async fn subscribe(api: &Api, search: &LogSearch) -> Live {
        let own = api.log.subscribe();
        let others = match api.cluster() {
            Some(cluster) => Some(cluster.follow_others(search.clone()).await),
            None => None,
        };
        Live { own, others }
    }

    async fn next(&mut self) -> Option<Followed> {
        tokio::select! {
            own = self.own.recv() => match own {
                Ok(record) => Some(Ok(record)),
                Err(RecvError::Lagged(missed)) => Some(Err(missed)),
                Err(RecvError::Closed) => None,
            },
            Some(other) = async { self.others.as_mut()?.recv().await } => Some(other),
        }
    }
}

fn follow<V: Fn(&str) -> bool>(
    live: Live,
    search: LogSearch,
    is_visible: V,
    past: &[Record],
) -> impl Stream<Item = Bytes> + use<V> {
    // What arrived while the past was read may be in both.
    let arrived = live.own.len() + live.others.as_ref().map_or(0, |_| IN_TRANSIT);
    let mut overlap: Vec<_> = past.iter().rev().take(arrived).map(line).collect();
    let events = stream::unfold(live, async |mut live| {
        match tokio::time::timeout(KEEPALIVE, live.next()).await {
            Ok(event) => Some((Some(event?), live)),
            Err(_quiet) => Some((None, live)),
        }
    });
    events.filter_map(move |event| {
        std::future::ready(match event {
            Some(Ok(record))
                if search.matches(&record)
                    && (search.sandboxes.is_some() || is_visible(&record.sandbox)) =>
            {
                let line = line(&record);
                let repeated = overlap.iter().position(|sent| *sent == line);
                repeated
                    .map(|at| overlap.swap_remove(at))
                    .is_none()
                    .then_some(line)
            }
            Some(Ok(_)) => None,
            Some(Err(missed)) => Some(format!("{{\"missed\":{missed}}}\n").into()),
            None => Some(Bytes::from_static(b"\n")),
        })
    })
}

fn line(record: &Record) -> Bytes {
    let mut line = serde_json::to_vec(record).unwrap_or_default();
    line.push(b'\n');
    line.into()
}

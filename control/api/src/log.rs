//! The decision log as JSON Lines, optionally followed as it grows.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::Query;
use axum::http::{HeaderValue, header};
use axum::response::IntoResponse;
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::stream::BoxStream;
use futures_util::{Stream, TryStreamExt, stream};
use postern_cluster::{Followed, search_log};
use postern_common::Error;
use postern_netpolicy::{LogQuery, Record};
use postern_tenants::Permit;
use serde::Deserialize;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::mpsc;

use crate::caller::Owners;
use crate::connection::HungUp;
use crate::routes::{JSON_LINES, json_line};
use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared, wire};

/// An empty line this often keeps proxies from closing a quiet stream.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// How many of the other nodes' records may be on their way when the past has been read.
const IN_TRANSIT: usize = 1024;
/// More than a follower's backlog.
const MAX_OVERLAP: usize = 32_768;
const CHUNK_BYTES: usize = 16 << 10;

/// The stored records, and then those to come.
struct Reader {
    past: Option<(BoxStream<'static, Result<Record, Error>>, Permit)>,
    live: Option<Live>,
    search: LogQuery,
    api: Arc<Api>,
    caller: Caller,
    /// What arrived while the past was searched may be in both: hashes of its last lines.
    overlap: VecDeque<u64>,
    max_overlap: usize,
    hasher: RandomState,
}

/// The records that come from now on.
struct Live {
    own: broadcast::Receiver<Arc<Record>>,
    others: Option<mpsc::Receiver<Followed>>,
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Parameters {
    sandbox: Option<String>,
    denied: bool,
    since: Option<DateTime<Utc>>,
    /// Like `since`, for a caller whose clock may differ from ours.
    within_ms: Option<u64>,
    until: Option<DateTime<Utc>>,
    /// Likewise for `until`.
    before_ms: Option<u64>,
    /// A name, `*.` and a name, or an address.
    host: Option<String>,
    /// Its name, or `OWNER/NAME`.
    secret: Option<String>,
    /// Part of the target or the rule, in the same case.
    text: Option<String>,
    owner: Option<String>,
    /// The id of the key that made the sandbox.
    key: Option<String>,
    /// The labels that the sandbox must have, encoded as a query is: `team=a&env=ci`.
    labels: Option<String>,
    limit: Option<usize>,
    follow: bool,
}

impl Parameters {
    pub async fn search(&self, api: &Api, caller: &Caller) -> Reply<LogQuery> {
        let ago = |ms: u64| {
            let delta = TimeDelta::try_milliseconds(ms.try_into().unwrap_or(i64::MAX));
            delta
                .and_then(|it| Utc::now().checked_sub_signed(it))
                .unwrap_or(DateTime::UNIX_EPOCH)
                .max(DateTime::UNIX_EPOCH)
        };
        let host = |text: &str| {
            let problem = || {
                format!("{text:?} is not a host; give a name, *.NAME or an address, with no port")
            };
            LogQuery::parse_host(text).ok_or_else(|| ApiError::invalid(problem()))
        };
        let labels = form_urlencoded::parse(self.labels.as_deref().unwrap_or_default().as_bytes());
        Ok(LogQuery {
            sandboxes: match &self.sandbox {
                Some(reference) => Some([sandbox_id(api, caller, reference).await?].into()),
                None => None,
            },
            denied: self.denied,
            and_those_of: None,
            since: self.since.max(self.within_ms.map(ago)),
            until: self.until.into_iter().chain(self.before_ms.map(ago)).min(),
            host: self.host.as_deref().map(host).transpose()?,
            labels: labels.into_owned().collect(),
            secret: self.secret.clone(),
            owner: self.owner.clone(),
            key: self.key.clone(),
            text: self.text.clone().filter(|it| !it.is_empty()),
            limit: self.limit,
        })
    }
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/log", Scope::Read, read)
            .about("Read or follow the decisions on the sandboxes that the key sees")
            .for_limited_keys()
            .query::<Parameters>()
            .reply_as(200, JSON_LINES),
    ]
}

async fn read(
    api: Shared,
    caller: Caller,
    Extension(hung_up): Extension<HungUp>,
    Query(asked): Query<Parameters>,
) -> Reply<impl IntoResponse> {
    let search = asked.search(&api, &caller).await?;
    let searches = api.quotas.searches_of(&caller.owner);
    let turn = hung_up.0.run_until_cancelled(searches.acquire()).await;
    let turn = turn.ok_or_else(|| Error::Unavailable("the caller has left".into()))?;
    // Subscribed first, so that nothing falls between the past and the stream.
    let live = match asked.follow {
        true => Some(Live::subscribe(&api, &search).await),
        false => None,
    };
    let visible = visible_part(&api, &caller, search.clone()).await?;
    let found = search_log(&visible, &api.log, api.cluster.as_deref()).await?;
    let permit = api.quotas.take_for_reply(&caller, found.footprint)?;
    drop(turn);
    let missing = found.missing;
    let reader = Reader {
        past: Some((found.records, permit)),
        max_overlap: live.as_ref().map_or(0, Live::arrived),
        live,
        search,
        api: api.0.clone(),
        caller: caller.clone(),
        overlap: VecDeque::new(),
        hasher: RandomState::new(),
    };
    let closing = api.closing.clone();
    let ended = closing.run_until_cancelled_owned(api.watch_key(&caller));
    let body = Body::from_stream(reader.until(ended));
    let missing = HeaderValue::try_from(missing.join(", ")).ok();
    let missing = missing.filter(|it| !it.is_empty());
    let missing = missing.map(|names| [(wire::MISSING_NODES, names)]);
    Ok(([(header::CONTENT_TYPE, JSON_LINES)], missing, body))
}

pub(crate) async fn visible_part(
    api: &Api,
    caller: &Caller,
    mut search: LogQuery,
) -> Reply<LogQuery> {
    if search.sandboxes.is_none() && !caller.has(Scope::Admin) {
        let present = api.sandboxes_of(caller, &Owners(None));
        let mut ids = HashSet::from_iter(present.iter().map(|sandbox| sandbox.id.to_string()));
        if caller.sees_all_of(&caller.owner) {
            // The log lacks the owner of the oldest.
            ids.extend(api.store.former_ids(&caller.owner).await?);
            search.and_those_of = Some(caller.owner.clone());
        }
        search.sandboxes = Some(ids);
    }
    Ok(search)
}

impl Api {
    /// For a search with a small limit.
    pub(crate) async fn search_log(&self, search: &LogQuery) -> Reply<Vec<Record>> {
        let found = search_log(search, &self.log, self.cluster.as_deref()).await?;
        Ok(found.records.try_collect().await?)
    }
}

/// Records outlive their sandbox, and even the gateway's memory of it.
async fn sandbox_id(api: &Api, caller: &Caller, reference: &str) -> Reply<String> {
    if let Ok(sandbox) = api.sandbox(caller, reference) {
        return Ok(sandbox.id.to_string());
    }
    let unknown = match api.former(caller, reference).await {
        Ok((id, ..)) => return Ok(id.to_string()),
        Err(unknown) if !caller.sees_all_of(&caller.owner) => return Err(unknown),
        Err(unknown) => unknown,
    };
    let any_record = LogQuery {
        sandboxes: Some([reference.to_owned()].into()),
        owner: (!caller.has(Scope::Admin)).then(|| caller.owner.clone()),
        limit: Some(1),
        ..LogQuery::default()
    };
    match api.search_log(&any_record).await {
        Ok(records) if !records.is_empty() => Ok(reference.to_owned()),
        _ => Err(unknown),
    }
}

impl Live {
    async fn subscribe(api: &Api, search: &LogQuery) -> Live {
        let own = api.log.subscribe();
        let others = match api.cluster() {
            Some(cluster) => Some(cluster.follow_others(search.clone()).await),
            None => None,
        };
        Live { own, others }
    }

    /// At most so many records have come since it subscribed.
    fn arrived(&self) -> usize {
        self.own.len().min(MAX_OVERLAP) + self.others.as_ref().map_or(0, |_| IN_TRANSIT)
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

impl Reader {
    /// If the past is not whole by then, the stream fails, so that it cannot pass for the whole.
    fn until(self, ended: impl Future) -> impl Stream<Item = Result<Bytes, Error>> {
        let state = (self, Box::pin(ended));
        stream::try_unfold(state, |(mut reader, mut ended)| async move {
            let chunk = tokio::select! {
                biased;
                _ = &mut ended => match reader.past {
                    Some(_) => Err(Error::Unavailable("the key or the gateway has ended".into())),
                    None => Ok(None),
                },
                chunk = reader.next_chunk() => chunk,
            };
            Ok(chunk?.map(|chunk| (chunk, (reader, ended))))
        })
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some((records, _)) = &mut self.past
        {
            let Some(record) = records.try_next().await? else {
                self.past = None;
                break;
            };
            let line = json_line(&record);
            if self.max_overlap > 0 {
                if self.overlap.len() == self.max_overlap {
                    self.overlap.pop_front();
                }
                self.overlap.push_back(self.hasher.hash_one(&line));
            }
            chunk.extend_from_slice(&line);
        }
        if !chunk.is_empty() {
            return Ok(Some(chunk.into()));
        }
        let next = tokio::time::timeout(KEEPALIVE, self.next_live()).await;
        Ok(next.unwrap_or(Some(Bytes::from_static(b"\n"))))
    }

    async fn next_live(&mut self) -> Option<Bytes> {
        loop {
            let record = match self.live.as_mut()?.next().await? {
                Ok(record) if self.is_wanted(&record) => record,
                Ok(_) => continue,
                Err(missed) => return Some(format!("{{\"missed\":{missed}}}\n").into()),
            };
            let line = json_line(&record);
            let hash = self.hasher.hash_one(&line);
            match self.overlap.iter().position(|sent| *sent == hash) {
                Some(at) => _ = self.overlap.swap_remove_back(at),
                None => return Some(line),
            }
        }
    }

    fn is_wanted(&self, record: &Record) -> bool {
        self.search.matches(record)
            && (self.search.sandboxes.is_some()
                || self.caller.has(Scope::Admin)
                || (record.attribution.as_ref())
                    .is_some_and(|it| self.caller.sees_all_of(&it.owner))
                || self.api.sandbox(&self.caller, &record.sandbox).is_ok())
    }
}

//! The service's calls.

use std::path::Path;

use http::StatusCode;
use http::request::Parts;
use http_body_util::Full;
use serde::Deserialize;
use serde_json::{Value, json};

use super::caller::{Caller, Claim};
use super::{changes, listing, not_reached, transfer};
use crate::rpc::{self, Error, Messages, Request, Response, within_timeout};
use crate::server::Agent;

#[derive(Clone, Copy)]
pub(crate) enum Call {
    Unary(Unary),
    WatchDir,
    /// Postern's own, as is `ReceiveTree`. They are not options of `/files`, where a URL signed for
    /// one path would grant all below it.
    SendTree,
    ReceiveTree,
}

#[derive(Clone, Copy)]
pub(crate) enum Unary {
    Stat,
    MakeDir,
    Move,
    Remove,
    ListDir,
    CreateWatcher,
    GetWatcherEvents,
    RemoveWatcher,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PathRequest {
    path: String,
    /// For `ListDir`, where zero means one.
    depth: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Move {
    source: String,
    destination: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SelectWatcher {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

impl Call {
    pub(crate) fn at(path: &str) -> Option<Call> {
        Some(match path.strip_prefix("/filesystem.Filesystem/")? {
            "Stat" => Call::Unary(Unary::Stat),
            "MakeDir" => Call::Unary(Unary::MakeDir),
            "Move" => Call::Unary(Unary::Move),
            "Remove" => Call::Unary(Unary::Remove),
            "ListDir" => Call::Unary(Unary::ListDir),
            "CreateWatcher" => Call::Unary(Unary::CreateWatcher),
            "GetWatcherEvents" => Call::Unary(Unary::GetWatcherEvents),
            "RemoveWatcher" => Call::Unary(Unary::RemoveWatcher),
            "WatchDir" => Call::WatchDir,
            "SendTree" => Call::SendTree,
            "ReceiveTree" => Call::ReceiveTree,
            _ => return None,
        })
    }

    pub(crate) fn content_type(self) -> &'static str {
        match self {
            Call::Unary(_) | Call::SendTree => rpc::UNARY,
            Call::WatchDir => rpc::STREAMING,
            Call::ReceiveTree => transfer::TAR,
        }
    }

    pub(crate) async fn answer(self, agent: &Agent, request: Request) -> Result<Response, Error> {
        let (head, body) = request.into_parts();
        match self {
            Call::Unary(call) => {
                let answer = unary(call, agent, &head, Messages::new(body));
                within_timeout(&head.headers, answer).await
            }
            Call::WatchDir => {
                let stream = watch(agent, &head, Messages::new(body)).await;
                Ok(stream.unwrap_or_else(Error::into_stream))
            }
            Call::SendTree => transfer::send_tree(agent, &head, Messages::new(body)).await,
            Call::ReceiveTree => transfer::receive_tree(agent, &head, body).await,
        }
    }
}

async fn watch(agent: &Agent, head: &Parts, body: Messages) -> Result<Response, Error> {
    let (claim, terms) = (Claim::of_call(agent, head)?, body.only().await?);
    let watchers = &agent.filesystem.watchers;
    watchers.stream(claim, terms, &head.headers).await
}

async fn unary(
    call: Unary,
    agent: &Agent,
    head: &Parts,
    body: Messages,
) -> Result<Response, Error> {
    let claim = Claim::of_call(agent, head)?;
    let (threads, watchers) = (&agent.filesystem.calls, &agent.filesystem.watchers);
    let message = match call {
        Unary::Stat => {
            let PathRequest { path, .. } = body.whole().await?;
            let stat = move || entry_after(claim, |caller| Ok(caller.resolve(&path)));
            threads.run(stat).await?
        }
        Unary::MakeDir => {
            let PathRequest { path, .. } = body.whole().await?;
            let make = move |caller: &Caller| changes::make_folder(caller, &path);
            threads.run(|| entry_after(claim, make)).await?
        }
        Unary::Move => {
            let paths: Move = body.whole().await?;
            let rename =
                move |caller: &Caller| changes::rename(caller, &paths.source, &paths.destination);
            threads.run(|| entry_after(claim, rename)).await?
        }
        Unary::Remove => {
            let PathRequest { path, .. } = body.whole().await?;
            let remove = move || changes::remove(&claim.look_up()?, &path);
            threads.run(remove).await?;
            json!({})
        }
        Unary::ListDir => {
            let PathRequest { path, depth } = body.whole().await?;
            let listed = threads.run(move || {
                let caller = claim.look_up()?;
                listing::list(&caller.resolve(&path), depth, &caller.describer())
            });
            return Ok(rpc::respond(rpc::UNARY, Full::from(listed.await?)));
        }
        Unary::CreateWatcher => {
            json!({ "watcherId": watchers.create(claim, body.whole().await?).await? })
        }
        Unary::GetWatcherEvents => {
            let SelectWatcher { watcher_id } = body.whole().await?;
            let events = watchers.collect(&watcher_id).await?.join(",");
            let json = format!(r#"{{"events":[{events}]}}"#);
            return Ok(rpc::respond(rpc::UNARY, Full::from(json)));
        }
        Unary::RemoveWatcher => {
            let SelectWatcher { watcher_id } = body.whole().await?;
            watchers.remove(&watcher_id)?;
            json!({})
        }
    };
    Ok(rpc::unary(StatusCode::OK, &message))
}

/// Describes the path that `work` returns.
fn entry_after<P: AsRef<Path>>(
    claim: Claim,
    work: impl FnOnce(&Caller) -> Result<P, Error>,
) -> Result<Value, Error> {
    let caller = claim.look_up()?;
    let path = work(&caller)?;
    let entry = caller.describer().describe(path.as_ref());
    Ok(json!({ "entry": entry.map_err(not_reached("examine", path.as_ref()))? }))
}

//! `SendTree` and `ReceiveTree`: the two ends of `postern cp`.

use std::ffi::OsStr;
use std::io::BufWriter;
use std::path::Path;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use hyper::body::Incoming;
use postern_archive::tree::{self, Receiver};
use serde::Deserialize;
use serde_json::json;

use super::consume;
use crate::body::{self, PIECE, Reader, Writer};
use crate::filesystem::caller::{Claim, Query};
use crate::filesystem::{code_for, not_reached};
use crate::rpc::{self, Error, Messages, Response};
use crate::server::Agent;

pub(crate) const TAR: &str = "application/x-tar";
const MAX_LEFT_OUT: usize = 100;

#[derive(Deserialize)]
struct SendTree {
    path: String,
    /// Asks for the stream's rough length, which costs a walk of its own.
    #[serde(default)]
    measure: bool,
}

pub(crate) async fn send_tree(
    agent: &Agent,
    head: &Parts,
    body: Messages,
) -> Result<Response, Error> {
    let claim = Claim::of_call(agent, head)?;
    let SendTree { path, measure } = body.whole().await?;
    let found = agent.filesystem.calls.run(move || {
        let path = claim.look_up()?.resolve(&path);
        path.metadata().map_err(not_reached("read", &path))?;
        let length = measure.then(|| tree::measure(&path).ok()).flatten();
        Ok((path, length))
    });
    let (path, length) = found.await?;

    let (feed, stream) = body::channel();
    let threads = agent.filesystem.transfers.clone();
    // A failure travels in the stream.
    let send = move || {
        let writer = BufWriter::with_capacity(PIECE, Writer(feed));
        tree::send(&path, writer).map_err(Error::invalid)
    };
    tokio::spawn(async move { threads.run(send).await });
    let mut response = Response::new(stream);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(TAR));
    if let Some(length) = length {
        headers.insert("postern-estimated-length", length.into());
    }
    Ok(response)
}

/// The query has `path` and, optionally, the `name` that the tree gets within it.
pub(crate) async fn receive_tree(
    agent: &Agent,
    head: &Parts,
    body: Incoming,
) -> Result<Response, Error> {
    let (claim, mut query) = (Claim::of_call(agent, head)?, Query::of(head)?);
    let receive = move |stream: &mut Reader| {
        let caller = claim.look_up()?;
        let (path, name) = (query.take("path").unwrap_or_default(), query.take("name"));
        let name = name.as_deref().map(OsStr::new);
        if name.is_some_and(|name| Path::new(name).file_name() != Some(name)) {
            return Err(Error::invalid("`name` must be a file's name, not a path"));
        }
        let mut destination = caller.resolve(&path);
        if path.ends_with('/') {
            destination.push("");
        }
        let mut left_out = Vec::new();
        let receiver = Receiver {
            umask: 0,
            admits: &mut |_, _| true,
            destination: &destination,
            name,
            owner: Some(caller.user.owner()),
            left_out: &mut |path| {
                let has_room = left_out.len() < MAX_LEFT_OUT;
                left_out.extend(has_room.then(|| path.to_string_lossy().into_owned()));
            },
        };
        let received = receiver.receive(stream);
        received.map_err(|error| Error::new(code_for(&error), error))?;
        Ok(json!({ "leftOut": left_out }))
    };
    let answer = consume(&agent.filesystem.transfers, body, receive).await?;
    Ok(rpc::unary(StatusCode::OK, &answer))
}

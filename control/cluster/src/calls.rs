//! What one node asks of another: a line of JSON, answered by JSON up to the end of the stream.

use std::sync::Arc;

use postern_common::names::VersionId;
use postern_common::{Context, Error, Result};
use postern_netpolicy::{LogQuery, TallyQuery};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::link::Purpose;
use crate::roster::Node;
use crate::{Cluster, Tunnel};

/// Room for the ids of a million sandboxes.
const MAX_MESSAGE: u64 = 256 << 20;
const STEP: &str = "nodes misunderstood each other; run the same release on all";

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    /// Answered with a `placement::Offer` for this version.
    Offer(Option<VersionId>),
    Fetch {
        version: VersionId,
    },
    /// Answered with whether the node has the sandbox now.
    Take {
        sandbox: String,
    },
    Wake {
        sandbox: String,
    },
    /// Answered once all that is committed is in force there.
    Sync,
    /// Answered with a `nodes::Status`.
    Status,
    /// Answered with its `Tallies`.
    Tally(Box<TallyQuery>),
    /// Answered with a line for each `Followed`, without end.
    Follow(Box<LogSearch>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LogSearch {
    #[serde(flatten)]
    pub query: LogQuery,
    /// For the stored records, in place of those to come.
    #[serde(default)]
    pub is_past: bool,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Done(Box<RawValue>),
    NotFound(String),
    Unavailable(String),
    Failed(String),
}

impl Cluster {
    /// `node` may be this one.
    pub(crate) async fn call<T: DeserializeOwned>(&self, node: &Node, call: Call) -> Result<T> {
        if node.id() == self.lease.id {
            return serde_json::from_str(self.answer(call).await?.get()).context(STEP);
        }
        let mut reply = Vec::new();
        let mut tunnel = self.send(node, &call).await?.take(MAX_MESSAGE);
        if tunnel.read_to_end(&mut reply).await.is_err() || reply.is_empty() {
            return Err(hung_up(node));
        }
        match serde_json::from_slice(&reply).context(STEP)? {
            Answer::Done(value) => serde_json::from_str(value.get()).context(STEP),
            Answer::NotFound(message) => Err(Error::NotFound(message)),
            Answer::Unavailable(message) => Err(Error::Unavailable(message)),
            Answer::Failed(message) => Err(Error::Failed(format!(
                "node {}: {message}",
                node.details.name
            ))),
        }
    }

    pub(crate) async fn send(&self, node: &Node, call: &Call) -> Result<Tunnel> {
        let mut tunnel = self.links.open(node, None, Purpose::Call).await?;
        let sent = tunnel.write_all(&line(call)).await;
        sent.map(|()| tunnel).map_err(|_| hung_up(node))
    }

    pub(crate) async fn take_call(self: Arc<Self>, tunnel: Tunnel) {
        let (mut tunnel, mut asked) = (BufReader::new(tunnel), Vec::new());
        let mut bounded = (&mut tunnel).take(MAX_MESSAGE);
        if bounded.read_until(b'\n', &mut asked).await.is_err() {
            return;
        }
        let outcome = match serde_json::from_slice(&asked).context(STEP) {
            Ok(Call::Follow(search)) => return self.feed(*search, tunnel.into_inner()).await,
            Ok(call) => self.answer(call).await,
            Err(error) => Err(error),
        };
        let answer = match outcome {
            Ok(value) => Answer::Done(value),
            Err(Error::NotFound(message)) => Answer::NotFound(message),
            Err(error @ (Error::Unavailable(_) | Error::Moved)) => {
                Answer::Unavailable(error.to_string())
            }
            Err(error) => Answer::Failed(error.to_string()),
        };
        let _ = tunnel.write_all(&line(&answer)).await;
    }

    async fn answer(&self, call: Call) -> Result<Box<RawValue>> {
        let value = match call {
            Call::Offer(version) => to_raw_value(&self.offer(version.as_ref()).await?),
            Call::Fetch { version } => {
                self.versions.learn(&version).await?;
                to_raw_value(&self.versions.chain(&version).await.map(drop)?)
            }
            Call::Take { sandbox } => to_raw_value(&self.mirror.take(&sandbox).await?),
            Call::Wake { sandbox } => to_raw_value(&self.sandbox(&sandbox)?.wake().await?),
            Call::Sync => {
                self.lease.read_roster().await?;
                self.catch_up().await?;
                to_raw_value(&self.mirror.enforced().await)
            }
            Call::Status => to_raw_value(&self.status()),
            Call::Tally(asked) => to_raw_value(&self.log.tally(*asked).await.context(STEP)?),
            Call::Follow(_) => return Err(Error::Failed(STEP.into())),
        };
        value.context(STEP)
    }
}

pub(crate) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

fn hung_up(node: &Node) -> Error {
    Error::Unavailable(format!(
        "node {} hung up; see `postern node ls`",
        node.details.name
    ))
}

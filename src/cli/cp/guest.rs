//! A sandbox's end of a copy.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, Limited};
use postern_sandboxes::{Upload, upload_bytes};
use serde::Deserialize;
use serde_json::json;

use crate::cli::agent::{Agent, JSON};
use crate::cli::client::encode;

const MAX_ANSWER: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Received {
    left_out: Vec<PathBuf>,
}

/// The stream, and its rough length if that is to be measured.
pub async fn read(agent: &Agent<'_>, path: &str, measure: bool) -> Result<(Upload, Option<u64>)> {
    let request = agent.post("/filesystem.Filesystem/SendTree", JSON);
    let message = json!({"path": path, "measure": measure}).to_string();
    let response = agent.client.send(request, upload_bytes(message)).await?;
    let length = response.headers().get("postern-estimated-length");
    let length = length.and_then(|length| length.to_str().ok()?.parse().ok());
    Ok((response.map_err(io::Error::other).boxed(), length))
}

/// Returns what was left out.
pub async fn write(
    agent: &Agent<'_>,
    stream: Upload,
    path: &str,
    name: Option<OsString>,
) -> Result<Vec<PathBuf>> {
    let name = name.unwrap_or_default();
    let name = name.to_str().context("the source's name is not UTF-8")?;
    let query = format!("path={}&name={}", encode(path), encode(name));
    let target = format!("/filesystem.Filesystem/ReceiveTree?{query}");
    let request = agent.post(&target, "application/x-tar");
    let response = agent.client.send(request, stream).await?;
    let answer = Limited::new(response.into_body(), MAX_ANSWER).collect();
    let answer = answer.await.map_err(|error| anyhow!(error))?.to_bytes();
    let received: Received = serde_json::from_slice(&answer).context("the guest's answer")?;
    Ok(received.left_out)
}

//! A volume's end of a copy, which needs no sandbox.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use http_body_util::BodyExt;
use postern_protocol::client::Body;
use postern_protocol::files::Received;

use crate::cli::client::{Client, encode};

pub async fn read(client: &Client, volume: &str, path: &str) -> Result<Body> {
    let answer = client.stream(&tree_path(volume, path)).await?;
    Ok(reqwest::Body::from(answer)
        .map_err(io::Error::other)
        .boxed())
}

/// `name` is the source's, for a `path` that is a folder. Returns what was left out.
pub async fn write(
    client: &Client,
    stream: Body,
    volume: &str,
    path: &str,
    name: &str,
) -> Result<Vec<PathBuf>> {
    let path = format!("{}&name={}", tree_path(volume, path), encode(name));
    Ok(client
        .put_stream(&path, stream)
        .await?
        .json::<Received>()?
        .left_out)
}

fn tree_path(volume: &str, path: &str) -> String {
    format!(
        "/volumecontent/{}/tree?path={}",
        encode(volume),
        encode(path)
    )
}

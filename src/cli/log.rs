//! `postern log`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Method;
use postern_netpolicy::Record;

use super::client::{Client, encode, next_chunk};
use super::output::{self, Format};
use super::units;

#[derive(clap::Args)]
pub struct Log {
    /// Only this sandbox, which may have ended
    #[arg(value_name = "SB")]
    sandbox: Option<String>,
    /// Only what was denied
    #[arg(long)]
    denied: bool,
    /// Go on printing decisions as they are made
    #[arg(short, long)]
    follow: bool,
    /// Only decisions of the last DUR
    #[arg(long, value_name = "DUR", value_parser = units::duration)]
    since: Option<Duration>,
    /// Only the last N
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    format: Format,
}

impl Log {
    pub async fn run(self) -> Result<()> {
        let optional = [
            self.sandbox
                .map(|sandbox| format!("&sandbox={}", encode(&sandbox))),
            self.since
                .map(|since| format!("&withinMs={}", since.as_millis())),
            self.limit.map(|limit| format!("&limit={limit}")),
        ];
        let mut query = format!("denied={}&follow={}", self.denied, self.follow);
        query.extend(optional.into_iter().flatten());
        let show = |record: Record| match self.format.json {
            true => output::write_all(
                std::io::stdout(),
                (serde_json::to_string(&record)? + "\n").as_bytes(),
            ),
            false => output::print(output::one_line(&describe(&record))),
        };
        let client = Client::from_environment()?;
        if self.follow {
            read(&client, &query, show).await?;
            bail!("the gateway stopped");
        }
        // All of it first: a pager may pause for longer than the gateway waits for a reader.
        fetch(&client, &query).await?.into_iter().try_for_each(show)
    }
}

pub async fn fetch(client: &Client, query: &str) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    read(client, query, |record| {
        records.push(record);
        Ok(())
    })
    .await?;
    Ok(records)
}

async fn read(
    client: &Client,
    query: &str,
    mut each: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Gap {
        missed: u64,
    }
    let response = client.act(Method::GET, &format!("/log?{query}")).await?;
    if let Some(nodes) = response.headers().get(postern_api::wire::MISSING_NODES) {
        let nodes = output::one_line(&String::from_utf8_lossy(nodes.as_bytes()));
        eprintln!("postern: this lacks the decisions of nodes that do not answer: {nodes}");
    }
    let mut body = response.into_body();
    let mut pending = Vec::new();
    while let Some(chunk) = next_chunk(&mut body).await.context("the log was cut off")? {
        pending.extend_from_slice(&chunk);
        let whole = pending
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |at| at + 1);
        for line in pending[..whole]
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
        {
            match serde_json::from_slice(line) {
                Ok(record) => each(record)?,
                Err(error) => {
                    let gap: Gap = serde_json::from_slice(line).map_err(|_| error)?;
                    eprintln!(
                        "postern: {} decisions went by too fast to follow",
                        gap.missed
                    );
                }
            }
        }
        pending.drain(..whole);
    }
    Ok(())
}

fn describe(record: &Record) -> String {
    let traffic = (record.bytes_up + record.bytes_down > 0).then(|| {
        let [up, down] = [record.bytes_up, record.bytes_down].map(units::show_bytes);
        format!("{up} up, {down} down")
    });
    let details = [
        Some(format!("rule: {}", record.rule)),
        record
            .credential
            .as_ref()
            .map(|name| format!("credential: {name}")),
        record.status.map(|status| format!("status {status}")),
        traffic,
        record.outcome.clone(),
    ];
    format!(
        "{}  {}  {:7}  {:6}  {}  ({})",
        output::time(record.time),
        record.sandbox,
        record.verdict.to_string(),
        record.layer.to_string(),
        record.target,
        details.into_iter().flatten().collect::<Vec<_>>().join("; ")
    )
}

//! `postern log`.

use anyhow::{Context, Result, bail};
use postern_common::text::one_line;
use postern_netpolicy::{Attribution, LogQuery, Record};

use super::client::{Client, encode};
use super::endpoint::Lines;
use super::output::{self, Format};
use crate::units::{self, Moment};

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
    /// Only decisions from this time on: 7d for a week ago, 2027-01-31 or 2027-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = units::moment)]
    since: Option<Moment>,
    /// Only decisions before this time
    #[arg(long, value_name = "TIME", value_parser = units::moment, conflicts_with = "follow")]
    until: Option<Moment>,
    /// Only for this name, *.NAME or address
    #[arg(long, value_name = "H")]
    host: Option<String>,
    /// Only requests that went out with this secret
    #[arg(long, value_name = "S")]
    secret: Option<String>,
    /// Only of this owner's sandboxes
    #[arg(long, value_name = "O")]
    owner: Option<String>,
    /// Only of the sandboxes that this key made
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Only of the sandboxes with this label; repeatable
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    label: Vec<(String, String)>,
    /// Only the last N
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    format: Format,
}

impl Log {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        let mut lines = open(&client, &self.query()).await?;
        // Unless it follows, all of it first: a pager may pause for longer than the gateway waits.
        let (mut text, mut count) = (String::new(), 0);
        while let Some(record) = next_record(&mut lines).await? {
            text += &match self.format.json {
                true => serde_json::to_string(&record)?,
                false => one_line(&describe(&record)),
            };
            text.push('\n');
            count += 1;
            if self.follow {
                output::write_all(std::io::stdout(), std::mem::take(&mut text).as_bytes())?;
            }
        }
        if self.follow {
            bail!("the gateway stopped");
        }
        output::write_all(std::io::stdout(), text.as_bytes())?;
        if count == LogQuery::MAX_RECORDS && self.limit != Some(count) {
            eprintln!(
                "postern: these are the newest {count}; for older ones, give the first one's time as --until"
            );
        }
        Ok(())
    }

    fn query(&self) -> String {
        let labels = self
            .label
            .iter()
            .map(|(key, value)| format!("{}={}", encode(key), encode(value)));
        let time = |moment: Option<Moment>, [ago, at]: [&'static str; 2]| match moment {
            Some(Moment::Ago(duration)) => (ago, Some(duration.as_millis().to_string())),
            Some(Moment::At(time)) => (at, Some(time.to_rfc3339())),
            None => (at, None),
        };
        let parameters = [
            ("sandbox", self.sandbox.clone()),
            time(self.since, ["withinMs", "since"]),
            time(self.until, ["beforeMs", "until"]),
            ("host", self.host.clone()),
            ("secret", self.secret.clone()),
            ("owner", self.owner.clone()),
            ("key", self.key.clone()),
            ("labels", labels.reduce(|all, next| all + "&" + &next)),
            ("limit", self.limit.map(|it| it.to_string())),
        ];
        let given = parameters
            .into_iter()
            .filter_map(|(name, value)| Some(format!("&{name}={}", encode(&value?))));
        format!(
            "denied={}&follow={}{}",
            self.denied,
            self.follow,
            String::from_iter(given)
        )
    }
}

pub async fn fetch(client: &Client, query: &str) -> Result<Vec<Record>> {
    let mut lines = open(client, query).await?;
    let mut records = Vec::new();
    while let Some(record) = next_record(&mut lines).await? {
        records.push(record);
    }
    Ok(records)
}

async fn open(client: &Client, query: &str) -> Result<Lines> {
    let response = client.stream(&format!("/log?{query}")).await?;
    if let Some(nodes) = response.headers().get(postern_api::wire::MISSING_NODES) {
        let nodes = one_line(&String::from_utf8_lossy(nodes.as_bytes()));
        eprintln!("postern: this lacks the decisions of nodes that do not answer: {nodes}");
    }
    Ok(Lines::new(response))
}

async fn next_record(lines: &mut Lines) -> Result<Option<Record>> {
    #[derive(serde::Deserialize)]
    struct Gap {
        missed: u64,
    }
    while let Some(line) = lines.next().await.context("the log was cut off")? {
        match serde_json::from_slice(&line) {
            Ok(record) => return Ok(Some(record)),
            Err(_) if line == "\n" => {}
            Err(error) => {
                let Gap { missed } = serde_json::from_slice(&line).map_err(|_| error)?;
                eprintln!("postern: {missed} decisions went by too fast to follow");
            }
        }
    }
    Ok(None)
}

fn describe_sandbox(attribution: &Attribution) -> String {
    let name = attribution
        .name
        .as_ref()
        .map(|name| format!("name: {name}; "));
    let key = attribution.key.as_ref().map(|key| format!("; key: {key}"));
    format!(
        "{}owner: {}{}",
        name.unwrap_or_default(),
        attribution.owner,
        key.unwrap_or_default()
    )
}

fn describe(record: &Record) -> String {
    let traffic = (record.bytes_up + record.bytes_down > 0).then(|| {
        let [up, down] = [record.bytes_up, record.bytes_down].map(units::show_bytes);
        format!("{up} up, {down} down")
    });
    let credential = record.credential.as_ref();
    let details = [
        Some(format!("rule: {}", record.rule)),
        credential.map(|name| format!("credential: {name}")),
        record.login().map(|login| format!("login: {login}")),
        record.status.map(|status| format!("status {status}")),
        traffic,
        record.outcome.clone(),
        record.secret.as_ref().map(|name| format!("secret: {name}")),
        record.attribution.as_deref().map(describe_sandbox),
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

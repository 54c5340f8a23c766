//! The commands that show and steer existing sandboxes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Utc};
use http::StatusCode;
use postern_api::wire::{self, OnTimeout};
use postern_common::text::one_line;
use postern_proxy::port_host;
use postern_sandboxes::BUILD_PREFIX;
use serde::Serialize;

use super::client::{Client, encode, sandbox_path};
use super::endpoint::status_of;
use super::output::{self, Format, or_dash};
use super::owners::{ListOptions, Owners};
use super::placement::Placement;
use crate::units;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List sandboxes, newest first, and then the builds that are running
    Ls {
        /// Only those with this label; repeatable
        #[arg(long, value_name = "K=V", value_parser = units::pair)]
        label: Vec<(String, String)>,
        #[command(flatten)]
        options: ListOptions,
    },
    /// Show a sandbox, without waking it
    Inspect {
        #[arg(value_name = "SB")]
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a link that opens a sandbox's port in a browser
    Url(Url),
    /// Print the token that a private sandbox's port URLs need
    Token {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// Replace it first; the old one and its links stop working at once
        #[arg(long)]
        rotate: bool,
        /// Replace the token that opens the agent too, which SDKs and keys with `exec` were given
        #[arg(long, requires = "rotate")]
        access: bool,
    },
    /// Save a sandbox and end its process; any use wakes it
    Freeze {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// Leave the memory out; the next use boots it afresh
        #[arg(long)]
        disk_only: bool,
    },
    /// Resume a frozen sandbox
    Wake {
        #[arg(value_name = "SB")]
        sandbox: String,
    },
    /// Delete sandboxes and all that they hold, or cancel builds
    Kill {
        #[arg(
            value_name = "SB",
            required_unless_present = "label",
            conflicts_with = "label"
        )]
        sandboxes: Vec<String>,
        /// All with this label; repeatable
        #[arg(long, value_name = "K=V", value_parser = units::pair)]
        label: Vec<(String, String)>,
    },
}

#[derive(clap::Args)]
pub struct Url {
    #[arg(value_name = "SB")]
    sandbox: String,
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Another port that its pages may call; repeatable
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    also: Vec<u16>,
    /// How long the link and its cookie last [default: 1h]
    #[arg(long, value_name = "DUR", value_parser = units::seconds)]
    ttl: Option<u32>,
    /// The page to open [default: /]
    #[arg(long)]
    path: Option<String>,
    /// The bare URL; a private sandbox's needs the header Postern-Traffic-Token
    #[arg(long, conflicts_with_all = ["also", "ttl", "path"])]
    plain: bool,
}

/// A sandbox in the CLI's words, and without its tokens.
#[derive(Default, Serialize)]
struct SandboxView {
    id: String,
    name: Option<String>,
    owner: String,
    state: String,
    /// When an SDK or its deadline paused it.
    paused: Option<DateTime<Utc>>,
    /// Why it is kept from running.
    waiting: Option<String>,
    worker: String,
    template: Option<String>,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
    disk_mib: Option<u32>,
    burst_cpus: Option<u32>,
    burst_memory_mib: Option<u32>,
    saved_bytes: u64,
    policy: Option<String>,
    public: bool,
    idle_seconds: Option<u64>,
    deadline: Option<DateTime<Utc>>,
    on_timeout: Option<OnTimeout>,
    labels: BTreeMap<String, String>,
    /// As `--volume` takes them.
    volumes: Vec<String>,
    networks: Vec<String>,
    created: DateTime<Utc>,
    #[serde(flatten)]
    cluster: Option<Placement>,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        match self {
            Command::Ls { label, options } => {
                let mut all = labelled(&client, &label, &options.owners).await?;
                if label.is_empty() {
                    all.extend(builds(&client, &options.owners.added_to("/builds")).await?);
                }
                list(all, options.format)
            }
            Command::Inspect { sandbox, format } => inspect(find(&client, &sandbox).await?, format),
            Command::Url(url) => url.run(&client).await,
            Command::Token {
                sandbox,
                rotate,
                access,
            } => {
                let found: wire::Sandbox = if rotate {
                    let path = sandbox_path(&sandbox, "/token");
                    client.post(&path, &wire::Rotate { access }).await?.json()?
                } else {
                    client.sandbox(&sandbox).await?
                };
                let token = found.traffic_access_token;
                output::print(token.context("the token needs a key with the scope exec")?)
            }
            Command::Freeze { sandbox, disk_only } => {
                let path = sandbox_path(&sandbox, "/freeze");
                client
                    .post(&path, &wire::Freeze { disk_only })
                    .await
                    .map(drop)
            }
            Command::Wake { sandbox } => client
                .trigger(&sandbox_path(&sandbox, "/wake"))
                .await
                .map(drop),
            Command::Kill { sandboxes, label } if label.is_empty() => {
                kill(&client, sandboxes).await
            }
            Command::Kill { label, .. } => {
                let found = labelled(&client, &label, &Owners::default()).await?;
                kill(&client, found.into_iter().map(|s| s.id).collect()).await
            }
        }
    }
}

impl Url {
    async fn run(self, client: &Client) -> Result<()> {
        let found = client.sandbox(&self.sandbox).await?;
        if self.plain || (found.public && self.path.is_none() && self.also.is_empty()) {
            let host = port_host(self.port, &found.id, &found.domain);
            return output::print(format!("{}://{host}", found.scheme));
        }
        let asked = wire::NewLink {
            port: self.port,
            also: self.also,
            ttl: self.ttl,
            path: self.path,
        };
        let path = sandbox_path(&found.id, "/links");
        output::print(client.post(&path, &asked).await?.json::<wire::Link>()?.url)
    }
}

async fn labelled(
    client: &Client,
    labels: &[(String, String)],
    owners: &Owners,
) -> Result<Vec<SandboxView>> {
    let mut all: Vec<wire::Sandbox> = client.get(&owners.added_to("/sandboxes")).await?;
    all.retain(|found| {
        let has = |(key, value): &(String, String)| found.metadata.get(key) == Some(value);
        labels.iter().all(has)
    });
    Ok(all.into_iter().map(SandboxView::from).collect())
}

/// None for a key that is limited to sandboxes, or from a gateway of an earlier release.
async fn builds(client: &Client, path: &str) -> Result<Vec<SandboxView>> {
    match client.get::<Vec<wire::Build>>(path).await {
        Ok(builds) => Ok(builds.into_iter().map(SandboxView::from).collect()),
        Err(error) => match status_of(&error) {
            Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => Ok(Vec::new()),
            _ => Err(error),
        },
    }
}

async fn find(client: &Client, reference: &str) -> Result<SandboxView> {
    match client.sandbox(reference).await {
        Err(error) if may_be_build(reference, &error) => {
            let mut all = builds(client, "/builds?owner=*").await?;
            all.extend(builds(client, "/builds").await?);
            all.into_iter().find(|it| it.id == reference).ok_or(error)
        }
        found => found.map(SandboxView::from),
    }
}

/// A sandbox's name may look like a build's id, so sandboxes are tried first.
fn may_be_build(reference: &str, error: &anyhow::Error) -> bool {
    reference.starts_with(BUILD_PREFIX) && status_of(error) == Some(StatusCode::NOT_FOUND)
}

/// One that cannot be killed does not spare the others.
async fn kill(client: &Client, sandboxes: Vec<String>) -> Result<()> {
    let mut failures = Vec::new();
    for sandbox in sandboxes {
        let mut killed = client.delete(&sandbox_path(&sandbox, "")).await;
        if killed.as_ref().is_err_and(|it| may_be_build(&sandbox, it)) {
            let path = format!("/builds/{}", encode(&sandbox));
            match client.delete(&path).await {
                Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {}
                cancelled => killed = cancelled,
            }
        }
        if let Err(error) = killed {
            failures.push(format!("{error:#}"));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\npostern: "));
    Ok(())
}

fn list(sandboxes: Vec<SandboxView>, format: Format) -> Result<()> {
    if format.json {
        return output::print_json(&sandboxes);
    }
    let row = |sandbox: SandboxView| {
        let (policy, state) = (sandbox.policy_text(), sandbox.state_text());
        let created = output::time(sandbox.created);
        // A build has no name, and says most by its template.
        let is_build = sandbox.id.starts_with(BUILD_PREFIX);
        let template = sandbox.template.filter(|_| is_build);
        [
            sandbox.id,
            or_dash(sandbox.name.or(template.map(|it| format!("({it})")))),
            sandbox.owner,
            state,
            sandbox.worker,
            policy,
            created,
        ]
    };
    let header = [
        "ID", "NAME", "OWNER", "STATE", "WORKER", "POLICY", "CREATED",
    ];
    output::print_table(header, sandboxes, row)
}

fn inspect(sandbox: SandboxView, format: Format) -> Result<()> {
    if format.json {
        return output::print_json(&sandbox);
    }
    let (policy, state) = (sandbox.policy_text(), sandbox.state_text());
    let is_running = sandbox.state == "running";
    let placement = sandbox.cluster.map(|it| it.fields(is_running));
    let ports = if sandbox.public { "public" } else { "private" };
    let size = |mib: Option<u32>| or_dash(mib.map(units::show_mebibytes));
    let idle = sandbox.idle_seconds.map(Duration::from_secs);
    let idle = idle.map_or("never".into(), |idle| {
        humantime::format_duration(idle).to_string()
    });
    let deadline = sandbox.deadline.map(|at| match sandbox.on_timeout {
        Some(OnTimeout::Freeze) => format!("freeze at {}", output::time(at)),
        _ => format!("kill at {}", output::time(at)),
    });
    let fields = [
        ("id", sandbox.id),
        ("name", or_dash(sandbox.name)),
        ("owner", sandbox.owner),
        ("state", state),
        ("worker", sandbox.worker),
        ("template", or_dash(sandbox.template)),
        ("cpus", or_dash(sandbox.cpus)),
        ("memory", size(sandbox.memory_mib)),
        ("disk", size(sandbox.disk_mib)),
        ("saved", units::show_bytes(sandbox.saved_bytes)),
        ("policy", policy),
        ("ports", ports.into()),
        ("idle", idle),
        ("deadline", or_dash(deadline)),
        ("created", output::time(sandbox.created)),
    ];
    let labels = sandbox.labels.iter();
    let labels = labels.map(|(key, value)| ("label", format!("{key}={value}")));
    let waiting = sandbox.waiting.map(|cause| ("waiting", cause));
    let burst_memory = size(sandbox.burst_memory_mib);
    let burst = sandbox
        .burst_cpus
        .map(|cpus| ("burst", format!("{cpus} CPUs, {burst_memory}")));
    let optional = burst
        .into_iter()
        .chain(waiting)
        .chain(sandbox.volumes.into_iter().map(|it| ("volume", it)))
        .chain(sandbox.networks.into_iter().map(|it| ("network", it)))
        .chain(placement.unwrap_or_default());
    for (field, value) in fields.into_iter().chain(optional).chain(labels) {
        output::print(format!("{field:10}{}", one_line(&value)))?;
    }
    Ok(())
}

impl SandboxView {
    fn state_text(&self) -> String {
        let note = match (&self.waiting, self.paused) {
            (Some(_), _) => " (waiting)",
            (None, Some(_)) => " (paused)",
            (None, None) => "",
        };
        format!("{}{note}", self.state)
    }

    fn policy_text(&self) -> String {
        self.policy.clone().unwrap_or_else(|| "(its own)".into())
    }
}

impl From<wire::Sandbox> for SandboxView {
    fn from(sandbox: wire::Sandbox) -> SandboxView {
        SandboxView {
            id: sandbox.id,
            name: sandbox.name,
            owner: sandbox.owner,
            state: sandbox.phase,
            paused: sandbox.paused_at,
            waiting: sandbox.waiting,
            worker: sandbox.worker,
            template: sandbox.template,
            cpus: sandbox.cpu_count,
            memory_mib: sandbox.memory_mib,
            disk_mib: sandbox.disk_mib,
            burst_cpus: sandbox.burst_cpu_count,
            burst_memory_mib: sandbox.burst_memory_mib,
            saved_bytes: sandbox.saved_bytes,
            policy: sandbox.policy,
            public: sandbox.public,
            idle_seconds: sandbox.idle_timeout,
            deadline: sandbox.deadline,
            on_timeout: sandbox.on_timeout,
            labels: sandbox.metadata,
            volumes: sandbox
                .volume_mounts
                .iter()
                .map(super::volumes::show_mount)
                .collect(),
            networks: sandbox.networks.into_iter().collect(),
            created: sandbox.started_at,
            cluster: sandbox.cluster.map(Placement::from),
        }
    }
}

impl From<wire::Build> for SandboxView {
    fn from(build: wire::Build) -> SandboxView {
        SandboxView {
            id: build.id,
            owner: build.owner,
            state: "building".into(),
            worker: build.worker,
            template: Some(build.template),
            cpus: Some(build.cpu_count),
            memory_mib: Some(build.memory_mib),
            policy: build.policy,
            deadline: Some(build.deadline),
            on_timeout: Some(OnTimeout::Kill),
            created: build.started_at,
            ..SandboxView::default()
        }
    }
}

//! `postern create`.

use std::time::Duration;

use anyhow::Result;
use postern_api::wire::{self, Limit, OnTimeout};
use postern_common::text::one_line;

use super::client::Client;
use super::{output, policy_source, volumes};
use crate::units;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Create {
    #[command(flatten)]
    common: Common,
    /// If a sandbox has that name, print its id and leave it as it is
    #[arg(long, requires = "name")]
    if_missing: bool,
    /// [default: base]
    #[arg(long)]
    template: Option<String>,
    #[command(flatten)]
    size: Size,
    /// Let it use this many CPUs while the host has room
    #[arg(long, value_name = "N")]
    burst_cpus: Option<u32>,
    /// Let it use this much memory while the host has room
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    burst_memory: Option<u32>,
    #[command(flatten)]
    lifecycle: Lifecycle,
}

/// The flags that `create`, `run` and `template build` share.
#[derive(clap::Args)]
pub struct Size {
    /// [default: the template's, at first 2]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// [default: the template's, at first 1G]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub memory: Option<u32>,
    /// No less than the template's, at first 10G
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub disk: Option<u32>,
}

/// The flags that `create` and `fork` share.
#[derive(clap::Args)]
pub struct Lifecycle {
    /// Freeze after this long without a request, connection or attached command [default: 10m]
    #[arg(long, value_name = "DUR|never", value_parser = units::limit)]
    idle: Option<Limit>,
    /// A deadline, counted from now [default: none]
    #[arg(long, value_name = "DUR", value_parser = units::limit)]
    timeout: Option<Limit>,
    /// What happens at the deadline [default: kill]
    #[arg(long, value_parser = ["freeze", "kill"], requires = "timeout")]
    on_timeout: Option<String>,
    /// Save a version this often while it runs
    #[arg(long, value_name = "DUR|never", value_parser = units::limit)]
    snapshot_every: Option<Limit>,
    /// A variable for every command; repeatable
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    env: Vec<(String, String)>,
}

/// The flags that `create`, `fork` and `guard` share.
#[derive(clap::Args)]
pub struct Common {
    /// A name to use in place of the id
    #[arg(long)]
    name: Option<String>,
    /// A file, a stored policy or a preset [default: the gateway's]
    #[arg(long)]
    policy: Option<String>,
    /// Let anyone open its port URLs, without a token
    #[arg(long)]
    public: bool,
    /// A label for `ls` and `kill` to select by; repeatable
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    label: Vec<(String, String)>,
    /// Mount a volume, with :ro read-only; repeatable
    #[arg(long, value_name = "NAME:PATH[:ro]", value_parser = volumes::parse_mount)]
    pub volume: Vec<wire::VolumeMount>,
    /// Join a private network, whose members reach each other as SB.postern.internal; repeatable
    #[arg(long, value_name = "NAME")]
    network: Vec<String>,
}

impl Create {
    pub async fn run(self) -> Result<()> {
        let policy = self.common.policy.clone();
        let asked = self.lifecycle.added_to(self.common.request()?);
        let request = wire::CreateSandbox {
            template: self.template,
            if_missing: self.if_missing,
            cpu_count: self.size.cpus,
            memory_mib: self.size.memory,
            disk_mib: self.size.disk,
            burst_cpu_count: self.burst_cpus,
            burst_memory_mib: self.burst_memory,
            timeout: asked.timeout.or(Some(Limit::NEVER)),
            ..asked
        };
        let client = Client::from_environment()?;
        let sandbox = with_progress(&client, &request).await?;
        policy_source::warn_of_files_secrets(&client, policy.as_deref()).await;
        output::print(sandbox.id)
    }
}

impl Lifecycle {
    pub fn added_to(self, request: wire::CreateSandbox) -> wire::CreateSandbox {
        wire::CreateSandbox {
            idle_timeout: self.idle,
            timeout: self.timeout,
            on_timeout: self.on_timeout.map(|action| match action.as_str() {
                "freeze" => OnTimeout::Freeze,
                _ => OnTimeout::Kill,
            }),
            snapshot_every: self.snapshot_every,
            env_vars: Some(self.env.into_iter().collect()),
            ..request
        }
    }
}

impl Common {
    pub fn policy(&self) -> Option<&str> {
        self.policy.as_deref()
    }

    pub fn request(self) -> Result<wire::CreateSandbox> {
        Ok(wire::CreateSandbox {
            name: self.name,
            policy: policy_source::optional_for_api(self.policy.as_deref())?,
            metadata: Some(self.label.into_iter().collect()),
            volume_mounts: Some(self.volume).filter(|it| !it.is_empty()),
            networks: (!self.network.is_empty()).then(|| self.network.into_iter().collect()),
            network: Some(wire::Network {
                allow_public_traffic: Some(self.public),
                ..wire::Network::default()
            }),
            ..wire::CreateSandbox::default()
        })
    }
}

/// Creates it, and shows the steps of a template that must be built first.
pub async fn with_progress(
    client: &Client,
    request: &wire::CreateSandbox,
) -> Result<wire::Sandbox> {
    tokio::select! {
        response = client.post("/sandboxes", request) => response?.json(),
        never = show_progress(client) => match never {},
    }
}

async fn show_progress(client: &Client) -> std::convert::Infallible {
    let mut shown = None;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let gateway = client.get::<wire::Gateway>("/gateway").await;
        let Some(step) = gateway.ok().and_then(|gateway| gateway.building) else {
            continue;
        };
        if shown.as_ref() != Some(&step) {
            eprintln!("{}", one_line(&step));
            shown = Some(step);
        }
    }
}

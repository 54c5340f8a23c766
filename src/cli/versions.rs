//! The commands for versions, forks and backups.

use anyhow::Result;
use http::Method;
use postern_api::wire;

use super::client::{self, Client, encode, sandbox_path};
use super::create::{Common, Lifecycle};
use super::output::{self, Format};
use super::units::show_bytes;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a version and print its id; the sandbox goes on after a brief pause
    Snapshot {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// Leave the memory out
        #[arg(long)]
        disk_only: bool,
        /// Make it a template too, which outlives the sandbox
        #[arg(long)]
        name: Option<String>,
    },
    /// List a sandbox's versions, newest first
    Versions {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// Delete this version first
        #[arg(long, value_name = "V")]
        rm: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Go back to a version; the present state is kept as one too
    Rollback {
        #[arg(value_name = "SB")]
        sandbox: String,
        #[arg(value_name = "V")]
        version: String,
    },
    /// Keep the disk and boot afresh
    Reset {
        #[arg(value_name = "SB")]
        sandbox: String,
    },
    /// Start copies of a sandbox and print their ids; all start or none does
    Fork(Box<Fork>),
    /// Copy a sandbox to the backup store and print the backup's id
    Backup {
        #[arg(value_name = "SB")]
        sandbox: String,
    },
    /// List the backups in the store, newest first
    Backups(Format),
    /// Start a sandbox from a backup and print its id
    Restore {
        backup: String,
        /// Boot its disk afresh, where its memory cannot be resumed
        #[arg(long)]
        disk_only: bool,
        /// [default: the name that it had, if that is free]
        #[arg(long)]
        name: Option<String>,
    },
}

/// What is not given is the source's.
#[derive(clap::Args)]
pub struct Fork {
    #[arg(value_name = "SB")]
    sandbox: String,
    /// One of its versions [default: the sandbox as it is now]
    #[arg(long, value_name = "V")]
    version: Option<String>,
    /// How many, up to 100
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    count: usize,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    lifecycle: Lifecycle,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        let version_path = |sandbox: &str, version: &str| {
            sandbox_path(sandbox, &format!("/versions/{}", encode(version)))
        };
        match self {
            Command::Snapshot {
                sandbox,
                disk_only,
                name,
            } => {
                let asked = wire::NewVersion { disk_only, name };
                let made = client
                    .submit(Method::POST, &sandbox_path(&sandbox, "/versions"), &asked)
                    .await?;
                output::print(client::json::<wire::Version>(made).await?.id)
            }
            Command::Versions {
                sandbox,
                rm,
                format,
            } => {
                if let Some(version) = rm {
                    client
                        .act(Method::DELETE, &version_path(&sandbox, &version))
                        .await?;
                }
                list_versions(
                    client.get(&sandbox_path(&sandbox, "/versions")).await?,
                    format,
                )
            }
            Command::Rollback { sandbox, version } => client
                .act(
                    Method::POST,
                    &(version_path(&sandbox, &version) + "/rollback"),
                )
                .await
                .map(drop),
            Command::Reset { sandbox } => client
                .act(Method::POST, &sandbox_path(&sandbox, "/reset"))
                .await
                .map(drop),
            Command::Fork(fork) => fork.run(&client).await,
            Command::Backup { sandbox } => {
                let made = client
                    .act(Method::POST, &sandbox_path(&sandbox, "/backups"))
                    .await?;
                let made: wire::Backup = client::json(made).await?;
                eprintln!("Uploaded {}.", show_bytes(made.uploaded_bytes));
                output::print(made.id)
            }
            Command::Backups(format) => list_backups(client.get("/backups").await?, format),
            Command::Restore {
                backup,
                disk_only,
                name,
            } => {
                let path = format!("/backups/{}/restore", encode(&backup));
                let made = client
                    .submit(Method::POST, &path, &wire::NewVersion { disk_only, name })
                    .await?;
                output::print(client::json::<wire::Sandbox>(made).await?.id)
            }
        }
    }
}

impl Fork {
    async fn run(self, client: &Client) -> Result<()> {
        let mut sandbox = self.lifecycle.added_to(self.common.request()?);
        // Without --public it stays as the source is.
        sandbox
            .network
            .take_if(|network| network.allow_public_traffic == Some(false));
        let asked = wire::Fork {
            count: Some(self.count),
            version: self.version,
            sandbox,
        };
        let made = client
            .submit(Method::POST, &sandbox_path(&self.sandbox, "/forks"), &asked)
            .await?;
        let children: Vec<wire::Sandbox> = client::json(made).await?;
        children
            .into_iter()
            .try_for_each(|child| output::print(child.id))
    }
}

fn list_versions(versions: Vec<wire::Version>, format: Format) -> Result<()> {
    if format.json {
        return output::print_listing(&versions);
    }
    let row = |version: wire::Version| {
        [
            version.id,
            output::time(version.created_at),
            format!("{:?}", version.kind).to_lowercase(),
            if version.memory {
                "memory+disk"
            } else {
                "disk"
            }
            .into(),
            show_bytes(version.changed_bytes),
            show_bytes(version.stored_bytes),
            if version.current { "*" } else { "" }.into(),
        ]
    };
    let header = [
        "ID", "CREATED", "KIND", "HOLDS", "CHANGED", "STORED", "CURRENT",
    ];
    output::print_table(header, versions.into_iter().map(row).collect())
}

fn list_backups(backups: Vec<wire::Backup>, format: Format) -> Result<()> {
    if format.json {
        return output::print_listing(&backups);
    }
    let row = |backup: wire::Backup| {
        [
            backup.id,
            backup.name.unwrap_or(backup.sandbox),
            output::time(backup.created_at),
            show_bytes(backup.uploaded_bytes),
        ]
    };
    output::print_table(
        ["ID", "SANDBOX", "CREATED", "UPLOADED"],
        backups.into_iter().map(row).collect(),
    )
}

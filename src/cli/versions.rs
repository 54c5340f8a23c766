//! The commands for versions, forks, backups and the master key.

use anyhow::Result;
use postern_api::wire;
use postern_common::text::one_line;
use postern_versions::backup::{Backup, BackupRemoval};

use super::client::{Client, encode, sandbox_path};
use super::create::{Common, Lifecycle};
use super::output::{self, Format};
use crate::gateway::master_key;
use crate::home::Home;
use crate::units::show_bytes;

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
    /// List the backups in the store, newest first, or remove some
    #[command(args_conflicts_with_subcommands = true)]
    Backups {
        #[command(subcommand)]
        command: Option<BackupsCommand>,
        #[command(flatten)]
        format: Format,
    },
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
    /// Export the key that encrypts secrets and backups
    #[command(subcommand)]
    MasterKey(MasterKeyCommand),
}

#[derive(clap::Subcommand)]
pub enum BackupsCommand {
    /// Remove backups, and the chunks that no other backup shares
    Rm {
        #[arg(value_name = "BACKUP", required = true)]
        backups: Vec<String>,
    },
    /// Delete the chunks that no backup needs, as those of a backup that failed
    Prune,
}

#[derive(clap::Subcommand)]
pub enum MasterKeyCommand {
    /// Print the master key, for keeping elsewhere. Run it as root on the gateway's host
    Export,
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
        // It reads the home, and needs no running gateway.
        if let Command::MasterKey(MasterKeyCommand::Export) = self {
            return export_master_key();
        }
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
                let path = sandbox_path(&sandbox, "/versions");
                let made: wire::Version = client.post(&path, &asked).await?.json()?;
                output::print(made.id)
            }
            Command::Versions {
                sandbox,
                rm,
                format,
            } => {
                if let Some(version) = rm {
                    client.delete(&version_path(&sandbox, &version)).await?;
                }
                let path = sandbox_path(&sandbox, "/versions");
                list_versions(client.get(&path).await?, format)
            }
            Command::Rollback { sandbox, version } => {
                let path = version_path(&sandbox, &version) + "/rollback";
                client.trigger(&path).await.map(drop)
            }
            Command::Reset { sandbox } => client
                .trigger(&sandbox_path(&sandbox, "/reset"))
                .await
                .map(drop),
            Command::Fork(fork) => fork.run(&client).await,
            Command::Backup { sandbox } => {
                let path = sandbox_path(&sandbox, "/backups");
                let made: Backup = client.trigger(&path).await?.json()?;
                eprintln!("Uploaded {}.", show_bytes(made.uploaded_bytes));
                output::print(made.id)
            }
            Command::Backups { command, format } => match command {
                Some(command) => command.run(&client).await,
                None => list_backups(client.get("/backups").await?, format),
            },
            Command::Restore {
                backup,
                disk_only,
                name,
            } => {
                let path = format!("/backups/{}/restore", encode(&backup));
                let asked = wire::NewVersion { disk_only, name };
                let made: wire::Sandbox = client.post(&path, &asked).await?.json()?;
                output::print(made.id)
            }
            Command::MasterKey(_) => unreachable!("handled above"),
        }
    }
}

impl BackupsCommand {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            BackupsCommand::Rm { backups } => {
                for backup in backups {
                    let path = format!("/backups/{}", encode(&backup));
                    report_removal(&client.delete(&path).await?.json()?);
                }
            }
            BackupsCommand::Prune => {
                let removal: BackupRemoval = client.trigger("/backups/prune").await?.json()?;
                report_removal(&removal);
                if removal.unfinished > 0 {
                    eprintln!(
                        "A backup is being made, or died within the last day, so its chunks \
                         cannot be told from unused ones. Prune again later."
                    );
                }
            }
        }
        Ok(())
    }
}

fn report_removal(removal: &BackupRemoval) {
    eprintln!("Freed {}.", show_bytes(removal.freed_bytes));
    if !removal.unreadable.is_empty() {
        eprintln!(
            "Chunks were kept for backups that cannot be read: {}. Remove those, or mend them \
             and run `postern backups prune`.",
            one_line(&removal.unreadable.join(", "))
        );
    }
}

fn export_master_key() -> Result<()> {
    master_key::export(&Home::from_environment(), |hex| {
        output::write_all(std::io::stdout().lock(), hex.as_bytes())?;
        output::write_all(std::io::stdout().lock(), b"\n")
    })?;
    eprintln!(
        "Keep this key away from this host and from the backup store. A new gateway needs it as \
         POSTERN_MASTER_KEY to restore a backup."
    );
    Ok(())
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
        let path = sandbox_path(&self.sandbox, "/forks");
        let children: Vec<wire::Sandbox> = client.post(&path, &asked).await?.json()?;
        children.iter().try_for_each(|it| output::print(&it.id))
    }
}

fn list_versions(versions: Vec<wire::Version>, format: Format) -> Result<()> {
    if format.json {
        return output::print_listing(&versions);
    }
    let row = |version: wire::Version| {
        let memory = if version.memory { "memory+" } else { "" };
        [
            version.id,
            output::time(version.created_at),
            format!("{:?}", version.kind).to_lowercase(),
            format!("{memory}disk"),
            show_bytes(version.changed_bytes),
            show_bytes(version.stored_bytes),
            if version.current { "*" } else { "" }.into(),
        ]
    };
    let header = [
        "ID", "CREATED", "KIND", "HOLDS", "CHANGED", "STORED", "CURRENT",
    ];
    output::print_table(header, versions, row)
}

fn list_backups(backups: Vec<Backup>, format: Format) -> Result<()> {
    if format.json {
        return output::print_listing(&backups);
    }
    for error in backups.iter().filter_map(|backup| backup.error.as_ref()) {
        eprintln!("{}", one_line(error));
    }
    let row = |backup: Backup| {
        let state = match backup.error {
            Some(_) => "unreadable",
            None if backup.encrypted => "encrypted",
            None => "plaintext",
        };
        let kind = if backup.volume { "volume:" } else { "" };
        [
            backup.id,
            format!("{kind}{}", backup.name.unwrap_or(backup.sandbox)),
            output::time(backup.created_at),
            show_bytes(backup.uploaded_bytes),
            state.into(),
        ]
    };
    let header = ["ID", "SANDBOX", "CREATED", "UPLOADED", "STATE"];
    output::print_table(header, backups, row)
}

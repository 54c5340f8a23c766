//! `postern volume`.

use anyhow::Result;
use postern_api::wire;
use postern_common::size;
use postern_versions::backup::Backup;

use super::client::{Client, encode};
use super::output;
use super::owners::ListOptions;
use super::personal::Start;
use crate::units::show_bytes;

/// How many of a volume's sandboxes a table names.
const MAX_NAMED: usize = 3;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an empty volume; `create --volume NAME:PATH` mounts it
    Create {
        name: String,
        /// The most that it may hold [default: 10G]
        #[arg(long, value_parser = parse_size)]
        size: Option<u64>,
    },
    /// List volumes
    Ls(ListOptions),
    /// Delete volumes that no sandbox mounts, with their files
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Copy a volume to the backup store, and print the backup's id
    Backup { name: String },
    /// Make a volume from a backup
    Restore {
        backup: String,
        /// [default: the name that it had]
        #[arg(long)]
        name: Option<String>,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        // As `secret set` does, it may come before the first `guard`.
        let client = match self {
            Command::Create { .. } => Client::find(Start::Always)?,
            _ => Client::from_environment()?,
        };
        let path_of = |name: &str| format!("/volumes/{}", encode(name));
        match self {
            Command::Create { name, size } => {
                let asked = wire::NewVolume {
                    name,
                    size_bytes: size,
                };
                output::print(
                    client
                        .post("/volumes", &asked)
                        .await?
                        .json::<wire::Volume>()?
                        .name,
                )
            }
            Command::Ls(options) => list(&client, options).await,
            Command::Rm { names } => {
                for name in names {
                    client.delete(&path_of(&name)).await?;
                }
                Ok(())
            }
            Command::Backup { name } => {
                let made = client
                    .trigger(&format!("{}/backups", path_of(&name)))
                    .await?;
                output::print(made.json::<Backup>()?.id)
            }
            Command::Restore { backup, name } => {
                let path = format!("/backups/{}/volume", encode(&backup));
                let made = client.post(&path, &wire::RestoreVolume { name }).await?;
                output::print(made.json::<wire::Volume>()?.name)
            }
        }
    }
}

async fn list(client: &Client, options: ListOptions) -> Result<()> {
    let volumes: Vec<wire::Volume> = client.get(&options.owners.added_to("/volumes")).await?;
    if options.format.json {
        return output::print_listing(&volumes);
    }
    let row = |volume: wire::Volume| {
        let others = volume.mounts.len().saturating_sub(MAX_NAMED);
        let named = volume.mounts.into_iter().take(MAX_NAMED);
        let mut users = Vec::from_iter(named.map(|it| it.name.unwrap_or(it.sandbox)));
        users.extend((others > 0).then(|| format!("{others} more")));
        let users = output::or_dash((!users.is_empty()).then(|| users.join(", ")));
        [
            volume.name,
            volume.owner,
            show_bytes(volume.used_bytes),
            show_bytes(volume.size_bytes),
            output::time(volume.created_at),
            users,
        ]
    };
    output::print_table(
        ["NAME", "OWNER", "USED", "SIZE", "CREATED", "MOUNTED BY"],
        volumes,
        row,
    )
}

pub fn parse_mount(text: &str) -> Result<wire::VolumeMount, String> {
    let (rest, read_only) = match text.rsplit_once(':') {
        Some((rest, mode @ ("ro" | "rw"))) => (rest, mode == "ro"),
        _ => (text, false),
    };
    match rest.split_once(':') {
        // A misspelt mode must not give a writable mount.
        Some((name, path)) if !name.is_empty() && path.starts_with('/') && !path.contains(':') => {
            Ok(wire::VolumeMount {
                name: name.into(),
                path: path.into(),
                read_only,
            })
        }
        _ => Err("write it as NAME:/PATH, or NAME:/PATH:ro".into()),
    }
}

pub fn show_mount(mount: &wire::VolumeMount) -> String {
    let mode = if mount.read_only { ":ro" } else { "" };
    format!("{}:{}{mode}", mount.name, mount.path)
}

fn parse_size(text: &str) -> Result<u64, String> {
    size::parse(text).ok_or_else(|| "give a size with its unit, such as 500M or 20G".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_a_name_a_whole_path_and_perhaps_a_mode() {
        for text in ["data:/data", "data:/my data/x:ro"] {
            assert_eq!(show_mount(&parse_mount(text).unwrap()), text);
        }
        assert!(!parse_mount("data:/data:rw").unwrap().read_only);
        for text in [
            "data",
            "data:data",
            ":/data",
            "data:ro",
            "data:/data:readonly",
        ] {
            assert!(parse_mount(text).is_err(), "{text}");
        }
    }
}

//! Finds the folder of the volumes.
//!
//! A `--volume-dir` has a marker, whose id the database keeps. Without it, a share that is not mounted
//! would look like a folder with no volumes, and take new ones.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use postern_common::names::new_id;
use postern_store::Store;
use postern_volumes::{Location, Volumes};

use super::config::Config;
use crate::home::Home;

pub async fn open(config: &Config, home: &Home, store: &Store, is_node: bool) -> Result<Volumes> {
    let own = home.path().join("volumes");
    let known = store.volume_dir_id(None).await?;
    let location = match (&config.volume_dir, known) {
        (Some(folder), Some(id)) => marked(folder, &id),
        (Some(folder), None) => mark(folder, &own, store).await.with_context(|| format!("cannot use --volume-dir {}", folder.display()))?,
        (None, Some(_)) => Location::Missing("this gateway's volumes are in a --volume-dir; give it to `postern up` again".into()),
        (None, None) if is_node => Location::Missing("a cluster's volumes need a filesystem that all nodes mount; give each node --volume-dir".into()),
        (None, None) => Location::Own(own),
    };
    Ok(Volumes::new(
        location,
        config.reserves.disk,
        config.disk_rates.written_bytes,
    ))
}

async fn mark(folder: &Path, own: &Path, store: &Store) -> Result<Location> {
    fs::create_dir_all(folder)?;
    let is_own = own.canonicalize().ok() == Some(folder.canonicalize()?);
    ensure!(
        is_own
            || Volumes::new(Location::Own(own.into()), 0, 0)
                .list(None)?
                .is_empty(),
        "there are volumes in {}; move what it holds there first, with `mv` or `cp -a`",
        own.display()
    );
    let proposal = new_id();
    let marker = folder.join(marker_of(&proposal));
    File::create(&marker)?;
    File::open(folder)?.sync_all()?;
    let id = store
        .volume_dir_id(Some(&proposal))
        .await?
        .unwrap_or_default();
    // Another node was first.
    if id != proposal {
        fs::remove_file(marker)?;
    }
    Ok(marked(folder, &id))
}

fn marked(folder: &Path, id: &str) -> Location {
    Location::Marked {
        folder: folder.into(),
        marker: folder.join(marker_of(id)),
    }
}

fn marker_of(id: &str) -> String {
    format!(".postern-{id}")
}

//! `postern up --check`: finds what would end a start, and changes nothing.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use postern_store::Store;

use super::config::Config;
use super::policy_files::PolicySources;
use super::worker::choose;
use super::{backups, database, ingress};
use crate::home::{self, Home};

pub(super) async fn run(config: &Config, sources: &PolicySources) -> Result<()> {
    sources.load()?;
    if config.worker.is_some() {
        choose(config.worker)?;
    }
    let home = Home::from_environment();
    backups::check(config, &home).await?;
    let url = config.database.as_deref();
    if let Some(url) = url {
        Store::probe(url).await?;
    }
    // Only root can read a home, and others may check their settings.
    if !fs::read_dir(home.path()).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        let is_node = config.backup_store.is_some();
        database::check_identity(url, &home, is_node).await?;
        database::check(url, &home, is_node).await?;
    }
    for file in &config.upstream_ca {
        fs::read(file).with_context(|| format!("cannot read --upstream-ca {}", file.display()))?;
    }
    if let Some(file) = &config.log_file {
        can_append(file).with_context(|| format!("cannot write --log-file {}", file.display()))?;
    }
    can_listen(config.listen).with_context(|| super::cannot_listen(config.listen))?;
    ingress::check(config).await
}

/// Refuses a start that cannot succeed, before it writes anything.
pub(super) async fn before_start(config: &Config, home: &Home) -> Result<()> {
    backups::check(config, home).await?;
    let is_node = config.backup_store.is_some();
    database::check_identity(config.database.as_deref(), home, is_node).await
}

fn can_append(file: &Path) -> io::Result<()> {
    let mut options = OpenOptions::new();
    options.read(true).append(true);
    match options.custom_flags(OFlag::O_NONBLOCK.bits()).open(file) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// The port of the home's own gateway is taken, but that gateway hands it on.
fn can_listen(address: SocketAddr) -> io::Result<()> {
    let url = Home::from_environment().read(home::URL);
    let is_own_port = url.is_ok_and(|url| url.ends_with(&format!(":{}", address.port())));
    match TcpListener::bind(address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && is_own_port => Ok(()),
        bound => bound.map(drop),
    }
}

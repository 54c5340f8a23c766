//! Opening `--backup-store` for this home.

use anyhow::Result;
use postern_backup::Backups;
use postern_store::Store;

use super::config::Config;
use crate::home::Home;

pub(super) async fn open(config: &Config, _home: &Home, _store: &Store) -> Result<Option<Backups>> {
    let open = |url: &String| Backups::open(url, &config.upstream_ca);
    Ok(config.backup_store.as_ref().map(open).transpose()?)
}

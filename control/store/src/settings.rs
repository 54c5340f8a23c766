//! Facts about the database itself: whose it is, and whether it is still the one in use.

use postern_common::names::random_bytes;
use sqlx::{Any, Executor};
use zeroize::Zeroizing;

use crate::engine::Engine;
use crate::sql::{execute, scalar};
use crate::{Result, Store, StoreError};

pub(crate) const MASTER_KEY_CHECK: &str = "master key check";
pub(crate) const HOME: &str = "home";
pub(crate) const MOVED: &str = "moved";
pub(crate) const CLUSTER: &str = "cluster";
const VOLUME_DIR: &str = "volume dir";
const IDENTITY_KEYS: &str = "identity keys";
/// Takes a name and its value.
pub(crate) const PUT: &str = "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";

impl Store {
    /// Ties a server's database to the first home that uses it. Its rows describe files in that
    /// home, and a gateway that lacks them would record them as lost.
    pub async fn claim_for_home(&self, id: &str) -> Result<()> {
        let is_own = self.engine == Engine::Sqlite || self.set_once(HOME, id).await? == id;
        is_own.then_some(()).ok_or(StoreError::OtherHome)
    }

    /// Random bytes that are made once, and are then the same for every gateway on this database.
    pub async fn shared_secret(&self, purpose: &str) -> Result<Zeroizing<Vec<u8>>> {
        let fresh = self.master_key.seal(purpose, &random_bytes::<32>());
        self.master_key
            .open(purpose, &self.set_once(purpose, &fresh).await?)
    }

    /// The id that marks the folder of this database's volumes. The first `proposal` becomes it.
    pub async fn volume_dir_id(&self, proposal: Option<&str>) -> Result<Option<String>> {
        match proposal {
            Some(id) => self.set_once(VOLUME_DIR, id).await.map(Some),
            None => get(&self.pool, VOLUME_DIR).await,
        }
    }

    /// Sealed. The document belongs to the `tenants` crate.
    pub async fn identity_keys(&self) -> Result<Option<String>> {
        get(&self.pool, IDENTITY_KEYS).await
    }

    /// False, with no change, if they are no longer `before`.
    pub async fn replace_identity_keys(&self, before: Option<&str>, sealed: &str) -> Result<bool> {
        let sql = "INSERT INTO settings (name, value) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET value = $2 WHERE settings.value = $3";
        let before = before.unwrap_or_default();
        Ok(execute(&self.pool, sql, &[&IDENTITY_KEYS, &sealed, &before]).await? > 0)
    }

    /// Refuses a wrong key at start-up, before anything is sealed under it.
    pub(crate) async fn check_master_key(&self) -> Result<()> {
        let fresh = self.master_key.seal(MASTER_KEY_CHECK, b"");
        let sealed = self.set_once(MASTER_KEY_CHECK, &fresh).await?;
        let opened = self.master_key.open(MASTER_KEY_CHECK, &sealed);
        opened.map(drop).map_err(|_| StoreError::WrongMasterKey)
    }

    /// A gateway on an outdated copy would delete every version made since.
    pub(crate) async fn check_not_moved(&self) -> Result<()> {
        match get(&self.pool, MOVED).await? {
            Some(_) => Err(StoreError::Moved),
            None => Ok(()),
        }
    }

    /// Returns the value that the setting was first given.
    pub(crate) async fn set_once(&self, name: &str, value: &str) -> Result<String> {
        let sql = "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        execute(&self.pool, sql, &[&name, &value]).await?;
        let first = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        Ok(first.fetch_one(&self.pool).await?)
    }
}

pub(crate) async fn get(
    database: impl Executor<'_, Database = Any>,
    name: &str,
) -> Result<Option<String>> {
    let sql = "SELECT value FROM settings WHERE name = $1";
    Ok(scalar(database, sql, &[&name]).await?)
}

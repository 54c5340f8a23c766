//! Facts about the database itself: whose it is, and whether it is still the one in use.

use crate::engine::Engine;
use crate::{Result, Store, StoreError};

pub(crate) const MASTER_KEY_CHECK: &str = "master key check";
pub(crate) const HOME: &str = "home";
pub(crate) const MOVED: &str = "moved";

impl Store {
    /// Ties a server's database to the first home that uses it. Its rows describe files in that
    /// home, and a gateway that lacks them would record them as lost.
    pub async fn claim_for_home(&self, id: &str) -> Result<()> {
        match self.engine == Engine::Sqlite || self.set_once(HOME, id).await? == id {
            true => Ok(()),
            false => Err(StoreError::OtherHome),
        }
    }

    /// Refuses a wrong key at start-up, before anything is sealed under it.
    pub(crate) async fn check_master_key(&self) -> Result<()> {
        let fresh = self.master_key.seal(MASTER_KEY_CHECK, b"");
        let sealed = self.set_once(MASTER_KEY_CHECK, &fresh).await?;
        match self.master_key.open(MASTER_KEY_CHECK, &sealed) {
            Ok(_) => Ok(()),
            Err(_) => Err(StoreError::WrongMasterKey),
        }
    }

    /// A gateway on an outdated copy would delete every version made since.
    pub(crate) async fn check_not_moved(&self) -> Result<()> {
        match self.setting(MOVED).await? {
            Some(_) => Err(StoreError::Moved),
            None => Ok(()),
        }
    }

    pub(crate) async fn setting(&self, name: &str) -> Result<Option<String>> {
        let value = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        Ok(value.fetch_optional(&self.pool).await?)
    }

    /// Returns the value that the setting was first given.
    pub(crate) async fn set_once(&self, name: &str, value: &str) -> Result<String> {
        sqlx::query("INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(name)
            .bind(value)
            .execute(&self.pool)
            .await?;
        let first = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        Ok(first.fetch_one(&self.pool).await?)
    }
}

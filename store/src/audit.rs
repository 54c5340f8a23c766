//! The record of administrative actions. The entries belong to the `api` crate.

use crate::engine::{Subject, sought};
use crate::{Result, Store};

/// For each key, so that none can push out another's.
const KEPT: i64 = 10_000;

impl Store {
    pub async fn record_action(&self, key: &str, owner: &str, entry: &str) -> Result<()> {
        let mut transaction = self.begin(Subject::Audit).await?;
        sqlx::query(
            "INSERT INTO audit (number, key_id, owner, entry)
             SELECT COALESCE(MAX(number), 0) + 1, $1, $2, $3 FROM audit",
        )
        .bind(key)
        .bind(owner)
        .bind(entry)
        .execute(&mut *transaction)
        .await?;
        sqlx::query(
            "DELETE FROM audit WHERE key_id = $1 AND number <=
               (SELECT number FROM audit WHERE key_id = $1 ORDER BY number DESC LIMIT 1 OFFSET $2)",
        )
        .bind(key)
        .bind(KEPT)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await
    }

    /// The latest entries, oldest first.
    pub async fn actions(&self, owner: Option<&str>, limit: u32) -> Result<Vec<String>> {
        let mut entries: Vec<String> = sqlx::query_scalar(
            "SELECT entry FROM audit WHERE owner = $1 OR $1 = '' ORDER BY number DESC LIMIT $2",
        )
        .bind(sought(owner.unwrap_or_default()))
        .bind(i64::from(limit))
        .fetch_all(&self.pool)
        .await?;
        entries.reverse();
        Ok(entries)
    }
}

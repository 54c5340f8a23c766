//! The record of administrative actions. The entries belong to the `api` crate.

use sqlx::{AnyConnection, AssertSqlSafe};

use crate::engine::{Subject, sought};
use crate::sql::{execute, scalar};
use crate::{Result, Store};

/// For each series of entries, such as one key's, so that none can push out another's.
const KEPT: i64 = 10_000;
/// Deleted keys' entries stay, so the table needs a bound of its own.
const MAX_ENTRIES: i64 = 1_000_000;
const COUNT_EVERY: i64 = 1000;
/// A damaged number may be the largest that there is, or in SQLite text, which sorts after all.
const MAX_NUMBER: i64 = 1 << 62;

impl Store {
    pub async fn record_action(&self, series: &str, owner: &str, entry: &str) -> Result<()> {
        let mut transaction = self.begin(Subject::Audit).await?;
        let last = sqlx::query_scalar(
            "SELECT CAST(COALESCE(MAX(number), 0) AS BIGINT) FROM audit WHERE number < $1",
        );
        let last: i64 = last.bind(MAX_NUMBER).fetch_one(&mut *transaction).await?;
        let number = last + 1;
        let sql = "INSERT INTO audit (number, key_id, owner, entry) VALUES ($1, $2, $3, $4)";
        execute(&mut *transaction, sql, &[&number, &series, &owner, &entry]).await?;
        let sql = "DELETE FROM audit WHERE key_id = $1 AND number <=
               (SELECT number FROM audit WHERE key_id = $1 ORDER BY number DESC LIMIT 1 OFFSET $2)";
        let trimmed = execute(&mut *transaction, sql, &[&series, &KEPT]).await?;
        if number % COUNT_EVERY == 0 {
            if trimmed > 0 {
                tracing::info!(
                    "key {series} has {KEPT} audit entries, so each new one deletes its oldest"
                );
            }
            trim_largest_owner(&mut transaction).await?;
        }
        transaction.commit().await
    }

    pub async fn last_action(&self, series: &str) -> Result<Option<Vec<u8>>> {
        let query = format!(
            "SELECT {} FROM audit WHERE key_id = $1 ORDER BY number DESC LIMIT 1",
            self.as_bytes("entry")
        );
        Ok(scalar(&self.pool, AssertSqlSafe(query), &[&series]).await?)
    }

    /// The latest entries with their numbers, oldest first.
    pub async fn actions(&self, owner: Option<&str>, limit: u32) -> Result<Vec<(i64, Vec<u8>)>> {
        let query = format!(
            "SELECT CAST(number AS BIGINT), {} FROM audit
             WHERE number IS NOT NULL AND (owner = $1 OR $1 = '') ORDER BY audit.number DESC LIMIT $2",
            self.as_bytes("entry")
        );
        let mut entries = sqlx::query_as(AssertSqlSafe(query))
            .bind(sought(owner.unwrap_or_default()))
            .bind(i64::from(limit))
            .fetch_all(&self.pool)
            .await?;
        entries.reverse();
        Ok(entries)
    }
}

async fn trim_largest_owner(connection: &mut AnyConnection) -> Result<()> {
    let count = sqlx::query_scalar("SELECT COUNT(*) FROM audit");
    let count: i64 = count.fetch_one(&mut *connection).await?;
    if count > MAX_ENTRIES {
        let sql = "DELETE FROM audit WHERE number IN (SELECT number FROM audit
               WHERE owner = (SELECT owner FROM audit GROUP BY owner ORDER BY COUNT(*) DESC LIMIT 1)
               ORDER BY number LIMIT $1)";
        // A table from before the bound shrinks gradually.
        let surplus = (count - MAX_ENTRIES).min(2 * COUNT_EVERY);
        let deleted = execute(connection, sql, &[&surplus]).await?;
        tracing::info!(
            "deleted the {deleted} oldest audit entries of the owner with the most: there were over {MAX_ENTRIES}"
        );
    }
    Ok(())
}

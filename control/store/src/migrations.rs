//! Schema versions. A released migration is never edited; add the next one.

use crate::engine::Transaction;
use crate::sql::execute;
use crate::{Result, StoreError};

const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/0001_first.sql"),
    include_str!("../migrations/0002_owners.sql"),
    include_str!("../migrations/0003_nodes.sql"),
    include_str!("../migrations/0004_template_heads.sql"),
    include_str!("../migrations/0005_policy_revisions.sql"),
];

pub(crate) async fn apply(mut transaction: Transaction<'_>) -> Result<()> {
    let sql = "CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)";
    execute(&mut *transaction, sql, &[]).await?;
    let found: i64 = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM migrations")
        .fetch_one(&mut *transaction)
        .await?;
    check_schema(found)?;
    for (version, script) in (1_i64..).zip(MIGRATIONS).filter(|(n, _)| *n > found) {
        sqlx::raw_sql(*script).execute(&mut *transaction).await?;
        let sql = "INSERT INTO migrations (version) VALUES ($1)";
        execute(&mut *transaction, sql, &[&version]).await?;
    }
    transaction.commit().await
}

pub(crate) fn check_schema(found: i64) -> Result<()> {
    let known = MIGRATIONS.len() as i64;
    if found > known {
        return Err(StoreError::NewerSchema { found, known });
    }
    Ok(())
}

//! The version tree. A row is added in the transaction that first points at it and removed in
//! the one that drops the last pointer, so no row is ever unreferenced.

use chrono::Utc;
use sqlx::AnyConnection;

use crate::{Result, Store};

#[derive(Debug, Clone, PartialEq)]
pub struct VersionRow {
    pub id: String,
    pub parent: Option<String>,
    /// The worker that saved its memory; `None` if it is a disk only.
    pub worker: Option<String>,
    pub bytes: i64,
}

impl Store {
    pub async fn versions(&self) -> Result<Vec<VersionRow>> {
        let rows: Vec<(String, Option<String>, Option<String>, i64)> =
            sqlx::query_as("SELECT id, parent, worker, bytes FROM versions")
                .fetch_all(&self.pool)
                .await?;
        let row = |(id, parent, worker, bytes)| VersionRow {
            id,
            parent,
            worker,
            bytes,
        };
        Ok(rows.into_iter().map(row).collect())
    }
}

pub(crate) async fn insert(connection: &mut AnyConnection, version: &VersionRow) -> Result<()> {
    sqlx::query(
        "INSERT INTO versions (id, parent, worker, bytes, created_at) VALUES ($1, $2, $3, $4, $5)",
    )
    .bind(&version.id)
    .bind(version.parent.clone())
    .bind(version.worker.clone())
    .bind(version.bytes)
    .bind(Utc::now().timestamp_millis())
    .execute(connection)
    .await?;
    Ok(())
}

/// Deletes `tip` and then its ancestors for as long as nothing needs them. Returns their ids.
pub(crate) async fn release(
    connection: &mut AnyConnection,
    mut tip: Option<String>,
) -> Result<Vec<String>> {
    let mut released = Vec::new();
    while let Some(id) = tip {
        let parent: Option<Option<String>> = sqlx::query_scalar(
            "DELETE FROM versions WHERE id = $1
               AND NOT EXISTS (SELECT 1 FROM versions WHERE parent = $1)
               AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE version = $1)
               AND NOT EXISTS (SELECT 1 FROM templates WHERE version = $1)
             RETURNING parent",
        )
        .bind(&id)
        .fetch_optional(&mut *connection)
        .await?;
        let Some(parent) = parent else { break };
        released.push(id);
        tip = parent;
    }
    Ok(released)
}

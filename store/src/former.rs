//! The latest sandboxes that ended. Their log records outlive them, and a guarded command's are
//! mostly read once it has exited.

use chrono::Utc;
use sqlx::AnyConnection;

use crate::engine::sought;
use crate::{Result, Store};

const KEPT: i64 = 1000;

#[derive(Debug, Clone, PartialEq)]
pub struct FormerSandbox {
    pub id: String,
    pub name: Option<String>,
    pub policy: String,
    pub owner: String,
}

impl Store {
    /// The latest sandbox that ended with this id or name.
    pub async fn former_sandbox(&self, reference: &str) -> Result<Option<FormerSandbox>> {
        let row = sqlx::query_as(
            "SELECT id, name, policy, owner FROM former_sandboxes WHERE id = $1 OR name = $1
             ORDER BY ended_at DESC LIMIT 1",
        );
        let row = row
            .bind(sought(reference))
            .fetch_optional(&self.pool)
            .await?;
        Ok(row.map(|(id, name, policy, owner)| FormerSandbox {
            id,
            name,
            policy,
            owner,
        }))
    }

    pub async fn former_ids(&self, owner: &str) -> Result<Vec<String>> {
        let ids = sqlx::query_scalar("SELECT id FROM former_sandboxes WHERE owner = $1");
        Ok(ids.bind(sought(owner)).fetch_all(&self.pool).await?)
    }
}

pub(crate) async fn remember(
    connection: &mut AnyConnection,
    sandbox: &FormerSandbox,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO former_sandboxes (id, name, policy, ended_at, owner) VALUES ($1, $2, $3, $4, $5)",
    )
    .bind(&sandbox.id)
    .bind(sandbox.name.clone())
    .bind(&sandbox.policy)
    .bind(Utc::now().timestamp_millis())
    .bind(&sandbox.owner)
    .execute(&mut *connection)
    .await?;
    sqlx::query(
        "DELETE FROM former_sandboxes WHERE ended_at <
           (SELECT ended_at FROM former_sandboxes ORDER BY ended_at DESC LIMIT 1 OFFSET $1)",
    )
    .bind(KEPT)
    .execute(connection)
    .await?;
    Ok(())
}

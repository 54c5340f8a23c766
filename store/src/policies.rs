//! Named policies.

use chrono::{DateTime, Utc};
use sqlx::AssertSqlSafe;

use crate::engine::sought;
use crate::{Keys, Result, Store, time_from};

#[derive(Debug, Clone, PartialEq)]
pub struct PolicyRow {
    pub name: String,
    pub document: String,
    pub updated_at: DateTime<Utc>,
}

impl Store {
    pub async fn put_policy(&self, policy: &PolicyRow) -> Result<()> {
        sqlx::query(
            "INSERT INTO policies (name, document, updated_at) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE SET document = $2, updated_at = $3",
        )
        .bind(&policy.name)
        .bind(&policy.document)
        .bind(policy.updated_at.timestamp_millis())
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub async fn policies(&self) -> Result<Vec<PolicyRow>> {
        self.policies_named(&Keys::All).await
    }

    pub async fn policies_named(&self, names: &Keys) -> Result<Vec<PolicyRow>> {
        let (condition, names) = names.as_condition("name");
        let rows: Vec<(String, String, i64)> = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT name, document, updated_at FROM policies WHERE {condition} ORDER BY name"
        )))
        .bind(names)
        .fetch_all(&self.pool)
        .await?;
        let row = |(name, document, updated_at)| PolicyRow {
            name,
            document,
            updated_at: time_from(updated_at),
        };
        Ok(rows.into_iter().map(row).collect())
    }

    pub async fn delete_policy(&self, name: &str) -> Result<()> {
        sqlx::query("DELETE FROM policies WHERE name = $1")
            .bind(sought(name))
            .execute(&self.pool)
            .await?;
        Ok(())
    }
}

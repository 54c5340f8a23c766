//! Named policies.

use chrono::{DateTime, Utc};
use sqlx::AssertSqlSafe;

use crate::engine::sought;
use crate::{Keys, Result, Store, StoreError, time_from};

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

    /// Those of these names that a policy has.
    pub async fn policy_names(&self, names: &Keys) -> Result<Vec<String>> {
        let (condition, names) = names.as_condition("name");
        let query = format!("SELECT name FROM policies WHERE {condition} ORDER BY name");
        let names = sqlx::query_scalar(AssertSqlSafe(query)).bind(names);
        Ok(names.fetch_all(&self.pool).await?)
    }

    /// One at a time, so that a row which is [damaged](StoreError::Damaged) fails alone.
    pub async fn policy(&self, name: &str) -> Result<Option<PolicyRow>> {
        let row = sqlx::query_as("SELECT document, updated_at FROM policies WHERE name = $1");
        match row.bind(sought(name)).fetch_optional(&self.pool).await {
            Ok(row) => Ok(row.map(|(document, updated_at)| PolicyRow {
                name: name.to_owned(),
                document,
                updated_at: time_from(updated_at),
            })),
            Err(sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_)) => {
                Err(StoreError::Damaged(format!("policy {name:?}")))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub async fn policies(&self) -> Result<Vec<PolicyRow>> {
        let mut rows = Vec::new();
        for name in self.policy_names(&Keys::All).await? {
            rows.extend(self.policy(&name).await?);
        }
        Ok(rows)
    }

    pub async fn delete_policy(&self, name: &str) -> Result<()> {
        sqlx::query("DELETE FROM policies WHERE name = $1")
            .bind(sought(name))
            .execute(&self.pool)
            .await?;
        Ok(())
    }
}

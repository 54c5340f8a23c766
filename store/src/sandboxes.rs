//! Sandboxes. The documents in a row belong to the `sandboxes` crate and are opaque here.

use chrono::{DateTime, Utc};
use sqlx::Row;
use sqlx::any::AnyRow;
use zeroize::Zeroizing;

use crate::engine::Subject;
use crate::{FormerSandbox, Result, Store, StoreError, former, time_from, versions};

pub struct SandboxRow {
    pub id: String,
    pub name: Option<String>,
    pub version: String,
    /// Whether a worker may hold changes that `version` lacks.
    pub running: bool,
    pub settings: String,
    pub policy: String,
    pub egress: String,
    pub tokens: Tokens,
    pub created_at: DateTime<Utc>,
}

/// Sealed at rest. Deliberately lacks `Debug`.
pub struct Tokens {
    pub traffic: Zeroizing<String>,
    pub access: Zeroizing<String>,
}

impl Store {
    pub async fn insert_sandbox(&self, sandbox: &SandboxRow) -> Result<()> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let inserted = sqlx::query(
            "INSERT INTO sandboxes (id, name, version, running, settings, policy, egress,
                                    traffic_token, access_token, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        )
        .bind(&sandbox.id)
        .bind(sandbox.name.clone())
        .bind(&sandbox.version)
        .bind(i64::from(sandbox.running))
        .bind(&sandbox.settings)
        .bind(&sandbox.policy)
        .bind(&sandbox.egress)
        .bind(self.seal_token("traffic_token", &sandbox.id, &sandbox.tokens.traffic))
        .bind(self.seal_token("access_token", &sandbox.id, &sandbox.tokens.access))
        .bind(sandbox.created_at.timestamp_millis())
        .execute(&mut *transaction)
        .await;
        match inserted {
            Ok(_) => transaction.commit().await,
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
                Err(StoreError::NameTaken)
            }
            Err(error) => Err(error.into()),
        }
    }

    pub async fn sandboxes(&self) -> Result<Vec<SandboxRow>> {
        let rows = sqlx::query("SELECT * FROM sandboxes")
            .fetch_all(&self.pool)
            .await?;
        rows.iter().map(|row| self.sandbox_from(row)).collect()
    }

    pub async fn set_running(&self, id: &str, running: bool) -> Result<()> {
        sqlx::query("UPDATE sandboxes SET running = $2 WHERE id = $1")
            .bind(id)
            .bind(i64::from(running))
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub async fn set_sandbox_policy(&self, id: &str, policy: &str) -> Result<()> {
        self.update("UPDATE sandboxes SET policy = $2 WHERE id = $1", id, policy)
            .await
    }

    pub async fn set_sandbox_settings(&self, id: &str, settings: &str) -> Result<()> {
        let statement = "UPDATE sandboxes SET settings = $2 WHERE id = $1";
        self.update(statement, id, settings).await
    }

    pub async fn set_egress_state(&self, id: &str, egress: &str) -> Result<()> {
        self.update("UPDATE sandboxes SET egress = $2 WHERE id = $1", id, egress)
            .await
    }

    pub async fn set_traffic_token(&self, id: &str, token: &str) -> Result<()> {
        let sealed = self.seal_token("traffic_token", id, token);
        let statement = "UPDATE sandboxes SET traffic_token = $2 WHERE id = $1";
        self.update(statement, id, &sealed).await
    }

    pub async fn set_access_token(&self, id: &str, token: &str) -> Result<()> {
        let sealed = self.seal_token("access_token", id, token);
        let statement = "UPDATE sandboxes SET access_token = $2 WHERE id = $1";
        self.update(statement, id, &sealed).await
    }

    /// Deletes the sandbox's row, if it has one, and its list of versions, and remembers it for a while.
    /// Returns the versions that are no longer needed.
    pub async fn delete_sandbox(&self, sandbox: &FormerSandbox) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        former::remember(&mut transaction, sandbox).await?;
        let tip: Option<String> =
            sqlx::query_scalar("DELETE FROM sandboxes WHERE id = $1 RETURNING version")
                .bind(&sandbox.id)
                .fetch_optional(&mut *transaction)
                .await?;
        let own: Vec<String> =
            sqlx::query_scalar("UPDATE versions SET listed = 0 WHERE sandbox = $1 RETURNING id")
                .bind(&sandbox.id)
                .fetch_all(&mut *transaction)
                .await?;
        let released = versions::release(&mut transaction, own.into_iter().chain(tip)).await?;
        transaction.commit().await?;
        Ok(released)
    }

    async fn update(&self, statement: &'static str, id: &str, value: &str) -> Result<()> {
        let query = sqlx::query(statement).bind(id).bind(value);
        query.execute(&self.pool).await?;
        Ok(())
    }

    fn seal_token(&self, column: &str, id: &str, token: &str) -> String {
        self.master_key.seal(&purpose(column, id), token.as_bytes())
    }

    fn sandbox_from(&self, row: &AnyRow) -> Result<SandboxRow> {
        let id: String = row.try_get("id")?;
        let token = |column: &str| -> Result<Zeroizing<String>> {
            let sealed: String = row.try_get(column)?;
            let plain = self.master_key.open(&purpose(column, &id), &sealed)?;
            Ok(Zeroizing::new(String::from_utf8_lossy(&plain).into_owned()))
        };
        Ok(SandboxRow {
            name: row.try_get("name")?,
            version: row.try_get("version")?,
            running: row.try_get::<i64, _>("running")? != 0,
            settings: row.try_get("settings")?,
            policy: row.try_get("policy")?,
            egress: row.try_get("egress")?,
            tokens: Tokens {
                traffic: token("traffic_token")?,
                access: token("access_token")?,
            },
            created_at: time_from(row.try_get("created_at")?),
            id,
        })
    }
}

fn purpose(column: &str, id: &str) -> String {
    format!("{column} of sandbox {id}")
}

//! Sandboxes. The documents in a row belong to the `sandboxes` crate and are opaque here.

use chrono::{DateTime, Utc};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};
use zeroize::Zeroizing;

use crate::damage::{UNNAMED_SANDBOX, text_or_empty};
use crate::engine::Subject;
use crate::{
    FormerSandbox, Result, Store, StoreError, former, outdated_if_dangling, time_from, versions,
};

const BOTH_KINDS: [&str; 2] = ["sandboxes", "guards"];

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

/// Sealed at rest, and empty if that seal is broken. Deliberately lacks `Debug`.
pub struct Tokens {
    pub traffic: Zeroizing<String>,
    pub access: Zeroizing<String>,
}

impl Store {
    pub async fn insert_sandbox(&self, sandbox: &SandboxRow) -> Result<()> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let inserted = sqlx::query(
            "INSERT INTO sandboxes (id, name, version, running, settings, policy, egress,
                                    traffic_token, access_token, created_at, node)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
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
        .bind(self.node())
        .execute(&mut *transaction)
        .await;
        match inserted {
            Ok(_) => transaction.commit().await,
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
                Err(StoreError::NameTaken)
            }
            Err(error) => Err(outdated_if_dangling(error)),
        }
    }

    pub async fn sandboxes(&self) -> Result<Vec<SandboxRow>> {
        let columns = self.sandbox_columns();
        let query = AssertSqlSafe(format!("SELECT {columns} FROM sandboxes"));
        let rows = sqlx::query(query).fetch_all(&self.pool).await?;
        Ok(rows
            .iter()
            .filter_map(|row| self.sandbox_from(row))
            .collect())
    }

    pub async fn set_running(&self, id: &str, running: bool) -> Result<()> {
        // A change to versions, since it says whether a live disk counts.
        let mut transaction = self.begin(Subject::Versions).await?;
        let updated = sqlx::query(
            "UPDATE sandboxes SET running = $2 WHERE id = $1 AND COALESCE(node, '') = $3",
        )
        .bind(id)
        .bind(i64::from(running))
        .bind(self.node().unwrap_or_default())
        .execute(&mut *transaction)
        .await?;
        self.check_owned(updated.rows_affected())?;
        transaction.commit().await
    }

    pub async fn set_sandbox_policy(&self, id: &str, policy: &str) -> Result<()> {
        self.update(&BOTH_KINDS, "policy", id, policy).await
    }

    pub async fn set_sandbox_settings(&self, id: &str, settings: &str) -> Result<()> {
        self.update(&BOTH_KINDS, "settings", id, settings).await
    }

    pub async fn set_egress_state(&self, id: &str, egress: &str) -> Result<()> {
        self.update(&["sandboxes"], "egress", id, egress).await
    }

    pub async fn set_traffic_token(&self, id: &str, token: &str) -> Result<()> {
        let sealed = self.seal_token("traffic_token", id, token);
        self.update(&BOTH_KINDS, "traffic_token", id, &sealed).await
    }

    pub async fn set_access_token(&self, id: &str, token: &str) -> Result<()> {
        let sealed = self.seal_token("access_token", id, token);
        self.update(&BOTH_KINDS, "access_token", id, &sealed).await
    }

    /// Deletes the sandbox's row, if it has one, and its list of versions, and remembers it for a while.
    /// Returns the versions that are no longer needed.
    pub async fn delete_sandbox(&self, sandbox: &FormerSandbox) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let foreign =
            sqlx::query("SELECT 1 FROM sandboxes WHERE id = $1 AND COALESCE(node, '') <> $2");
        let foreign = foreign
            .bind(&sandbox.id)
            .bind(self.node().unwrap_or_default());
        if foreign.fetch_optional(&mut *transaction).await?.is_some() {
            return Err(StoreError::NotHere);
        }
        former::remember(&mut transaction, sandbox).await?;
        let guard = sqlx::query("DELETE FROM guards WHERE id = $1").bind(&sandbox.id);
        guard.execute(&mut *transaction).await?;
        let stranded: Vec<String> =
            sqlx::query_scalar("DELETE FROM strandings WHERE sandbox = $1 RETURNING version")
                .bind(&sandbox.id)
                .fetch_all(&mut *transaction)
                .await?;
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
        let tips = own.into_iter().chain(tip).chain(stranded);
        let released = versions::release(&mut transaction, tips).await?;
        transaction.commit().await?;
        Ok(released)
    }

    async fn update(&self, tables: &[&str], column: &str, id: &str, value: &str) -> Result<()> {
        for table in tables {
            let updated = sqlx::query(AssertSqlSafe(format!(
                "UPDATE {table} SET {column} = $2 WHERE id = $1 AND COALESCE(node, '') = $3"
            )))
            .bind(id)
            .bind(value)
            .bind(self.node().unwrap_or_default())
            .execute(&self.pool)
            .await?;
            if updated.rows_affected() > 0 {
                return Ok(());
            }
        }
        self.check_owned(0)
    }

    /// A gateway on its own has no row for a guarded command.
    fn check_owned(&self, rows: u64) -> Result<()> {
        match rows == 0 && self.node().is_some() {
            true => Err(StoreError::NotHere),
            false => Ok(()),
        }
    }

    pub(crate) fn seal_token(&self, column: &str, id: &str, token: &str) -> String {
        self.master_key.seal(&purpose(column, id), token.as_bytes())
    }

    /// SQL for what [`Store::sandbox_from`] reads.
    pub(crate) fn sandbox_columns(&self) -> String {
        let texts = [
            "id",
            "name",
            "version",
            "settings",
            "policy",
            "egress",
            "traffic_token",
            "access_token",
        ];
        let texts = texts.map(|column| format!("{} AS {column}", self.as_bytes(column)));
        let numbers = ["running", "created_at"].map(|it| format!("CAST({it} AS BIGINT) AS {it}"));
        [texts.join(", "), numbers.join(", ")].join(", ")
    }

    /// What cannot be read of a row is left empty. `None` if that is its id.
    pub(crate) fn sandbox_from(&self, row: &AnyRow) -> Option<SandboxRow> {
        let text = |column: &str| text_or_empty(row.try_get(column).unwrap_or_default());
        let id = text("id");
        if id.is_empty() {
            self.report_damage(UNNAMED_SANDBOX, &text("name"), "its id is not text");
            return None;
        }
        let token = |column: &str| {
            let plain = self.master_key.open(&purpose(column, &id), &text(column));
            Zeroizing::new(String::from_utf8_lossy(&plain.unwrap_or_default()).into_owned())
        };
        Some(SandboxRow {
            name: Some(text("name")).filter(|name| !name.is_empty()),
            version: text("version"),
            running: row.try_get::<i64, _>("running").ok() != Some(0),
            settings: text("settings"),
            policy: text("policy"),
            egress: text("egress"),
            tokens: Tokens {
                traffic: token("traffic_token"),
                access: token("access_token"),
            },
            created_at: time_from(row.try_get("created_at").unwrap_or_default()),
            id,
        })
    }
}

fn purpose(column: &str, id: &str) -> String {
    format!("{column} of sandbox {id}")
}

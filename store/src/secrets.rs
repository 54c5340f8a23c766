//! Secrets, sealed together with the hosts that they may be sent to.

use chrono::{DateTime, Utc};
use sqlx::AssertSqlSafe;
use zeroize::Zeroizing;

use crate::engine::sought;
use crate::{Keys, Result, Store, time_from};

/// Deliberately lacks `Debug`.
pub struct SecretRow {
    pub name: String,
    /// Host patterns, which contain no spaces.
    pub hosts: Vec<String>,
    /// Where the value is read from. The store only keeps this text.
    pub source: String,
    pub value: Zeroizing<Vec<u8>>,
    pub updated_at: DateTime<Utc>,
    /// Belongs to the `sandboxes` crate.
    pub details: String,
}

impl Store {
    pub async fn put_secret(&self, secret: &SecretRow) -> Result<()> {
        let hosts = secret.hosts.join(" ");
        let sealed = self.master_key.seal(
            &purpose(&secret.name, &hosts, &secret.source),
            &secret.value,
        );
        sqlx::query(
            "INSERT INTO secrets (name, hosts, source, sealed, updated_at, details)
             VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (name)
             DO UPDATE SET hosts = $2, source = $3, sealed = $4, updated_at = $5, details = $6",
        )
        .bind(&secret.name)
        .bind(hosts)
        .bind(&secret.source)
        .bind(sealed)
        .bind(secret.updated_at.timestamp_millis())
        .bind(&secret.details)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    /// Gives it a new value, unless it has been changed or deleted since `last_updated`.
    pub async fn renew_secret(
        &self,
        secret: &SecretRow,
        last_updated: DateTime<Utc>,
    ) -> Result<bool> {
        let purpose = purpose(&secret.name, &secret.hosts.join(" "), &secret.source);
        let renewed = sqlx::query(
            "UPDATE secrets SET sealed = $2, updated_at = $3 WHERE name = $1 AND updated_at = $4",
        )
        .bind(&secret.name)
        .bind(self.master_key.seal(&purpose, &secret.value))
        .bind(secret.updated_at.timestamp_millis())
        .bind(last_updated.timestamp_millis())
        .execute(&self.pool)
        .await?;
        Ok(renewed.rows_affected() > 0)
    }

    pub async fn secrets(&self) -> Result<Vec<SecretRow>> {
        self.secrets_named(&Keys::All).await
    }

    pub async fn secrets_named(&self, names: &Keys) -> Result<Vec<SecretRow>> {
        let (condition, names) = names.as_condition("name");
        let rows: Vec<(String, String, String, String, i64, String)> =
            sqlx::query_as(AssertSqlSafe(format!(
                "SELECT name, hosts, source, sealed, updated_at, details FROM secrets
             WHERE {condition} ORDER BY name"
            )))
            .bind(names)
            .fetch_all(&self.pool)
            .await?;
        rows.into_iter()
            .map(|(name, hosts, source, sealed, updated_at, details)| {
                Ok(SecretRow {
                    value: self
                        .master_key
                        .open(&purpose(&name, &hosts, &source), &sealed)?,
                    hosts: hosts.split_whitespace().map(str::to_owned).collect(),
                    updated_at: time_from(updated_at),
                    name,
                    source,
                    details,
                })
            })
            .collect()
    }

    pub async fn delete_secret(&self, name: &str) -> Result<()> {
        sqlx::query("DELETE FROM secrets WHERE name = $1")
            .bind(sought(name))
            .execute(&self.pool)
            .await?;
        Ok(())
    }
}

/// Covers the hosts and the source, so that editing the database cannot redirect a secret.
fn purpose(name: &str, hosts: &str, source: &str) -> String {
    format!("secret {name} for {hosts}\nfrom {source}")
}

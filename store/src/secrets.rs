//! Secrets, sealed together with the hosts that they may be sent to.

use chrono::{DateTime, Utc};
use zeroize::Zeroizing;

use crate::engine::sought;
use crate::{Result, Store, time_from};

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

    pub async fn secrets(&self) -> Result<Vec<SecretRow>> {
        let rows: Vec<(String, String, String, String, i64, String)> = sqlx::query_as(
            "SELECT name, hosts, source, sealed, updated_at, details FROM secrets ORDER BY name",
        )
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

//! API keys, kept only as hashes. Keys are long and random, so a plain hash is enough.

use chrono::Utc;
use ring::digest::{SHA256, digest};
use zeroize::Zeroizing;

use crate::engine::{Subject, sought};
use crate::{Result, Store, hex, random_bytes};

pub enum KeyHolder {
    /// It has the gateway's own key.
    Admin,
    /// It has a key that was made with these details, which belong to the `api` crate.
    Scoped(String),
}

impl Store {
    /// A new key, in the shape that older E2B SDKs insist on. It works once added.
    pub fn generate_api_key() -> Zeroizing<String> {
        Zeroizing::new(format!("e2b_{}", hex(&random_bytes::<20>())))
    }

    /// Makes `key` the gateway's own, in place of any earlier one.
    pub async fn set_admin_key(&self, key: &str) -> Result<()> {
        let mut transaction = self.begin(Subject::Keys).await?;
        sqlx::query(
            "DELETE FROM api_keys WHERE id IS NULL AND hash <> $1 AND COALESCE(node, '') = $2",
        )
        .bind(hash(key.as_bytes()))
        .bind(self.node().unwrap_or_default())
        .execute(&mut *transaction)
        .await?;
        sqlx::query(
            "INSERT INTO api_keys (hash, created_at, node) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        )
        .bind(hash(key.as_bytes()))
        .bind(Utc::now().timestamp_millis())
        .bind(self.node())
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await
    }

    pub async fn is_api_key(&self, presented: &[u8]) -> Result<bool> {
        Ok(self.key_holder(presented).await?.is_some())
    }

    pub async fn key_holder(&self, presented: &[u8]) -> Result<Option<KeyHolder>> {
        let details: Option<Option<String>> =
            sqlx::query_scalar("SELECT details FROM api_keys WHERE hash = $1")
                .bind(hash(presented))
                .fetch_optional(&self.pool)
                .await?;
        Ok(details.map(|details| details.map_or(KeyHolder::Admin, KeyHolder::Scoped)))
    }

    pub async fn add_key(&self, key: &str, id: &str, details: &str) -> Result<()> {
        sqlx::query("INSERT INTO api_keys (hash, created_at, id, details) VALUES ($1, $2, $3, $4)")
            .bind(hash(key.as_bytes()))
            .bind(Utc::now().timestamp_millis())
            .bind(id)
            .bind(details)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// The details of the scoped keys, oldest first.
    pub async fn keys(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT details FROM api_keys WHERE id IS NOT NULL ORDER BY created_at",
        );
        Ok(query.fetch_all(&self.pool).await?)
    }

    pub async fn key_ids(&self) -> Result<Vec<String>> {
        let ids = sqlx::query_scalar("SELECT id FROM api_keys WHERE id IS NOT NULL");
        Ok(ids.fetch_all(&self.pool).await?)
    }

    pub async fn has_key(&self, id: &str) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM api_keys WHERE id = $1").bind(sought(id));
        Ok(query.fetch_optional(&self.pool).await?.is_some())
    }

    /// Whether there was one.
    pub async fn delete_key(&self, id: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM api_keys WHERE id = $1").bind(sought(id));
        Ok(query.execute(&self.pool).await?.rows_affected() > 0)
    }
}

fn hash(key: &[u8]) -> String {
    format!("sha256:{}", hex(digest(&SHA256, key).as_ref()))
}

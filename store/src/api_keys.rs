//! API keys, kept only as hashes. Keys are long and random, so a plain hash is enough.

use chrono::Utc;
use ring::digest::{SHA256, digest};
use zeroize::Zeroizing;

use crate::{Result, Store, hex, random_bytes};

impl Store {
    /// A new key, in the shape that older E2B SDKs insist on. It works once added.
    pub fn generate_api_key() -> Zeroizing<String> {
        Zeroizing::new(format!("e2b_{}", hex(&random_bytes::<20>())))
    }

    /// Makes `key` the only valid key.
    pub async fn set_admin_key(&self, key: &str) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        sqlx::query("DELETE FROM api_keys WHERE hash <> $1")
            .bind(hash(key.as_bytes()))
            .execute(&mut *transaction)
            .await?;
        sqlx::query(
            "INSERT INTO api_keys (hash, created_at) VALUES ($1, $2) ON CONFLICT DO NOTHING",
        )
        .bind(hash(key.as_bytes()))
        .bind(Utc::now().timestamp_millis())
        .execute(&mut *transaction)
        .await?;
        Ok(transaction.commit().await?)
    }

    pub async fn is_api_key(&self, presented: &[u8]) -> Result<bool> {
        let row = sqlx::query("SELECT 1 FROM api_keys WHERE hash = $1")
            .bind(hash(presented))
            .fetch_optional(&self.pool)
            .await?;
        Ok(row.is_some())
    }
}

fn hash(key: &[u8]) -> String {
    format!("sha256:{}", hex(digest(&SHA256, key).as_ref()))
}

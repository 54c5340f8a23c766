//! API keys, kept only as hashes. Keys are long and random, so a plain hash is enough.

use chrono::Utc;
use postern_common::names::random_bytes;
use ring::digest::{SHA256, digest};
use sqlx::AssertSqlSafe;
use zeroize::Zeroizing;

use crate::damage::lossy_text;
use crate::engine::{Engine, Subject, sought};
use crate::sql::{Values, execute};
use crate::{Result, Store};

pub enum KeyHolder {
    /// It has the gateway's own key.
    Admin,
    Scoped(KeyRow),
}

/// A key's id, and its details, which belong to the `tenants` crate and may be damaged.
type KeyRow = (String, Vec<u8>);

impl Store {
    /// A new key, in the shape that older E2B SDKs insist on. It works once added.
    pub fn generate_api_key() -> Zeroizing<String> {
        Zeroizing::new(format!("e2b_{}", hex::encode(random_bytes::<20>())))
    }

    /// Makes `key` the gateway's own, in place of any earlier one.
    pub async fn set_admin_key(&self, key: &str) -> Result<()> {
        let hash = hash(key.as_bytes());
        let mut transaction = self.begin(Subject::Keys).await?;
        let sql =
            "DELETE FROM api_keys WHERE id IS NULL AND hash <> $1 AND COALESCE(node, '') = $2";
        let values: Values = &[&hash, &self.node().unwrap_or_default()];
        execute(&mut *transaction, sql, values).await?;
        let sql = "INSERT INTO api_keys (hash, created_at, node) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        let values: Values = &[&hash, &Utc::now().timestamp_millis(), &self.node()];
        execute(&mut *transaction, sql, values).await?;
        transaction.commit().await
    }

    pub async fn is_api_key(&self, presented: &[u8]) -> Result<bool> {
        Ok(self.key_holder(presented).await?.is_some())
    }

    pub async fn key_holder(&self, presented: &[u8]) -> Result<Option<KeyHolder>> {
        self.holder_of_hash(&hash(presented)).await
    }

    /// A token that stands for `key` in one `purpose`, for as long as that key lasts.
    pub fn token_for_key(&self, key: &[u8], purpose: &str) -> String {
        self.master_key.seal(purpose, hash(key).as_bytes())
    }

    pub async fn token_holder(&self, token: &str, purpose: &str) -> Result<Option<KeyHolder>> {
        match self.master_key.open(purpose, token) {
            Ok(hash) => self.holder_of_hash(&String::from_utf8_lossy(&hash)).await,
            Err(_) => Ok(None),
        }
    }

    async fn holder_of_hash(&self, hash: &str) -> Result<Option<KeyHolder>> {
        let query = format!(
            "SELECT CAST(CASE WHEN id IS NULL AND details IS NULL THEN 1 ELSE 0 END AS BIGINT), {}, {}
             FROM api_keys WHERE hash = $1",
            self.as_bytes("id"),
            self.as_bytes("details")
        );
        let query = sqlx::query_as(AssertSqlSafe(query)).bind(hash);
        let row: Option<(i64, _, _)> = query.fetch_optional(&self.pool).await?;
        // A scoped key that has lost one column must not become the admin's.
        Ok(row.map(|(is_admin, id, details)| match is_admin {
            1 => KeyHolder::Admin,
            _ => KeyHolder::Scoped((lossy_text(id), details)),
        }))
    }

    pub async fn add_key(&self, key: &str, id: &str, details: &str) -> Result<()> {
        let sql = "INSERT INTO api_keys (hash, created_at, id, details) VALUES ($1, $2, $3, $4)";
        let values: Values = &[
            &hash(key.as_bytes()),
            &Utc::now().timestamp_millis(),
            &id,
            &details,
        ];
        execute(&self.pool, sql, values).await?;
        Ok(())
    }

    /// The scoped keys, oldest first.
    pub async fn keys(&self) -> Result<Vec<KeyRow>> {
        let query = format!(
            "SELECT {}, {} FROM api_keys WHERE id IS NOT NULL ORDER BY created_at",
            self.as_bytes("id"),
            self.as_bytes("details")
        );
        let rows = sqlx::query_as(AssertSqlSafe(query)).fetch_all(&self.pool);
        let decode = |(id, details)| (lossy_text(id), details);
        Ok(rows.await?.into_iter().map(decode).collect())
    }

    pub async fn key_ids(&self) -> Result<Vec<String>> {
        let id = self.as_bytes("id");
        let query = format!("SELECT {id} FROM api_keys WHERE id IS NOT NULL");
        let ids = sqlx::query_scalar(AssertSqlSafe(query)).fetch_all(&self.pool);
        Ok(ids.await?.into_iter().map(lossy_text).collect())
    }

    pub async fn count_keys(&self) -> Result<usize> {
        let count = sqlx::query_scalar("SELECT COUNT(id) FROM api_keys");
        let count: i64 = count.fetch_one(&self.pool).await?;
        Ok(count.try_into().unwrap_or(usize::MAX))
    }

    pub async fn has_key(&self, id: &str) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM api_keys WHERE id = $1").bind(sought(id));
        Ok(query.fetch_optional(&self.pool).await?.is_some())
    }

    /// Whether there was one.
    pub async fn delete_key(&self, id: &str) -> Result<bool> {
        let sql = "DELETE FROM api_keys WHERE id = $1";
        Ok(execute(&self.pool, sql, &[&sought(id)]).await? > 0)
    }

    /// SQL for a text column as bytes. SQLite stores anything, and one value that is not UTF-8
    /// would fail a whole query for text.
    pub(crate) fn as_bytes(&self, column: &'static str) -> String {
        match self.engine {
            Engine::Sqlite => format!("CAST(COALESCE({column}, '') AS BLOB)"),
            Engine::Postgres => format!("convert_to(COALESCE({column}, ''), 'UTF8')"),
        }
    }
}

fn hash(key: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, key).as_ref()))
}

//! Each owner's limits and usage. The documents belong to the `sandboxes` crate.

use crate::engine::Subject;
use crate::{Result, Store};

impl Store {
    /// Owners with their documents.
    pub async fn accounts(&self) -> Result<Vec<(String, String)>> {
        Ok(sqlx::query_as("SELECT owner, details FROM accounts")
            .fetch_all(&self.pool)
            .await?)
    }

    pub async fn put_accounts(&self, accounts: &[(String, String)]) -> Result<()> {
        let mut transaction = self.begin(Subject::Accounts).await?;
        for (owner, details) in accounts {
            sqlx::query("INSERT INTO accounts (owner, details) VALUES ($1, $2) ON CONFLICT (owner) DO UPDATE SET details = $2")
                .bind(owner)
                .bind(details)
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await
    }
}

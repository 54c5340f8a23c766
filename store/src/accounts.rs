//! Each owner's limits and usage. The documents belong to the `sandboxes` crate.

use sqlx::AssertSqlSafe;

use crate::engine::Subject;
use crate::{Keys, Result, Store, StoreError};

impl Store {
    /// Owners with their documents.
    pub async fn accounts(&self) -> Result<Vec<(String, String)>> {
        self.accounts_of(&Keys::All).await
    }

    pub async fn accounts_of(&self, owners: &Keys) -> Result<Vec<(String, String)>> {
        let (condition, owners) = owners.as_condition("owner");
        let query = format!("SELECT owner, details FROM accounts WHERE {condition}");
        let query = sqlx::query_as(AssertSqlSafe(query)).bind(owners);
        Ok(query.fetch_all(&self.pool).await?)
    }

    pub async fn put_accounts(&self, accounts: &[(String, String)]) -> Result<()> {
        let owners = Vec::from_iter(accounts.iter().map(|(owner, _)| owner.as_str()));
        self.edit_accounts(&owners, |index, _| Ok(accounts[index].1.clone()))
            .await
    }

    /// Replaces each owner's document, given its index and the present one, all or none.
    pub async fn edit_accounts<E: From<StoreError>>(
        &self,
        owners: &[&str],
        mut edit: impl FnMut(usize, Option<String>) -> std::result::Result<String, E>,
    ) -> std::result::Result<(), E> {
        let mut transaction = self.begin(Subject::Accounts).await?;
        for (index, owner) in owners.iter().copied().enumerate() {
            let present = sqlx::query_scalar("SELECT details FROM accounts WHERE owner = $1");
            let present = present.bind(owner).fetch_optional(&mut *transaction).await;
            let details = edit(index, present.map_err(StoreError::from)?)?;
            sqlx::query("INSERT INTO accounts (owner, details) VALUES ($1, $2) ON CONFLICT (owner) DO UPDATE SET details = $2")
                .bind(owner)
                .bind(details)
                .execute(&mut *transaction)
                .await
                .map_err(StoreError::from)?;
        }
        Ok(transaction.commit().await?)
    }
}

//! Each owner's limits and usage. The documents belong to the `sandboxes` crate.

use sqlx::AssertSqlSafe;

use crate::damage::text_or_empty;
use crate::engine::Subject;
use crate::{Keys, Result, Store, StoreError};

impl Store {
    /// Owners with their documents.
    pub async fn accounts(&self) -> Result<Vec<(String, String)>> {
        self.accounts_of(&Keys::All).await
    }

    pub async fn accounts_of(&self, owners: &Keys) -> Result<Vec<(String, String)>> {
        let (condition, owners) = owners.as_condition("owner");
        let [owner, details] = ["owner", "details"].map(|column| self.as_bytes(column));
        let query = format!("SELECT {owner}, {details} FROM accounts WHERE {condition}");
        let query = sqlx::query_as(AssertSqlSafe(query)).bind(owners);
        let rows: Vec<(Vec<u8>, Vec<u8>)> = query.fetch_all(&self.pool).await?;
        let rows = rows.into_iter().map(|(owner, details)| {
            (
                String::from_utf8_lossy(&owner).into_owned(),
                text_or_empty(details),
            )
        });
        Ok(rows.collect())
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
            let query = format!(
                "SELECT {} FROM accounts WHERE owner = $1",
                self.as_bytes("details")
            );
            let present = sqlx::query_scalar(AssertSqlSafe(query)).bind(owner);
            let present = present.fetch_optional(&mut *transaction).await;
            let present = present.map_err(StoreError::from)?.map(text_or_empty);
            let details = edit(index, present.clone())?;
            // Which also leaves a damaged row as it is.
            if present.as_ref() == Some(&details) {
                continue;
            }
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

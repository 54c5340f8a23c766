//! Templates: names for versions.

use crate::{Result, Store, VersionRow, versions};

#[derive(Debug, Clone, PartialEq)]
pub struct TemplateRow {
    pub name: String,
    /// Saved memory fits only one worker and machine size, so a name has a variant for each.
    pub variant: String,
    /// Identifies what it was built from; a different one means that it is out of date.
    pub fingerprint: String,
}

impl Store {
    /// The version of this template, if it was built from this fingerprint.
    pub async fn template_version(&self, template: &TemplateRow) -> Result<Option<String>> {
        Ok(sqlx::query_scalar(
            "SELECT version FROM templates WHERE name = $1 AND variant = $2 AND fingerprint = $3",
        )
        .bind(&template.name)
        .bind(&template.variant)
        .bind(&template.fingerprint)
        .fetch_optional(&self.pool)
        .await?)
    }

    /// Adds `version` under this name. Returns the versions that are no longer needed.
    pub async fn put_template(
        &self,
        template: &TemplateRow,
        version: &VersionRow,
    ) -> Result<Vec<String>> {
        let mut transaction = self.pool.begin().await?;
        let replaced =
            sqlx::query_scalar("SELECT version FROM templates WHERE name = $1 AND variant = $2")
                .bind(&template.name)
                .bind(&template.variant)
                .fetch_optional(&mut *transaction)
                .await?;
        versions::insert(&mut transaction, version).await?;
        sqlx::query(
            "INSERT INTO templates (name, variant, fingerprint, version) VALUES ($1, $2, $3, $4)
             ON CONFLICT (name, variant) DO UPDATE SET fingerprint = $3, version = $4",
        )
        .bind(&template.name)
        .bind(&template.variant)
        .bind(&template.fingerprint)
        .bind(&version.id)
        .execute(&mut *transaction)
        .await?;
        let released = versions::release(&mut transaction, replaced).await?;
        transaction.commit().await?;
        Ok(released)
    }
}

//! Templates: names for versions.

use chrono::{DateTime, Utc};
use sqlx::AnyConnection;

use crate::engine::{Subject, sought};
use crate::{Result, Store, time_from, versions};

#[derive(Debug, Clone, PartialEq)]
pub struct TemplateRow {
    pub name: String,
    /// Identifies what it was built from.
    pub fingerprint: String,
    /// Saved memory fits only one worker and machine size, so a name has a variant for each.
    /// The empty variant is the template itself: storing it retires other fingerprints.
    pub variant: String,
    /// Belongs to the `templates` crate.
    pub definition: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoredTemplate {
    pub row: TemplateRow,
    pub version: String,
    pub created_at: DateTime<Utc>,
}

impl Store {
    /// Every variant under this name, or with `None` the empty variant of every name.
    pub async fn templates(&self, name: Option<&str>) -> Result<Vec<StoredTemplate>> {
        let rows: Vec<(String, String, String, String, String, i64)> = sqlx::query_as(
            "SELECT name, fingerprint, variant, definition, version, created_at FROM templates
             WHERE name = $1 OR ($1 = '' AND variant = '') ORDER BY name",
        )
        .bind(sought(name.unwrap_or_default()))
        .fetch_all(&self.pool)
        .await?;
        let stored =
            |(name, fingerprint, variant, definition, version, created_at)| StoredTemplate {
                row: TemplateRow {
                    name,
                    fingerprint,
                    variant,
                    definition,
                },
                version,
                created_at: time_from(created_at),
            };
        Ok(rows.into_iter().map(stored).collect())
    }

    /// Returns the unneeded versions.
    pub async fn delete_build(&self, name: &str, fingerprint: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let tips = sqlx::query_scalar(
            "DELETE FROM templates WHERE name = $1 AND fingerprint = $2 RETURNING version",
        );
        let tips = tips
            .bind(sought(name))
            .bind(fingerprint)
            .fetch_all(&mut *transaction)
            .await?;
        let released = versions::release(&mut transaction, tips).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Deletes the variants that were stored up to `until`. Returns the unneeded versions.
    pub async fn delete_templates(&self, name: &str, until: DateTime<Utc>) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let tips = sqlx::query_scalar(
            "DELETE FROM templates WHERE name = $1 AND created_at <= $2 RETURNING version",
        )
        .bind(sought(name))
        .bind(until.timestamp_millis())
        .fetch_all(&mut *transaction)
        .await?;
        let released = versions::release(&mut transaction, tips).await?;
        transaction.commit().await?;
        Ok(released)
    }
}

/// Returns the versions that the replaced rows pointed at.
pub(crate) async fn put(
    connection: &mut AnyConnection,
    template: &TemplateRow,
    version: &str,
) -> Result<Vec<String>> {
    let replaced = sqlx::query_scalar(
        "DELETE FROM templates WHERE name = $1
           AND ((fingerprint = $2 AND variant = $3) OR (fingerprint <> $2 AND $3 = ''))
         RETURNING version",
    )
    .bind(&template.name)
    .bind(&template.fingerprint)
    .bind(&template.variant)
    .fetch_all(&mut *connection)
    .await?;
    sqlx::query(
        "INSERT INTO templates (name, fingerprint, variant, definition, version, created_at)
         VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(&template.name)
    .bind(&template.fingerprint)
    .bind(&template.variant)
    .bind(&template.definition)
    .bind(version)
    .bind(Utc::now().timestamp_millis())
    .execute(connection)
    .await?;
    Ok(replaced)
}

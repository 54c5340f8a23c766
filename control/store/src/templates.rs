//! Templates: names for versions.

use chrono::{DateTime, Utc};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, Row};

use crate::engine::{Subject, sought};
use crate::{Result, Store, outdated_if_dangling, time_from, versions};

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
        let rows = sqlx::query(
            "SELECT name, fingerprint, variant, definition, version, created_at FROM templates
             WHERE name = $1 OR ($1 = '' AND variant = '') ORDER BY name",
        )
        .bind(sought(name.unwrap_or_default()))
        .fetch_all(&self.pool)
        .await?;
        Ok(rows.iter().filter_map(decode).collect())
    }

    /// The empty variant of every name, without its definition.
    pub async fn template_heads(&self) -> Result<Vec<StoredTemplate>> {
        let rows = sqlx::query(
            "SELECT name, fingerprint, variant, '', version, created_at FROM templates
             WHERE variant = '' ORDER BY name",
        );
        let rows = rows.fetch_all(&self.pool).await?;
        Ok(rows.iter().filter_map(decode).collect())
    }

    /// Every name, and the length of its definition.
    pub async fn template_sizes(&self) -> Result<Vec<(String, usize)>> {
        let rows = sqlx::query(
            "SELECT name, CAST(octet_length(definition) AS BIGINT) FROM templates WHERE variant = ''",
        );
        let rows = rows.fetch_all(&self.pool).await?;
        let size = |row: &AnyRow| {
            let bytes: i64 = row.try_get(1).ok()?;
            Some((row.try_get(0).ok()?, bytes.try_into().ok()?))
        };
        Ok(rows.iter().filter_map(size).collect())
    }

    /// The one with this name, fingerprint and variant.
    pub async fn template_variant(&self, key: &TemplateRow) -> Result<Option<StoredTemplate>> {
        let row = sqlx::query(
            "SELECT name, fingerprint, variant, definition, version, created_at FROM templates
             WHERE name = $1 AND fingerprint = $2 AND variant = $3",
        )
        .bind(&key.name)
        .bind(&key.fingerprint)
        .bind(&key.variant)
        .fetch_optional(&self.pool)
        .await?;
        Ok(row.as_ref().and_then(decode))
    }

    /// Every variant of every name. The empty ones come without their definition.
    pub async fn template_variants(&self) -> Result<Vec<StoredTemplate>> {
        let rows = sqlx::query(
            "SELECT name, fingerprint, variant, CASE WHEN variant = '' THEN '' ELSE definition END,
               version, created_at FROM templates",
        );
        let rows = rows.fetch_all(&self.pool).await?;
        Ok(rows.iter().filter_map(decode).collect())
    }

    /// Stores all rows, or with `None` as the result none: if a name now has another fingerprint
    /// than the one that comes with it. Returns the unneeded versions.
    pub async fn publish_template(
        &self,
        names: &[(TemplateRow, Option<String>)],
        version: &str,
    ) -> Result<Option<Vec<String>>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let mut replaced = Vec::new();
        for (row, expected) in names {
            let present: Option<String> = sqlx::query_scalar(
                "SELECT fingerprint FROM templates WHERE name = $1 AND variant = ''",
            )
            .bind(&row.name)
            .fetch_optional(&mut *transaction)
            .await?;
            if present.is_some() && present != *expected {
                return Ok(None);
            }
            replaced.extend(put(&mut transaction, row, version).await?);
        }
        let released = versions::release(&mut transaction, replaced).await?;
        transaction.commit().await?;
        Ok(Some(released))
    }

    /// Makes a variant's `created_at` the time of its last use.
    pub async fn touch_variant(&self, row: &TemplateRow) -> Result<()> {
        let mut transaction = self.begin(Subject::Versions).await?;
        sqlx::query(
            "UPDATE templates SET created_at = $4
             WHERE name = $1 AND fingerprint = $2 AND variant = $3",
        )
        .bind(&row.name)
        .bind(&row.fingerprint)
        .bind(&row.variant)
        .bind(Utc::now().timestamp_millis())
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(())
    }

    /// Deletes those of these rows that still point at the same version. Returns the unneeded versions.
    pub async fn delete_variants(&self, rows: &[StoredTemplate]) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        for StoredTemplate { row, version, .. } in rows {
            sqlx::query(
                "DELETE FROM templates
                 WHERE name = $1 AND fingerprint = $2 AND variant = $3 AND version = $4",
            )
            .bind(&row.name)
            .bind(&row.fingerprint)
            .bind(&row.variant)
            .bind(version)
            .execute(&mut *transaction)
            .await?;
        }
        let tips = Vec::from_iter(rows.iter().map(|it| it.version.clone()));
        let released = versions::release(&mut transaction, tips).await?;
        transaction.commit().await?;
        Ok(released)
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
            "DELETE FROM templates WHERE name = $1 AND (created_at <= $2 OR $3 = 1) RETURNING version",
        )
        .bind(sought(name))
        .bind(until.timestamp_millis())
        // Also a row whose time is no number.
        .bind(i64::from(until == DateTime::<Utc>::MAX_UTC))
        .fetch_all(&mut *transaction)
        .await?;
        let released = versions::release(&mut transaction, tips).await?;
        transaction.commit().await?;
        Ok(released)
    }
}

/// SQLite lets any column hold any type. A definition of another type is left empty, which its
/// reader reports as damage, and a row whose key cannot be read stands for no name.
fn decode(row: &AnyRow) -> Option<StoredTemplate> {
    Some(StoredTemplate {
        row: TemplateRow {
            name: row.try_get(0).ok()?,
            fingerprint: row.try_get(1).ok()?,
            variant: row.try_get(2).ok()?,
            definition: row.try_get(3).unwrap_or_default(),
        },
        version: row.try_get(4).ok()?,
        created_at: time_from(row.try_get(5).unwrap_or_default()),
    })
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
    .await
    .map_err(outdated_if_dangling)?;
    Ok(replaced)
}

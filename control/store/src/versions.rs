//! The version tree. A row is added in the transaction that first points at it and removed in
//! the one that drops the last pointer, so no row is ever unreferenced.
//!
//! Each change returns the ids of the versions that it left unneeded.

use sqlx::AnyConnection;

use crate::engine::Subject;
use crate::{Result, Store, StoreError, TemplateRow, outdated_if_dangling, templates};

#[derive(Debug, Clone, PartialEq)]
pub struct VersionRow {
    pub id: String,
    /// The version whose layers lie beneath this one's.
    pub parent: Option<String>,
    /// The sandbox that made it, which may have ended.
    pub sandbox: Option<String>,
    /// Kept for its own sake, to be rolled back to.
    pub listed: bool,
    /// Belongs to the `sandboxes` crate.
    pub details: String,
}

/// What will point at a new version.
#[derive(Clone, Copy)]
pub enum Holder<'a> {
    /// Unless it is `running`, the version is the sandbox's whole state.
    Sandbox {
        id: &'a str,
        running: bool,
    },
    Template(&'a TemplateRow),
    /// Only its sandbox's list.
    List,
}

impl Store {
    pub async fn versions(&self) -> Result<Vec<VersionRow>> {
        type Columns = (String, Option<String>, Option<String>, i64, String);
        let rows: Vec<Columns> =
            sqlx::query_as("SELECT id, parent, sandbox, listed, details FROM versions")
                .fetch_all(&self.pool)
                .await?;
        let row = |(id, parent, sandbox, listed, details)| VersionRow {
            id,
            parent,
            sandbox,
            listed: listed != 0,
            details,
        };
        Ok(rows.into_iter().map(row).collect())
    }

    pub async fn add_version(
        &self,
        version: &VersionRow,
        holder: Holder<'_>,
    ) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        sqlx::query("INSERT INTO versions (id, parent, sandbox, listed, details, node) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(&version.id)
            .bind(version.parent.clone())
            .bind(version.sandbox.clone())
            .bind(i64::from(version.listed))
            .bind(&version.details)
            .bind(self.node())
            .execute(&mut *transaction)
            .await.map_err(outdated_if_dangling)?;
        let released = point(&mut transaction, holder, &version.id, self.node()).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Points `holder` at a version that exists.
    pub async fn hold_version(&self, version: &str, holder: Holder<'_>) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let released = point(&mut transaction, holder, version, self.node()).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Changes a version's parent and details. What it holds must stay the same.
    pub async fn rewrite_version(&self, version: &VersionRow) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let old_parent: Option<String> =
            sqlx::query_scalar("SELECT parent FROM versions WHERE id = $1")
                .bind(&version.id)
                .fetch_one(&mut *transaction)
                .await?;
        sqlx::query("UPDATE versions SET parent = $2, details = $3 WHERE id = $1")
            .bind(&version.id)
            .bind(version.parent.clone())
            .bind(&version.details)
            .execute(&mut *transaction)
            .await?;
        let released = release(&mut transaction, old_parent).await?;
        transaction.commit().await?;
        Ok(released)
    }

    pub async fn unlist_versions(&self, ids: &[String]) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        for id in ids {
            let update = sqlx::query("UPDATE versions SET listed = 0 WHERE id = $1");
            update.bind(id).execute(&mut *transaction).await?;
        }
        let released = release(&mut transaction, ids.to_vec()).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Whether anything but its maker points at it.
    pub async fn is_version_shared(&self, id: &str, maker: &str) -> Result<bool> {
        let holders: i64 = sqlx::query_scalar(
            "SELECT (SELECT COUNT(*) FROM templates WHERE version = $1)
                  + (SELECT COUNT(*) FROM strandings WHERE version = $1)
                  + (SELECT COUNT(*) FROM sandboxes WHERE version = $1 AND id <> $2)",
        )
        .bind(id)
        .bind(maker)
        .fetch_one(&self.pool)
        .await?;
        Ok(holders > 0)
    }
}

async fn point(
    connection: &mut AnyConnection,
    holder: Holder<'_>,
    version: &str,
    node: Option<String>,
) -> Result<Vec<String>> {
    let replaced = match holder {
        Holder::Sandbox { id, running } => {
            let replaced = sqlx::query_scalar(
                "SELECT version FROM sandboxes WHERE id = $1 AND COALESCE(node, '') = $2",
            )
            .bind(id)
            .bind(node.unwrap_or_default())
            .fetch_optional(&mut *connection)
            .await?
            .ok_or(StoreError::NotHere)?;
            sqlx::query("UPDATE sandboxes SET version = $2, running = $3 WHERE id = $1")
                .bind(id)
                .bind(version)
                .bind(i64::from(running))
                .execute(&mut *connection)
                .await?;
            vec![replaced]
        }
        Holder::Template(template) => templates::put(connection, template, version).await?,
        Holder::List => Vec::new(),
    };
    release(connection, replaced).await
}

/// Deletes each tip and then its ancestors for as long as nothing needs them.
pub(crate) async fn release(
    connection: &mut AnyConnection,
    tips: impl IntoIterator<Item = String>,
) -> Result<Vec<String>> {
    let (mut candidates, mut released) = (Vec::from_iter(tips), Vec::new());
    while let Some(id) = candidates.pop() {
        let parent: Option<Option<String>> = sqlx::query_scalar(
            "DELETE FROM versions WHERE id = $1 AND listed = 0
               AND NOT EXISTS (SELECT 1 FROM versions WHERE parent = $1)
               AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE version = $1)
               AND NOT EXISTS (SELECT 1 FROM templates WHERE version = $1)
               AND NOT EXISTS (SELECT 1 FROM strandings WHERE version = $1)
             RETURNING parent",
        )
        .bind(&id)
        .fetch_optional(&mut *connection)
        .await?;
        if let Some(parent) = parent {
            released.push(id);
            candidates.extend(parent);
        }
    }
    Ok(released)
}

//! Named policies, and their earlier revisions.

use chrono::{DateTime, Utc};
use postern_common::names::Qualified;
use sqlx::{AnyConnection, AssertSqlSafe};

use crate::engine::{Subject, sought};
use crate::sql::{Values, execute, scalar, texts};
use crate::{Keys, Result, Store, StoreError, time_from};

/// Earlier revisions: of each policy, and of all an owner's together.
const MAX_REVISIONS: i64 = 100;
const MAX_OWNERS_REVISIONS: i64 = 10_000;
const MAX_OWNERS_BYTES: i64 = 256 << 20;
const ALL_REVISIONS: &str = "(SELECT name, revision, document, author, updated_at FROM policies
    UNION ALL SELECT name, revision, document, author, updated_at FROM policy_revisions) AS every_revision";

#[derive(Debug, Clone, PartialEq)]
pub struct PolicyRow {
    pub name: String,
    pub document: String,
    pub revision: Revision,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Revision {
    /// From 1. It goes on counting when a policy is deleted and stored again.
    pub number: i64,
    /// A key's id.
    pub author: Option<String>,
    pub written_at: DateTime<Utc>,
}

#[derive(Default)]
pub struct NewPolicy<'a> {
    pub name: &'a str,
    pub document: &'a str,
    pub author: Option<&'a str>,
    /// The write fails unless this is the current revision, or 0 and there is none.
    pub based_on: Option<i64>,
}

type RevisionColumns = (i64, Option<String>, i64);

impl Store {
    pub async fn put_policy(&self, policy: &NewPolicy<'_>) -> Result<Revision> {
        let name = policy.name;
        let mut transaction = self.begin(Subject::Policies).await?;
        let sql = "SELECT CAST(revision AS BIGINT) FROM policies WHERE name = $1";
        let current = scalar(&mut *transaction, sql, &[&name]).await?.unwrap_or(0);
        if let Some(based_on) = policy.based_on.filter(|it| *it != current) {
            return Err(StoreError::OtherRevision { current, based_on });
        }
        let sql = "SELECT CAST(COALESCE(MAX(revision), 0) AS BIGINT) FROM policy_revisions WHERE name = $1";
        let earlier: i64 = scalar(&mut *transaction, sql, &[&name]).await?.unwrap_or(0);
        keep_revision(&mut transaction, name).await?;
        let revision = Revision {
            number: earlier.max(current).saturating_add(1),
            author: policy.author.map(String::from),
            written_at: time_from(Utc::now().timestamp_millis()),
        };
        let sql = "INSERT INTO policies (name, document, updated_at, revision, author) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (name) DO UPDATE SET document = $2, updated_at = $3, revision = $4, author = $5";
        let values: Values = &[
            &name,
            &policy.document,
            &revision.written_at.timestamp_millis(),
            &revision.number,
            &revision.author,
        ];
        execute(&mut *transaction, sql, values).await?;
        transaction.commit().await.map(|()| revision)
    }

    /// Those of these names that a policy has.
    pub async fn policy_names(&self, names: &Keys) -> Result<Vec<String>> {
        let (condition, names) = names.as_condition("name");
        let query = format!("SELECT name FROM policies WHERE {condition} ORDER BY name");
        Ok(texts(&self.pool, AssertSqlSafe(query), &[&names]).await?)
    }

    /// One at a time, so that a row which is [damaged](StoreError::Damaged) fails alone.
    pub async fn policy(&self, name: &str) -> Result<Option<PolicyRow>> {
        let row = sqlx::query_as(
            "SELECT document, revision, author, updated_at FROM policies WHERE name = $1",
        );
        let row = row.bind(sought(name)).fetch_optional(&self.pool).await;
        Ok(row
            .map_err(damaged(name))?
            .map(|(document, number, author, time)| PolicyRow {
                name: name.to_owned(),
                document,
                revision: revision_from((number, author, time)),
            }))
    }

    /// Newest first, also of a policy that was deleted.
    pub async fn policy_revisions(&self, name: &str) -> Result<Vec<Revision>> {
        let query = format!(
            "SELECT CAST(revision AS BIGINT), author, CAST(updated_at AS BIGINT) FROM {ALL_REVISIONS}
             WHERE name = $1 ORDER BY every_revision.revision DESC"
        );
        let rows = sqlx::query_as(AssertSqlSafe(query))
            .bind(sought(name))
            .fetch_all(&self.pool)
            .await;
        Ok(rows
            .map_err(damaged(name))?
            .into_iter()
            .map(revision_from)
            .collect())
    }

    pub async fn policy_document(&self, name: &str, revision: i64) -> Result<Option<String>> {
        let query =
            format!("SELECT document FROM {ALL_REVISIONS} WHERE name = $1 AND revision = $2");
        let document = scalar(
            &self.pool,
            AssertSqlSafe(query),
            &[&sought(name), &revision],
        )
        .await;
        document.map_err(damaged(name))
    }

    /// Its last text stays among its revisions.
    pub async fn delete_policy(&self, name: &str) -> Result<()> {
        let name = sought(name);
        let mut transaction = self.begin(Subject::Policies).await?;
        keep_revision(&mut transaction, &name).await?;
        execute(
            &mut *transaction,
            "DELETE FROM policies WHERE name = $1",
            &[&name],
        )
        .await?;
        transaction.commit().await
    }
}

/// Copies the current row among the revisions, and deletes the oldest of those past the bounds.
async fn keep_revision(connection: &mut AnyConnection, name: &str) -> Result<()> {
    let qualified = Qualified::from_raw(name);
    let owner = qualified.owner();
    let sql = "INSERT INTO policy_revisions (name, revision, owner, document, author, updated_at)
         SELECT name, revision, $2, document, author, updated_at FROM policies WHERE name = $1
         ON CONFLICT DO NOTHING";
    if execute(&mut *connection, sql, &[&name, &owner]).await? == 0 {
        return Ok(());
    }
    // Each policy's latest go last, so that one which is written often displaces no other's.
    let sql = "DELETE FROM policy_revisions WHERE (name, revision) IN (
            SELECT name, revision FROM (
                SELECT name, revision, age, ROW_NUMBER() OVER kept AS place, SUM(size) OVER kept AS total
                FROM (SELECT name, revision, updated_at, octet_length(document) AS size,
                             ROW_NUMBER() OVER (PARTITION BY name ORDER BY revision DESC) AS age
                      FROM policy_revisions WHERE owner = $1) AS aged
                WINDOW kept AS (ORDER BY age, updated_at DESC, name)
            ) AS ranked WHERE age > $2 OR place > $3 OR total > $4
         ) RETURNING name";
    let values: Values = &[
        &owner,
        &MAX_REVISIONS,
        &MAX_OWNERS_REVISIONS,
        &MAX_OWNERS_BYTES,
    ];
    for name in texts(connection, sql, values).await? {
        tracing::info!(
            "deleted the oldest revision of the policy {name}: a policy keeps {MAX_REVISIONS}, and an owner {MAX_OWNERS_REVISIONS} of {} MiB",
            MAX_OWNERS_BYTES >> 20
        );
    }
    Ok(())
}

fn revision_from((number, author, time): RevisionColumns) -> Revision {
    Revision {
        number,
        author,
        written_at: time_from(time),
    }
}

fn damaged(name: &str) -> impl Fn(sqlx::Error) -> StoreError {
    move |error| match error {
        sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_) => {
            StoreError::Damaged(format!("policy {name:?}"))
        }
        error => error.into(),
    }
}

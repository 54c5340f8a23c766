//! Moves every row to another database, of either engine.

use chrono::Utc;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Column, Row, ValueRef};

use crate::engine::Subject;
use crate::settings::{MASTER_KEY_CHECK, MOVED};
use crate::sql::execute;
use crate::{Result, Store, StoreError};

/// Each after those that it refers to. Only a cluster, which cannot move, fills the others.
const TABLES: [&str; 11] = [
    "settings",
    "api_keys",
    "secrets",
    "policies",
    "policy_revisions",
    "versions",
    "templates",
    "sandboxes",
    "former_sandboxes",
    "accounts",
    "audit",
];
const PARENTS_FIRST: &str = "
    WITH RECURSIVE tree (id, depth) AS (
        SELECT id, 0 FROM versions WHERE parent IS NULL
        UNION ALL SELECT versions.id, depth + 1 FROM versions JOIN tree ON parent = tree.id)
    SELECT versions.* FROM versions LEFT JOIN tree ON versions.id = tree.id ORDER BY depth";

impl Store {
    /// Copies everything into `target`, which must be unused and have the same master key, and
    /// then has this database refuse to open. Nothing else may be using either. Returns the
    /// number of rows of each table.
    pub async fn move_into(&self, target: &Store) -> Result<Vec<(&'static str, usize)>> {
        if self.cluster_id().await?.is_some() {
            return Err(StoreError::Clustered);
        }
        let mut transaction = target.begin(Subject::Schema).await?;
        let sql = "DELETE FROM settings WHERE name = $1 OR name LIKE 'receipt %'";
        execute(&mut *transaction, sql, &[&MASTER_KEY_CHECK]).await?;
        for table in TABLES {
            let any = sqlx::query(AssertSqlSafe(format!("SELECT 1 FROM {table} LIMIT 1")));
            if any.fetch_optional(&mut *transaction).await?.is_some() {
                return Err(StoreError::Occupied);
            }
        }
        let mut counts = Vec::new();
        for table in TABLES {
            let all = match table {
                "versions" => PARENTS_FIRST.to_owned(),
                _ => format!("SELECT * FROM {table}"),
            };
            let rows = sqlx::query(AssertSqlSafe(all))
                .fetch_all(&self.pool)
                .await?;
            for row in &rows {
                insert(&mut transaction, table, row).await?;
            }
            counts.push((table, rows.len()));
        }
        transaction.commit().await?;
        self.set_once(MOVED, &Utc::now().to_rfc3339()).await?;
        Ok(counts)
    }
}

/// Leaves out what is null, whose type SQLite does not tell. No such column has a default.
async fn insert(connection: &mut AnyConnection, table: &str, row: &AnyRow) -> Result<()> {
    let has_value = |name: &&str| row.try_get_raw(*name).is_ok_and(|value| !value.is_null());
    let names = Vec::from_iter(row.columns().iter().map(Column::name).filter(has_value));
    let parameters = Vec::from_iter((1..=names.len()).map(|number| format!("${number}")));
    let mut query = sqlx::query(AssertSqlSafe(format!(
        "INSERT INTO {table} ({}) VALUES ({})",
        names.join(", "),
        parameters.join(", ")
    )));
    for name in names {
        query = match row.try_get::<String, _>(name) {
            Ok(text) => query.bind(text),
            Err(_) => query.bind(row.try_get::<i64, _>(name)?),
        };
    }
    query.execute(connection).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::MasterKey;

    #[tokio::test]
    async fn no_table_is_left_behind() {
        let key = MasterKey::from_hex(&MasterKey::generate_hex()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let url = Store::sqlite_url(&folder.path().join("db"));
        let store = Store::open(&url, key).await.unwrap();
        let tables = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name <> 'migrations'";
        let tables = sqlx::query_scalar(tables).fetch_all(&store.pool);
        let tables: Vec<String> = tables.await.unwrap();
        let of_clusters = [
            "affinities",
            "guards",
            "loose_places",
            "nodes",
            "strandings",
        ];
        let known = TABLES.into_iter().chain(of_clusters).map(String::from);
        assert_eq!(BTreeSet::from_iter(tables), known.collect());
    }
}

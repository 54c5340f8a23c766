//! Where in the bucket each layer is.
//!
//! Every upload has a place that no other ever uses. A place is loose from before its first byte
//! until a version has it, and again once that version lets it go. Only a loose place without an
//! uploader is deleted, and no version can get such a place, so collecting races with nothing.

use std::time::Duration;

use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};

use super::Keys;
use super::nodes::milliseconds;
use crate::engine::Subject;
use crate::{Result, Store, StoreError, VersionRow, random_bytes, versions};

pub struct PlacedVersion {
    pub row: VersionRow,
    /// The node that wrote its layer.
    pub node: Option<String>,
    /// `None` until the layer is uploaded.
    pub place: Option<String>,
}

/// The files that a rewritten version has.
#[derive(Clone, Copy)]
pub enum NewLayer<'a> {
    Unchanged,
    /// Refused if the old ones are uploaded, since what is safe must stay so.
    OnlyHere,
    At(&'a str),
}

impl Store {
    pub async fn placed_versions(&self, ids: &Keys) -> Result<Vec<PlacedVersion>> {
        self.placed_where(ids.as_condition("id")).await
    }

    pub async fn children_of(&self, id: &str) -> Result<Vec<PlacedVersion>> {
        self.placed_where(("parent = $1".into(), id.into())).await
    }

    /// Returns a place to upload to.
    pub async fn begin_upload(&self) -> Result<String> {
        // The prefix tells the backup store that it must accept no plaintext layer at this place.
        let place = format!("v2-{}", hex::encode(random_bytes::<16>()));
        sqlx::query(
            "INSERT INTO loose_places (place, uploader, since) VALUES ($1, $2, postern_now())",
        )
        .bind(&place)
        .bind(&self.member()?.incarnation)
        .execute(&self.pool)
        .await?;
        Ok(place)
    }

    /// Makes the place garbage, unless a version has got it.
    pub async fn abandon_upload(&self, place: &str) -> Result<()> {
        // Anew if it was collected already, since more may have been written to it after that.
        sqlx::query(
            "INSERT INTO loose_places (place, since) SELECT $1, postern_now()
             WHERE NOT EXISTS (SELECT 1 FROM versions WHERE place = $1)
             ON CONFLICT (place) DO UPDATE SET uploader = NULL, since = postern_now()",
        )
        .bind(place)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    /// Records that the version's layer, if that is still `folder`, is at `place`.
    pub async fn finish_upload(&self, id: &str, folder: &str, place: &str) -> Result<()> {
        let mut transaction = self.begin(Subject::Versions).await?;
        present_state(&mut transaction, id, folder).await?;
        attach(&mut transaction, id, place).await?;
        transaction.commit().await
    }

    /// As [`Store::rewrite_version`], unless its layer is no longer `folder`.
    pub async fn rewrite_placed_version(
        &self,
        version: &VersionRow,
        folder: &str,
        layer: NewLayer<'_>,
    ) -> Result<Vec<String>> {
        let mut transaction = self.begin(Subject::Versions).await?;
        let (old_parent, place) = present_state(&mut transaction, &version.id, folder).await?;
        match layer {
            NewLayer::OnlyHere if place.is_some() => return Err(StoreError::Outdated),
            NewLayer::At(place) => attach(&mut transaction, &version.id, place).await?,
            NewLayer::Unchanged | NewLayer::OnlyHere => {}
        }
        let writer = self.node().filter(|_| matches!(layer, NewLayer::OnlyHere));
        sqlx::query(
            "UPDATE versions SET parent = $2, details = $3, node = COALESCE($4, node) WHERE id = $1",
        )
        .bind(&version.id)
        .bind(version.parent.clone())
        .bind(&version.details)
        .bind(writer)
        .execute(&mut *transaction)
        .await?;
        let released = versions::release(&mut transaction, old_parent).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Some places that have been garbage for `grace`. No other node is given them for as long.
    pub async fn take_garbage(&self, grace: Duration) -> Result<Vec<String>> {
        sqlx::query(
            "UPDATE loose_places SET uploader = NULL, since = postern_now()
             WHERE uploader IS NOT NULL AND uploader NOT IN
                 (SELECT incarnation FROM nodes WHERE expires_at > postern_now())",
        )
        .execute(&self.pool)
        .await?;
        let due = sqlx::query_scalar(
            "UPDATE loose_places SET since = postern_now() WHERE place IN
                 (SELECT place FROM loose_places WHERE uploader IS NULL
                    AND since < postern_now() - $1 LIMIT 100 FOR UPDATE SKIP LOCKED)
             RETURNING place",
        );
        Ok(due.bind(milliseconds(grace)).fetch_all(&self.pool).await?)
    }

    /// Call once the bucket has nothing there.
    pub async fn forget_place(&self, place: &str) -> Result<()> {
        let forget = sqlx::query("DELETE FROM loose_places WHERE place = $1").bind(place);
        forget.execute(&self.pool).await?;
        Ok(())
    }

    async fn placed_where(
        &self,
        (condition, value): (String, String),
    ) -> Result<Vec<PlacedVersion>> {
        let columns = ["id", "parent", "sandbox", "details", "node", "place"];
        let columns = columns.map(|column| self.as_bytes(column)).join(", ");
        let query =
            format!("SELECT {columns}, CAST(listed AS BIGINT) FROM versions WHERE {condition}");
        let rows = sqlx::query(AssertSqlSafe(query)).bind(value);
        let placed = |row: &AnyRow| {
            let texts: [_; 6] = std::array::from_fn(|index| {
                String::from_utf8(row.try_get(index).unwrap_or_default())
            });
            let is_text = texts.iter().all(std::result::Result::is_ok);
            let [id, parent, sandbox, details, node, place] =
                texts.map(|text| text.ok().filter(|text| !text.is_empty()));
            PlacedVersion {
                row: VersionRow {
                    id: id.unwrap_or_default(),
                    parent,
                    sandbox,
                    listed: row.try_get::<i64, _>(6).ok() != Some(0),
                    details: details.filter(|_| is_text).unwrap_or_default(),
                },
                node,
                place,
            }
        };
        Ok(rows
            .fetch_all(&self.pool)
            .await?
            .iter()
            .map(placed)
            .collect())
    }
}

/// Its parent and place. A folder's name is random, so details that hold it describe that layer.
async fn present_state(
    connection: &mut AnyConnection,
    id: &str,
    folder: &str,
) -> Result<(Option<String>, Option<String>)> {
    let state = "SELECT parent, place FROM versions WHERE id = $1 AND strpos(details, $2) > 0";
    let state = sqlx::query_as(state).bind(id).bind(folder);
    let state = state.fetch_optional(connection).await?;
    state.ok_or(StoreError::Outdated)
}

async fn attach(connection: &mut AnyConnection, id: &str, place: &str) -> Result<()> {
    let held = sqlx::query("DELETE FROM loose_places WHERE place = $1 AND uploader IS NOT NULL");
    let held = held.bind(place).execute(&mut *connection).await?;
    if held.rows_affected() == 0 {
        return Err(StoreError::Outdated);
    }
    let attach = sqlx::query("UPDATE versions SET place = $2 WHERE id = $1");
    attach.bind(id).bind(place).execute(connection).await?;
    Ok(())
}

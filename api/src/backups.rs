//! Routes for backups. They need an admin: the store is the operator's, and a restore brings back
//! the rights of the policy that was in force.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_backup::{Backups, Listing};

use crate::error::parse_body;
use crate::versions::keep;
use crate::{Api, ApiError, Caller, Created, Reply, Route, Scope, Shared, Venue, wire};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/sandboxes/{id}/backups",
            Scope::Admin,
            "Copy a sandbox to the backup store",
            back_up,
        )
        .reply::<wire::Backup>(201),
        Route::get("/backups", Scope::Admin, "List backups, newest first", list)
            .reply::<Vec<wire::Backup>>(200),
        Route::post(
            "/backups/{id}/restore",
            Scope::Admin,
            "Start a sandbox from a backup, for its former owner",
            restore,
        )
        .at(Venue::WithRoom)
        .body::<wire::NewVersion>()
        .reply::<wire::Sandbox>(201),
    ]
}

async fn back_up(api: Shared, caller: Caller, id: Path<String>) -> Created<wire::Backup> {
    let sandbox = api.sandbox(&caller, &id)?;
    let made = api.backups()?.back_up(&api.sandboxes, &sandbox).await?;
    Ok((StatusCode::CREATED, Json(describe(made))))
}

async fn list(api: Shared) -> Reply<Json<Vec<wire::Backup>>> {
    Ok(Json(
        api.backups()?
            .list()
            .await?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

async fn restore(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Created<wire::Sandbox> {
    let wire::NewVersion { disk_only, name } = parse_body(&body)?;
    let restoring = api.backups()?.restore(
        &api.sandboxes,
        &id,
        name,
        keep(disk_only),
        api.require_private,
    );
    Ok((
        StatusCode::CREATED,
        Json(api.detail(&caller, &*restoring.await?).await?),
    ))
}

fn describe(listing: Listing) -> wire::Backup {
    wire::Backup {
        id: listing.id,
        sandbox: listing.sandbox,
        name: listing.name,
        created_at: listing.created_at,
        uploaded_bytes: listing.uploaded_bytes,
    }
}

impl Api {
    fn backups(&self) -> Reply<&Backups> {
        let missing = "this gateway has no backup store; start it with --backup-store s3://BUCKET or file:///FOLDER";
        self.backups
            .as_ref()
            .ok_or_else(|| ApiError::new(StatusCode::CONFLICT, missing))
    }
}

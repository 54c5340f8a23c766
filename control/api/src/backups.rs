//! Routes for backups. They need an admin: the store is the operator's, and a restore brings back
//! the rights of the policy that was in force.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_backup::{Backup, BackupRemoval, Backups};

use crate::error::parse_body;
use crate::versions::keep;
use crate::{Api, ApiError, Caller, Created, Reply, Route, RouteTarget, Scope, Shared, wire};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/sandboxes/{id}/backups",
            Scope::Admin,
            "Copy a sandbox to the backup store",
            back_up,
        )
        .reply::<Backup>(201),
        Route::get("/backups", Scope::Admin, "List backups, newest first", list)
            .reply::<Vec<Backup>>(200),
        Route::post(
            "/backups/{id}/restore",
            Scope::Admin,
            "Start a sandbox from a backup, for its former owner",
            restore,
        )
        .at(RouteTarget::WithRoom)
        .body::<wire::NewVersion>()
        .reply::<wire::Sandbox>(201),
        Route::delete(
            "/backups/{id}",
            Scope::Admin,
            "Remove a backup, and the chunks that no other backup shares",
            remove,
        )
        .reply::<BackupRemoval>(200),
        Route::post(
            "/backups/prune",
            Scope::Admin,
            "Delete the chunks that no backup needs",
            prune,
        )
        .reply::<BackupRemoval>(200),
    ]
}

async fn back_up(api: Shared, caller: Caller, id: Path<String>) -> Created<Backup> {
    let sandbox = api.sandbox(&caller, &id)?;
    let made = api.backups()?.back_up(&api.sandboxes, &sandbox).await?;
    Ok((StatusCode::CREATED, Json(made)))
}

async fn list(api: Shared) -> Reply<Json<Vec<Backup>>> {
    Ok(Json(api.backups()?.list().await?))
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

async fn remove(api: Shared, id: Path<String>) -> Reply<Json<BackupRemoval>> {
    Ok(Json(api.backups()?.remove(&id).await?))
}

async fn prune(api: Shared) -> Reply<Json<BackupRemoval>> {
    Ok(Json(api.backups()?.prune().await?))
}

impl Api {
    fn backups(&self) -> Reply<&Backups> {
        let missing = "this gateway has no backup store; start it with --backup-store s3://BUCKET or file:///FOLDER";
        self.backups
            .as_ref()
            .ok_or_else(|| ApiError::new(StatusCode::CONFLICT, missing))
    }
}

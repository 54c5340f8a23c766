//! Routes for backups. They need an admin: the store is the operator's, and a restore brings back
//! the rights of the policy that was in force.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_versions::backup::{Backup, BackupRemoval, Backups};

use crate::error::parse_body;
use crate::versions::keep;
use crate::{
    Api, ApiError, Caller, Created, PathSandbox, Reply, Route, RouteTarget, Scope, Shared, wire,
};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::post("/sandboxes/{id}/backups", Scope::Admin, back_up)
            .about("Copy a sandbox to the backup store")
            .reply::<Backup>(201),
        Route::get("/backups", Scope::Admin, list)
            .about("List backups, newest first")
            .reply::<Vec<Backup>>(200),
        Route::post("/backups/{id}/restore", Scope::Admin, restore)
            .about("Start a sandbox from a backup, for its former owner")
            .at(RouteTarget::WithRoom)
            .body::<wire::NewVersion>()
            .reply::<wire::Sandbox>(201),
        Route::delete("/backups/{id}", Scope::Admin, remove)
            .about("Remove a backup, and the chunks that no other backup shares")
            .reply::<BackupRemoval>(200),
        Route::post("/backups/prune", Scope::Admin, prune)
            .about("Delete the chunks that no backup needs")
            .reply::<BackupRemoval>(200),
    ]
}

async fn back_up(api: Shared, sandbox: PathSandbox) -> Created<Backup> {
    let made = api.sandboxes.back_up(api.backups()?, &sandbox).await?;
    Ok((StatusCode::CREATED, Json(made)))
}

async fn list(api: Shared) -> Reply<Json<Vec<Backup>>> {
    Ok(Json(api.sandboxes.list_backups(api.backups()?).await?))
}

async fn restore(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Created<wire::Sandbox> {
    let wire::NewVersion { disk_only, name } = parse_body(&body)?;
    let backup = api.backups()?.open(&id).await?;
    let sandboxes = &api.sandboxes;
    let restoring = sandboxes.restore(
        &backup,
        name,
        keep(disk_only),
        api.require_private,
        &caller.id,
    );
    let restored = api.detail(&caller, &*restoring.await?).await?;
    Ok((StatusCode::CREATED, Json(restored)))
}

async fn remove(api: Shared, id: Path<String>) -> Reply<Json<BackupRemoval>> {
    Ok(Json(api.backups()?.remove(&id).await?))
}

async fn prune(api: Shared) -> Reply<Json<BackupRemoval>> {
    Ok(Json(api.backups()?.prune().await?))
}

impl Api {
    pub(crate) fn backups(&self) -> Reply<&Backups> {
        let missing = "this gateway has no backup store; start it with --backup-store s3://BUCKET or file:///FOLDER";
        let backups = self.backups.as_ref();
        backups.ok_or_else(|| ApiError::conflict(missing))
    }
}

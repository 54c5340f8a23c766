//! Routes for volumes, and who may use one.

mod content;

use std::collections::HashMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, StatusCode};
use postern_common::names::{Qualified, check_name};
use postern_sandboxes::Settings;
use postern_versions::backup::Backup;
use postern_volumes::{Volume, Volumes, no_volume};

use crate::caller::{Owners, presented_key};
use crate::error::parse_body;
use crate::wire::OfOwner;
use crate::{Api, Caller, Created, Reply, Route, Scope, Shared, wire};
pub(crate) use content::{CONTENT_PATH, token_purpose};

pub(crate) fn routes() -> Vec<Route> {
    let mut routes = vec![
        Route::get("/volumes", Scope::Read, list)
            .about("List volumes")
            .query::<OfOwner>()
            .reply::<Vec<wire::Volume>>(200),
        Route::post("/volumes", Scope::Create, create)
            .about("Make an empty volume")
            .audited_as_use()
            .body::<wire::NewVolume>()
            .reply::<wire::Volume>(201),
        Route::get("/volumes/{id}", Scope::Read, show)
            .about("Show a volume, by id or name, with a token for its content")
            .reply::<wire::Volume>(200),
        Route::delete("/volumes/{id}", Scope::Create, remove)
            .about("Delete a volume that no sandbox mounts, with its files")
            .audited_as_use(),
        Route::post("/volumes/{id}/backups", Scope::Admin, back_up)
            .about("Copy a volume to the backup store")
            .reply::<Backup>(201),
        Route::post("/backups/{id}/volume", Scope::Admin, restore)
            .about("Make a volume from a backup, for its former owner")
            .body::<wire::RestoreVolume>()
            .reply::<wire::Volume>(201),
    ];
    routes.extend(content::routes());
    routes
}

async fn list(
    api: Shared,
    caller: Caller,
    asked: Query<OfOwner>,
) -> Reply<Json<Vec<wire::Volume>>> {
    let Owners(owner) = caller.owners(asked.owner.as_deref())?;
    let mut volumes = api
        .volumes
        .with(move |all| all.list(owner.as_deref()))
        .await?;
    volumes.retain(|it| caller.sees_volume(it));
    api.describe_volumes(&caller, volumes).await.map(Json)
}

async fn create(
    api: Shared,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Created<wire::Volume> {
    let wire::NewVolume { name, size_bytes } = parse_body(&body)?;
    check_name("volume", &name)?;
    let name = Qualified::new(&caller.owner, &name);
    let made = api
        .volumes
        .create(name, size_bytes, caller.policy.clone(), |_| Ok(()));
    let described = api.detail_volume(&caller, &headers, made.await?).await?;
    Ok((StatusCode::CREATED, described))
}

async fn show(
    api: Shared,
    caller: Caller,
    headers: HeaderMap,
    id: Path<String>,
) -> Reply<Json<wire::Volume>> {
    let volume = api.volume(&caller, &id).await?;
    api.detail_volume(&caller, &headers, volume).await
}

async fn remove(api: Shared, caller: Caller, id: Path<String>) -> Reply<StatusCode> {
    api.sandboxes
        .remove_volume(api.volume(&caller, &id).await?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn back_up(api: Shared, caller: Caller, id: Path<String>) -> Created<Backup> {
    let volume = api.volume(&caller, &id).await?;
    let made = api.sandboxes.back_up_volume(api.backups()?, volume).await?;
    Ok((StatusCode::CREATED, Json(made)))
}

async fn restore(
    api: Shared,
    caller: Caller,
    headers: HeaderMap,
    id: Path<String>,
    body: Bytes,
) -> Created<wire::Volume> {
    let wire::RestoreVolume { name } = parse_body(&body)?;
    let backup = api.backups()?.open(&id).await?;
    let volume = api.sandboxes.restore_volume(&backup, name).await?;
    Ok((
        StatusCode::CREATED,
        api.detail_volume(&caller, &headers, volume).await?,
    ))
}

impl Caller {
    /// A bound key could otherwise get data out through a sandbox with a wider policy.
    fn sees_volume(&self, volume: &Volume) -> bool {
        (self.owner == volume.name.owner() || self.has(Scope::Admin))
            && (self.policy.is_none() || self.policy == volume.binding)
    }
}

impl Api {
    /// What is not given stays as it is.
    pub(crate) async fn set_mounts(
        &self,
        caller: &Caller,
        request: &wire::CreateSandbox,
        settings: &mut Settings,
    ) -> Reply<()> {
        let inherited = match &request.volume_mounts {
            Some(mounts) => std::mem::replace(&mut settings.volumes, mounts.clone()),
            None => settings.volumes.clone(),
        };
        for mount in &settings.volumes {
            if !inherited.contains(mount) {
                caller.require(Scope::Exec, "mounting a volume")?;
            } else if caller.policy.is_none() {
                continue;
            }
            let name = Qualified::new(&settings.owner, &mount.name);
            if !caller.sees_volume(&self.volumes.with(move |all| all.get(&name)).await?) {
                return Err(no_volume(&mount.name).into());
            }
        }
        Ok(())
    }

    /// By id or name. One that the caller may not see is not found.
    async fn volume(&self, caller: &Caller, reference: &str) -> Reply<Volume> {
        let (name, is_admin) = (caller.qualified(reference)?, caller.has(Scope::Admin));
        let find = move |all: &Volumes| match all.find(&name) {
            Err(missing) if is_admin => all
                .list(None)?
                .into_iter()
                .find(|it| it.id == name.bare())
                .ok_or(missing),
            found => found,
        };
        let found = Some(self.volumes.with(find).await?).filter(|it| caller.sees_volume(it));
        Ok(found.ok_or_else(|| no_volume(reference))?)
    }

    async fn detail_volume(
        &self,
        caller: &Caller,
        headers: &HeaderMap,
        volume: Volume,
    ) -> Reply<Json<wire::Volume>> {
        let mut described = self.describe_volumes(caller, vec![volume]).await?.remove(0);
        let purpose = token_purpose(&described.id);
        described.token = presented_key(headers).map(|key| self.store.token_for_key(key, &purpose));
        Ok(Json(described))
    }

    async fn describe_volumes(
        &self,
        caller: &Caller,
        volumes: Vec<Volume>,
    ) -> Reply<Vec<wire::Volume>> {
        let mut mounts = HashMap::<_, Vec<_>>::new();
        for sandbox in self.sandboxes_of(caller, &Owners(None)) {
            for mount in sandbox.mounts() {
                mounts
                    .entry(Qualified::new(&sandbox.owner, &mount.name))
                    .or_default()
                    .push(wire::Mount {
                        sandbox: sandbox.id.to_string(),
                        name: sandbox.name.clone(),
                        path: mount.path,
                        read_only: mount.read_only,
                    });
            }
        }
        let caller = caller.clone();
        let describe_all = move |all: &Volumes| {
            let describe = |volume: Volume| wire::Volume {
                used_bytes: all.used_bytes(&volume),
                mounts: mounts.remove(&volume.name).unwrap_or_default(),
                name: volume.name.bare().into(),
                owner: volume.name.owner().into(),
                size_bytes: volume.size,
                created_at: volume.created_at,
                policy: volume.binding.map(|it| caller.shown(&it)),
                id: volume.id,
                token: None,
            };
            Ok(volumes.into_iter().map(describe).collect())
        };
        Ok(self.volumes.with(describe_all).await?)
    }
}

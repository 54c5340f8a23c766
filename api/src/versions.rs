//! Routes for a sandbox's versions, its forks and its backups.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_backup::{Backups, Listing};
use postern_sandboxes::{Keep, MOST_FORKS, NewSandbox, Sandbox};

use crate::error::parse_body;
use crate::{Api, ApiError, Reply, Shared, sandboxes, wire};

type Created<T> = Reply<(StatusCode, Json<T>)>;

pub(crate) fn keep(disk_only: bool) -> Keep {
    if disk_only {
        Keep::DiskOnly
    } else {
        Keep::Everything
    }
}

pub(crate) async fn list(api: Shared, id: Path<String>) -> Reply<Json<Vec<wire::Version>>> {
    Ok(Json(api.versions_of(&*api.sandboxes.find(&id)?)))
}

pub(crate) async fn snapshot(
    api: Shared,
    id: Path<String>,
    body: Bytes,
) -> Created<Option<wire::Version>> {
    let wire::NewVersion { disk_only, name } = parse_body(&body)?;
    let sandbox = api.sandboxes.find(&id)?;
    let id = match name {
        Some(name) => {
            api.templates
                .name_snapshot(&name, &sandbox, keep(disk_only))
                .await?
        }
        None => sandbox.snapshot(keep(disk_only)).await?,
    };
    let made = api
        .versions_of(&sandbox)
        .into_iter()
        .find(|version| version.id == id);
    Ok((StatusCode::CREATED, Json(made)))
}

pub(crate) async fn forget(
    api: Shared,
    Path((id, version)): Path<(String, String)>,
) -> Reply<StatusCode> {
    api.sandboxes.find(&id)?.forget(version).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn roll_back(
    api: Shared,
    Path((id, version)): Path<(String, String)>,
) -> Reply<StatusCode> {
    api.sandboxes.find(&id)?.roll_back(version).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn reset(api: Shared, id: Path<String>) -> Reply<StatusCode> {
    api.sandboxes.find(&id)?.reset().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn fork(
    api: Shared,
    id: Path<String>,
    body: Bytes,
) -> Created<Vec<wire::Sandbox>> {
    let wire::Fork {
        count,
        version,
        sandbox: asked,
    } = parse_body(&body)?;
    let (source, count) = (api.sandboxes.find(&id)?, count.unwrap_or(1));
    if asked.template.is_some() || [asked.cpu_count, asked.memory_mib, asked.disk_mib] != [None; 3]
    {
        return Err(ApiError::invalid(
            "a fork has its source's machine; for another size, name a snapshot and create from that",
        ));
    }
    if asked.name.is_some() && count > 1 {
        return Err(ApiError::invalid(
            "one name cannot serve several forks; use a label",
        ));
    }
    let mut settings = source.settings();
    settings.public &= !api.require_private;
    let mut child = api.new_sandbox(&asked, settings).await?;
    child.policy = child.policy.or(Some(source.policy()));
    sandboxes::set_deadline(&mut child.settings, asked.timeout, asked.auto_pause);
    // One more than the most is enough for the refusal.
    let children: Vec<NewSandbox> = vec![child; count.min(MOST_FORKS + 1)];
    let children = api.sandboxes.fork(&source, version, children).await?;
    Ok((
        StatusCode::CREATED,
        Json(
            children
                .iter()
                .map(|child| api.with_tokens(child))
                .collect(),
        ),
    ))
}

pub(crate) async fn back_up(api: Shared, id: Path<String>) -> Created<wire::Backup> {
    let sandbox = api.sandboxes.find(&id)?;
    let made = api.backups()?.back_up(&api.sandboxes, &sandbox).await?;
    Ok((StatusCode::CREATED, Json(describe_backup(made))))
}

pub(crate) async fn list_backups(api: Shared) -> Reply<Json<Vec<wire::Backup>>> {
    Ok(Json(
        api.backups()?
            .list()
            .await?
            .into_iter()
            .map(describe_backup)
            .collect(),
    ))
}

pub(crate) async fn restore(api: Shared, id: Path<String>, body: Bytes) -> Created<wire::Sandbox> {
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
        Json(api.with_tokens(&*restoring.await?)),
    ))
}

fn describe_backup(listing: Listing) -> wire::Backup {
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

    fn versions_of(&self, sandbox: &Sandbox) -> Vec<wire::Version> {
        let current = sandbox.current_version();
        let describe = |version: postern_sandboxes::Version| wire::Version {
            current: current.as_ref() == Some(&version.id),
            memory: version.has_memory(),
            stored_bytes: version.details.layer.bytes(),
            changed_bytes: version.details.changed_bytes,
            kind: version.details.kind,
            previous: version.details.previous,
            created_at: version.details.created_at,
            id: version.id,
        };
        sandbox
            .versions(&self.sandboxes.host)
            .into_iter()
            .map(describe)
            .collect()
    }
}

//! Routes for a sandbox's versions and its forks.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_sandboxes::{Keep, MAX_FORKS, NewSandbox, Sandbox, qualify};

use crate::creating::CopyKind;
use crate::error::parse_body;
use crate::{Api, ApiError, Caller, Created, Reply, Route, Scope, Shared, creating, wire};

/// E2B's, for its own route.
const USUAL_FORK_TIMEOUT: wire::Limit = wire::Limit::Seconds(15);

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/sandboxes/{id}/versions",
            Scope::Read,
            "List a sandbox's versions, newest first",
            list,
        )
        .reply::<Vec<wire::Version>>(200),
        Route::post(
            "/sandboxes/{id}/versions",
            Scope::Create,
            "Save a version; a name makes it a template too",
            snapshot,
        )
        .audited()
        .body::<wire::NewVersion>()
        .reply::<wire::Version>(201),
        Route::delete(
            "/sandboxes/{id}/versions/{version}",
            Scope::Create,
            "Delete a version",
            forget,
        ),
        Route::post(
            "/sandboxes/{id}/versions/{version}/rollback",
            Scope::Create,
            "Go back to a version",
            roll_back,
        ),
        Route::post(
            "/sandboxes/{id}/reset",
            Scope::Create,
            "Keep the disk and boot afresh",
            reset,
        ),
        Route::post(
            "/sandboxes/{id}/forks",
            Scope::Create,
            "Start copies of a sandbox; all start or none does",
            fork,
        )
        .not_for_grants()
        .body::<wire::Fork>()
        .reply::<Vec<wire::Sandbox>>(201),
        Route::post(
            "/sandboxes/{id}/fork",
            Scope::Create,
            "Start copies of a sandbox, in E2B's shape",
            fork_for_sdk,
        )
        .not_for_grants()
        .body::<wire::SdkFork>()
        .reply::<Vec<wire::Forked>>(201),
    ]
}

pub(crate) fn keep(disk_only: bool) -> Keep {
    if disk_only {
        Keep::DiskOnly
    } else {
        Keep::Everything
    }
}

async fn list(api: Shared, caller: Caller, id: Path<String>) -> Reply<Json<Vec<wire::Version>>> {
    Ok(Json(api.versions_of(&*api.sandbox(&caller, &id)?)))
}

async fn snapshot(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Created<Option<wire::Version>> {
    let sandbox = api.sandbox(&caller, &id)?;
    let wire::NewVersion { disk_only, name } = parse_body(&body)?;
    api.sandboxes.host.accounts.admit_storage(&sandbox.owner)?;
    let id = match name {
        Some(name) => {
            caller.require_no_grant()?;
            api.changeable_template(&caller, &name).await?;
            api.templates
                .name_snapshot(&template_name(&sandbox, &name)?, &sandbox, keep(disk_only))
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

/// A snapshot belongs to its sandbox's owner, whoever takes it.
pub(crate) fn template_name(sandbox: &Sandbox, name: &str) -> Reply<String> {
    let (plain, tag) = postern_templates::split_tag(name);
    postern_sandboxes::check_name("template", plain)?;
    postern_sandboxes::check_name("tag", tag)?;
    Ok(qualify(
        &sandbox.owner,
        &postern_templates::with_tag(plain, tag),
    ))
}

async fn forget(
    api: Shared,
    caller: Caller,
    Path((id, version)): Path<(String, String)>,
) -> Reply<StatusCode> {
    api.sandbox(&caller, &id)?.forget(version).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn roll_back(
    api: Shared,
    caller: Caller,
    Path((id, version)): Path<(String, String)>,
) -> Reply<StatusCode> {
    api.sandbox(&caller, &id)?.roll_back(version).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn reset(api: Shared, caller: Caller, id: Path<String>) -> Reply<StatusCode> {
    api.sandbox(&caller, &id)?.reset().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn fork(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Created<Vec<wire::Sandbox>> {
    let children = api
        .fork(&caller, &*api.sandbox(&caller, &id)?, parse_body(&body)?)
        .await?;
    Ok((StatusCode::CREATED, Json(children)))
}

async fn fork_for_sdk(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Created<Vec<wire::Forked>> {
    let source = api.sandbox(&caller, &id)?;
    let wire::SdkFork { count, timeout } = parse_body(&body)?;
    let sandbox = wire::CreateSandbox {
        timeout: timeout.or(Some(USUAL_FORK_TIMEOUT)),
        ..wire::CreateSandbox::default()
    };
    let children = api
        .fork(
            &caller,
            &source,
            wire::Fork {
                count,
                version: None,
                sandbox,
            },
        )
        .await?;
    let forked = children.into_iter().map(|sandbox| wire::Forked { sandbox });
    Ok((StatusCode::CREATED, Json(forked.collect())))
}

impl Api {
    async fn fork(
        &self,
        caller: &Caller,
        source: &Sandbox,
        request: wire::Fork,
    ) -> Reply<Vec<wire::Sandbox>> {
        let (asked, count) = (request.sandbox, request.count.unwrap_or(1));
        if asked.template.is_some()
            || [asked.cpu_count, asked.memory_mib, asked.disk_mib] != [None; 3]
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
        if asked.if_missing {
            return Err(ApiError::invalid("ifMissing is for create, not for a fork"));
        }
        let mut settings = source.settings();
        settings.resume();
        let restrictions = source.restrictions();
        let mut child = self
            .new_copy(caller, &asked, settings, restrictions, CopyKind::Fork)
            .await?;
        creating::set_deadline(&mut child.settings, asked.timeout, &asked);
        // One more than the most is enough for the refusal.
        let count = count.min(MAX_FORKS + 1);
        let _reservation = self.reserve_documents(&child, count).await?;
        let children: Vec<NewSandbox> = vec![child; count];
        let mut described = Vec::new();
        for child in self
            .sandboxes
            .fork(source, request.version, children)
            .await?
        {
            described.push(self.detail(caller, &child).await?);
        }
        Ok(described)
    }

    fn versions_of(&self, sandbox: &Sandbox) -> Vec<wire::Version> {
        let current = sandbox.current_version();
        let describe = |version: postern_sandboxes::Version| wire::Version {
            current: current.as_ref() == Some(&version.id),
            uploaded: self
                .cluster()
                .map(|_| self.sandboxes.host.is_uploaded(&version.id)),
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

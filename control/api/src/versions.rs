//! Routes for a sandbox's versions and its forks.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_common::names::{DEFAULT_TAG, Qualified, TemplateRef, VersionId, check_name};
use postern_sandboxes::{MAX_FORKS, Sandbox};
use postern_vmm_worker::Keep;

use crate::creating::CopyKind;
use crate::error::parse_body;
use crate::{
    Api, ApiError, Caller, Created, PathSandbox, Reply, Route, Scope, Shared, creating, wire,
};

/// E2B's, for its own route.
const USUAL_FORK_TIMEOUT: wire::Limit = wire::Limit::Seconds(15);

type VersionPath = Path<(String, VersionId)>;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/sandboxes/{id}/versions", Scope::Read, list)
            .about("List a sandbox's versions, newest first")
            .reply::<Vec<wire::Version>>(200),
        Route::post("/sandboxes/{id}/versions", Scope::Create, snapshot)
            .about("Save a version; a name makes it a template too")
            .audited()
            .body::<wire::NewVersion>()
            .reply::<wire::Version>(201),
        Route::delete("/sandboxes/{id}/versions/{version}", Scope::Create, forget)
            .about("Delete a version"),
        Route::post(
            "/sandboxes/{id}/versions/{version}/rollback",
            Scope::Create,
            roll_back,
        )
        .about("Go back to a version"),
        Route::post("/sandboxes/{id}/reset", Scope::Create, reset)
            .about("Keep the disk and boot afresh"),
        Route::post("/sandboxes/{id}/forks", Scope::Create, fork)
            .about("Start copies of a sandbox; all start or none does")
            .not_for_limited_keys()
            .audited_as_use()
            .body_with_policy::<wire::Fork>()
            .reply::<Vec<wire::Sandbox>>(201),
        Route::post("/sandboxes/{id}/fork", Scope::Create, fork_for_sdk)
            .about("Start copies of a sandbox, in E2B's shape")
            .not_for_limited_keys()
            .audited_as_use()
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

async fn list(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
) -> Reply<Json<Vec<wire::Version>>> {
    let mut versions = api.versions_of(&sandbox);
    if versions
        .iter()
        .any(|it| it.kind == wire::VersionKind::Snapshot)
    {
        for template in api.store.templates(None).await? {
            if let Some(version) = versions
                .iter_mut()
                .find(|it| it.id == *template.version && it.kind == wire::VersionKind::Snapshot)
            {
                version
                    .names
                    .push(caller.shown(&Qualified::from_raw(template.row.name)));
            }
        }
    }
    Ok(Json(versions))
}

async fn snapshot(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Created<Option<wire::Version>> {
    let wire::NewVersion { disk_only, name } = parse_body(&body)?;
    api.accounts.admit_storage(&sandbox.owner)?;
    let id = match name {
        Some(name) => {
            caller.require_unlimited()?;
            api.changeable_template(&caller, &name).await?;
            api.templates
                .name_snapshot(&template_name(&sandbox, &name)?, &sandbox, keep(disk_only))
                .await?
        }
        None => sandbox.snapshot(keep(disk_only)).await?,
    };
    let mut versions = api.versions_of(&sandbox).into_iter();
    let made = versions.find(|version| version.id == *id);
    Ok((StatusCode::CREATED, Json(made)))
}

/// A snapshot belongs to its sandbox's owner, whoever takes it.
pub(crate) fn template_name(sandbox: &Sandbox, name: &str) -> Reply<TemplateRef> {
    let (plain, tag) = name.split_once(':').unwrap_or((name, DEFAULT_TAG));
    check_name("template", plain)?;
    check_name("tag", tag)?;
    Ok(TemplateRef::from(Qualified::new(&sandbox.owner, plain)).with_tag(tag))
}

async fn forget(sandbox: PathSandbox, Path((_, version)): VersionPath) -> Reply<StatusCode> {
    sandbox.forget(version).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn roll_back(sandbox: PathSandbox, Path((_, version)): VersionPath) -> Reply<StatusCode> {
    sandbox.roll_back(version).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn reset(sandbox: PathSandbox) -> Reply<StatusCode> {
    sandbox.reset().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn fork(
    api: Shared,
    caller: Caller,
    source: PathSandbox,
    body: Bytes,
) -> Created<Vec<wire::Sandbox>> {
    let children = api.fork(&caller, &source, parse_body(&body)?).await?;
    Ok((StatusCode::CREATED, Json(children)))
}

async fn fork_for_sdk(
    api: Shared,
    caller: Caller,
    source: PathSandbox,
    body: Bytes,
) -> Created<Vec<wire::Forked>> {
    let wire::SdkFork { count, timeout } = parse_body(&body)?;
    let mut request = wire::Fork {
        count,
        ..wire::Fork::default()
    };
    request.sandbox.timeout = timeout.or(Some(USUAL_FORK_TIMEOUT));
    let children = api.fork(&caller, &source, request).await?;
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
            || [asked.burst_cpu_count, asked.burst_memory_mib] != [None; 2]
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
        let version = request.version.map(VersionId::from_raw);
        let forking = self.sandboxes.fork(source, version, vec![child; count]);
        let mut described = Vec::new();
        for child in forking.await? {
            described.push(self.detail(caller, &child).await?);
        }
        Ok(described)
    }

    fn versions_of(&self, sandbox: &Sandbox) -> Vec<wire::Version> {
        let current = sandbox.current_version();
        let describe = |(version, stored_bytes): (postern_versions::Version, u64)| wire::Version {
            current: current.as_ref() == Some(&version.id),
            uploaded: self
                .cluster()
                .map(|_| self.versions.is_uploaded(&version.id)),
            memory: version.has_memory(),
            stored_bytes,
            changed_bytes: version.details.changed_bytes,
            kind: version.details.kind,
            previous: version.details.previous.map(|it| it.to_string()),
            created_at: version.details.created_at,
            id: version.id.to_string(),
            names: Vec::new(),
        };
        let versions = self.versions.listed_with_bytes(&sandbox.id);
        versions.into_iter().map(describe).collect()
    }
}

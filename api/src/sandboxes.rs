//! Routes for a sandbox's life.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use chrono::Utc;
use postern_sandboxes::{Deadline, NewSandbox, OnTimeout, PolicyChoice, Sandbox, Settings, State};
use postern_templates::{BASE, Shape};

use crate::error::parse_body;
use crate::wire::{self, Limit};
use crate::{Api, ApiError, Reply, Shared, policies, versions};

const DEFAULT_IDLE: Limit = Limit::Seconds(600);
/// E2B's default. The CLI asks for `"never"`.
const DEFAULT_TIMEOUT: Limit = Limit::Seconds(300);
/// For clients that can set metadata but no field of ours.
const POLICY_LABEL: &str = "postern.policy";

pub(crate) async fn create(api: Shared, body: Bytes) -> Reply<(StatusCode, Json<wire::Sandbox>)> {
    let request: wire::CreateSandbox = parse_body(&body)?;
    let usual = Settings {
        idle: DEFAULT_IDLE.duration(),
        ..api.plain_settings()
    };
    let mut new = api.new_sandbox(&request, usual).await?;
    let shape = Shape {
        cpus: request.cpu_count,
        memory_mib: request.memory_mib,
        disk_mib: request.disk_mib,
    };
    let (version, vm) = api
        .templates
        .prepare(request.template.as_deref().unwrap_or(BASE), shape)
        .await?;
    new.settings.vm = Some(vm);
    // Counted from here, since building the template may have taken minutes.
    set_deadline(
        &mut new.settings,
        request.timeout.or(Some(DEFAULT_TIMEOUT)),
        request.auto_pause,
    );
    let sandbox = api.sandboxes.create(new, version).await?;
    Ok((StatusCode::CREATED, Json(api.with_tokens(&sandbox))))
}

/// What is not given stays as it is.
pub(crate) fn set_deadline(settings: &mut Settings, timeout: Option<Limit>, freezes: Option<bool>) {
    let at = match timeout {
        Some(limit) => limit.duration().map(|timeout| Utc::now() + timeout),
        None => settings.deadline.map(|deadline| deadline.at),
    };
    let action = match freezes {
        Some(true) => OnTimeout::Freeze,
        Some(false) => OnTimeout::Kill,
        None => settings
            .deadline
            .map_or(OnTimeout::Kill, |deadline| deadline.action),
    };
    settings.deadline = at.map(|at| Deadline { at, action });
}

pub(crate) async fn list(api: Shared) -> Json<Vec<wire::Sandbox>> {
    let all = api.sandboxes.list();
    Json(all.iter().map(|sandbox| api.describe(sandbox)).collect())
}

pub(crate) async fn show(api: Shared, id: Path<String>) -> Reply<Json<wire::Sandbox>> {
    Ok(Json(api.with_tokens(&*api.sandboxes.find(&id)?)))
}

pub(crate) async fn kill(api: Shared, id: Path<String>) -> Reply<StatusCode> {
    api.sandboxes.find(&id)?.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn freeze(api: Shared, id: Path<String>, body: Bytes) -> Reply<StatusCode> {
    let wire::Freeze { disk_only } = parse_body(&body)?;
    api.sandboxes
        .find(&id)?
        .freeze(versions::keep(disk_only))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn wake(api: Shared, id: Path<String>) -> Reply<StatusCode> {
    api.sandboxes.find(&id)?.wake().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn rotate_token(api: Shared, id: Path<String>) -> Reply<Json<wire::Sandbox>> {
    let sandbox = api.sandboxes.find(&id)?;
    sandbox.rotate_token().await?;
    Ok(Json(api.with_tokens(&sandbox)))
}

impl Api {
    pub(crate) fn plain_settings(&self) -> Settings {
        Settings {
            public: !self.require_private,
            ..Settings::default()
        }
    }

    /// `settings` with the changes that the request asks for, but for its machine and deadline.
    pub(crate) async fn new_sandbox(
        &self,
        request: &wire::CreateSandbox,
        mut settings: Settings,
    ) -> Reply<NewSandbox> {
        let public = request
            .network
            .as_ref()
            .and_then(|n| n.allow_public_traffic);
        if self.require_private && public == Some(true) {
            return Err(ApiError::invalid(
                "this gateway runs with --require-private, so no sandbox can be public",
            ));
        }
        let labels = request.metadata.clone().unwrap_or_default();
        let policy = match (&request.policy, labels.get(POLICY_LABEL)) {
            (None, None) => None,
            (Some(raw), None) => Some(policies::choice_from(raw.get().to_owned().into()).await?),
            (None, Some(name)) => Some(PolicyChoice::Named(name.clone())),
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid(format!(
                    "give either a policy or the label {POLICY_LABEL}, not both"
                )));
            }
        };
        settings.public = public.unwrap_or(settings.public);
        settings.idle = request.idle_timeout.map_or(settings.idle, Limit::duration);
        settings.snapshot_every = request
            .snapshot_every
            .map_or(settings.snapshot_every, Limit::duration);
        settings.labels.extend(labels);
        settings
            .env
            .extend(request.env_vars.clone().unwrap_or_default());
        let new = NewSandbox {
            name: request.name.clone(),
            policy,
            settings,
        };
        self.sandboxes.check(&new)?;
        Ok(new)
    }

    fn describe(&self, sandbox: &Sandbox) -> wire::Sandbox {
        let (settings, state) = (sandbox.settings(), sandbox.state());
        let machine = settings.vm.as_ref().map(|vm| vm.machine);
        wire::Sandbox {
            id: sandbox.id.clone(),
            name: sandbox.name.clone(),
            disk_mib: settings.vm.as_ref().map(|vm| vm.disk_mib),
            template: settings.vm.map(|vm| vm.template),
            state: if state == State::Running {
                "running"
            } else {
                "paused"
            }
            .into(),
            phase: state.as_str().into(),
            worker: sandbox.worker().map_or("none".into(), |w| w.to_string()),
            cpu_count: machine.map(|machine| machine.cpus),
            memory_mib: machine.map(|machine| machine.memory_mib),
            saved_bytes: sandbox.saved_bytes(&self.sandboxes.host),
            policy: sandbox.policy().name().map(str::to_owned),
            public: sandbox.access().public,
            started_at: sandbox.created_at,
            end_at: settings.deadline.map(|deadline| deadline.at),
            on_timeout: settings.deadline.map(|deadline| deadline.action),
            idle_timeout: settings.idle.map(|idle| idle.as_secs()),
            metadata: settings.labels,
            scheme: self.info.scheme.clone(),
            domain: self.info.domain.clone(),
            envd_access_token: None,
            traffic_access_token: None,
        }
    }

    pub(crate) fn with_tokens(&self, sandbox: &Sandbox) -> wire::Sandbox {
        let access = sandbox.access();
        wire::Sandbox {
            envd_access_token: Some(access.access_token.expose().to_owned()),
            traffic_access_token: Some(access.traffic_token.expose().to_owned()),
            ..self.describe(sandbox)
        }
    }
}

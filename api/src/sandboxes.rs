//! Routes for a sandbox's life.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use chrono::Utc;
use postern_sandboxes::{
    Deadline, Machine, NewSandbox, OnTimeout, Sandbox, Settings, State, VmSettings,
};
use postern_templates::BASE;

use crate::error::parse_body;
use crate::wire::{self, Limit};
use crate::{Api, ApiError, Reply, Shared, policies};

const DEFAULT_MACHINE: Machine = Machine {
    cpus: 2,
    memory_mib: 1024,
};
const DEFAULT_IDLE: Limit = Limit::Seconds(600);
/// E2B's default. The CLI asks for `"never"`.
const DEFAULT_TIMEOUT: Limit = Limit::Seconds(300);
/// For clients that can set metadata but no field of ours.
const POLICY_LABEL: &str = "postern.policy";

pub(crate) async fn create(api: Shared, body: Bytes) -> Reply<(StatusCode, Json<wire::Sandbox>)> {
    let request: wire::CreateSandbox = parse_body(&body)?;
    let vm = VmSettings {
        template: request.template.clone().unwrap_or_else(|| BASE.into()),
        machine: Machine {
            cpus: request.cpu_count.unwrap_or(DEFAULT_MACHINE.cpus),
            memory_mib: request.memory_mib.unwrap_or(DEFAULT_MACHINE.memory_mib),
        },
    };
    let timeout = request.timeout.unwrap_or(DEFAULT_TIMEOUT).duration();
    let action = match request.auto_pause {
        Some(true) => OnTimeout::Freeze,
        _ => OnTimeout::Kill,
    };
    let idle = request.idle_timeout.unwrap_or(DEFAULT_IDLE).duration();
    let mut new = api.new_sandbox(request, Some(vm.clone()), idle).await?;
    let version = api.templates.version(&vm.template, vm.machine).await?;
    // Counted from here, since building the template may have taken minutes.
    new.settings.deadline = timeout.map(|timeout| Deadline {
        at: Utc::now() + timeout,
        action,
    });
    let sandbox = api.sandboxes.create(new, version).await?;
    Ok((StatusCode::CREATED, Json(api.with_tokens(&sandbox))))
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

pub(crate) async fn freeze(api: Shared, id: Path<String>) -> Reply<StatusCode> {
    api.sandboxes.find(&id)?.freeze().await?;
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
    /// The checked form of what VMs and guarded commands have in common.
    pub(crate) async fn new_sandbox(
        &self,
        request: wire::CreateSandbox,
        vm: Option<VmSettings>,
        idle: Option<Duration>,
    ) -> Reply<NewSandbox> {
        let public = request.network.and_then(|n| n.allow_public_traffic);
        if self.require_private && public == Some(true) {
            return Err(ApiError::invalid(
                "this gateway runs with --require-private, so no sandbox can be public",
            ));
        }
        let labels = request.metadata.unwrap_or_default();
        let policy = match (request.policy, labels.get(POLICY_LABEL)) {
            (None, None) => None,
            (Some(raw), None) => Some(policies::choice_from(raw.get().to_owned().into()).await?),
            (None, Some(name)) => Some(postern_sandboxes::PolicyChoice::Named(name.clone())),
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid(format!(
                    "give either a policy or the label {POLICY_LABEL}, not both"
                )));
            }
        };
        let new = NewSandbox {
            name: request.name,
            policy,
            settings: Settings {
                vm,
                public: public.unwrap_or(!self.require_private),
                idle,
                deadline: None,
                labels,
                env: request.env_vars.unwrap_or_default(),
            },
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
            saved_bytes: sandbox.saved_bytes(),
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

    fn with_tokens(&self, sandbox: &Sandbox) -> wire::Sandbox {
        let access = sandbox.access();
        wire::Sandbox {
            envd_access_token: Some(access.access_token.expose().to_owned()),
            traffic_access_token: Some(access.traffic_token.expose().to_owned()),
            ..self.describe(sandbox)
        }
    }
}

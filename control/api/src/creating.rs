//! From a request to a new sandbox.

mod copies;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use postern_sandboxes::{NewSandbox, Pausing, Sandbox, Settings};
use postern_templates::{BASE, Shape};
use postern_tenants::{DocumentReservation, PolicyChoice};
use serde_json::{Value, json};

use crate::audit::Detail;
use crate::connection::HungUp;
use crate::error::parse_body;
use crate::policies::AskedPolicy;
use crate::wire::{self, Limit};
use crate::{
    Api, ApiError, Caller, Reply, Route, RouteTarget, Scope, Shared, identity, private_networks,
    tokens,
};
pub(crate) use copies::CopyKind;

const DEFAULT_IDLE: Limit = Limit::Seconds(600);
/// E2B's default. The CLI asks for `"never"`.
const DEFAULT_TIMEOUT: Limit = Limit::Seconds(300);
const MAX_RETENTION: u32 = 100 * 365 * 86_400;
/// For clients that can set metadata but no field of ours.
const POLICY_LABEL: &str = "postern.policy";

pub(crate) fn routes() -> Vec<Route> {
    let route = |path| {
        Route::post(path, Scope::Create, create)
            .about("Start a sandbox")
            .at(RouteTarget::Creation)
            .audited_as_use()
            .body_with_policy::<wire::CreateSandbox>()
            .reply::<wire::Sandbox>(201)
            .reply::<wire::Sandbox>(200)
    };
    vec![route("/sandboxes"), route("/v2/sandboxes")]
}

async fn create(
    api: Shared,
    caller: Caller,
    Extension(hung_up): Extension<HungUp>,
    headers: HeaderMap,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let request: wire::CreateSandbox = parse_body(&body)?;
    let creation = match headers.get("idempotency-key") {
        Some(key) => api.creations.under(&caller.id, key.as_bytes())?,
        None => Arc::default(),
    };
    let mut earlier = creation.lock().await;
    let hash = postern_templates::build_id(&String::from_utf8_lossy(&body));
    let (status, sandbox) = match &*earlier {
        Some((id, same)) if *same == hash => (StatusCode::CREATED, api.sandbox(&caller, id)?),
        Some(_) => {
            let problem = "this Idempotency-Key was used for another request; send a new one";
            return Err(ApiError::conflict(problem));
        }
        None => api.create_if_missing(&caller, &request, &hung_up).await?,
    };
    *earlier = Some((sandbox.id.to_string(), hash));
    let described = api.detail(&caller, &sandbox).await?;
    Ok((status, Extension(Detail::of_new(&sandbox)), Json(described)))
}

/// What is not given stays as it is.
pub(crate) fn set_deadline(
    settings: &mut Settings,
    timeout: Option<Limit>,
    request: &wire::CreateSandbox,
) {
    if let Some(limit) = timeout {
        settings.set_timeout(limit.duration());
    }
    let implied = match request.auto_pause {
        Some(true) => Some(wire::OnTimeout::Freeze),
        Some(false) => Some(wire::OnTimeout::Kill),
        None => None,
    };
    if let Some(action) = request.on_timeout.or(implied) {
        settings.lifecycle.freezes = action == wire::OnTimeout::Freeze;
        if let Some(deadline) = &mut settings.deadline {
            deadline.action = action;
        }
    }
}

impl Api {
    async fn create_if_missing(
        &self,
        caller: &Caller,
        request: &wire::CreateSandbox,
        hung_up: &HungUp,
    ) -> Reply<(StatusCode, Arc<Sandbox>)> {
        if request.if_missing && request.name.is_none() {
            return Err(ApiError::invalid("ifMissing needs a name to look for"));
        }
        let existing = || {
            let name = request.name.as_ref().filter(|_| request.if_missing)?;
            let found = self.sandbox(caller, name).ok()?;
            (found.name.as_ref() == Some(name)).then_some((StatusCode::OK, found))
        };
        if let Some(found) = existing() {
            return Ok(found);
        }
        match self.create(caller, request, hung_up).await {
            Ok(sandbox) => Ok((StatusCode::CREATED, sandbox)),
            // Another request may have got there first.
            Err(error) => {
                if let Some(cluster) = self.cluster().filter(|_| request.if_missing) {
                    cluster.refresh().await;
                }
                existing().ok_or(error)
            }
        }
    }

    async fn create(
        &self,
        caller: &Caller,
        request: &wire::CreateSandbox,
        hung_up: &HungUp,
    ) -> Reply<Arc<Sandbox>> {
        let usual = Settings {
            owner: caller.owner.clone(),
            idle: DEFAULT_IDLE.duration(),
            ..self.plain_settings()
        };
        let mut new = self.new_sandbox(caller, request, usual.clone()).await?;
        // Before the wait for the template, during which the request holds its document.
        let mut reservation = self.reserve_documents(&new, 1).await?;
        self.accounts.admit_storage(&caller.owner)?;
        let shape = Shape {
            cpus: request.cpu_count,
            memory_mib: request.memory_mib,
            disk_mib: request.disk_mib,
            burst_cpus: request.burst_cpu_count,
            burst_memory_mib: request.burst_memory_mib,
        };
        let template = request.template.as_deref().unwrap_or(BASE);
        let template = self.usable_template(caller, template).await?;
        let requester = caller.requester();
        let preparing = self.templates.prepare(&requester, &template, shape);
        let (prepared, vm, restrictions) = preparing.await?;
        // Nobody would learn its id. The template is kept for the next try.
        if hung_up.0.is_cancelled() {
            return Err(ApiError::invalid(
                "the caller left while the template was being prepared",
            ));
        }
        if let Some(source) = restrictions {
            drop(reservation);
            new = self
                .new_copy(caller, request, usual, source, CopyKind::OfSnapshot)
                .await?;
            reservation = self.reserve_documents(&new, 1).await?;
        }
        new.settings.vm = Some(vm);
        // Counted from here, since building the template may have taken minutes.
        let timeout = request.timeout.unwrap_or(DEFAULT_TIMEOUT);
        set_deadline(&mut new.settings, Some(timeout), request);
        let created = self.create_from(caller, new, prepared).await;
        drop(reservation);
        created
    }

    /// Keep the result until `count` such sandboxes have been made.
    pub(crate) async fn reserve_documents(
        &self,
        new: &NewSandbox,
        count: usize,
    ) -> Reply<Option<DocumentReservation>> {
        let documents = new.settings.narrowing.policies_with(new.policy.as_ref());
        let reserving =
            self.sandboxes
                .reserve_documents(&new.settings.owner, documents, count, None);
        Ok(reserving.await?)
    }

    pub(crate) fn plain_settings(&self) -> Settings {
        Settings {
            public: !self.require_private,
            ..Settings::default()
        }
    }

    /// `settings` with the changes that the request asks for, but for its machine and deadline.
    pub(crate) async fn new_sandbox(
        &self,
        caller: &Caller,
        request: &wire::CreateSandbox,
        mut settings: Settings,
    ) -> Reply<NewSandbox> {
        refuse_unsupported(request)?;
        let labels = request.metadata.clone().unwrap_or_default();
        let asked = match (&request.policy, labels.get(POLICY_LABEL)) {
            (None, None) => None,
            (Some(raw), None) => {
                Some(AskedPolicy::read(&caller.owner, raw.get().to_owned().into()).await?)
            }
            (None, Some(name)) => Some(AskedPolicy::Name(name.clone())),
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid(format!(
                    "give either a policy or the label {POLICY_LABEL}, not both"
                )));
            }
        };
        let mut policy = caller.policy.clone().map(PolicyChoice::Named);
        if let Some(asked) = asked {
            let chosen = self.choose_policy(caller, asked).await?;
            (policy, settings.narrowing.policy) = (Some(chosen.policy), chosen.narrowing);
        }
        settings.narrowing.binding.clone_from(&caller.policy);
        identity::add_tokens(caller, request, &mut settings)?;
        self.set_network(caller, request, &mut settings)?;
        set_lifecycle(request, &mut settings)?;
        self.set_mounts(caller, request, &mut settings).await?;
        private_networks::join(caller, request, &mut settings)?;
        settings.idle = request.idle_timeout.map_or(settings.idle, Limit::duration);
        if let Some(period) = request.snapshot_every {
            // `None` would take the gateway's default.
            settings.snapshot_every = Some(period.duration().unwrap_or(Duration::MAX));
        }
        settings.key = Some(caller.id.clone());
        settings.approvals = Arc::default();
        settings.token_holders.clear();
        tokens::add_token_holder(&mut settings, caller);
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
}

fn refuse_unsupported(request: &wire::CreateSandbox) -> Reply<()> {
    let asks = |field: &Option<Value>| field.as_ref().is_some_and(|it| *it != json!([]));
    let refuse = |field, remedy| Err(ApiError::unsupported(field, remedy));
    if asks(&request.mcp) {
        let remedy = "install the MCP servers in a template, and start them there";
        return refuse("mcp", remedy);
    }

    if request.secure == Some(false) {
        return refuse("secure: false", "the agent always needs its access token");
    }
    Ok(())
}

fn set_lifecycle(request: &wire::CreateSandbox, settings: &mut Settings) -> Reply<()> {
    let lifecycle = &mut settings.lifecycle;
    let keeps_memory = request.auto_pause_memory;
    lifecycle.auto_pause = match (request.on_timeout, request.auto_pause, keeps_memory) {
        (Some(_), Some(_), _) => {
            return Err(ApiError::invalid(
                "give either onTimeout or autoPause, not both",
            ));
        }
        (_, Some(true), Some(false)) => Some(Pausing::Filesystem),
        (_, Some(true), _) => Some(Pausing::Full),
        (_, _, Some(false)) => return Err(ApiError::invalid("autoPauseMemory needs autoPause")),
        (None, None, _) => lifecycle.auto_pause,
        _ => None,
    };
    if let Some(asked) = &request.auto_resume {
        lifecycle.auto_resume = asked.enabled;
    }
    if lifecycle.auto_resume && lifecycle.auto_pause == Some(Pausing::Filesystem) {
        return Err(ApiError::invalid(
            "autoResume needs the memory that autoPauseMemory: false leaves out",
        ));
    }
    lifecycle.retention = retention(request.paused_retention_seconds)?.or(lifecycle.retention);
    Ok(())
}

pub(crate) fn retention(asked: Option<u32>) -> Reply<Option<Duration>> {
    match asked {
        None | Some(1..=MAX_RETENTION) => Ok(asked.map(|it| Duration::from_secs(it.into()))),
        Some(_) => Err(ApiError::invalid(
            "pausedRetentionSeconds is from 1 second to 100 years, or null for no limit",
        )),
    }
}

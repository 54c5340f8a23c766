//! Routes that show sandboxes. None of them wakes one.

use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use postern_common::names::{DEFAULT_TAG, TemplateRef};
use postern_sandboxes::{Direction, OnTimeout, Sample, Sandbox, State};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::paging::{Order, Page, USUAL_LIMIT, dated, undated};
use crate::{Api, ApiError, Caller, PathSandbox, Reply, Route, Scope, Shared, wire};

/// The SDKs use every feature of the agent from this version on.
pub(crate) const ENVD_VERSION: &str = "0.6.4";
/// 9999-01-01, for E2B's `endAt`, which cannot be null.
const NO_END: i64 = 253_370_764_800;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    /// Form-encoded labels, all of which must match.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    /// For an admin: another owner, or `*`.
    owner: Option<String>,
    #[serde(default)]
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// In Unix seconds.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

pub(crate) fn routes() -> Vec<Route> {
    let paged = async |api, caller, Query(mut filter): Query<Filter>| {
        filter.limit.get_or_insert(USUAL_LIMIT);
        list(api, caller, Query(filter)).await
    };
    vec![
        Route::get("/sandboxes", Scope::Read, list)
            .about("List sandboxes")
            .for_limited_keys()
            .query::<Filter>()
            .reply::<Vec<wire::Sandbox>>(200),
        Route::get("/v2/sandboxes", Scope::Read, paged)
            .about("List sandboxes, 100 to a page")
            .for_limited_keys()
            .query::<Filter>()
            .reply::<Vec<wire::Sandbox>>(200),
        Route::get("/sandboxes/{id}", Scope::Read, show)
            .about("Show a sandbox; with the scope exec, its tokens too")
            .reply::<wire::Sandbox>(200),
        Route::get("/sandboxes/{id}/metrics", Scope::Read, metrics)
            .about("CPU, memory and disk, every 5 seconds of its last running hour")
            .query::<Period>()
            .reply::<Vec<wire::Metric>>(200),
    ]
}

async fn list(api: Shared, caller: Caller, Query(filter): Query<Filter>) -> Reply<Response> {
    let states = filter.state.as_deref().unwrap_or("running,paused");
    let states = Vec::from_iter(states.split(','));
    if states.iter().any(|it| !matches!(*it, "running" | "paused")) {
        return Err(ApiError::invalid(
            "state takes running, paused, or both with a comma",
        ));
    }
    // The SDKs encode each key and value, then the pairs, then the whole.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(filter.metadata.as_deref().unwrap_or_default().as_bytes());
    let labels = Vec::from_iter(pairs.map(|(key, value)| (decode(&key), decode(&value))));
    let page = Page::new(filter.limit, filter.next_token);
    let after = page.after()?.as_deref().map(undated).transpose()?;
    let direction = match filter.order {
        Order::Asc => Direction::OldestFirst,
        Order::Desc => Direction::NewestFirst,
    };
    let owners = caller.owners(filter.owner.as_deref())?;
    let all = api.sandboxes.walk(after, direction);
    let visible = all.filter(|sandbox| caller.lists(sandbox, &owners));
    let found = visible.filter(|sandbox| {
        let has_template = |wanted: &String| {
            let vm = sandbox.settings().vm;
            vm.is_some_and(|vm| is_template(&vm.template, wanted))
        };
        let since = filter.started_after;
        states.contains(&e2b_state(sandbox.state()))
            && since.is_none_or(|since| sandbox.created_at >= since)
            && labels
                .iter()
                .all(|(key, value)| sandbox.settings().labels.get(key) == Some(value))
            && filter.template.as_ref().is_none_or(has_template)
    });
    let key = |sandbox: &Arc<Sandbox>| dated(sandbox.created_at, &sandbox.id);
    page.of_rest(found, key, |sandbox| api.describe(&caller, &sandbox))
}

/// A name without a tag means all of its tags.
pub(crate) fn is_template(stored: &TemplateRef, wanted: &str) -> bool {
    let (name, tag) = (stored.stem(), stored.tag());
    let wanted = wanted.split_once('/').map_or(wanted, |(_, bare)| bare);
    wanted == name
        || wanted == format!("{name}:{tag}")
        || (tag == DEFAULT_TAG && postern_templates::builtin_named(wanted) == Some(name))
}

async fn show(api: Shared, caller: Caller, sandbox: PathSandbox) -> Reply<impl IntoResponse> {
    let detail = api.detail(&caller, &sandbox).await?;
    Ok(([(wire::TIME, Utc::now().to_rfc3339())], Json(detail)))
}

async fn metrics(period: Query<Period>, sandbox: PathSandbox) -> Reply<Json<Vec<wire::Metric>>> {
    let cpu_count = sandbox.settings().vm.map_or(0, |vm| vm.machine.cpus);
    let period = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    let describe = |Sample { time, metrics }| wire::Metric {
        timestamp: time,
        timestamp_unix: time.timestamp(),
        cpu_count,
        cpu_used_pct: metrics.cpu_used_pct as f32,
        mem_used: metrics.mem_used,
        mem_total: metrics.mem_total,
        mem_cache: metrics.mem_cache,
        disk_used: metrics.disk_used,
        disk_total: metrics.disk_total,
    };
    let mut samples = sandbox.samples();
    samples.retain(|sample| period.contains(&sample.time.timestamp()));
    Ok(Json(samples.into_iter().map(describe).collect()))
}

fn e2b_state(state: State) -> &'static str {
    if state == State::Running {
        "running"
    } else {
        "paused"
    }
}

impl Api {
    pub(crate) fn describe(&self, caller: &Caller, sandbox: &Sandbox) -> wire::Sandbox {
        let (settings, state) = (sandbox.settings(), sandbox.state());
        let machine = settings.vm.as_ref().map(|vm| vm.admitted());
        let burst = settings
            .vm
            .as_ref()
            .and_then(|vm| vm.base.and(Some(vm.machine)));
        let lifecycle = &settings.lifecycle;
        let template = settings.vm.as_ref().map(|vm| caller.shown(&vm.template));
        let on_timeout = settings.deadline.map(|deadline| deadline.action);
        let deadline = settings.deadline.map(|deadline| deadline.at);
        let pauses = lifecycle.auto_pause.is_some() || on_timeout == Some(OnTimeout::Freeze);
        wire::Sandbox {
            id: sandbox.id.to_string(),
            name: sandbox.name.clone(),
            owner: sandbox.owner.clone(),
            client_id: "postern".into(),
            envd_version: ENVD_VERSION.into(),
            disk_mib: settings.vm.as_ref().map(|vm| vm.disk_mib),
            alias: template.clone(),
            template,
            state: e2b_state(state).into(),
            phase: state.as_str().into(),
            waiting: lifecycle.waiting.map(|it| it.cause.to_string()),
            worker: sandbox.worker().map_or("none".into(), |w| w.to_string()),
            cpu_count: machine.map(|machine| machine.cpus),
            memory_mib: machine.map(|machine| machine.memory_mib),
            burst_cpu_count: burst.map(|machine| machine.cpus),
            burst_memory_mib: burst.map(|machine| machine.memory_mib),
            saved_bytes: self.versions.bytes_made_by(&sandbox.id),
            policy: sandbox.policy().name().map(|name| caller.shown(name)),
            public: settings.public,
            started_at: sandbox.created_at,
            end_at: lifecycle
                .paused_at
                .or(deadline)
                .or(DateTime::from_timestamp_secs(NO_END))
                .unwrap_or_default(),
            deadline: deadline.filter(|_| lifecycle.paused_at.is_none()),
            on_timeout,
            paused_at: lifecycle.paused_at,
            lifecycle: wire::Lifecycle {
                on_timeout: if pauses { "pause" } else { "kill" }.into(),
                auto_resume: lifecycle.auto_resume,
            },
            paused_retention_seconds: lifecycle.retention.map(|retention| retention.as_secs()),
            expires_at: lifecycle.expiry(),
            idle_timeout: settings.idle.map(|idle| idle.as_secs()),
            allow_internet_access: settings.narrowing.allow_internet,
            metadata: settings.labels,
            volume_mounts: settings.volumes,
            networks: settings.networks,
            scheme: self.info.scheme.clone(),
            domain: self.info.domain.clone(),
            cluster: self.placement(sandbox),
            network: None,
            envd_access_token: None,
            traffic_access_token: None,
        }
    }

    pub(crate) async fn detail(&self, caller: &Caller, sandbox: &Sandbox) -> Reply<wire::Sandbox> {
        let tokens = self.tokens(caller, sandbox).await?;
        Ok(wire::Sandbox {
            network: Some(self.describe_network(caller, &sandbox.settings())),
            envd_access_token: tokens.as_ref().map(|it| it.access.expose().to_owned()),
            traffic_access_token: tokens.map(|it| it.traffic.expose().to_owned()),
            ..self.describe(caller, sandbox)
        })
    }
}

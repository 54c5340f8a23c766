//! The record of who did what to the gateway and its sandboxes, refused actions too.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::Query;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use postern_common::names::DEFAULT_OWNER;
use postern_sandboxes::Sandbox;
use postern_store::Store;
use postern_tenants::{ADMIN_KEY, GatewayPolicy};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::wire::Action;
use crate::{Caller, Reply, Route, Scope, Shared};

const MAX_ACTION: usize = 512;
/// Of each field of the detail, as JSON.
const MAX_FIELD_BYTES: usize = 2048;
const QUEUE_LENGTH: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// The key of what the gateway does by its settings.
const GATEWAY: &str = "gateway";

pub struct Audit {
    recorder: Recorder,
    uses: mpsc::Sender<Queued>,
}

#[derive(Clone)]
struct Recorder {
    store: Arc<Store>,
    followers: broadcast::Sender<Arc<Action>>,
}

enum Queued {
    Use(Action),
    Flush(oneshot::Sender<()>),
}

/// A key's entries are bounded apart for each, so that its commands push out none of its changes.
#[derive(Clone, Copy)]
pub(crate) enum Series {
    Administration,
    Use,
}

/// What a handler adds to the record, as an extension of its response. It holds nothing secret.
#[derive(Clone)]
pub(crate) struct Detail(pub Value);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// Only what this owner's keys did.
    owner: Option<String>,
    /// Only the last so many; 1000 unless given.
    limit: Option<u32>,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/audit", Scope::Admin, list)
            .about("List who did what, oldest first")
            .query::<Parameters>()
            .reply::<Vec<Action>>(200),
    ]
}

async fn list(api: Shared, Query(asked): Query<Parameters>) -> Reply<Json<Vec<Action>>> {
    api.audit.flush().await;
    let store = &api.store;
    let entries = store
        .actions(asked.owner.as_deref(), asked.limit.unwrap_or(1000))
        .await?;
    // A gap in the record must show.
    let decode = |(number, entry): &(i64, Vec<u8>)| {
        serde_json::from_slice(entry).unwrap_or_else(|_| {
            store.report_damage("audit entry", &number.to_string(), "it cannot be read");
            Action {
                time: DateTime::UNIX_EPOCH,
                key: String::new(),
                owner: String::new(),
                action: format!("(entry {number} is damaged)"),
                sandbox: None,
                status: 0,
                detail: None,
            }
        })
    };
    Ok(Json(entries.iter().map(decode).collect()))
}

impl Detail {
    pub fn of_new(sandbox: &Sandbox) -> Detail {
        let settings = sandbox.settings();
        let template = settings.vm.map(|vm| vm.template);
        Detail(
            json!({"sandbox": sandbox.id, "name": sandbox.name, "template": template, "policy": sandbox.policy().name(), "labels": settings.labels}),
        )
    }

    /// A long field becomes the start of its JSON, so that padding one hides no other.
    fn shortened(&self) -> Value {
        let mut detail = self.0.clone();
        for field in detail.as_object_mut().into_iter().flat_map(Map::values_mut) {
            let text = field.to_string();
            if text.len() > MAX_FIELD_BYTES {
                let start = &text[..text.floor_char_boundary(MAX_FIELD_BYTES)];
                *field = format!("{start}… ({} bytes)", text.len()).into();
            }
        }
        detail
    }
}

impl Action {
    pub(crate) fn of(caller: &Caller, action: &str, status: StatusCode) -> Action {
        Action::by(&caller.id, &caller.owner, action, status)
    }

    fn by(key: &str, owner: &str, action: &str, status: StatusCode) -> Action {
        Action {
            time: Utc::now(),
            key: key.into(),
            owner: owner.into(),
            action: action[..action.floor_char_boundary(MAX_ACTION)].into(),
            sandbox: None,
            status: status.as_u16(),
            detail: None,
        }
    }

    pub(crate) fn about(self, sandbox: Option<&Sandbox>) -> Action {
        Action {
            sandbox: sandbox.map(|it| it.id.to_string()),
            ..self
        }
    }

    pub(crate) fn with(self, detail: Option<&Detail>) -> Action {
        let made = detail.and_then(|it| it.0["sandbox"].as_str());
        Action {
            sandbox: self.sandbox.or(made.map(String::from)),
            detail: detail.map(Detail::shortened),
            ..self
        }
    }
}

impl Audit {
    pub fn start(store: Arc<Store>) -> Audit {
        let (uses, mut queue) = mpsc::channel(QUEUE_LENGTH);
        let recorder = Recorder {
            store,
            followers: broadcast::Sender::new(QUEUE_LENGTH),
        };
        let own = recorder.clone();
        tokio::spawn(async move {
            while let Some(queued) = queue.recv().await {
                match queued {
                    Queued::Use(action) => {
                        own.write(&format!("{} (use)", action.key), action).await
                    }
                    Queued::Flush(done) => done.send(()).unwrap_or(()),
                }
            }
        });
        Audit { recorder, uses }
    }

    pub(crate) async fn record(&self, action: Action) {
        self.recorder.write(&action.key.clone(), action).await;
    }

    /// Never waits, so that a slow database holds up no command.
    pub(crate) fn record_use(&self, action: Action) {
        if let Err(refused) = self.uses.try_send(Queued::Use(action))
            && let Queued::Use(action) = refused.into_inner()
        {
            tracing::error!("cannot record {}: the database is behind", json!(action));
        }
    }

    /// For a command that starts through the front door, which knows only whose token it has.
    pub fn record_exec(&self, sandbox: &Sandbox, key: Option<&str>) {
        let action = Action::by(
            key.unwrap_or(ADMIN_KEY),
            &sandbox.owner,
            "exec",
            StatusCode::ACCEPTED,
        );
        self.record_use(action.about(Some(sandbox)));
    }

    /// For the ceiling that `node` was started with or has reloaded, if it is another than before.
    pub async fn record_ceiling(
        &self,
        node: Option<&str>,
        source: Option<&str>,
        ceiling: Option<&GatewayPolicy>,
    ) {
        let text = match ceiling {
            Some(GatewayPolicy::Loaded(policy)) => Some(policy.text()),
            // The changes to a stored one have entries of their own.
            Some(GatewayPolicy::Named(_)) | None => None,
        };
        let digest = text.map(|it| postern_templates::build_id(it));
        let detail = json!({"source": source, "digest": digest, "document": text, "node": node});
        let series = format!("{GATEWAY} {}", node.unwrap_or_default());
        let last = self
            .recorder
            .store
            .last_action(&series)
            .await
            .ok()
            .flatten();
        let last: Value = last
            .and_then(|it| serde_json::from_slice(&it).ok())
            .unwrap_or_default();
        if ["source", "digest"]
            .iter()
            .any(|key| last["detail"][key] != detail[key])
        {
            let action = Action::by(GATEWAY, DEFAULT_OWNER, "ceiling", StatusCode::OK);
            self.recorder
                .write(&series, action.with(Some(&Detail(detail))))
                .await;
        }
    }

    /// Returns once what was queued is written, or the database has had its time.
    pub async fn flush(&self) {
        let (done, written) = oneshot::channel();
        let flushing = async {
            let _ = self.uses.send(Queued::Flush(done)).await;
            written.await
        };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushing).await;
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Action>> {
        self.recorder.followers.subscribe()
    }
}

impl Recorder {
    async fn write(&self, series: &str, action: Action) {
        let entry = json!(action).to_string();
        if let Err(error) = self
            .store
            .record_action(series, &action.owner, &entry)
            .await
        {
            tracing::error!("cannot record {entry}: {error}");
        }
        // Nobody may be following.
        let _ = self.followers.send(Arc::new(action));
    }
}

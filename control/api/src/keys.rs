//! Routes for API keys.

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use chrono::Utc;
use postern_sandboxes::{Error, check_name, new_id};
use postern_store::Store;

use crate::audit::Detail;
use crate::caller::ADMIN_KEY;
use crate::error::parse_body;
use crate::{Api, ApiError, Caller, Reply, Route, RouteTarget, Scope, Shared, wire};

const MAX_GRANTED: usize = 1000;
const MAX_KEYS: usize = 100_000;
/// How many expired keys go at once, when there is no room for a new one.
const PURGE_BATCH: usize = 100;
const KIND: &str = "API key";

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/key", Scope::Read, "Show the caller's own key", own)
            .for_any_key()
            .reply::<wire::Key>(200),
        Route::get("/keys", Scope::Admin, "List keys", list).reply::<Vec<wire::Key>>(200),
        Route::post(
            "/keys",
            Scope::Admin,
            "Make a key, which is shown only now",
            create,
        )
        .body::<wire::NewKey>()
        .reply::<wire::MadeKey>(201),
        Route::delete("/keys/{id}", Scope::Admin, "Delete a key", remove)
            .at(RouteTarget::Everywhere),
    ]
}

async fn own(caller: Caller) -> Json<wire::Key> {
    Json((*caller).clone())
}

async fn list(api: Shared) -> Reply<Json<Vec<wire::Key>>> {
    let rows = api.sandboxes.host.store.keys().await?;
    let describe = |(id, details): (String, Vec<u8>)| {
        api.decode_key(&id, &details).unwrap_or_else(|| wire::Key {
            id,
            damaged: true,
            ..wire::Key::default()
        })
    };
    Ok(Json(rows.into_iter().map(describe).collect()))
}

async fn create(api: Shared, caller: Caller, body: Bytes) -> Reply<impl IntoResponse> {
    let asked: wire::NewKey = parse_body(&body)?;
    let owner = asked.owner.unwrap_or_else(|| caller.owner.clone());
    check_name("owner", &owner)?;
    asked
        .name
        .iter()
        .try_for_each(|name| check_name("key", name))?;
    let is_admin = asked.scopes.contains(&Scope::Admin);
    let problem = match (&asked.sandboxes, &asked.policy) {
        _ if asked.scopes.is_empty() => {
            Some("a key needs at least one scope: read, create, exec, policy, secrets or admin")
        }
        _ if asked.ttl == Some(0) => Some("a key's ttl must be at least 1 second"),
        (Some(_), _) | (_, Some(_)) if is_admin => Some(
            "an admin key can make other keys, so it cannot be limited to sandboxes or a policy",
        ),
        (Some(_), _) if asked.scopes.contains(&Scope::Secrets) => {
            Some("a key that is limited to sandboxes cannot have the scope secrets")
        }
        (Some(granted), _) if !(1..=MAX_GRANTED).contains(&granted.len()) => {
            Some("a key can be limited to 1 to 1000 sandboxes")
        }
        _ => None,
    };
    if let Some(problem) = problem {
        return Err(ApiError::invalid(problem));
    }
    // By id, since a name can pass to another sandbox.
    let id_of = |reference: &String| Ok(api.sandbox(&caller, reference)?.id.clone());
    let granted = asked
        .sandboxes
        .map(|granted| granted.iter().map(id_of).collect::<Reply<_>>());
    let details = wire::Key {
        id: format!("key-{}", &new_id()[..12]),
        name: asked.name,
        owner,
        scopes: Scope::ALL
            .into_iter()
            .filter(|scope| is_admin || asked.scopes.contains(scope))
            .collect(),
        expires_at: asked
            .ttl
            .map(|seconds| Utc::now() + std::time::Duration::from_secs(seconds.into())),
        sandboxes: granted.transpose()?,
        policy: asked
            .policy
            .map(|name| api.policy_name(&caller, &name))
            .transpose()?,
        created_at: Some(Utc::now()),
        damaged: false,
    };
    api.make_room_for_key().await?;
    let (key, text) = (Store::generate_api_key(), serde_json::json!(details));
    api.sandboxes
        .host
        .store
        .add_key(&key, &details.id, &text.to_string())
        .await?;
    let made = wire::MadeKey {
        key: key.to_string(),
        details,
    };
    Ok((StatusCode::CREATED, Extension(Detail(text)), Json(made)))
}

async fn remove(api: Shared, Path(id): Path<String>) -> Reply<StatusCode> {
    if id == ADMIN_KEY {
        return Err(ApiError::invalid(
            "that is the gateway's own key; to replace it, delete admin.key in its home and restart it",
        ));
    }
    // Before, in case of a crash; and after, in case it borrowed more meanwhile.
    api.recall_tokens(&id).await?;
    let existed = api.sandboxes.host.store.delete_key(&id).await?;
    api.sandboxes.host.builds.review().await;
    api.sandboxes.host.store.clear_damage(KIND, &id);
    api.recall_tokens(&id).await?;
    match existed {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Error::NotFound(
            "no key has that id; `postern key ls` lists the ones that exist".into(),
        )
        .into()),
    }
}

impl Api {
    /// Those that can be read.
    pub(crate) async fn keys(&self) -> Reply<Vec<wire::Key>> {
        let rows = self.sandboxes.host.store.keys().await?;
        let decode = |(id, details): &(String, Vec<u8>)| self.decode_key(id, details);
        Ok(rows.iter().filter_map(decode).collect())
    }

    /// Reports a row that cannot be read.
    pub(crate) fn decode_key(&self, id: &str, details: &[u8]) -> Option<wire::Key> {
        let key = serde_json::from_slice::<wire::Key>(details).ok();
        // Under another id, deleting it would not end its streams and tokens.
        let key = key.filter(|key| key.id == id && key.id != ADMIN_KEY);
        if key.is_none() {
            let cause = "its record cannot be read; `postern key rm` deletes it";
            self.sandboxes.host.store.report_damage(KIND, id, cause);
        }
        key
    }

    /// Reports them, and ends the tokens that they were lent.
    pub(crate) async fn shut_out_damaged_keys(&self) -> Reply<()> {
        for (id, details) in self.sandboxes.host.store.keys().await? {
            if self.decode_key(&id, &details).is_none() {
                self.recall_tokens(&id).await?;
            }
        }
        Ok(())
    }

    async fn make_room_for_key(&self) -> Reply<()> {
        let store = &self.sandboxes.host.store;
        if store.count_keys().await? < MAX_KEYS {
            return Ok(());
        }
        let mut expired = self.keys().await?;
        expired.retain(|key| self.has_surely_expired(key));
        if expired.is_empty() {
            return Err(Error::OverLimit {
                code: "cap_reached",
                message: format!("there are {MAX_KEYS} keys already; `postern key rm` deletes one"),
            }
            .into());
        }
        for key in expired.iter().take(PURGE_BATCH) {
            store.delete_key(&key.id).await?;
            tracing::info!(
                "deleted the expired key {}: there were {MAX_KEYS} keys",
                key.id
            );
        }
        Ok(())
    }

    /// By its age, so that a wall clock that is ahead deletes none.
    fn has_surely_expired(&self, key: &wire::Key) -> bool {
        key.created_at
            .zip(key.expires_at)
            .is_some_and(|(start, end)| {
                let age = self.sandboxes.host.clock.age(start);
                (end - start).to_std().is_ok_and(|lifetime| age > lifetime)
            })
    }
}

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
use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared, Venue, wire};

const MOST_GRANTED: usize = 1000;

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
        Route::delete("/keys/{id}", Scope::Admin, "Delete a key", remove).at(Venue::Everywhere),
    ]
}

async fn own(caller: Caller) -> Json<wire::Key> {
    Json((*caller).clone())
}

async fn list(api: Shared) -> Reply<Json<Vec<wire::Key>>> {
    api.keys().await.map(Json)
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
        (Some(granted), _) if !(1..=MOST_GRANTED).contains(&granted.len()) => {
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
    };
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
    pub(crate) async fn keys(&self) -> Reply<Vec<wire::Key>> {
        let stored = self.sandboxes.host.store.keys().await?;
        stored.iter().map(|details| decode(details)).collect()
    }
}

pub(crate) fn decode(details: &str) -> Reply<wire::Key> {
    serde_json::from_str(details).map_err(|_| ApiError::internal("a stored key is damaged"))
}

//! Routes for API keys.

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use chrono::Utc;
use postern_common::names::{check_name, new_id};
use postern_tenants::ADMIN_KEY;

use crate::audit::Detail;
use crate::error::parse_body;
use crate::{Api, ApiError, Caller, Reply, Route, RouteTarget, Scope, Shared, wire};

const MAX_GRANTED: usize = 1000;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/key", Scope::Read, own)
            .about("Show the caller's own key")
            .for_any_key()
            .reply::<wire::Key>(200),
        Route::get("/keys", Scope::Admin, list)
            .about("List keys")
            .reply::<Vec<wire::Key>>(200),
        Route::post("/keys", Scope::Admin, create)
            .about("Make a key, which is shown only now")
            .body::<wire::NewKey>()
            .reply::<wire::MadeKey>(201),
        Route::delete("/keys/{id}", Scope::Admin, remove)
            .about("Delete a key")
            .at(RouteTarget::Everywhere),
    ]
}

async fn own(caller: Caller) -> Json<wire::Key> {
    Json(wire::Key::clone(&caller))
}

async fn list(api: Shared) -> Reply<Json<Vec<wire::Key>>> {
    Ok(Json(api.keys.list().await?))
}

async fn create(api: Shared, caller: Caller, body: Bytes) -> Reply<impl IntoResponse> {
    let asked: wire::NewKey = parse_body(&body)?;
    let owner = asked.owner.unwrap_or_else(|| caller.owner.clone());
    check_name("owner", &owner)?;
    if let Some(name) = &asked.name {
        check_name("key", name)?;
    }
    let is_admin = asked.scopes.contains(&Scope::Admin);
    let problem = match (&asked.sandboxes, &asked.policy) {
        _ if asked.scopes.is_empty() => Some(
            "a key needs at least one scope: read, create, exec, policy, secrets, approve or admin",
        ),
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
    let key = api.keys.add(&details).await?;
    let text = serde_json::json!(details);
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
    // Before, in case of a crash; and after, in case it was given more meanwhile.
    api.revoke_tokens(&id).await?;
    let existed = api.keys.remove(&id).await?;
    api.builds.review().await;
    api.revoke_tokens(&id).await?;
    let unknown = "no key has that id; `postern key ls` lists the ones that exist";
    if !existed {
        return Err(ApiError::not_found(unknown));
    }
    Ok(StatusCode::NO_CONTENT)
}

impl Api {
    /// Reports them, and ends the tokens that were derived for them.
    pub(crate) async fn shut_out_damaged_keys(&self) -> Reply<()> {
        for key in self.keys.list().await?.iter().filter(|key| key.damaged) {
            self.revoke_tokens(&key.id).await?;
        }
        Ok(())
    }
}

//! The gateway as an OpenID Connect issuer, and E2B's `iam` field.

use axum::Json;
use axum::body::Bytes;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use postern_broker::Issuer;
use postern_common::text::is_unprintable;
use postern_sandboxes::Settings;
use postern_tenants::{KeyRing, Rotation};
use serde_json::{Value, json};

use crate::error::parse_body;
use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared, wire};

const KEYS_PATH: &str = "/.well-known/jwks.json";
const TOKEN_TYPE: &str = "JWT-SVID";
const MAX_TOKENS: usize = 32;
const MAX_TEXT: usize = 1024;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::open("/.well-known/openid-configuration", discovery)
            .about("Discover how to verify identity tokens")
            .reply::<Value>(200),
        Route::open(KEYS_PATH, keys)
            .about("The public keys of identity tokens")
            .reply::<Value>(200),
        Route::get("/identity", Scope::Read, show)
            .about("Show the issuer of identity tokens, and its keys")
            .reply::<wire::Identity>(200),
        Route::post("/identity/rotate", Scope::Admin, rotate)
            .about("Sign identity tokens with the next key")
            .body::<wire::RotateIdentity>()
            .reply::<wire::Identity>(200),
    ]
}

async fn discovery(api: Shared) -> Json<Value> {
    let issuer = api.issuer.url();
    Json(json!({
        "issuer": issuer,
        "jwks_uri": format!("{issuer}{KEYS_PATH}"),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["RS256"],
        "claims_supported": [
            "iss", "sub", "aud", "iat", "exp", "jti", "sandbox_id", "owner", "policy", "policy_digest",
        ],
    }))
}

async fn keys(api: Shared) -> Reply<impl IntoResponse> {
    let ring = api.issuer.ring().await?;
    let keys = Vec::from_iter(ring.keys.iter().map(|key| key.jwk()));
    Ok((
        [(CACHE_CONTROL, "max-age=300")],
        Json(json!({"keys": keys})),
    ))
}

async fn show(api: Shared) -> Reply<Json<wire::Identity>> {
    Ok(describe(&api, &*api.issuer.ring().await?))
}

async fn rotate(api: Shared, body: Bytes) -> Reply<Json<wire::Identity>> {
    let asked: wire::RotateIdentity = parse_body(&body)?;
    let rotation = if asked.revoke {
        Rotation::Revoking
    } else {
        Rotation::Gradual
    };
    Ok(describe(&api, &*api.issuer.rotate(rotation).await?))
}

fn describe(api: &Api, ring: &KeyRing) -> Json<wire::Identity> {
    Json(wire::Identity {
        issuer: api.issuer.url().into(),
        keys: ring.keys.iter().map(|key| key.id().into()).collect(),
        rotated_at: ring.rotated_at,
        rotates_at: ring.next_rotation(),
    })
}

/// A copy keeps its source's too, which its header rules may name.
pub(crate) fn add_tokens(
    caller: &Caller,
    request: &wire::CreateSandbox,
    settings: &mut Settings,
) -> Reply<()> {
    let audiences = &mut settings.narrowing.audiences;
    for (name, token) in request.iam.iter().flat_map(|iam| &iam.tokens) {
        caller.require(Scope::Secrets, "iam")?;
        let is_line =
            |text: &str| (1..=MAX_TEXT).contains(&text.len()) && !text.contains(is_unprintable);
        if !is_line(name) || name.contains(['{', '}']) || !is_line(&token.audience) {
            return Err(ApiError::invalid(format!(
                "iam.tokens: a name and an audience are each a line of 1 to {MAX_TEXT} bytes, and a name has no braces"
            )));
        }
        if token.token_type != TOKEN_TYPE {
            return Err(ApiError::invalid(format!(
                "iam.tokens: the only tokenType is {TOKEN_TYPE}"
            )));
        }
        audiences.insert(name.clone(), token.audience.clone());
        if audiences.len() > MAX_TOKENS {
            return Err(ApiError::invalid(format!(
                "iam.tokens takes at most {MAX_TOKENS}"
            )));
        }
    }
    Ok(())
}

//! Routes for stored policies and for the policy of a sandbox. A document may be YAML or JSON.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use postern_netpolicy::Policy;
use postern_sandboxes::{Error, PolicyChoice};

use crate::{ApiError, Reply, Shared, wire};

pub(crate) async fn list(api: Shared) -> Json<Vec<wire::PolicyListing>> {
    let listings = api.sandboxes.host.policies.list().into_iter();
    let listings = listings.map(|listing| wire::PolicyListing {
        name: listing.name,
        preset: listing.updated_at.is_none(),
        updated_at: listing.updated_at,
    });
    Json(listings.collect())
}

pub(crate) async fn show(api: Shared, name: Path<String>) -> Reply<Json<serde_json::Value>> {
    Ok(Json(api.sandboxes.host.policies.named(&name)?.document()))
}

pub(crate) async fn set(api: Shared, name: Path<String>, body: Bytes) -> Reply<StatusCode> {
    api.sandboxes.set_policy(&name, parse(body).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn remove(api: Shared, name: Path<String>) -> Reply<StatusCode> {
    api.sandboxes.remove_policy(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn of_sandbox(api: Shared, id: Path<String>) -> Reply<Json<wire::PolicyInForce>> {
    let (_, choice) = api.sandboxes.recall(&id).await?;
    let policies = &api.sandboxes.host.policies;
    Ok(Json(wire::PolicyInForce {
        name: choice.name().map(str::to_owned),
        policy: policies.resolve(&choice).await?.document(),
        ceiling: policies.ceiling()?.map(|ceiling| ceiling.document()),
    }))
}

pub(crate) async fn apply(api: Shared, id: Path<String>, body: Bytes) -> Reply<StatusCode> {
    let sandbox = api.sandboxes.find(&id)?;
    sandbox.apply(choice_from(body).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A JSON string names a policy; anything else is one.
pub(crate) async fn choice_from(body: Bytes) -> Reply<PolicyChoice> {
    match serde_json::from_slice(&body) {
        Ok(name) => Ok(PolicyChoice::Named(name)),
        Err(_) => Ok(PolicyChoice::document(&parse(body).await?)),
    }
}

async fn parse(body: Bytes) -> Reply<Policy> {
    let parsed = tokio::task::spawn_blocking(move || Policy::parse("policy", &body)).await;
    let parsed = parsed.map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(parsed.map_err(Error::from)?)
}

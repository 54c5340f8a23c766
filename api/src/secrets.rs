//! Routes for secrets. No reply holds a value, not even an error about one.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::{ApiError, Reply, Shared, wire};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSecret {
    #[serde(default)]
    value: String,
    hosts: Vec<String>,
    #[serde(default)]
    source: wire::SecretSource,
}

pub(crate) async fn list(api: Shared) -> Json<Vec<wire::SecretListing>> {
    let listings = api.sandboxes.host.secrets.list().into_iter();
    let listings = listings.map(|listing| wire::SecretListing {
        name: listing.name,
        hosts: listing.hosts,
        source: listing.source,
        updated_at: listing.updated_at,
    });
    Json(listings.collect())
}

pub(crate) async fn set(api: Shared, name: Path<String>, body: Bytes) -> Reply<StatusCode> {
    // The parser's own message could quote the value.
    let NewSecret { value, hosts, source } = serde_json::from_slice(&body).map_err(|_| {
        ApiError::invalid(r#"the body must be {"value": "…", "hosts": ["api.example.com"]}, with an optional `source`"#)
    })?;
    let value = Zeroizing::new(value.into_bytes());
    api.sandboxes
        .host
        .set_secret(&name, &hosts, source, value)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn remove(api: Shared, name: Path<String>) -> Reply<StatusCode> {
    api.sandboxes.host.secrets.remove(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

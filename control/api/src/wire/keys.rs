//! API keys, and the record of what they did.

use chrono::{DateTime, Utc};
pub use postern_tenants::{Key, Scope};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewKey {
    pub scopes: Vec<Scope>,
    /// The caller's unless given.
    pub owner: Option<String>,
    pub name: Option<String>,
    /// In seconds.
    pub ttl: Option<u32>,
    /// Ids or names.
    pub sandboxes: Option<Vec<String>>,
    pub policy: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MadeKey {
    pub key: String,
    #[serde(flatten)]
    pub details: Key,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    pub time: DateTime<Utc>,
    /// Its id.
    pub key: String,
    pub owner: String,
    /// The method and path, or `exec`, `guard` or `ceiling`.
    pub action: String,
    /// The id of the one that it was about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    pub status: u16,
    pub detail: Option<serde_json::Value>,
}

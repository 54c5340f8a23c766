//! API keys, and the record of what they did.

use std::fmt;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Read,
    Create,
    Exec,
    Policy,
    Secrets,
    Admin,
}

impl Scope {
    pub const ALL: [Scope; 6] = [
        Scope::Read,
        Scope::Create,
        Scope::Exec,
        Scope::Policy,
        Scope::Secrets,
        Scope::Admin,
    ];
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Stored as it is, under the database's schema version.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub id: String,
    pub name: Option<String>,
    pub owner: String,
    /// With `admin`, all of them.
    pub scopes: Vec<Scope>,
    pub expires_at: Option<DateTime<Utc>>,
    /// The ids of the only sandboxes that it sees, whoever owns them.
    pub sandboxes: Option<Vec<String>>,
    /// The policy that it is bound to.
    pub policy: Option<String>,
    /// Null for the gateway's own key.
    pub created_at: Option<DateTime<Utc>>,
    /// Its record cannot be read, so it opens nothing and only its id is known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub damaged: bool,
}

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
    /// The method and path.
    pub action: String,
    pub status: u16,
    pub detail: Option<serde_json::Value>,
}

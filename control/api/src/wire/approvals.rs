//! Requests that wait for a person, and grants.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Its `target`, `reason`, `query`, `headers` and `body` are the guest's text.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApprovalRequest {
    pub id: String,
    pub asked_at: DateTime<Utc>,
    pub sandbox: String,
    pub name: Option<String>,
    pub owner: String,
    pub labels: BTreeMap<String, String>,
    pub target: String,
    /// The one that asks.
    pub rule: String,
    /// The one that a yes would add.
    pub credential: Option<String>,
    /// The entry that a lasting yes grants. Null if it can only be approved once.
    pub grant: Option<String>,
    /// Null unless it was asked ahead.
    pub reason: Option<String>,
    /// This, `headers` and `body` are shown to keys with the scope `approve` or `exec`.
    pub query: Option<String>,
    /// A line each, but for keys and those that do not say what it does.
    pub headers: Option<String>,
    pub body: Option<String>,
    /// Whether the request has more than is shown.
    pub truncated: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approve {
    /// Admit only this very request, now or when it is sent again within an hour.
    pub once: bool,
    /// How long the grant lasts. Null for as long as the sandbox.
    pub seconds: Option<NonZeroU32>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reject {
    /// The guest reads it.
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewGrant {
    /// As under `allow`, in YAML or JSON text.
    pub entry: String,
    pub seconds: Option<NonZeroU32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub id: String,
    /// With `once`, the request's target.
    pub entry: String,
    /// Whether it is a yes for one use, which has not been used yet.
    pub once: bool,
    /// The id of the key that gave it.
    pub key: String,
    pub granted_at: DateTime<Utc>,
    pub until: Option<DateTime<Utc>>,
}

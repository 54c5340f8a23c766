//! Identity tokens.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub issuer: String,
    /// The ids of the published keys: the one that signs, the next, and perhaps the last.
    pub keys: Vec<String>,
    pub rotated_at: DateTime<Utc>,
    pub rotates_at: DateTime<Utc>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RotateIdentity {
    /// Withdraws all keys, so that no token signed so far verifies.
    pub revoke: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Iam {
    /// By the name that `${e2b.identity.tokens.NAME}` has in a header rule.
    pub tokens: BTreeMap<String, IamToken>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct IamToken {
    pub audience: String,
    /// Always `JWT-SVID`.
    pub token_type: String,
}

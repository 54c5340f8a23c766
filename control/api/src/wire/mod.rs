//! The JSON of requests and replies, shared with the CLI.

mod approvals;
mod identity;
mod keys;
mod nodes;
mod sandboxes;
mod shared;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use approvals::*;
pub use identity::*;
pub use keys::{Action, Key, MadeKey, NewKey, Scope};
pub use nodes::{MISSING_NODES, Node, Placement, Recovery};
pub use postern_broker::{SecretSource, VaultSource};
pub use postern_protocol::volumes::VolumeMount;
pub use postern_sandboxes::OnTimeout;
pub use postern_tenants::{Amounts, Statement};
pub use postern_versions::VersionKind;
pub use sandboxes::*;
pub use shared::*;

/// A header of a sandbox that is shown: the clock that its decisions are timed by, in RFC 3339.
pub const TIME: &str = "postern-time";

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    pub version: String,
    /// Null if no VM can run on this host.
    pub worker: Option<String>,
    pub worker_reason: String,
    /// A limit that this host cannot put on workers, with the remedy.
    pub worker_lacks: Option<String>,
    pub api_url: String,
    pub scheme: String,
    pub domain: String,
    /// As PEM, the root under which port URLs answer TLS. Null if the gateway has a certificate.
    pub port_authority: Option<String>,
    /// The abstract Unix socket on which this host's users ask for `guard`. Null unless the
    /// gateway runs as root.
    pub guard_socket: Option<String>,
    /// The step that a template build has reached, while one runs.
    pub building: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyListing {
    pub name: String,
    pub preset: bool,
    /// Null for a preset.
    pub owner: Option<String>,
    pub updated_at: Option<DateTime<Utc>>,
    pub revision: Option<i64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub revision: i64,
    /// A key's id. Null if it was not recorded.
    pub author: Option<String>,
    pub written_at: DateTime<Utc>,
    pub current: bool,
}

/// A sandbox or a stored policy that can reach a target.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reach {
    /// Null for a stored policy.
    pub sandbox: Option<String>,
    pub name: Option<String>,
    pub owner: String,
    /// `allow`, `ask` or `observe`.
    pub verdict: String,
    pub rule: String,
    pub credential: Option<String>,
    /// Whether only some of the requests to the target pass.
    pub partly: bool,
}

/// The policy of one sandbox, and the ceiling above it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PolicyInForce {
    pub name: Option<String>,
    /// Changes with all that applying a policy would replace; for `basedOn`.
    #[serde(default)]
    pub revision: String,
    pub policy: serde_json::Value,
    /// From E2B's network fields, or from a key that is bound to the policy.
    pub narrowings: Vec<serde_json::Value>,
    /// How many of the first narrowings are the policies of what the sandbox is a copy of. Those
    /// also close the internal addresses that they do not open.
    #[serde(default)]
    pub inherited: usize,
    pub ceiling: Option<serde_json::Value>,
    #[serde(default)]
    pub grants: Vec<Grant>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretListing {
    #[serde(rename = "secretID")]
    pub id: String,
    pub name: String,
    /// With none, only `network.rules` can use it.
    pub hosts: Vec<String>,
    #[schemars(with = "serde_json::Value")]
    pub source: SecretSource,
    pub current_version: u32,
    pub metadata: BTreeMap<String, String>,
    pub randomized_placeholder: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Freeze {
    pub disk_only: bool,
}

/// A snapshot, whose name makes it a template; or a restore, which names its sandbox.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewVersion {
    pub disk_only: bool,
    pub name: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Version {
    pub id: String,
    pub kind: VersionKind,
    pub created_at: DateTime<Utc>,
    /// The version that the sandbox was at before, which may be gone.
    pub previous: Option<String>,
    /// Whether the sandbox rests at it, or has run on from it.
    pub current: bool,
    pub memory: bool,
    pub changed_bytes: u64,
    /// With what it keeps of deleted versions, so it can be more than `changedBytes`.
    pub stored_bytes: u64,
    /// Only in a cluster: whether any node can wake it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uploaded: Option<bool>,
    /// Only in a list: the templates that it was saved as.
    #[serde(default)]
    pub names: Vec<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    pub count: Option<usize>,
    pub version: Option<String>,
    /// What is to differ from the source.
    pub sandbox: CreateSandbox,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    pub name: String,
    pub source: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u32,
    pub created_at: Option<DateTime<Utc>>,
}

/// With neither `image` nor `dockerfile`, the upload is the image.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct BuildTemplate {
    pub image: Option<String>,
    pub dockerfile: Option<String>,
    pub target: Option<String>,
    pub build_args: BTreeMap<String, String>,
    /// For `RUN --mount=type=secret`: by id, in base64.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
    pub policy: Option<Box<RawValue>>,
    pub start: Option<String>,
    pub ready: Option<String>,
    /// By the registry's host.
    pub logins: BTreeMap<String, Login>,
    pub no_cache: bool,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Login {
    pub user: String,
    pub password: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildEvent {
    Log(String),
    Error(String),
    Done {},
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub code: u16,
    pub message: String,
    /// `budget_exhausted`, `cap_reached` or `unsupported`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfOwner {
    /// For an admin: another owner, or `*`.
    pub owner: Option<String>,
}

//! The JSON of requests and replies, shared with the CLI.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use postern_sandboxes::{OnTimeout, SecretSource, VaultSource, VersionKind};

/// A field that is not listed is refused by name, since ignoring it could drop a protection.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct CreateSandbox {
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    pub name: Option<String>,
    /// A name, or a policy document. Kept raw so that a repeated key is still seen.
    pub policy: Option<Box<RawValue>>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: Option<u32>,
    pub snapshot_every: Option<Limit>,
    pub timeout: Option<Limit>,
    /// Freeze at the deadline; otherwise the sandbox is killed.
    pub auto_pause: Option<bool>,
    pub idle_timeout: Option<Limit>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<BTreeMap<String, String>>,
    pub network: Option<Network>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub allow_public_traffic: Option<bool>,
}

/// Whole seconds, or `"never"`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged, expecting = "a time limit is whole seconds or \"never\"")]
pub enum Limit {
    Seconds(u32),
    Word(Never),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Never {
    Never,
}

impl Limit {
    pub const NEVER: Limit = Limit::Word(Never::Never);

    pub fn duration(self) -> Option<Duration> {
        match self {
            Limit::Seconds(seconds) => Some(Duration::from_secs(seconds.into())),
            Limit::Word(Never::Never) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    pub name: Option<String>,
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    /// E2B's two states, `running` and `paused`.
    pub state: String,
    /// `running`, `frozen` or `stopped`.
    pub phase: String,
    /// `kvm`, `emulated`, or `none` for a guarded command.
    pub worker: String,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: Option<u32>,
    pub saved_bytes: u64,
    /// The stored policy or preset that it follows; null if it has a document of its own.
    pub policy: Option<String>,
    pub public: bool,
    pub started_at: DateTime<Utc>,
    pub end_at: Option<DateTime<Utc>>,
    pub on_timeout: Option<OnTimeout>,
    pub idle_timeout: Option<u64>,
    pub metadata: BTreeMap<String, String>,
    /// Port URLs are `SCHEME://PORT-ID.DOMAIN`.
    pub scheme: String,
    pub domain: String,
    /// The tokens are left out of lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    pub version: String,
    /// Null if no VM can run on this host.
    pub worker: Option<String>,
    pub worker_reason: String,
    pub api_url: String,
    pub scheme: String,
    pub domain: String,
    /// The step that a template build has reached, while one runs.
    pub building: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyListing {
    pub name: String,
    pub preset: bool,
    pub updated_at: Option<DateTime<Utc>>,
}

/// The policy of one sandbox, and the ceiling above it.
#[derive(Serialize, Deserialize)]
pub struct PolicyInForce {
    pub name: Option<String>,
    pub policy: serde_json::Value,
    pub ceiling: Option<serde_json::Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretListing {
    pub name: String,
    pub hosts: Vec<String>,
    pub source: SecretSource,
    pub updated_at: DateTime<Utc>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Freeze {
    pub disk_only: bool,
}

/// A snapshot, whose name makes it a template; or a restore, which names its sandbox.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewVersion {
    pub disk_only: bool,
    pub name: Option<String>,
}

#[derive(Serialize, Deserialize)]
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
    /// More than `changedBytes` once older layers are merged into it.
    pub stored_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    pub count: Option<usize>,
    pub version: Option<String>,
    /// What is to differ from the source.
    pub sandbox: CreateSandbox,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub id: String,
    pub sandbox: String,
    pub name: Option<String>,
    pub created_at: DateTime<Utc>,
    pub uploaded_bytes: u64,
}

#[derive(Serialize, Deserialize)]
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
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct BuildTemplate {
    pub image: Option<String>,
    pub dockerfile: Option<String>,
    pub target: Option<String>,
    pub build_args: BTreeMap<String, String>,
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

#[derive(Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub password: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildEvent {
    Log(String),
    Error(String),
    Done {},
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub code: u16,
    pub message: String,
}

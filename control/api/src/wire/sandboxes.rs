//! Sandboxes and what can be asked of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{OnTimeout, VolumeMount};

/// A field that is not listed is refused by name, since ignoring it could drop a protection.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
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
    /// With `burstMemoryMB`, what it may use while the host has room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst_cpu_count: Option<u32>,
    #[serde(rename = "burstMemoryMB", skip_serializing_if = "Option::is_none")]
    pub burst_memory_mib: Option<u32>,
    pub snapshot_every: Option<Limit>,
    pub timeout: Option<Limit>,
    /// What happens at the deadline; kill unless given.
    pub on_timeout: Option<OnTimeout>,
    /// Pause at the deadline.
    pub auto_pause: Option<bool>,
    pub auto_pause_memory: Option<bool>,
    /// Whether traffic ends a pause.
    pub auto_resume: Option<Enabled>,
    pub paused_retention_seconds: Option<u32>,
    /// Answer 200 with the sandbox of this name, if there is one.
    pub if_missing: bool,
    pub idle_timeout: Option<Limit>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<BTreeMap<String, String>>,
    pub network: Option<Network>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    /// Only true is accepted.
    pub secure: Option<bool>,
    /// Refused.
    pub mcp: Option<Value>,
    pub iam: Option<super::Iam>,
    /// A fork has its source's unless given, as with `networks`.
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// The private networks to join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub networks: Option<BTreeSet<String>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Enabled {
    pub enabled: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    /// Replaces `Host`; `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
    /// With `denyOut`, it only ever narrows the policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// Headers to set on HTTPS requests, by host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<BTreeMap<String, Vec<HeaderRule>>>,
    #[serde(rename = "allow_internet_access")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Value>,
    /// Refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<Value>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HeaderRule {
    pub transform: Transform,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Transform {
    pub headers: BTreeMap<String, String>,
}

/// Whole seconds, or `"never"`.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a time limit is whole seconds or \"never\"")]
pub enum Limit {
    Seconds(u32),
    Word(Never),
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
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

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    pub name: Option<String>,
    pub owner: String,
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    /// The template again.
    pub alias: Option<String>,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    /// E2B's two states, `running` and `paused`.
    pub state: String,
    /// `running`, `frozen` or `stopped`.
    pub phase: String,
    /// Why it is kept from running, if it is. Its deadline waits too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// `kvm`, `emulated`, or `none` for a guarded command.
    pub worker: String,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: Option<u32>,
    /// With `burstMemoryMB`, only for a sandbox that bursts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst_cpu_count: Option<u32>,
    #[serde(
        default,
        rename = "burstMemoryMB",
        skip_serializing_if = "Option::is_none"
    )]
    pub burst_memory_mib: Option<u32>,
    pub saved_bytes: u64,
    /// The stored policy or preset that it follows; null if it has a document of its own.
    pub policy: Option<String>,
    pub public: bool,
    pub started_at: DateTime<Utc>,
    pub deadline: Option<DateTime<Utc>>,
    /// The deadline; or when it was paused; or the year 9999.
    pub end_at: DateTime<Utc>,
    pub on_timeout: Option<OnTimeout>,
    pub lifecycle: Lifecycle,
    pub paused_at: Option<DateTime<Utc>>,
    pub paused_retention_seconds: Option<u64>,
    /// When a paused sandbox is deleted.
    pub expires_at: Option<DateTime<Utc>>,
    pub allow_internet_access: Option<bool>,
    pub idle_timeout: Option<u64>,
    pub metadata: BTreeMap<String, String>,
    #[serde(default)]
    pub volume_mounts: Vec<VolumeMount>,
    #[serde(default)]
    pub networks: BTreeSet<String>,
    /// Port URLs are `SCHEME://PORT-ID.DOMAIN`.
    pub scheme: String,
    pub domain: String,
    /// Only in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<super::Placement>,
    /// It and the tokens are left out of lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// `kill` or `pause`.
    pub on_timeout: String,
    pub auto_resume: bool,
}

/// Sizes are in bytes. The guest reports them.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    pub timestamp: DateTime<Utc>,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f32,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Pause {
    pub memory: Option<bool>,
    /// Answer 503, and leave it running, if its agent is silent.
    #[serde(default)]
    pub require_healthy_guest: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Connect {
    /// It can only put off the deadline of a sandbox that was not paused.
    pub timeout: Option<u32>,
    /// False boots a sandbox that does not run from its disk.
    pub memory: Option<bool>,
    /// Only its own is accepted, as for `memoryMB`.
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Timeout {
    pub timeout: Limit,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Retention {
    pub paused_retention_seconds: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SdkFork {
    pub count: Option<usize>,
    pub timeout: Option<Limit>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Forked {
    pub sandbox: Sandbox,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rotate {
    /// The access token too, which the SDKs hold.
    #[serde(default)]
    pub access: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewLink {
    pub port: u16,
    /// Other ports that its pages may call.
    #[serde(default)]
    pub also: Vec<u16>,
    pub path: Option<String>,
    /// In seconds; an hour unless given.
    pub ttl: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    pub url: String,
    pub expires_at: DateTime<Utc>,
}

/// A build that is running.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    /// The decision log knows it by this too.
    pub id: String,
    pub template: String,
    /// Whether it only boots the template, for a create.
    pub is_boot: bool,
    pub owner: String,
    pub worker: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    /// Null for a policy of its own.
    pub policy: Option<String>,
    pub started_at: DateTime<Utc>,
    pub deadline: DateTime<Utc>,
}

/// A cached boot, or all cached steps of one owner.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cached {
    /// Who caused it.
    pub owner: String,
    /// It and the size are null for steps.
    pub template: Option<String>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: Option<u32>,
    /// 0 for a boot.
    pub steps: usize,
    pub saved_bytes: u64,
    /// False for a template's boot in its own size, which lasts as long as the template.
    pub charged: bool,
    pub used_at: DateTime<Utc>,
}

//! The JSON of E2B's builds.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Announce {
    /// Perhaps with `:TAG`.
    pub name: Option<String>,
    /// The older word for `name`.
    pub alias: Option<String>,
    pub tags: Option<Vec<String>>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "minFreeDiskMb")]
    pub min_free_disk_mib: Option<u32>,
    /// Refused.
    pub max_cpu_count: Option<u32>,
    /// Refused.
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mib: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Announced {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub public: bool,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Start {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<Registry>,
    /// Use no cached step.
    pub force: Option<bool>,
    #[serde(default)]
    pub steps: Vec<BuildStep>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
}

/// The fields of other types than `registry` are not read, since those are refused.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Registry {
    #[serde(rename = "type")]
    pub kind: String,
    pub username: Option<String>,
    pub password: Option<String>,
}

/// The SDKs add fields that only told them how to upload.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct BuildStep {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Polling {
    pub logs_offset: Option<usize>,
    pub limit: Option<usize>,
    /// The least that is wanted.
    pub level: Option<Level>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: Status,
    pub logs: Vec<String>,
    pub log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Serialize, JsonSchema)]
pub(super) struct LogEntry {
    pub timestamp: DateTime<Utc>,
    pub message: String,
    pub level: Level,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(super) enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Reason {
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

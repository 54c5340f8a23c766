//! Volumes and private networks.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewVolume {
    pub name: String,
    /// 10 GiB unless given, or half of what its owner may still store.
    pub size_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreVolume {
    /// In place of the one that it had.
    pub name: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub id: String,
    pub name: String,
    pub owner: String,
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub created_at: DateTime<Utc>,
    /// The policy to which the key that made it was bound.
    pub policy: Option<String>,
    pub mounts: Vec<Mount>,
    /// Opens its content as the caller's key does, and nothing else. Left out of lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    /// The sandbox's.
    pub name: Option<String>,
    pub path: String,
    pub read_only: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct VolumeEntry {
    pub name: String,
    /// `file`, `directory`, `symlink` or `unknown`.
    #[serde(rename = "type")]
    pub kind: String,
    pub path: String,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: DateTime<Utc>,
    pub mtime: DateTime<Utc>,
    pub ctime: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PrivateNetwork {
    pub name: String,
    pub owner: String,
    pub members: Vec<Member>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Member {
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    pub name: Option<String>,
    /// By which the others reach it.
    pub host: Option<String>,
    /// `running`, `frozen` or `stopped`.
    pub phase: String,
}

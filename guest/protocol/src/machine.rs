//! The guest as a whole: what it is told at each wake, and what it reports about itself.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::connect::Base64;
use crate::process::Environment;
use crate::volumes::VolumeMount;

/// `POST /init`, before a booted or restored guest serves anyone.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Init {
    /// Unix nanoseconds, which a JSON number cannot hold.
    pub time: String,
    pub entropy: Base64,
    pub hostname: String,
    #[serde(default)]
    pub env: Environment,
    #[serde(default)]
    pub trusted_pem: String,
    /// With `workdir`, for commands that name none.
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// The far ends of all open connections are gone, as after a wake.
    #[serde(default)]
    pub drop_connections: bool,
    /// Any other is unmounted.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
}

/// `POST /settle`: the guest writes what it has cached to its disk.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flush {
    /// Between the steps of a build, as when a container exits.
    pub end_processes: bool,
}

/// The answer to `GET /clock`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClockReading {
    pub unix_micros: i64,
}

/// `POST /clock`. It is relative, so the time that it takes to arrive does not matter.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClockCorrection {
    pub add_micros: i64,
}

/// `GET /metrics`. Sizes are in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Metrics {
    /// Unix seconds, by the guest's clock.
    pub ts: u64,
    pub cpu_count: usize,
    pub cpu_used_pct: f64,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

/// `GET /ports` lists them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(schemars::JsonSchema))]
pub struct Listener {
    pub port: u16,
    pub address: IpAddr,
    /// Chosen by the guest.
    pub process: Option<String>,
}

//! What a sandbox was created with. Stored as JSON under the database's schema version.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use postern_proxy::Ingress;
use postern_vmm_worker::Machine;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MOST_ENTRIES: usize = 256;
const MOST_BYTES: usize = 64 * 1024;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    /// `None` for a guarded host command, which has no VM.
    pub vm: Option<VmSettings>,
    pub public: bool,
    #[serde(default)]
    pub ingress: Ingress,
    pub idle: Option<Duration>,
    pub deadline: Option<Deadline>,
    /// While it runs.
    pub snapshot_every: Option<Duration>,
    pub labels: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VmSettings {
    pub template: String,
    pub machine: Machine,
    pub disk_mib: u32,
    pub defaults: Defaults,
}

/// What a template says about its guest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Run after every boot.
    pub start: Option<Vec<String>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Deadline {
    pub at: DateTime<Utc>,
    pub action: OnTimeout,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Freeze,
    Kill,
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(vm) = &self.vm {
            let checked = vm.machine.validate();
            checked.map_err(|error| Error::Invalid(error.to_string()))?;
        }
        if self.idle.is_some_and(|idle| idle < Duration::from_secs(1)) {
            return Err(Error::Invalid(
                "the idle time must be at least 1 second, or \"never\"".into(),
            ));
        }
        if self
            .snapshot_every
            .is_some_and(|period| period < Duration::from_secs(1))
        {
            return Err(Error::Invalid(
                "snapshots must be at least 1 second apart".into(),
            ));
        }
        check_entries("label", &self.labels)?;
        check_entries("environment variable", &self.env)
    }
}

fn check_entries(kind: &str, entries: &BTreeMap<String, String>) -> Result<()> {
    let bytes: usize = entries.iter().map(|(k, v)| k.len() + v.len()).sum();
    if entries.len() > MOST_ENTRIES || bytes > MOST_BYTES {
        return Err(Error::Invalid(format!(
            "a sandbox takes at most {MOST_ENTRIES} {kind}s of {} KiB in all",
            MOST_BYTES / 1024
        )));
    }
    for (key, value) in entries {
        if key.is_empty() || key.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::Invalid(format!(
                "the {kind} {key:?} needs a name without '=', and no NUL characters"
            )));
        }
    }
    Ok(())
}

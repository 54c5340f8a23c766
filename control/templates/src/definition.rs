//! What is stored about a template, and the defaults for a new one.

use std::time::Duration;

use postern_common::names::{Qualified, TemplateRef, VersionId};
use postern_common::{Context, Result};
use postern_sandboxes::Defaults;
use postern_store::TemplateRow;
use postern_tenants::{PolicyChoice, Restrictions};
use postern_vmm_worker::Machine;
use serde::{Deserialize, Serialize};

pub const BASE: &str = "base";
pub const CODE_INTERPRETER: &str = "code-interpreter";
/// Users could store templates as `agent` before it was built in, and no name of theirs starts so.
pub const AGENT: &str = "_agent";
/// Means [`AGENT`] to an owner who has no template of this name.
pub(crate) const AGENT_ALIAS: &str = "agent";
pub const DEFAULT_BUILD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
pub const MAX_BUILD_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
pub(crate) const DEFAULT_MACHINE: Machine = Machine {
    cpus: 2,
    memory_mib: 1024,
};
pub(crate) const DEFAULT_DISK_MIB: u32 = 10 << 10;

/// A name's version, and how to make a sandbox of it.
#[derive(Clone)]
pub(crate) struct Template {
    pub name: TemplateRef,
    pub fingerprint: String,
    pub version: VersionId,
    pub definition: Definition,
}

/// Stored as JSON under the database's schema version.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Definition {
    /// For people.
    pub source: String,
    pub machine: Machine,
    pub disk_mib: u32,
    pub defaults: Defaults,
    pub ready: Option<Readiness>,
    /// What its start command runs under, whenever it is booted for another size.
    pub policy: PolicyChoice,
    /// The stored policy or preset that its content came about under.
    #[serde(default)]
    pub made_under: Option<Qualified>,
    /// Those of the sandbox that its content came from.
    #[serde(default)]
    pub restrictions: Option<Restrictions>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Readiness {
    /// It exits with 0.
    Command(Vec<String>),
    /// Something listens there.
    Port(u16),
}

#[derive(Clone, Copy, PartialEq)]
pub struct BootSize {
    pub machine: Machine,
    pub disk_mib: u32,
}

impl Template {
    pub fn row(&self, variant: &str) -> Result<TemplateRow> {
        Ok(TemplateRow {
            name: self.name.to_string(),
            fingerprint: self.fingerprint.clone(),
            variant: variant.into(),
            definition: serde_json::to_string(&self.definition)
                .context("cannot encode the template")?,
        })
    }
}

impl Definition {
    pub fn size(&self) -> BootSize {
        BootSize {
            machine: self.machine,
            disk_mib: self.disk_mib,
        }
    }

    /// With room for an agent and a compiler.
    pub fn of_agent() -> Definition {
        Definition {
            machine: Machine {
                memory_mib: 4096,
                ..DEFAULT_MACHINE
            },
            ..Definition::of_base()
        }
    }

    pub fn of_base() -> Definition {
        Definition {
            source: "built in".into(),
            machine: DEFAULT_MACHINE,
            disk_mib: DEFAULT_DISK_MIB,
            defaults: Defaults::default(),
            ready: None,
            policy: PolicyChoice::none(),
            made_under: None,
            restrictions: None,
        }
    }
}

/// The built-in template that `name` means, if any.
pub fn builtin_named(name: &str) -> Option<&'static str> {
    match name {
        BASE => Some(BASE),
        AGENT => Some(AGENT),
        // The E2B SDKs ask for the second.
        CODE_INTERPRETER | "code-interpreter-v1" => Some(CODE_INTERPRETER),
        _ => None,
    }
}

//! What the row of a cached boot or step says about it.

use postern_sandboxes::{DEFAULT_OWNER, Host, Machine, Result, owner_and_name};
use postern_store::TemplateRow;
use serde::{Deserialize, Serialize};

use crate::catalog::Definition;

const NOTE_FORMAT: u32 = 1;

/// Takes the place of the definition in a variant's row.
#[derive(Serialize, Deserialize)]
pub(crate) struct Note {
    format: u32,
    /// Who caused it. `None` for a template's boot in its own size.
    pub owner: Option<String>,
    pub node: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct BootSize {
    pub machine: Machine,
    pub disk_mib: u32,
}

impl Note {
    pub fn encode(host: &Host, owner: Option<&str>) -> String {
        let note = Note {
            format: NOTE_FORMAT,
            owner: owner.map(str::to_owned),
            node: host.membership().map(|it| it.node.clone()),
        };
        serde_json::json!(note).to_string()
    }

    /// Whether this variant is a template's boot in its own size.
    pub fn is_own_boot(row: &TemplateRow) -> bool {
        let size = BootSize::of_variant(&row.variant);
        size.is_some() && Note::of(row, size).owner.is_none()
    }

    /// An earlier release wrote nothing for a step, and the template's definition for a boot.
    pub fn of(row: &TemplateRow, size: Option<BootSize>) -> Note {
        serde_json::from_str(&row.definition).unwrap_or_else(|_| {
            let definition = serde_json::from_str::<Definition>(&row.definition);
            let is_own = definition.is_ok_and(|it| Some(it.size()) == size);
            let owner = size.map_or(DEFAULT_OWNER, |_| owner_and_name(&row.name).0);
            Note {
                format: NOTE_FORMAT,
                owner: (!is_own).then(|| owner.into()),
                node: None,
            }
        })
    }
}

impl BootSize {
    /// Saved memory fits one size and one kind of host.
    pub(crate) fn variant(self, host: &Host) -> Result<String> {
        let worker = host.worker()?;
        // Nodes with one worker can still differ in CPU or release.
        let member = host.membership();
        let platform = member.map_or(worker.to_string(), |it| it.platform.clone());
        let Machine { cpus, memory_mib } = self.machine;
        Ok(format!("{platform}-{cpus}-{memory_mib}-{}", self.disk_mib))
    }

    pub(crate) fn of_variant(variant: &str) -> Option<BootSize> {
        let mut parts = variant.rsplit('-');
        let disk_mib = parts.next()?.parse().ok()?;
        let memory_mib = parts.next()?.parse().ok()?;
        let cpus = parts.next()?.parse().ok()?;
        Some(BootSize {
            machine: Machine { cpus, memory_mib },
            disk_mib,
        })
    }
}

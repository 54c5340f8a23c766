//! The size that a caller asks of a sandbox or a template.

use postern_common::{Error, Result};
use postern_sandboxes::VmSettings;
use postern_vmm_worker::Machine;

use crate::definition::{DEFAULT_DISK_MIB, DEFAULT_MACHINE, Template};

/// What is left out is the template's own.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// Only a sandbox bursts, and not unless it is asked to.
    pub burst_cpus: Option<u32>,
    pub burst_memory_mib: Option<u32>,
}

impl Shape {
    /// Whether a new template can have it.
    pub fn check(self) -> Result<()> {
        self.machine(DEFAULT_MACHINE)?;
        self.disk_mib(DEFAULT_DISK_MIB).map(drop)
    }

    /// That of a new template.
    pub fn or_usual(self) -> Machine {
        self.machine(DEFAULT_MACHINE).unwrap_or(DEFAULT_MACHINE)
    }

    pub(crate) fn machine(self, own: Machine) -> Result<Machine> {
        let machine = Machine {
            cpus: self.cpus.unwrap_or(own.cpus),
            memory_mib: self.memory_mib.unwrap_or(own.memory_mib),
        };
        let checked = machine.validate();
        checked.map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(machine)
    }

    pub(crate) fn disk_mib(self, own: u32) -> Result<u32> {
        match self.disk_mib.unwrap_or(own) {
            mib if (own..=1 << 20).contains(&mib) => Ok(mib),
            _ => Err(Error::Invalid(format!(
                "a disk can only grow: this one takes {own} MiB to 1 TiB"
            ))),
        }
    }

    pub(crate) fn settings(self, template: &Template) -> Result<VmSettings> {
        let base = self.machine(template.definition.machine)?;
        let burst = Shape {
            cpus: self.burst_cpus,
            memory_mib: self.burst_memory_mib,
            ..Shape::default()
        };
        let machine = burst.machine(base)?;
        if machine.cpus < base.cpus || machine.memory_mib < base.memory_mib {
            return Err(Error::Invalid(format!(
                "a sandbox of {base} cannot burst to less, {machine}; lower --cpus or --memory too"
            )));
        }
        Ok(VmSettings {
            template: template.name.clone(),
            machine,
            base: (base != machine).then_some(base),
            disk_mib: self.disk_mib(template.definition.disk_mib)?,
            defaults: template.definition.defaults.clone(),
        })
    }
}

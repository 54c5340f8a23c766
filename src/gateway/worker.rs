//! Which worker the gateway's user can run on this host.

use anyhow::{Result, bail};
use postern_vmm_worker::{Choice, WorkerKind, has_cgroups};

use crate::rootless;

/// The reason names whatever the workers lack.
pub fn choose(wanted: Option<WorkerKind>) -> Result<Choice> {
    if let Some(obstacle) = rootless::vm_obstacle() {
        bail!(obstacle);
    }
    let mut choice = postern_vmm_worker::choose(wanted)?;
    if !has_cgroups() {
        choice.reason += ". Without a cgroup of the gateway's own, nothing limits a worker's CPU \
                          time and memory; `systemd-run --user --scope postern up` gives it one";
    }
    Ok(choice)
}

//! Which worker the gateway's user can run on this host.

use anyhow::{Result, bail};
use postern_vmm_worker::{Choice, WorkerKind, has_cgroups};

use crate::rootless;

pub fn choose(wanted: Option<WorkerKind>) -> Result<Choice> {
    if let Some(obstacle) = rootless::vm_obstacle() {
        bail!(obstacle);
    }
    Ok(postern_vmm_worker::choose(wanted)?)
}

/// What their jail must do without, with the remedy.
pub fn lacks() -> Option<String> {
    let lack = "nothing limits a worker's CPU time and memory, since the gateway may make no \
                cgroup; for a user, `systemd-run --user --scope postern up` can";
    (!has_cgroups()).then(|| lack.into())
}

//! Which worker the gateway's user can run on this host.

use anyhow::{Result, bail, ensure};
use postern_vmm_worker::{Choice, WorkerKind, has_cgroups};

use crate::rootless;

pub fn choose(wanted: Option<WorkerKind>) -> Result<Choice> {
    if let Some(obstacle) = rootless::vm_obstacle() {
        bail!(obstacle);
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    ensure!(
        scope.unwrap_or_default().trim() != "3",
        "kernel.yama.ptrace_scope is 3, which keeps the gateway from saving a VM's memory; set it \
         to 2 in /etc/sysctl.d, and reboot"
    );
    Ok(postern_vmm_worker::choose(wanted)?)
}

/// What their jail must do without, with the remedy.
pub fn lacks() -> Option<String> {
    let lack = "nothing limits a worker's CPU time and memory, since the gateway may make no \
                cgroup; for a user, `systemd-run --user --scope postern up` can";
    (!has_cgroups()).then(|| lack.into())
}

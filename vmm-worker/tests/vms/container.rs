//! A gateway in a container on cgroup v2, whose top cgroup is no root and holds processes.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use postern_vmm_worker::{Machine, Vm, WorkerKind};

use crate::fixture::Fixture;
use crate::jail;

pub const ARGUMENT: &str = "in-a-container";
/// Runs `$0 $1` as a container's runtime would, and clears up after it.
const RUNTIME: &str = r#"
cd /sys/fs/cgroup
echo +memory +cpu +pids >cgroup.subtree_control
own=$PWD/container-$$
mkdir "$own"
trap 'find "$own" -depth -type d -delete' EXIT
cd /
sh -ec 'echo 0 >"$2/cgroup.procs"
    exec unshare --cgroup --mount sh -ec "
        umount /sys/fs/cgroup
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        $0 $1"' "$0" "$1" "$own""#;

/// The lab has cgroup v2. A host with KVM of its own may not.
pub fn run() -> Result<()> {
    if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        let mut runtime = Command::new("sh");
        runtime.args(["-ec", RUNTIME]).arg(std::env::current_exe()?);
        ensure!(
            runtime.arg(ARGUMENT).status()?.success(),
            "it failed in a container"
        );
    }
    Ok(())
}

pub fn starts_a_vm_with_its_limits() -> Result<()> {
    let fixture = Fixture::new(WorkerKind::Kvm)?;
    let machine = Machine {
        cpus: 1,
        memory_mib: 256,
    };
    let launch = fixture.request(machine, std::slice::from_ref(&fixture.root), fixture.boot())?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let vm = Vm::launch(launch).await?;
        let cgroup = jail::cgroups(vm.pid())?.remove(0);
        for limit in ["memory.max", "cpu.max", "pids.max"] {
            ensure!(
                !fs::read_to_string(cgroup.join(limit))?.starts_with("max"),
                "{limit}"
            );
        }
        vm.kill().await;
        Ok(())
    })
}

//! A gateway in a container on cgroup v2, whose top cgroup is no root and holds processes.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use postern_harness::lab::IN_CONTAINER;
use postern_vmm_worker::{Machine, Vm, WorkerKind};

use crate::fixture::Fixture;
use crate::jail;

pub const ARGUMENT: &str = "in-a-container";

/// The lab has cgroup v2. A host with KVM of its own may not.
pub fn run() -> Result<()> {
    if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        let mut runtime = Command::new("env");
        runtime.args(IN_CONTAINER).arg(std::env::current_exe()?);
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

//! A host whose kernel changes between Linux 6.12 and 6.1, under a guest that is saved.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use postern_harness::lab::{Host, Lab};
use postern_vmm_worker::{Keep, Machine, Platform, Start, WorkerKind};

use crate::fixture::Fixture;
use crate::{hosts, jail};

pub const ARGUMENT: &str = "after-a-reboot";
const MACHINE: Machine = Machine {
    cpus: 2,
    memory_mib: 256,
};

pub fn run() -> Result<()> {
    let kept = tempfile::tempdir()?;
    let folder = kept.path().to_string_lossy();
    for host in [Host::Any, Host::OldKernel, Host::Any] {
        let lab = Lab {
            host,
            kept: Some(kept.path()),
        };
        let output = lab.run(std::env::current_exe()?, &[ARGUMENT, &folder], &[], &[])?;
        ensure!(output.status.success(), "it failed in the lab");
    }
    let kernels = fs::read_to_string(kept.path().join("kernels"))?;
    let is_old = Vec::from_iter(kernels.lines().map(|it| it.starts_with("6.1.")));
    ensure!(is_old == [false, true, false], "{kernels}");
    Ok(())
}

/// Resumes the versions in `kept`, and adds one. The guest lists its hosts' kernels in its memory.
pub fn go_on(kept: &Path) -> Result<()> {
    let fixture = Fixture::new(WorkerKind::Kvm)?;
    let versions = (0..).map(|number| kept.join(number.to_string()));
    let mut chain: Vec<PathBuf> = vec![fixture.root.clone()];
    chain.extend(versions.take_while(|it| it.exists()));
    let start = match chain.len() {
        1 => fixture.boot(),
        _ => Start::Restore,
    };
    tokio::runtime::Runtime::new()?.block_on(async {
        let vm = fixture.start(MACHINE, &chain, start).await?;
        jail::is_in_force(&vm)?;
        let kernel = Platform::host_kernel();
        let on_both_cpus = format!("taskset -c 0 sleep 0.1; taskset -c 1 sleep 0.1; echo {kernel} >>/run/kernels; cat /run/kernels");
        fs::write(kept.join("kernels"), vm.sh(&on_both_cpus).await?)?;
        let version = kept.join((chain.len() - 1).to_string());
        fs::create_dir(&version)?;
        vm.save(&chain, Keep::Everything, &version).await?;
        vm.kill().await;
        chain.push(version);
        hosts::a_young_guests_tsc_never_goes_back(&fixture, MACHINE, &chain).await
    })
}

//! The `kvm` worker on VT-x, which no other lab has.

use anyhow::{Result, ensure};
use postern_harness::lab::{self, Host, Lab};
use postern_vmm_worker::{Keep, Machine, Start, WorkerKind, choose};

use crate::fixture::Fixture;
use crate::{hosts, jail};

pub const NAME: &str = "linux_boots_is_saved_and_resumes_on_intel";
const MACHINE: Machine = Machine {
    cpus: 1,
    memory_mib: 256,
};
/// Of a file in memory, of one on the disk, and of the boot.
const HASHES: &str = "md5sum /run/data /proc/sys/kernel/random/boot_id; dd if=/data iflag=direct bs=1M status=none | md5sum";

pub fn run() -> Result<()> {
    if lab::is_inside() {
        return boot_save_and_restore();
    }
    let lab = Lab {
        host: Host::Intel,
        kept: None,
    };
    let output = lab.run(
        std::env::current_exe()?,
        &["--ignored", "--exact", NAME],
        &[],
        &[],
    )?;
    ensure!(output.status.success(), "it failed in the lab");
    ensure!(String::from_utf8(output.stdout)?.contains("1 passed"));
    Ok(())
}

fn boot_save_and_restore() -> Result<()> {
    ensure!(choose(Some(WorkerKind::Kvm))?.reason.contains("VT-x"));
    let fixture = Fixture::new(WorkerKind::Kvm)?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let chain = [fixture.root.clone(), fixture.folder()?];
        let vm = fixture.start(MACHINE, &chain[..1], fixture.boot()).await?;
        jail::is_in_force(&vm)?;
        vm.sh("grep -q GenuineIntel /proc/cpuinfo; head -c 1M /dev/urandom | tee /run/data >/data; sync").await?;
        let hashes = vm.sh(HASHES).await?;
        vm.save(&chain[..1], Keep::Everything, &chain[1]).await?;
        vm.kill().await;

        let vm = fixture.start(MACHINE, &chain, Start::Restore).await?;
        ensure!(vm.sh(HASHES).await? == hashes);
        vm.kill().await;
        hosts::a_save_outlasts_its_hosts_kernel(&fixture, MACHINE, &chain).await
    })
}

//! Memory that is copied while the guest and its devices write to it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use postern_vmm_worker::{Keep, Machine, Start};

use crate::fixture::Fixture;

/// The disk's reads land in guest memory without the guest writing it.
const LOAD: &str = "head -c 48M /dev/zero | tr '\\0' x >/run/ballast; \
    until [ -e /run/stop ]; do \
        head -c 1M /dev/urandom | dd of=/run/ballast bs=1M conv=notrunc status=none; \
        dd if=/data of=/dev/null bs=1M iflag=direct status=none; \
    done >/dev/null 2>&1 </dev/null &";

pub async fn misses_no_write(fixture: &Fixture, machine: Machine, chain: &[PathBuf]) -> Result<()> {
    let vm = fixture.start(machine, chain, Start::Restore).await?;
    vm.sh(LOAD).await?;
    let version = fixture.folder()?;
    let precopy = vm.precopy(chain, &version).await?;
    let precopy = precopy.context("the kernel lacks CONFIG_MEM_SOFT_DIRTY")?;
    let hash = vm
        .sh("head -c 2M /dev/urandom >/run/late; md5sum /run/late")
        .await?;
    let saved = vm.save_rest(precopy).await?;
    ensure!(saved.memory_bytes > 48 << 20, "{saved:?}");

    // The guest has not run since, so a plain save on top must find nothing to add.
    let (chain, check) = ([chain, &[version]].concat(), fixture.folder()?);
    let missed = vm.save(&chain, Keep::Everything, &check).await?;
    ensure!(missed.memory_bytes == 0, "{missed:?}");
    vm.kill().await;
    fs::remove_dir_all(check)?;

    let vm = fixture.start(machine, &chain, Start::Restore).await?;
    ensure!(vm.sh("touch /run/stop; md5sum /run/late").await? == hash);
    vm.kill().await;
    Ok(())
}

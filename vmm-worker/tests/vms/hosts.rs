//! Saved `kvm` state, as another host or kernel would have written it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use postern_vmm_worker::{Error, Machine, Start, Vm};
use serde_json::{Value, json};

use crate::fixture::Fixture;

const PERF_CAPABILITIES: u32 = 0x345;

pub async fn a_save_outlasts_its_hosts_kernel(
    fixture: &Fixture,
    machine: Machine,
    chain: &[PathBuf],
) -> Result<()> {
    let path = chain.last().context("no version")?.join("devices.state");
    let original = fs::read(&path)?;
    let write_edited = |edit: fn(&mut Value)| {
        let mut state: Value = serde_json::from_slice(&original)?;
        let vcpus = state["vcpus"].as_array_mut().context("no vCPUs")?;
        vcpus.iter_mut().for_each(edit);
        anyhow::Ok(fs::write(&path, state.to_string())?)
    };

    // As on Intel before Linux 6.13.
    write_edited(|vcpu| {
        vcpu["msrs"]
            .as_array_mut()
            .unwrap()
            .insert(0, json!([PERF_CAPABILITIES, 0x2000]))
    })?;
    let vm = fixture.start(machine, chain, Start::Restore).await?;
    ensure!(
        vm.sh("ls /sys/bus/event_source/devices | grep -cx cpu || true")
            .await?
            == "0"
    );
    vm.kill().await;

    write_edited(|vcpu| vcpu["tsc_khz"] = json!(vcpu["tsc_khz"].as_u64().unwrap() * 2))?;
    let can_scale = kvm_ioctls::Kvm::new()?.check_extension(kvm_ioctls::Cap::TscControl);
    match Vm::launch(fixture.request(machine, chain, Start::Restore)?).await {
        Ok(vm) if can_scale => vm.kill().await,
        Err(Error::Incompatible(why)) if !can_scale => ensure!(why.contains("TSC"), "{why}"),
        other => anyhow::bail!("{other:?}"),
    }
    Ok(fs::write(path, original)?)
}

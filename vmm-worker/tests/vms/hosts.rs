//! Saved `kvm` state, as another host or kernel would have written it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use postern_vmm_worker::{Error, Machine, Start, Vm};
use serde_json::{Value, json};

use crate::fixture::Fixture;

const TSC: u32 = 0x10;
const PERF_CAPABILITIES: u32 = 0x345;

/// The device state of a chain's tip.
struct SavedState {
    path: PathBuf,
    original: Vec<u8>,
}

impl SavedState {
    fn of(chain: &[PathBuf]) -> Result<SavedState> {
        let path = chain.last().context("no version")?.join("devices.state");
        Ok(SavedState {
            original: fs::read(&path)?,
            path,
        })
    }

    /// Starts from the original each time.
    fn edit(&self, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let mut state: Value = serde_json::from_slice(&self.original)?;
        edit(&mut state);
        Ok(fs::write(&self.path, state.to_string())?)
    }

    fn put_back(self) -> Result<()> {
        Ok(fs::write(self.path, self.original)?)
    }
}

pub async fn a_save_outlasts_its_hosts_kernel(
    fixture: &Fixture,
    machine: Machine,
    chain: &[PathBuf],
) -> Result<()> {
    let saved = SavedState::of(chain)?;
    let write_edited = |edit: fn(&mut Value)| {
        saved.edit(|state| {
            state["vcpus"]
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(edit)
        })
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
    saved.put_back()
}

/// Linux 6.1 drops a value that is within a second of a new vCPU's own.
pub async fn a_young_guests_tsc_never_goes_back(
    fixture: &Fixture,
    machine: Machine,
    chain: &[PathBuf],
) -> Result<()> {
    let (saved, mut young) = (SavedState::of(chain)?, 0);
    saved.edit(|state| {
        young = state["vcpus"][0]["tsc_khz"].as_u64().unwrap() * 950;
        counters(state).for_each(|counter| *counter = json!(young));
    })?;

    let vm = Vm::launch(fixture.request(machine, chain, Start::Restore)?).await?;
    vm.pause().await?;
    let state_path = format!("/proc/{}/root/devices.state", vm.pid());
    let mut state = serde_json::from_slice(&fs::read(state_path)?)?;
    vm.kill().await;
    let read = Vec::from_iter(counters(&mut state).map(|it| it.as_u64()));
    ensure!(
        read.len() == machine.cpus as usize && read.iter().all(|it| *it >= Some(young)),
        "{read:?} after {young}"
    );
    saved.put_back()
}

fn counters(state: &mut Value) -> impl Iterator<Item = &mut Value> {
    let vcpus = state["vcpus"].as_array_mut().into_iter().flatten();
    let msrs = vcpus.flat_map(|vcpu| vcpu["msrs"].as_array_mut()).flatten();
    msrs.filter(|msr| msr[0] == TSC).map(|msr| &mut msr[1])
}

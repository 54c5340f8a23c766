//! The worker's main thread: builds the VM, locks the process down, then serves the gateway.
//!
//! Start: memory, VM, vCPUs, devices, threads, seccomp; no guest code runs before `Resume`.
//! Pause: vCPUs, then devices, so that nothing writes guest memory afterwards. Resume: the reverse.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Barrier};

use kvm_bindings::{CpuId, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, kvm_enable_cap};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::devices::Devices;
use super::protocol::{Config, Origin, Reply, Request};
use super::ram::Ram;
use super::state::{self, BoardState, VcpuState, VmState};
use super::vcpu::Vcpus;
use super::{boot, cpuid, host, layout, prefault, seccomp};
use crate::Machine;
use crate::control::write_line;
use crate::error::{Result, Step};
use crate::jail::{STATE_PATH, Slot};
use crate::memory::{LayerFiles, Snapshot};
use crate::record::Guest;

struct Vmm {
    vm: VmFd,
    vcpus: Vcpus,
    devices: Arc<Devices>,
    cpu: CpuId,
    hides_counters: bool,
    msrs: Vec<u32>,
    guest: Guest,
    state_file: File,
}

/// Returns only on failure.
pub fn run(config: Config) -> Result<()> {
    // SAFETY: no other thread exists. With more arenas glibc would open files under seccomp.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let _ = nix::sys::prctl::set_name(c"postern-vmm");

    let (vmm, control) = Vmm::build(config)?;
    seccomp::confine().step("filter the worker's system calls")?;
    loop {
        let (stream, _) = control.accept().step("wait for the gateway")?;
        // A gateway that dies in mid-request is no reason to end the guest.
        let _ = vmm.serve(&stream);
    }
}

impl Vmm {
    fn build(config: Config) -> Result<(Self, UnixListener)> {
        let machine = config.machine;
        let mut origin = config.origin;
        let saved = match &mut origin {
            Origin::Boot { .. } => Snapshot::default(),
            Origin::Restore { memory, .. } => open_saved(machine, std::mem::take(memory))?,
        };
        // Before the VM exists, or each mapping would have to notify KVM.
        let ram = Ram::new(machine.pages(), &saved).step("map guest memory")?;

        // SAFETY: the descriptor is /dev/kvm, and its ownership moves.
        let kvm = unsafe { Kvm::from_raw_fd(config.kvm.take::<OwnedFd>().into_raw_fd()) };
        let mut guest = Guest {
            memory_address: ram.address(),
            platform: host::platform(&kvm)?,
        };
        let vm = host::create_vm(&kvm).step("create the VM")?;
        // Memory first: each change to it waits for the grace periods that devices start.
        let memory = ram.attach(&vm)?;
        vm.set_tss_address(layout::KVM_TSS).step("create the VM")?;
        vm.create_irq_chip()
            .step("create the interrupt controllers")?;

        let (cpu, hides_counters, fds, saved_devices) = match origin {
            Origin::Boot {
                kernel,
                initramfs,
                arguments,
            } => {
                let cpu = cpuid::for_boot(&kvm)?;
                hide_counters(&vm)?;
                let fds = create_vcpus(&vm, &cpu, machine)?;
                fds.iter().try_for_each(boot::initialise)?;
                let kernel = kernel.take();
                let entry = boot::load(&memory, machine, kernel, initramfs.take(), &arguments)?;
                boot::enter_kernel(&fds[0], entry)?;
                (cpu, true, fds, None)
            }
            Origin::Restore { state, hot, .. } => {
                let state = read_state(state.take(), machine)?;
                let cpu = CpuId::from_entries(&state.cpu).step("read the device state")?;
                if state.hides_counters {
                    hide_counters(&vm)?;
                }
                let fds = create_vcpus(&vm, &cpu, machine)?;
                let tsc = VcpuState::common_tsc(&state.vcpus);
                state::move_tsc_away(&fds[0], tsc)?;
                for (fd, saved) in fds.iter().zip(&state.vcpus) {
                    saved.restore(&vm, fd, tsc)?;
                }
                state.board.restore(&vm)?;
                prefault::map_for_guest(&fds[0], &prefault::choose(&hot, &saved));
                (cpu, state.hides_counters, fds, Some(state.devices))
            }
        };
        guest.platform.cpu_features = cpuid::features(&cpu);
        let devices = Arc::new(Devices::new(&vm, &memory, config.devices, saved_devices)?);

        // A thread makes system calls as it starts that it must not make later.
        let started = Arc::new(Barrier::new(1 + fds.len() + layout::VIRTIO_IRQS.len()));
        let vcpus = Vcpus::spawn(fds, &devices, &started)?;
        devices.spawn(&started)?;
        started.wait();

        let state_file = File::options().write(true).open(STATE_PATH);
        let vmm = Self {
            vm,
            vcpus,
            devices,
            cpu,
            hides_counters,
            msrs: state::saved_msrs(&kvm)?,
            guest,
            state_file: state_file.step("open the state file")?,
        };
        Ok((vmm, config.control.take()))
    }

    fn serve(&self, stream: &UnixStream) -> std::io::Result<()> {
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        let outcome = match serde_json::from_str(&line)? {
            Request::Describe => return write_line(stream, &Reply::Ok(&self.guest)),
            Request::IsStalled => return write_line(stream, &Reply::Ok(self.devices.is_stalled())),
            Request::PauseAndSave => self.pause_and_save(),
            Request::SetBalloon(pages) => {
                self.devices.set_balloon(pages);
                Ok(())
            }
            Request::Resume => {
                self.devices.resume();
                self.vcpus.resume();
                Ok(())
            }
        };
        write_line(stream, &outcome.map_err(|error| error.to_string()))
    }

    fn pause_and_save(&self) -> Result<()> {
        let vcpus = self.vcpus.pause();
        let devices = self.devices.pause()?;
        let vcpus = vcpus.iter().map(|vcpu| VcpuState::save(vcpu, &self.msrs));
        let state = VmState {
            format: state::FORMAT,
            cpu: self.cpu.as_slice().into(),
            vcpus: vcpus.collect::<Result<_>>()?,
            board: BoardState::save(&self.vm)?,
            devices,
            hides_counters: self.hides_counters,
        };
        let bytes = serde_json::to_vec(&state).step("write the device state")?;
        self.state_file
            .write_all_at(&bytes, 0)
            .and_then(|()| self.state_file.set_len(bytes.len() as u64))
            .step("write the device state")
    }
}

fn open_saved(machine: Machine, layers: Vec<(Slot, Slot)>) -> Result<Snapshot> {
    let layers = layers.into_iter().map(|(index, pages)| LayerFiles {
        index: index.take(),
        pages: pages.take(),
    });
    Snapshot::open(layers.collect(), machine.pages()).step("read saved memory")
}

fn read_state(mut file: File, machine: Machine) -> Result<VmState> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).step("read the device state")?;
    let state: VmState = serde_json::from_slice(&bytes).step("read the device state")?;
    if state.format != state::FORMAT || state.vcpus.len() != machine.cpus as usize {
        return Err("it does not match the manifest").step("read the device state");
    }
    Ok(state)
}

/// AMD's four oldest performance counters need no CPUID bit. Linux can hide them from 5.18 on.
fn hide_counters(vm: &VmFd) -> Result<()> {
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) <= 0 {
        return Ok(());
    }
    let request = kvm_enable_cap {
        cap: KVM_CAP_PMU_CAPABILITY,
        args: [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0],
        ..Default::default()
    };
    vm.enable_cap(&request)
        .step("hide the performance counters")
}

fn create_vcpus(vm: &VmFd, cpu: &CpuId, machine: Machine) -> Result<Vec<VcpuFd>> {
    let create = |id: u32| {
        let vcpu = vm.create_vcpu(id.into()).step("create a vCPU")?;
        vcpu.set_cpuid2(&cpuid::for_vcpu(cpu, id, machine.cpus)?)
            .step("set a vCPU's features")?;
        Ok(vcpu)
    };
    (0..machine.cpus).map(create).collect()
}

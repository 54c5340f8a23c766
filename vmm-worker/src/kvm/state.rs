//! Everything about a paused VM but its memory and disk. The order of the calls matters throughout.

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, Msrs, kvm_clock_data,
    kvm_cpuid_entry2, kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry,
    kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::devices::DeviceState;
use crate::Error;
use crate::error::{Result, Step};

/// Goes up when a saved state would be read differently. What is added has a default instead.
pub const FORMAT: u32 = 1;

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
/// Two hosts measure the same CPU model this much apart, and KVM itself tolerates it.
const TSC_TOLERANCE_PPM: u64 = 250;
/// Minutes' worth of cycles.
const FAR_AHEAD: u64 = 1 << 40;
/// The microcode's revision, and the platform's, architecture's and counters' capabilities, and
/// AMD's decoder settings. A guest cannot change them, and each kernel has its own defaults.
const HOST_MSRS: [u32; 5] = [0x8b, 0xce, 0x10a, 0x345, 0xc001_1029];

#[derive(Serialize, Deserialize)]
pub struct VmState {
    pub format: u32,
    /// The CPU that the guest booted on, before `cpuid::for_vcpu`.
    pub cpu: Vec<kvm_cpuid_entry2>,
    pub vcpus: Vec<VcpuState>,
    pub board: BoardState,
    pub devices: DeviceState,
    /// A guest that has booted with performance counters keeps them.
    #[serde(default)]
    pub hides_counters: bool,
}

/// The devices that KVM emulates.
#[derive(Serialize, Deserialize)]
pub struct BoardState {
    interrupt_controllers: Vec<kvm_irqchip>,
    clock_nanoseconds: u64,
}

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    tsc_khz: u32,
    run_state: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    local_apic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

/// The MSRs to save, in the order to restore them.
pub fn saved_msrs(kvm: &Kvm) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().step("list the MSRs")?;
    let mut msrs = listed.as_slice().to_vec();
    // Nested VMX and Hyper-V are not offered to the guest.
    msrs.retain(|msr| !matches!(msr, 0x480..=0x49f | 0x4000_0000..=0x4000_0fff | &TSC_DEADLINE));
    msrs.retain(|msr| !HOST_MSRS.contains(msr));
    // KVM keeps the memory type registers but does not list them.
    msrs.extend((0x200..=0x20f).chain(0x268..=0x26f));
    msrs.extend([0x250, 0x258, 0x259, 0x2ff]);
    // The deadline is taken relative to the TSC as it is at that moment.
    msrs.push(TSC_DEADLINE);
    Ok(msrs)
}

impl BoardState {
    pub fn save(vm: &VmFd) -> Result<Self> {
        let save = |chip_id| {
            let mut chip = kvm_irqchip {
                chip_id,
                ..Default::default()
            };
            vm.get_irqchip(&mut chip).map(|()| chip)
        };
        let chips = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        let chips: Result<_, _> = chips.into_iter().map(save).collect();
        Ok(Self {
            interrupt_controllers: chips.step("save the interrupt controllers")?,
            clock_nanoseconds: vm.get_clock().step("save the clock")?.clock,
        })
    }

    /// Call after the vCPUs are restored: the I/O APIC delivers what is pending at once.
    pub fn restore(&self, vm: &VmFd) -> Result<()> {
        for chip in &self.interrupt_controllers {
            vm.set_irqchip(chip)
                .step("restore the interrupt controllers")?;
        }
        // No time passes for the guest; its agent sets the wall clock.
        let clock = kvm_clock_data {
            clock: self.clock_nanoseconds,
            ..Default::default()
        };
        vm.set_clock(&clock).step("restore the clock")
    }
}

impl VcpuState {
    pub fn save(vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self> {
        Ok(Self {
            // First: reading it takes in a pending INIT or start-up signal, which changes the rest.
            run_state: vcpu.get_mp_state().step("save a vCPU's run state")?,
            tsc_khz: vcpu.get_tsc_khz().step("save a vCPU's TSC rate")?,
            general: vcpu.get_regs().step("save a vCPU's registers")?,
            special: vcpu.get_sregs().step("save a vCPU's system registers")?,
            xsave: vcpu.get_xsave().step("save a vCPU's vector registers")?,
            xcrs: vcpu.get_xcrs().step("save a vCPU's XCR0")?,
            debug: vcpu
                .get_debug_regs()
                .step("save a vCPU's debug registers")?,
            local_apic: vcpu.get_lapic().step("save a vCPU's APIC")?,
            msrs: read_msrs(vcpu, msrs)?,
            // Last: the calls above may change what is pending.
            events: vcpu.get_vcpu_events().step("save a vCPU's events")?,
        })
    }

    /// The vCPUs' counters were read one after another. All are restored to the latest, which
    /// KVM takes as the request to keep them in step.
    pub fn common_tsc(vcpus: &[Self]) -> u64 {
        let msrs = vcpus.iter().flat_map(|vcpu| &vcpu.msrs);
        let counters = msrs.filter(|(msr, _)| *msr == TSC);
        counters.map(|&(_, value)| value).max().unwrap_or(0)
    }

    /// `vcpu` must have its CPUID already, which decides what the rest may hold.
    pub fn restore(&self, vm: &VmFd, vcpu: &VcpuFd, tsc: u64) -> Result<()> {
        self.restore_tsc_rate(vm, vcpu)?;
        vcpu.set_mp_state(self.run_state)
            .step("restore a vCPU's run state")?;
        vcpu.set_regs(&self.general)
            .step("restore a vCPU's registers")?;
        // Before the APIC, whose mode is among them.
        vcpu.set_sregs(&self.special)
            .step("restore a vCPU's system registers")?;
        if vm.check_extension_int(Cap::Xsave2) as usize > size_of::<kvm_xsave>() {
            return Err("KVM expects a larger area").step("restore a vCPU's vector registers");
        }
        // SAFETY: KVM reads no more than the structure holds, as just checked.
        unsafe { vcpu.set_xsave(&self.xsave) }.step("restore a vCPU's vector registers")?;
        vcpu.set_xcrs(&self.xcrs).step("restore a vCPU's XCR0")?;
        vcpu.set_debug_regs(&self.debug)
            .step("restore a vCPU's debug registers")?;
        // Before the MSRs: the deadline is ignored unless the timer is in that mode.
        vcpu.set_lapic(&self.local_apic)
            .step("restore a vCPU's APIC")?;
        let own = self.msrs.iter().filter(|(msr, _)| !HOST_MSRS.contains(msr));
        let msrs = own.map(|&saved| match saved {
            (TSC, _) => (TSC, tsc),
            // A timer that expired during the save reads as zero, maybe with its interrupt not yet
            // in the APIC. An interrupt too many is harmless; one too few stops the guest's clock.
            (TSC_DEADLINE, 0) => (TSC_DEADLINE, tsc),
            other => other,
        });
        write_msrs(vcpu, msrs)?;
        // After the registers, since setting those drops a pending exception.
        vcpu.set_vcpu_events(&self.events)
            .step("restore a vCPU's events")
    }

    fn restore_tsc_rate(&self, vm: &VmFd, vcpu: &VcpuFd) -> Result<()> {
        let here = vcpu.get_tsc_khz().step("read the TSC rate")?;
        let difference = u64::from(here.abs_diff(self.tsc_khz));
        if difference * 1_000_000 <= u64::from(here) * TSC_TOLERANCE_PPM {
            return Ok(());
        }
        // Without scaling KVM takes a faster rate too, and then lets the counter jump to catch up.
        if vm.check_extension(Cap::TscControl) && vcpu.set_tsc_khz(self.tsc_khz).is_ok() {
            return Ok(());
        }
        Err(Error::Incompatible(format!(
            "its TSC ran at {} kHz, and this host's runs at {here} kHz and cannot be scaled",
            self.tsc_khz
        )))
    }
}

/// Call it on one vCPU before any is restored to `tsc`. Linux 6.1 takes a value within a
/// second of the vCPU's own as a request to keep that, and so would turn a young guest's TSC back.
pub fn move_tsc_away(vcpu: &VcpuFd, tsc: u64) -> Result<()> {
    write_msrs(vcpu, [(TSC, tsc.wrapping_add(FAR_AHEAD))].into_iter())
}

/// KVM stops at an MSR that this vCPU lacks. Such a one is left out.
fn read_msrs(vcpu: &VcpuFd, mut wanted: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !wanted.is_empty() {
        let mut msrs = msr_batch(wanted.iter().map(|&msr| (msr, 0)))?;
        let read = vcpu.get_msrs(&mut msrs).step("save a vCPU's MSRs")?;
        values.extend(msrs.as_slice()[..read].iter().map(|m| (m.index, m.data)));
        let lacking = usize::from(read < msrs.as_slice().len());
        wanted = &wanted[read + lacking..];
    }
    Ok(values)
}

/// KVM stops at an MSR that it refuses. That does no harm if the MSR has the value anyway, or if
/// it is absent here and the guest never set it.
fn write_msrs(vcpu: &VcpuFd, values: impl Iterator<Item = (u32, u64)>) -> Result<()> {
    let values: Vec<_> = values.collect();
    let mut left = &values[..];
    while !left.is_empty() {
        let msrs = msr_batch(left.iter().copied())?;
        let written = vcpu.set_msrs(&msrs).step("restore a vCPU's MSRs")?;
        left = &left[written..];
        if written < msrs.as_slice().len() {
            let (msr, value) = left[0];
            if read_msrs(vcpu, &[msr])?.first().map_or(0, |now| now.1) != value {
                return Err(Error::Incompatible(format!(
                    "this host refuses the value {value:#x} for MSR {msr:#x}"
                )));
            }
            left = &left[1..];
        }
    }
    Ok(())
}

/// As many of `values` as KVM takes in one call.
pub fn msr_batch(values: impl Iterator<Item = (u32, u64)>) -> Result<Msrs> {
    let entries = values.take(255).map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    });
    Msrs::from_entries(&entries.collect::<Vec<_>>()).step("list the MSRs")
}

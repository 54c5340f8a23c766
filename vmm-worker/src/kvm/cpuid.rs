//! The CPU that the guest sees.

use std::collections::BTreeSet;

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};

use crate::error::{Result, Step};

const HYPERVISOR: u32 = 1 << 31;
const TSC_DEADLINE: u32 = 1 << 24;
const MULTIPLE_CORES: u32 = 1 << 28;
const WAITPKG: u32 = 1 << 5;
/// CMPCCXADD, and three hints about the speed of string instructions.
const UNKNOWN_TO_LINUX_6_1: u32 = 1 << 7 | 0b111 << 10;
const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

#[derive(Clone, Copy, Debug)]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}
use Register::{Eax, Ebx, Ecx, Edx};

/// The registers whose bits are features: leaf, subleaf, register, and the names of its bits from
/// bit 0 up. A bit with no name here (`-`) is named by its position.
#[rustfmt::skip]
const FEATURES: &[(u32, u32, Register, &str)] = &[
    (1, 0, Ecx, "sse3 pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 - - fma cx16 xtpr pdcm \
        - pcid dca sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline aes xsave - avx f16c rdrand"),
    (1, 0, Edx, ""),
    (7, 0, Ebx, "fsgsbase tsc_adjust sgx bmi1 hle avx2 - smep bmi2 erms invpcid rtm - - mpx - \
        avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb intel_pt avx512pf avx512er \
        avx512cd sha_ni avx512bw avx512vl"),
    (7, 0, Ecx, "- avx512vbmi umip pku - waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq \
        avx512_vnni avx512_bitalg - avx512_vpopcntdq - la57 - - - - - rdpid - - cldemote - movdiri \
        movdir64b - sgx_lc"),
    (7, 0, Edx, "- - - - fsrm - - - avx512_vp2intersect - md_clear - - - serialize - tsxldtrk - - \
        arch_lbr ibt - amx_bf16 avx512_fp16 amx_tile amx_int8 spec_ctrl stibp flush_l1d \
        arch_capabilities - ssbd"),
    (7, 1, Eax, "sha512 sm3 sm4 - avx_vnni avx512_bf16 - cmpccxadd - - - - - - - - - fred - - - \
        amx_fp16 - avx_ifma"),
    (7, 1, Edx, "- - - - - - - - amx_complex - - - - - - - - - - avx10 - apx"),
    (0xd, 0, Eax, "xsave_x87 xsave_sse xsave_avx"),
    (0xd, 1, Eax, "xsaveopt xsavec xgetbv1 xsaves"),
    (0x4000_0001, 0, Eax, "kvmclock kvm_nop_io_delay - kvmclock2 kvm_async_pf kvm_steal_time \
        kvm_pv_eoi kvm_pv_unhalt - kvm_pv_tlb_flush kvm_async_pf_vmexit kvm_pv_ipi \
        kvm_poll_control kvm_pv_sched_yield kvm_async_pf_int"),
    (0x8000_0001, 0, Ecx, "lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse \
        3dnowprefetch osvw ibs xop - - - - fma4 - - - - tbm topoext perfctr_core"),
    (0x8000_0001, 0, Edx, "- - - - - - - - - - - syscall - - - - - - - - nx - mmxext - - fxsr_opt \
        pdpe1gb rdtscp - lm"),
    (0x8000_0008, 0, Ebx, ""),
];

/// Features whose state a snapshot does not hold.
#[rustfmt::skip]
const HIDDEN: &[&str] = &[
    "vmx", "svm", "smx", "sgx", "sgx_lc", "shstk", "ibt", "fred", "apx",
    "amx_bf16", "amx_tile", "amx_int8", "amx_fp16", "amx_complex",
    "pdcm", "dtes64", "ds_cpl", "intel_pt", "arch_lbr", "perfctr_core", "ibs",
    "kvm_async_pf", "kvm_async_pf_vmexit", "kvm_async_pf_int",
];

/// What this host can offer a guest.
pub fn offered(kvm: &Kvm) -> Result<CpuId> {
    let mut cpu = kvm
        .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
        .step("read the CPU features that KVM supports")?;
    for entry in cpu.as_mut_slice() {
        for (register, names) in feature_registers(entry) {
            for (bit, name) in names.split(' ').enumerate() {
                if HIDDEN.contains(&name) {
                    *register.of(entry) &= !(1 << bit);
                }
            }
        }
        match entry.function {
            1 if kvm.check_extension(Cap::TscDeadlineTimer) => {
                entry.ecx |= HYPERVISOR | TSC_DEADLINE;
            }
            1 => entry.ecx |= HYPERVISOR,
            // Performance counters, and AMD's extended topology.
            0xa | 0x8000_0022 | 0x8000_0026 => {
                (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0);
            }
            _ => {}
        }
    }
    Ok(cpu)
}

/// `offered`, less what a new guest is better without. One that has booted with it can still resume.
pub fn for_boot(kvm: &Kvm) -> Result<CpuId> {
    let mut cpu = offered(kvm)?;
    for entry in cpu.as_mut_slice() {
        match (entry.function, entry.index) {
            // An idle guest would hold its host's core.
            (7, 0) => entry.ecx &= !WAITPKG,
            // A guest gains little by them, and could not resume under an older kernel.
            (7, 1) => entry.eax &= !UNKNOWN_TO_LINUX_6_1,
            _ => {}
        }
    }
    Ok(cpu)
}

/// `offered` as vCPU number `id` sees it: one package of `cpus` cores with one thread each.
pub fn for_vcpu(offered: &CpuId, id: u32, cpus: u32) -> Result<CpuId> {
    let ids = cpus.next_power_of_two();
    let mut entries = Vec::new();
    for mut entry in offered.as_slice().iter().copied() {
        match entry.function {
            1 => {
                entry.ebx = (id << 24) | (ids << 16) | (entry.ebx & 0xffff);
                entry.edx |= MULTIPLE_CORES;
            }
            // Caches: the third level is shared by all cores, the others by none.
            4 | 0x8000_001d if entry.eax & 0x1f != 0 => {
                let sharing = if (entry.eax >> 5) & 7 >= 3 { ids } else { 1 };
                entry.eax = (entry.eax & 0x3fff) | ((sharing - 1) << 14);
                if entry.function == 4 {
                    entry.eax |= (ids - 1) << 26;
                }
            }
            leaf if TOPOLOGY_LEAVES.contains(&leaf) => {
                if entry.index == 0 {
                    entries.extend(topology(leaf, id, cpus));
                }
                continue;
            }
            0x8000_0008 => entry.ecx = (ids.ilog2() << 12) | (cpus - 1),
            0x8000_001e => (entry.eax, entry.ebx, entry.ecx) = (id, id, 0),
            _ => {}
        }
        entries.push(entry);
    }
    CpuId::from_entries(&entries).step("describe a vCPU")
}

pub fn vendor(cpu: &CpuId) -> String {
    let leaf = cpu.as_slice().iter().find(|entry| entry.function == 0);
    let words = leaf.map_or([0; 3], |entry| [entry.ebx, entry.edx, entry.ecx]);
    String::from_utf8_lossy(words.map(u32::to_le_bytes).as_flattened()).into()
}

pub fn features(cpu: &CpuId) -> BTreeSet<String> {
    let mut features = BTreeSet::new();
    for mut entry in cpu.as_slice().iter().copied() {
        for (register, names) in feature_registers(&entry) {
            let value = *register.of(&mut entry);
            let names = names.split(' ').chain(std::iter::repeat("-"));
            for (bit, name) in (0..32).zip(names).filter(|(bit, _)| value >> bit & 1 != 0) {
                features.insert(match name {
                    "" | "-" => format!("{:#x}.{}.{register:?}.{bit}", entry.function, entry.index)
                        .to_lowercase(),
                    name => name.into(),
                });
            }
        }
    }
    features
}

/// The thread level, the core level and the end of the list.
fn topology(leaf: u32, id: u32, cpus: u32) -> [kvm_cpuid_entry2; 3] {
    let core_bits = cpus.next_power_of_two().ilog2();
    [(0, 1, 0, 1), (1, 2, core_bits, cpus), (2, 0, 0, 0)].map(|(index, kind, bits, count)| {
        kvm_cpuid_entry2 {
            function: leaf,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: bits,
            ebx: count,
            ecx: (kind << 8) | index,
            edx: id,
            ..Default::default()
        }
    })
}

fn feature_registers(
    entry: &kvm_cpuid_entry2,
) -> impl Iterator<Item = (Register, &'static str)> + use<> {
    let wanted = (entry.function, entry.index);
    let rows = FEATURES.iter().filter(move |row| (row.0, row.1) == wanted);
    rows.map(|&(_, _, register, names)| (register, names))
}

impl Register {
    fn of(self, entry: &mut kvm_cpuid_entry2) -> &mut u32 {
        match self {
            Eax => &mut entry.eax,
            Ebx => &mut entry.ebx,
            Ecx => &mut entry.ecx,
            Edx => &mut entry.edx,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_named_as_in_the_manuals() {
        let entry = |function, ebx, ecx, edx| kvm_cpuid_entry2 {
            function,
            ebx,
            ecx,
            edx,
            ..Default::default()
        };
        let cpu = CpuId::from_entries(&[
            entry(1, 0, 1 << 5 | 1 << 30, 1),
            entry(7, 1 << 31, 1 << 7 | 1 << 30, 1 << 20 | 1 << 24 | 1 << 31),
            entry(0x8000_0001, 0, 1 << 2 | 1 << 23, 1 << 29),
        ]);
        let names = Vec::from_iter(features(&cpu.unwrap())).join(" ");
        let expected =
            "0x1.0.edx.0 amx_tile avx512vl ibt lm perfctr_core rdrand sgx_lc shstk ssbd svm vmx";
        assert_eq!(names, expected);
    }

    #[test]
    fn every_hidden_feature_is_a_known_bit() {
        let known: Vec<_> = FEATURES.iter().flat_map(|row| row.3.split(' ')).collect();
        for name in HIDDEN {
            assert!(known.contains(name), "{name}");
        }
    }
}

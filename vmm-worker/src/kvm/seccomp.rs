//! The system calls that the VMM may make once its guest runs. Any other kills it.
//!
//! None of them opens a file or a socket, starts a thread or a program, or maps executable memory.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

const ANY_ARGUMENTS: &[i64] = &[
    // Disk, tap, console and event descriptors.
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_readv,
    libc::SYS_writev,
    libc::SYS_pread64,
    libc::SYS_preadv,
    libc::SYS_pwrite64,
    libc::SYS_fdatasync,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_poll,
    // The disk's rates, where the host's clock has no faster way.
    libc::SYS_clock_gettime,
    // The control socket.
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_close,
    // The allocator.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    // Locks, and the signal that interrupts a vCPU.
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_restart_syscall,
    libc::SYS_exit_group,
];

mod request {
    use kvm_bindings::*;
    use vmm_sys_util::{ioctl_io_nr, ioctl_ior_nr, ioctl_iowr_nr};

    ioctl_io_nr!(RUN, KVMIO, 0x80);
    ioctl_io_nr!(GET_TSC_KHZ, KVMIO, 0xa3);
    ioctl_io_nr!(KVMCLOCK_CTRL, KVMIO, 0xad);
    ioctl_iowr_nr!(GET_IRQCHIP, KVMIO, 0x62, kvm_irqchip);
    ioctl_ior_nr!(GET_CLOCK, KVMIO, 0x7c, kvm_clock_data);
    ioctl_ior_nr!(GET_REGS, KVMIO, 0x81, kvm_regs);
    ioctl_ior_nr!(GET_SREGS, KVMIO, 0x83, kvm_sregs);
    ioctl_iowr_nr!(GET_MSRS, KVMIO, 0x88, kvm_msrs);
    ioctl_ior_nr!(GET_LAPIC, KVMIO, 0x8e, kvm_lapic_state);
    ioctl_ior_nr!(GET_MP_STATE, KVMIO, 0x98, kvm_mp_state);
    ioctl_ior_nr!(GET_VCPU_EVENTS, KVMIO, 0x9f, kvm_vcpu_events);
    ioctl_ior_nr!(GET_DEBUGREGS, KVMIO, 0xa1, kvm_debugregs);
    ioctl_ior_nr!(GET_XSAVE, KVMIO, 0xa4, kvm_xsave);
    ioctl_ior_nr!(GET_XCRS, KVMIO, 0xa6, kvm_xcrs);

    /// Running the guest, reading its state, and following its choice of offloads.
    pub fn allowed() -> [u64; 15] {
        [
            RUN(),
            GET_TSC_KHZ(),
            KVMCLOCK_CTRL(),
            GET_IRQCHIP(),
            GET_CLOCK(),
            GET_REGS(),
            GET_SREGS(),
            GET_MSRS(),
            GET_LAPIC(),
            GET_MP_STATE(),
            GET_VCPU_EVENTS(),
            GET_DEBUGREGS(),
            GET_XSAVE(),
            GET_XCRS(),
            libc::TUNSETOFFLOAD,
        ]
    }
}

/// Confines every thread of the process.
pub fn confine() -> seccompiler::Result<()> {
    let argument = |index, comparison, value| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)
            .and_then(|condition| SeccompRule::new(vec![condition]))
    };
    let equals = |index, value| argument(index, SeccompCmpOp::Eq, value);

    let mut rules: BTreeMap<_, _> = ANY_ARGUMENTS.iter().map(|&call| (call, vec![])).collect();
    let requests = request::allowed().map(|request| equals(1, request));
    rules.insert(
        libc::SYS_ioctl,
        requests.into_iter().collect::<Result<_, _>>()?,
    );
    let not_executable = SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64);
    rules.insert(libc::SYS_mmap, vec![argument(2, not_executable, 0)?]);
    rules.insert(
        libc::SYS_tgkill,
        vec![equals(0, std::process::id().into())?],
    );
    // The balloon.
    rules.insert(
        libc::SYS_madvise,
        vec![equals(2, libc::MADV_DONTNEED as u64)?],
    );
    // A debug build checks a descriptor before closing it.
    rules.insert(libc::SYS_fcntl, vec![equals(1, libc::F_GETFD as u64)?]);

    let (otherwise, listed) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let filter = SeccompFilter::new(rules, otherwise, listed, TargetArch::x86_64)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}

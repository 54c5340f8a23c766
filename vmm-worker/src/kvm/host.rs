//! Whether this host's KVM can run a guest, and what CPU it offers.

use std::arch::x86_64::__cpuid;
use std::path::Path;

use kvm_ioctls::{Cap, Kvm, VmFd};

use super::{cpuid, state};
use crate::error::Result;
use crate::version::Platform;
use crate::{Error, WorkerKind};

const NEEDED: [Cap; 12] = [
    Cap::Irqchip,
    Cap::Irqfd,
    Cap::Ioeventfd,
    Cap::UserMemory,
    Cap::ExtCpuid,
    Cap::ImmediateExit,
    Cap::MpState,
    Cap::VcpuEvents,
    Cap::Debugregs,
    Cap::Xsave,
    Cap::Xcrs,
    Cap::AdjustClock,
];

const MAX_INTERRUPTIONS: usize = 8;

/// Says why KVM is usable, or fails with why it is not.
pub fn probe() -> Result<String> {
    let unavailable = |why: String| Err(Error::Unavailable(why));
    let kvm = open();
    // A software KVM such as PVM passes every other check, and even runs a few instructions, but
    // only kernels built for it boot there.
    let extension = hardware_extension().filter(|_| !Path::new("/sys/module/kvm_pvm").exists());
    let Some(extension) = extension else {
        let remedy = "enable virtualisation in the firmware, or nested virtualisation for this VM";
        return unavailable(match kvm {
            Ok(_) => format!(
                "/dev/kvm opens, but without VT-x or AMD-V behind it \
                 it cannot run a stock kernel; {remedy}"
            ),
            Err(_) => format!("the CPU offers neither VT-x nor AMD-V; {remedy}"),
        });
    };
    let kvm = kvm?;
    if let Some(missing) = NEEDED.iter().find(|&&cap| !kvm.check_extension(cap)) {
        return unavailable(format!("KVM lacks {missing:?}; upgrade the host's kernel"));
    }
    if let Err(error) = create_vm(&kvm).and_then(|vm| vm.create_vcpu(0)) {
        return unavailable(format!(
            "KVM cannot create a VM: {error}; stop any other hypervisor that holds {extension}"
        ));
    }
    Ok(format!("KVM works, on {extension}"))
}

pub fn open() -> Result<Kvm> {
    Kvm::new().map_err(|error| {
        let remedy = match error.errno() {
            libc::EACCES | libc::EPERM => {
                "join its group with `sudo usermod -aG kvm $USER` and log in again, or in a \
                 container pass it with `--device /dev/kvm`"
            }
            _ => "run `modprobe kvm_intel` or `modprobe kvm_amd`",
        };
        Error::Unavailable(format!("cannot open /dev/kvm: {error}; {remedy}"))
    })
}

/// The call gives up at any pending signal, even one that only stops the process.
pub fn create_vm(kvm: &Kvm) -> Result<VmFd, kvm_ioctls::Error> {
    despite_signals(|| kvm.create_vm())
}

fn despite_signals<T>(
    call: impl FnMut() -> Result<T, kvm_ioctls::Error>,
) -> Result<T, kvm_ioctls::Error> {
    let mut attempts = std::iter::repeat_with(call).take(MAX_INTERRUPTIONS);
    let interrupted = kvm_ioctls::Error::new(libc::EINTR);
    let settled = attempts.find(|it| it.as_ref().err() != Some(&interrupted));
    settled.unwrap_or(Err(interrupted))
}

pub fn platform(kvm: &Kvm) -> Result<Platform> {
    let cpu = cpuid::offered(kvm)?;
    Ok(Platform {
        worker: WorkerKind::Kvm,
        vmm: format!("postern {}", state::FORMAT),
        cpu_vendor: cpuid::vendor(&cpu),
        cpu_features: cpuid::features(&cpu),
        host_kernel: Platform::host_kernel(),
        balloon: true,
    })
}

fn hardware_extension() -> Option<&'static str> {
    if __cpuid(1).ecx & (1 << 5) != 0 {
        return Some("VT-x");
    }
    (__cpuid(0x8000_0001).ecx & (1 << 2) != 0).then_some("AMD-V")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_call_is_repeated_and_not_for_ever() {
        let outcome = |errors: &[i32]| {
            let mut errors = errors.iter().map(|it| kvm_ioctls::Error::new(*it));
            despite_signals(|| errors.next().map_or(Ok(()), Err)).map_err(|error| error.errno())
        };
        assert_eq!(outcome(&[libc::EINTR; 3]), Ok(()));
        assert_eq!(outcome(&[libc::EINTR, libc::EBUSY]), Err(libc::EBUSY));
        assert_eq!(outcome(&[libc::EINTR; 100]), Err(libc::EINTR));
    }
}

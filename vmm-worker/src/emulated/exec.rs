//! The jailed worker's last step: becoming QEMU.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use serde::{Deserialize, Serialize};

use crate::error::{Result, Step};
use crate::jail::Slot;

#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub(super) qemu: PathBuf,
    pub(super) arguments: Vec<String>,
    /// Open for reading only.
    pub(super) base_memory: Option<Slot>,
}

impl Invocation {
    /// Returns only on failure.
    pub fn exec(self) -> Result<()> {
        deny_unneeded_calls().step("filter QEMU's system calls")?;
        if let Some(base_memory) = self.base_memory {
            nix::unistd::dup2_stdin(base_memory.take::<OwnedFd>())
                .step("hand QEMU the saved memory")?;
            answer_memory_open_with_stdin().step("filter QEMU's system calls")?;
        }
        let error = Command::new(&self.qemu).args(self.arguments).exec();
        Err(error).step_on("run", &self.qemu)
    }
}

/// Adds to QEMU's own `-sandbox`, which leaves these open.
fn deny_unneeded_calls() -> seccompiler::Result<()> {
    let calls = [
        libc::SYS_socket,
        libc::SYS_connect,
        libc::SYS_unshare,
        libc::SYS_ptrace,
        libc::SYS_bpf,
        libc::SYS_perf_event_open,
        libc::SYS_userfaultfd,
        libc::SYS_keyctl,
        libc::SYS_add_key,
        libc::SYS_request_key,
        libc::SYS_io_uring_setup,
    ];
    intercept(calls.map(|call| (call, Vec::new())), libc::EPERM as u32)
}

/// QEMU before 8.2 opens a memory file for writing even to map it privately, and takes no
/// descriptor for it. The base layer is shared between sandboxes, so QEMU must not have that.
///
/// This is its only `open` whose flags are a bare `O_RDWR`. The filter makes that call "fail" with
/// error number 0, which QEMU reads as descriptor 0: the layer, open for reading only.
///
/// QEMU drops a page that the guest gives back only once it has punched a hole in that file, so
/// that call seems to succeed too.
fn answer_memory_open_with_stdin() -> seccompiler::Result<()> {
    let is = |argument, value| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
        SeccompRule::new(vec![condition?])
    };
    let calls = [
        (libc::SYS_openat, vec![is(2, libc::O_RDWR as u64)?]),
        (libc::SYS_fallocate, vec![is(0, libc::STDIN_FILENO as u64)?]),
    ];
    intercept(calls, 0)
}

fn intercept(
    calls: impl IntoIterator<Item = (i64, Vec<SeccompRule>)>,
    errno: u32,
) -> seccompiler::Result<()> {
    let filter = SeccompFilter::new(
        calls.into_iter().collect(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno),
        TargetArch::x86_64,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

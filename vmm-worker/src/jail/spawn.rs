//! Starting a worker: the gateway runs its own binary again, and that process locks itself in.
//!
//! 1. [`PendingWorker::spawn`] starts the process, which waits on its standard input.
//! 2. The gateway records its pid. If the gateway dies before that, the process reads the end of
//!    its input and exits, so no worker is ever unaccounted for.
//! 3. [`PendingWorker::release`] sends the descriptors and the [`Setup`].
//! 4. [`worker_main`] enters the jail, and becomes QEMU or the VMM.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};

use super::user::user_for;
use super::{Descriptors, FIRST_DESCRIPTOR, Jail, enter, exit};
use crate::error::{Result, Step, damaged};
use crate::{emulated, kvm};

/// The first argument of a worker process. `main` must hand such a process to [`worker_main`].
pub const WORKER_ARGUMENT: &str = "vmm-worker";

/// Below the kernel's limit of 253.
const DESCRIPTORS_PER_MESSAGE: usize = 200;
/// A worker's user follows from its pid, so one whose user is taken is started again.
const MAX_SPAWNS: usize = 16;
const MORE_DESCRIPTORS: u8 = 1;
const SETUP_FOLLOWS: u8 = 0;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub jail: Jail,
    pub program: Program,
}

#[derive(Serialize, Deserialize)]
pub enum Program {
    Kvm(kvm::Config),
    Emulated(emulated::Invocation),
}

/// A worker process that has not been told what to run.
pub struct PendingWorker {
    pub child: Child,
    pub user: u32,
    input: UnixStream,
}

impl PendingWorker {
    pub fn spawn(name: &str, console: File) -> io::Result<Self> {
        for _ in 0..MAX_SPAWNS {
            let (input, theirs) = UnixStream::pair()?;
            // This path still works after the binary on disk has been replaced.
            let mut child = Command::new("/proc/self/exe")
                .arg0("postern")
                .args([WORKER_ARGUMENT, name])
                .env_clear()
                .stdin(OwnedFd::from(theirs))
                .stdout(console.try_clone()?)
                .stderr(console.try_clone()?)
                .spawn()?;
            if let Some(user) = user_for(child.id()) {
                return Ok(Self { child, user, input });
            }
            child.kill()?;
            child.wait()?;
        }
        Err(io::Error::other("no user id is free for it"))
    }

    pub fn release(mut self, descriptors: Descriptors, setup: &Setup) -> io::Result<()> {
        for batch in descriptors.0.chunks(DESCRIPTORS_PER_MESSAGE) {
            let numbers: Vec<_> = batch.iter().map(AsRawFd::as_raw_fd).collect();
            sendmsg::<()>(
                self.input.as_raw_fd(),
                &[IoSlice::new(&[MORE_DESCRIPTORS])],
                &[ControlMessage::ScmRights(&numbers)],
                MsgFlags::MSG_NOSIGNAL,
                None,
            )?;
        }
        self.input.write_all(&[SETUP_FOLLOWS])?;
        self.input.write_all(&serde_json::to_vec(setup)?)
    }
}

/// Runs a worker process. Call it first thing in `main`, before any thread exists.
pub fn worker_main() -> ! {
    // A VM with a thread missing must not limp on.
    std::panic::set_hook(Box::new(|panic| exit(Err(panic))));
    exit(run())
}

fn run() -> Result<()> {
    // Its own session: Ctrl-C in the gateway's terminal does not reach it.
    nix::unistd::setsid().step("leave the gateway's session")?;
    // SAFETY: nothing in this process owns a descriptor yet; any that is open was leaked to it.
    let closed = unsafe { libc::syscall(libc::SYS_close_range, FIRST_DESCRIPTOR, u32::MAX, 0) };
    nix::errno::Errno::result(closed).step("close inherited descriptors")?;

    let Setup { jail, program } = receive().step("receive the worker's set-up")?;
    enter::enter(jail)?;
    match program {
        Program::Kvm(config) => kvm::run(config),
        Program::Emulated(invocation) => invocation.exec(),
    }
}

fn receive() -> io::Result<Setup> {
    let mut expected = FIRST_DESCRIPTOR;
    let mut space = nix::cmsg_space!([RawFd; DESCRIPTORS_PER_MESSAGE]);
    loop {
        let mut marker = [SETUP_FOLLOWS];
        let mut buffers = [IoSliceMut::new(&mut marker)];
        let message = recvmsg::<()>(0, &mut buffers, Some(&mut space), MsgFlags::empty())?;
        for control in message.cmsgs()? {
            let ControlMessageOwned::ScmRights(numbers) = control else {
                continue;
            };
            // The kernel hands out the lowest free numbers, and all of them are free.
            for number in numbers {
                if number != expected {
                    return Err(damaged("a descriptor arrived under the wrong number"));
                }
                expected += 1;
            }
        }
        if marker == [SETUP_FOLLOWS] {
            let mut setup = Vec::new();
            io::stdin().read_to_end(&mut setup)?;
            return Ok(serde_json::from_slice(&setup)?);
        }
    }
}

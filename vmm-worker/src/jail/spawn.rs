//! Starting a worker: the gateway runs its own binary again, and that process locks itself in.
//!
//! 1. [`PendingWorker::spawn`] starts the process, which waits on its standard input. That can be
//!    long before a VM needs it.
//! 2. The gateway records its pid. If the gateway dies before that, the process reads the end of
//!    its input and exits, so no worker is ever unaccounted for.
//! 3. [`PendingWorker::release`] sends the descriptors and the [`Setup`].
//! 4. [`worker_main`] enters the jail, and becomes QEMU or the VMM.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::poll::PollTimeout;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::{dup2_stderr, dup2_stdout};
use serde::{Deserialize, Serialize};

use super::user::user_for;
use super::{Descriptors, FIRST_DESCRIPTOR, Jail, Slot, enter, exit};
use crate::error::{Result, Step, damaged};
use crate::process::Process;
use crate::{emulated, kvm};

/// The first argument of a worker process. `main` must hand such a process to [`worker_main`].
pub const WORKER_ARGUMENT: &str = "vmm-worker";

pub const MAX_NAME: usize = 64;
const SPARE_NAME: &str = "(spare)";
/// Below the kernel's limit of 253.
const DESCRIPTORS_PER_MESSAGE: usize = 200;
/// A worker's user follows from its pid, so one whose user is taken is started again.
const MAX_SPAWNS: usize = 16;
const MORE_DESCRIPTORS: u8 = 1;
const SETUP_FOLLOWS: u8 = 0;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// For the process list.
    pub name: String,
    /// Becomes its stdout and stderr.
    pub console: Slot,
    pub jail: Jail,
    pub program: Program,
}

#[derive(Serialize, Deserialize)]
pub enum Program {
    Kvm(kvm::Config),
    Emulated(emulated::Invocation),
}

/// A worker process that has not been told what to run. Dropping it ends that.
#[derive(Debug)]
pub struct PendingWorker {
    pub(crate) user: u32,
    pub(crate) pid: u32,
    process: Process,
    /// `None` once it has been told.
    input: Option<UnixStream>,
}

impl PendingWorker {
    pub fn spawn() -> io::Result<Self> {
        for _ in 0..MAX_SPAWNS {
            let (input, theirs) = UnixStream::pair()?;
            // This path still works after the binary on disk has been replaced.
            let mut child = Command::new("/proc/self/exe")
                .arg0("postern")
                .args([WORKER_ARGUMENT, &format!("{SPARE_NAME:MAX_NAME$}")])
                .env_clear()
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
            let pid = child.id();
            let process = Process::open(pid)
                .inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))?;
            if let Some(user) = user_for(pid) {
                return Ok(Self {
                    user,
                    pid,
                    process,
                    input: Some(input),
                });
            }
            process.end();
        }
        Err(io::Error::other("no user id is free for it"))
    }

    /// `None` if it has ended while it waited, or another worker has become its user.
    pub(crate) fn if_usable(self) -> Option<Self> {
        let is_alive = !self.process.wait(PollTimeout::ZERO);
        (is_alive && user_for(self.pid) == Some(self.user)).then_some(self)
    }

    pub(crate) fn release(mut self, descriptors: Descriptors, setup: &Setup) -> io::Result<()> {
        let mut input = self.input.take().ok_or(io::ErrorKind::NotConnected)?;
        for batch in descriptors.0.chunks(DESCRIPTORS_PER_MESSAGE) {
            let numbers: Vec<_> = batch.iter().map(AsRawFd::as_raw_fd).collect();
            sendmsg::<()>(
                input.as_raw_fd(),
                &[IoSlice::new(&[MORE_DESCRIPTORS])],
                &[ControlMessage::ScmRights(&numbers)],
                MsgFlags::MSG_NOSIGNAL,
                None,
            )?;
        }
        input.write_all(&[SETUP_FOLLOWS])?;
        input.write_all(&serde_json::to_vec(setup)?)
    }
}

impl Drop for PendingWorker {
    fn drop(&mut self) {
        if self.input.is_some() {
            self.process.end();
        }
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

    let Setup {
        name,
        console,
        jail,
        program,
    } = receive().step("receive the worker's set-up")?;
    let console: OwnedFd = console.take();
    dup2_stdout(&console)
        .and(dup2_stderr(&console))
        .step("open the console")?;
    drop(console);
    show_name(&name);

    enter::enter(jail)?;
    match program {
        Program::Kvm(config) => kvm::run(config),
        Program::Emulated(invocation) => invocation.exec(),
    }
}

/// Writes over the last argument, where the process list reads it.
fn show_name(name: &str) {
    unsafe extern "C" {
        static program_invocation_name: *mut u8;
    }
    let lengths = Vec::from_iter(std::env::args_os().map(|it| it.len()));
    if let [program, first, MAX_NAME] = lengths[..] {
        let name = format!("{name:\0<MAX_NAME$}");
        // SAFETY: libc's pointer is to the arguments, which lie one after another on the stack, each
        // with its final zero. The last has room for this, and no other thread exists.
        unsafe {
            program_invocation_name
                .add(program + first + 2)
                .copy_from(name.as_ptr(), MAX_NAME)
        };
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

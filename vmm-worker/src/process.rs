//! A worker's process, held by descriptor so that a reused pid is never mistaken for it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use serde::{Deserialize, Serialize};

use crate::error::damaged;

/// Names one process for good: a pid alone comes round again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    start_ticks: u64,
    boot: String,
}

impl Identity {
    pub fn of(pid: u32) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        // The start time is the 20th field after the name, which may hold any byte.
        let start_ticks = String::from_utf8_lossy(&stat)
            .rsplit_once(')')
            .and_then(|(_, fields)| fields.split_whitespace().nth(19)?.parse().ok())
            .ok_or_else(|| damaged("the process has no start time"))?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(Self {
            pid,
            start_ticks,
            boot: boot.trim().to_owned(),
        })
    }
}

#[derive(Debug)]
pub struct Process(OwnedFd);

impl Process {
    /// `pid` must be a child that has not been waited for.
    pub fn open(pid: u32) -> Result<Self, Errno> {
        // SAFETY: the call takes no pointers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the kernel has just made this descriptor for us.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// The process with this identity, if it still runs.
    pub fn find(identity: &Identity) -> io::Result<Option<Self>> {
        let process = match Self::open(identity.pid) {
            // The last two: the number now belongs to a thread.
            Err(Errno::ESRCH | Errno::EINVAL | Errno::ENOENT) => return Ok(None),
            process => process?,
        };
        // Read after the descriptor is open, so a match proves whose descriptor it is.
        match Identity::of(identity.pid) {
            Ok(found) if found != *identity => Ok(None),
            _ if process.wait(PollTimeout::ZERO) => Ok(None),
            found => found.map(|_| Some(process)),
        }
    }

    pub fn kill(&self) {
        let (fd, no_info) = (self.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: a null `info` is allowed. The call fails only if the process is gone already.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, libc::SIGKILL, no_info, 0) };
    }

    /// Kills it, and blocks until it has gone.
    pub fn end(&self) {
        self.kill();
        self.wait(PollTimeout::NONE);
    }

    /// Whether the process has ended within `timeout`. Reaps it if it is our child.
    pub fn wait(&self, timeout: PollTimeout) -> bool {
        let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        let ended = loop {
            match poll(&mut fds, timeout) {
                Err(Errno::EINTR) => {}
                ready => break ready == Ok(1),
            }
        };
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG;
        if ended && let Ok(status) = waitid(Id::PIDFd(self.0.as_fd()), flags) {
            use nix::sys::{signal::Signal::SIGKILL, wait::WaitStatus::*};
            if !matches!(status, Exited(_, 0) | Signaled(_, SIGKILL, _)) {
                tracing::warn!(?status, "a worker ended abnormally");
            }
        }
        ended
    }
}

impl AsRawFd for Process {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_not_the_recorded_process() {
        let ours = Identity::of(std::process::id()).unwrap();
        assert!(Process::find(&ours).unwrap().is_some());

        let earlier = Identity {
            start_ticks: ours.start_ticks - 1,
            ..ours.clone()
        };
        let before_reboot = Identity {
            boot: "another".into(),
            ..ours
        };
        assert!(Process::find(&earlier).unwrap().is_none());
        assert!(Process::find(&before_reboot).unwrap().is_none());
    }
}

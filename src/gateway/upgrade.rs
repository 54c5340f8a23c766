//! SIGUSR2: this process becomes the binary that is on disk now.
//!
//! The listener stays open across the `exec`, so clients wait in its queue and none is refused.
//! The process keeps its id, and adopts the VMs as it would after a crash.

use std::ffi::OsString;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SigHandler, Signal, signal};
use tokio::net::TcpSocket;

use crate::home;

/// `PID:DESCRIPTOR`. The id keeps a child that inherits the variable from believing it.
const LISTENER: &str = "POSTERN_INHERITED_LISTENER";
/// The id of a process that was told to stop during its handover.
const STOPPING: &str = "POSTERN_INHERITED_STOP";
const BACKLOG: u32 = 4096;
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Successor {
    program: PathBuf,
    arguments: Vec<OsString>,
}

impl Successor {
    /// Call at the start: the kernel forgets the path of a binary that has been replaced.
    pub fn locate() -> io::Result<Successor> {
        let mut words = std::env::args_os();
        let called = PathBuf::from(words.next().unwrap_or_default());
        // As it was called, so that a symbolic link may be pointed at another release.
        let program = match called.components().count() > 1 && called.exists() {
            true => std::path::absolute(called)?,
            false => std::env::current_exe()?,
        };
        let arguments = words.collect();
        Ok(Successor { program, arguments })
    }

    /// Has the new binary read its settings, while this one can still go on.
    pub async fn check(&self) -> Result<()> {
        let mut command = tokio::process::Command::from(self.command());
        command.arg("--check").stdin(Stdio::null());
        let checking = tokio::time::timeout(CHECK_TIMEOUT, command.kill_on_drop(true).output());
        let step = || format!("cannot run {}", self.program.display());
        let output = checking.await.with_context(step)?.with_context(step)?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{} failed its check ({}): {}",
            self.program.display(),
            output.status,
            complaint.trim()
        );
        Ok(())
    }

    /// Returns only on failure.
    pub fn exec(&self, listener: &TcpListener, is_to_stop: bool) -> Result<()> {
        fcntl(listener, FcntlArg::F_SETFD(FdFlag::empty()))?;
        // Until the successor has its handlers, either would end it.
        for harmless in [Signal::SIGHUP, Signal::SIGUSR2] {
            // SAFETY: no handler is installed.
            unsafe { signal(harmless, SigHandler::SigIgn) }?;
        }
        let handed = format!("{}:{}", std::process::id(), listener.as_raw_fd());
        let mut command = self.command();
        if is_to_stop {
            command.env(STOPPING, std::process::id().to_string());
        }
        let error = command.env(LISTENER, handed).exec();
        Err(error).with_context(|| format!("cannot run {}", self.program.display()))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        command
    }
}

/// It had given up its sandboxes by then, so freezing them falls to this process.
pub(super) fn predecessor_was_to_stop() -> bool {
    home::variable(STOPPING) == Some(std::process::id().to_string())
}

/// The predecessor's listener if it has this address, or else a new one. Call it once.
pub(super) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    if let Some(listener) = inherited()? {
        let bound = listener.local_addr()?;
        if bound == address || (address.port() == 0 && bound.ip() == address.ip()) {
            return Ok(listener);
        }
    }
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    postern_common::once_released(|| socket.bind(address))?;
    socket.listen(BACKLOG)?.into_std()
}

fn inherited() -> io::Result<Option<TcpListener>> {
    let ours = format!("{}:", std::process::id());
    let number = |handed: String| handed.strip_prefix(&ours)?.parse::<RawFd>().ok();
    let Some(descriptor) = home::variable(LISTENER).and_then(number) else {
        return Ok(None);
    };
    // SAFETY: this process left the descriptor open for itself, and nothing else has taken it.
    let listener = unsafe { TcpListener::from_raw_fd(descriptor) };
    fcntl(&listener, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(Some(listener))
}

//! Collects every dead child: commands, whose status is passed on, and orphans.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Global, as `waitpid` is. Held while spawning, so that no command is reaped before it is listed.
static AWAITED: Mutex<BTreeMap<u32, oneshot::Sender<ExitStatus>>> = Mutex::new(BTreeMap::new());

pub(crate) fn start_reaping() -> io::Result<()> {
    let mut deaths = signal(SignalKind::child())?;
    tokio::spawn(async move {
        reap();
        while deaths.recv().await.is_some() {
            reap();
        }
    });
    Ok(())
}

pub(super) fn spawn(command: &mut Command) -> io::Result<(u32, oneshot::Receiver<ExitStatus>)> {
    let mut awaited = AWAITED.lock();
    let pid = command.spawn()?.id();
    let (sender, exit) = oneshot::channel();
    awaited.insert(pid, sender);
    Ok((pid, exit))
}

fn reap() {
    let mut awaited = AWAITED.lock();
    loop {
        let mut status = 0;
        // Not nix's wrapper, which loses the status of a child killed by a real-time signal.
        // SAFETY: `status` is valid for writes during the call.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        let Ok(pid @ 1..) = u32::try_from(pid) else {
            return;
        };
        if let Some(sender) = awaited.remove(&pid) {
            let _ = sender.send(ExitStatus::from_raw(status));
        }
    }
}

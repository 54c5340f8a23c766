//! The process that makes a command's namespaces, and keeps them known to the next gateway.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::SigSet;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, geteuid, isatty, setsid};

use super::channel::{Channel, Report};
use super::init;
use super::spec::Spec;
use crate::rootless;

const THREADS_TIMEOUT: Duration = Duration::from_secs(30);

/// `terminal` takes the place of each standard stream that is the user's terminal.
pub fn fork(mut spec: Spec, channel: UnixStream, terminal: Option<OwnedFd>) -> Result<Pid> {
    wait_for_other_threads()?;
    // SAFETY: this is the only thread, so the child finds no lock held.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        return Ok(child);
    }
    let mut channel = Channel::new(channel);
    let keep = || {
        // Those meant for every `postern`, as at a logout, are for the caller to pass on.
        SigSet::all().thread_block()?;
        setsid()?;
        set_streams(spec.redirection.take(), terminal.as_ref())?;
        let own = [
            Some(channel.as_fd()),
            terminal.as_ref().map(AsFd::as_fd),
            spec.network.as_ref().map(AsFd::as_fd),
            spec.asked_ahead.as_ref().map(AsFd::as_fd),
        ];
        close_all_but(Vec::from_iter(own.iter().flatten().map(AsRawFd::as_raw_fd)));
        run(&spec, &mut channel, terminal)
    };
    if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(keep)) {
        channel.send(Report::Failed(format!("{error:#}")));
    }
    // SAFETY: the caller's values and buffers are its own to drop and flush.
    unsafe { libc::_exit(0) }
}

/// Returns in both the keeper and process 1.
fn run(spec: &Spec, channel: &mut Channel, terminal: Option<OwnedFd>) -> Result<()> {
    let hosts_sockets = File::open("/proc/self/net/unix")?;
    let is_root = geteuid().is_root();
    if let Some((gateway, home)) = &spec.gateway {
        rootless::join(*gateway, home).context("cannot join the gateway's user namespace")?;
    }
    if let Some(network) = &spec.network {
        setns(network, CloneFlags::CLONE_NEWNET).context("cannot enter its network namespace")?;
    }
    if !is_root {
        rootless::unshare_as(spec.account.uid, spec.account.gid)?;
    }
    if spec.network.is_none() {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    }
    channel.send(Report::Ready);
    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a process namespace")?;
    // SAFETY: this process has never had another thread.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Child => init::run(spec, channel, terminal, hosts_sockets),
        ForkResult::Parent { child } => {
            // The lock that `join` took has a descriptor too, and so only these are closed.
            release_streams()?;
            drop(terminal);
            // SAFETY: nothing is sent from here on, and the process ends without dropping it.
            unsafe { libc::close(channel.as_fd().as_raw_fd()) };
            let _ = waitpid(child, None);
            Ok(())
        }
    }
}

/// Whoever reads the command's output then waits for the command alone.
pub fn release_streams() -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    Ok(dup2_stderr(&null)?)
}

fn set_streams(redirection: Option<[File; 3]>, terminal: Option<&OwnedFd>) -> Result<()> {
    if let Some([input, output, errors]) = redirection {
        dup2_stdin(input)?;
        dup2_stdout(output)?;
        dup2_stderr(errors)?;
    }
    let Some(terminal) = terminal else {
        return Ok(());
    };
    if isatty(std::io::stdin()) == Ok(true) {
        dup2_stdin(terminal)?;
    }
    if isatty(std::io::stdout()) == Ok(true) {
        dup2_stdout(terminal)?;
    }
    if isatty(std::io::stderr()) == Ok(true) {
        dup2_stderr(terminal)?;
    }
    Ok(())
}

/// An inherited socket or folder would lead out of the confinement.
fn close_all_but(mut kept: Vec<RawFd>) {
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().map(RawFd::cast_unsigned).chain([u32::MAX]) {
        // SAFETY: this process never returns to the code that owns them. An empty range is refused.
        unsafe { libc::close_range(first, next - 1, 0) };
        first = next.saturating_add(1);
    }
}

/// Those of the runtime end as soon as they are idle.
fn wait_for_other_threads() -> Result<()> {
    let deadline = Instant::now() + THREADS_TIMEOUT;
    // A folder's links are its own two, and one for each folder in it.
    while fs::metadata("/proc/self/task")?.nlink() > 3 {
        ensure!(Instant::now() < deadline, "a thread of this process hangs");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

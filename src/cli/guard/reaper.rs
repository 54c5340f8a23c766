//! A process that kills all that is left in a guarded command's network namespace once `guard`
//! has ended, even by SIGKILL.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use nix::fcntl::AtFlags;
use nix::sys::signal::SigSet;
use nix::sys::stat::{FileStat, fstat, fstatat, stat};
use postern_netpolicy::Namespace;

/// The first argument that makes this binary a reaper.
pub const ARGUMENT: &str = "--guard-reaper";

/// Dropping it kills the namespace's processes.
pub struct Reaper(Child);

impl Reaper {
    /// Its stdin is a pipe that closes when this process ends, and its stdout is the namespace.
    pub fn start(namespace: &Namespace) -> io::Result<Reaper> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("postern").arg(ARGUMENT);
        // A signal to the job's group must not end the reaper before its work.
        command.process_group(0).current_dir("/");
        command.stdin(Stdio::piped()).stderr(Stdio::null());
        command.stdout(namespace.as_fd().try_clone_to_owned()?);
        command.spawn().map(Reaper)
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        let _ = self.0.wait();
    }
}

pub fn main() -> ExitCode {
    // A signal to every `postern`, as at a logout, is for `guard` to pass on.
    let _ = SigSet::all().thread_block();
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    match reap() {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

fn reap() -> io::Result<()> {
    let identity = |status: FileStat| (status.st_dev, status.st_ino);
    let namespace = identity(fstat(io::stdout())?);
    if namespace == identity(stat("/proc/self/ns/net")?) {
        return Err(io::Error::other("that is the host's namespace"));
    }
    // A killed process can fork no more, so a pass that finds no new one has found them all.
    let mut killed = HashSet::new();
    loop {
        let before = killed.len();
        for entry in fs::read_dir("/proc")?.flatten() {
            let name = entry.file_name();
            let Some(pid) = name.to_str().and_then(|name| name.parse::<u32>().ok()) else {
                continue;
            };
            // The open folder stands for this very process, even if its id is used again.
            let Ok(process) = File::open(entry.path()) else {
                continue;
            };
            if fstatat(&process, "ns/net", AtFlags::empty()).map(identity) == Ok(namespace) {
                kill(&process);
                killed.insert(pid);
            }
        }
        if killed.len() == before {
            return Ok(());
        }
    }
}

/// It fails only for a process that has ended already.
fn kill(process: &File) {
    let no_details = std::ptr::null::<libc::siginfo_t>();
    // SAFETY: the descriptor is open, and the call accepts a null pointer for the details.
    unsafe {
        libc::syscall(
            libc::SYS_pidfd_send_signal,
            process.as_raw_fd(),
            libc::SIGKILL,
            no_details,
            0,
        );
    }
}

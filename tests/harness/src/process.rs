//! Child processes that cannot outlive their test.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{LazyLock, mpsc};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

const OWN_MOUNTS: &str = "/proc/thread-self/ns/mnt";

type Job = Box<dyn FnOnce() + Send>;

/// The parent-death signal fires when the spawning *thread* ends, so one lasting thread spawns.
static SPAWNER: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
    sender
});

/// A [`Child`] that is killed with its process group when dropped, and alone if the test is killed.
pub struct Process(Child);

impl Process {
    /// Starts a command made by [`Namespace::command`](crate::Namespace::command). It sees the
    /// mounts that this thread sees.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command.process_group(0);
        // SAFETY: the hook makes one system call and does not allocate.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };

        let mounts = File::open(OWN_MOUNTS)?;
        let mut lent = std::mem::replace(command, Command::new(""));
        let (done, outcome) = mpsc::channel();
        let job = move || {
            let child = enter_mounts(&mounts).and_then(|()| lent.spawn());
            drop(done.send((child, lent)));
        };
        SPAWNER.send(Box::new(job)).ok().context("no spawner")?;
        let (child, returned) = outcome.recv()?;
        *command = returned;
        let child = child.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok(Self(child))
    }

    /// Sends SIGTERM to the process, unless it has ended.
    pub fn terminate(&mut self) -> io::Result<()> {
        if self.0.try_wait()?.is_none() {
            kill(self.pid(), Signal::SIGTERM)?;
        }
        Ok(())
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed())
    }
}

impl Deref for Process {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Process {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once the child is reaped, its id may belong to another process.
        if let Ok(None) = self.0.try_wait() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
}

/// Moves this thread into a mount namespace, unless it is there.
fn enter_mounts(namespace: &File) -> io::Result<()> {
    if fs::metadata(OWN_MOUNTS)?.ino() == namespace.metadata()?.ino() {
        return Ok(());
    }
    let folder = std::env::current_dir()?;
    unshare(CloneFlags::CLONE_FS)?;
    setns(namespace, CloneFlags::CLONE_NEWNS)?;
    std::env::set_current_dir(folder)
}

/// Shows `file` to the command, and to nothing else, as `/etc/resolv.conf`.
pub(crate) fn replace_resolv_conf(command: &mut Command, file: &Path) -> Result<()> {
    const NONE: Option<&str> = None;
    let file = CString::new(file.as_os_str().as_bytes())?;
    let hook = move || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        let source = Some(file.as_c_str());
        mount(source, c"/etc/resolv.conf", NONE, MsFlags::MS_BIND, NONE)?;
        Ok(())
    };
    // SAFETY: the hook only makes system calls, on strings that already exist.
    unsafe { command.pre_exec(hook) };
    Ok(())
}

//! Network namespaces held by descriptor.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::libc;
use nix::sched::{CloneFlags, setns, unshare};
use tokio::runtime::{Builder, Runtime};

/// Proxies that the test runner's environment names cannot be reached from a world.
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

/// A network namespace, alive while a clone, a socket or a process refers to it.
#[derive(Clone)]
pub struct Namespace(Arc<OwnedFd>);

impl Namespace {
    /// Makes a namespace that holds only a loopback device, which is down.
    pub fn create() -> Result<Self> {
        let _back = Return::here();
        unshare(CloneFlags::CLONE_NEWNET)
            .context("cannot make a network namespace; run the tests as root")?;
        Ok(Self::current()?)
    }

    /// Refers to a namespace that something else made, such as a sandbox's.
    pub fn from_fd(descriptor: impl AsFd) -> io::Result<Self> {
        Ok(Self(Arc::new(descriptor.as_fd().try_clone_to_owned()?)))
    }

    fn current() -> io::Result<Self> {
        let file = File::open("/proc/thread-self/ns/net")?;
        Ok(Self(Arc::new(file.into())))
    }

    /// Runs `work` with this thread inside. Sockets and threads that it makes stay inside.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _back = Return::here();
        self.move_thread_in();
        work()
    }

    /// Runs `future` on a new runtime whose threads all live in this namespace.
    pub fn run<F: Future>(&self, future: F) -> F::Output {
        self.enter(|| {
            let runtime = self.runtime().expect("a tokio runtime starts");
            runtime.block_on(future)
        })
    }

    /// A command that starts in this namespace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for variable in PROXY_VARIABLES {
            command.env_remove(variable);
            command.env_remove(variable.to_uppercase());
        }
        let namespace = self.clone();
        // SAFETY: the hook makes one system call and does not allocate.
        unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
        command
    }

    /// Runs `ip` commands, one a line, such as `link set lo up`.
    pub fn ip(&self, lines: &str) -> Result<()> {
        let mut script = tempfile::tempfile()?;
        io::Write::write_all(&mut script, format!("{lines}\n").as_bytes())?;
        io::Seek::rewind(&mut script)?;
        let mut ip = self.command("ip");
        let output = ip.args(["-batch", "-"]).stdin(script).output();
        let output = output.context("cannot run `ip`; install iproute2")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{complaint}in:\n{lines}");
        Ok(())
    }

    /// Makes the device `tap0`, as a worker wants it.
    pub fn open_tap(&self) -> Result<OwnedFd> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let tap = self.enter(|| options.open("/dev/net/tun"))?;
        let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
        let mut request = [0u8; size_of::<libc::ifreq>()];
        request[..4].copy_from_slice(b"tap0");
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
        // SAFETY: the request is as large as the `ifreq` that the call reads and writes.
        let made = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
        nix::errno::Errno::result(made)?;
        Ok(tap.into())
    }

    /// Sets one of this namespace's settings under `/proc/sys/net`.
    pub(crate) fn set(&self, setting: &str, value: &str) -> Result<()> {
        self.enter(|| std::fs::write(format!("/proc/sys/net/{setting}"), value))
            .with_context(|| format!("cannot set net/{setting}"))
    }

    /// A path by which other programs can open this namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub(crate) fn runtime(&self) -> io::Result<Runtime> {
        let namespace = self.clone();
        Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .on_thread_start(move || namespace.move_thread_in())
            .build()
    }

    fn move_thread_in(&self) {
        setns(self, CloneFlags::CLONE_NEWNET).expect("root can enter a network namespace");
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Puts the thread back where it was, also when a test panics.
struct Return(Namespace);

impl Return {
    fn here() -> Self {
        Self(Namespace::current().expect("/proc is mounted"))
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        // Fails only without root, and then the thread never left.
        let _ = setns(&self.0, CloneFlags::CLONE_NEWNET);
    }
}

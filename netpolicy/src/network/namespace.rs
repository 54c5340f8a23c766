//! Network namespaces. Nothing else in Postern enters one to open a socket or a device.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};
use tokio::sync::oneshot;

/// A handle that keeps a network namespace alive.
///
/// Work inside it runs on a thread of its own that ends afterwards, so no shared thread can be
/// left in the wrong namespace. Sockets and processes that the work makes stay inside.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<OwnedFd>);

impl Namespace {
    /// The namespace that a process is in.
    pub fn of_process(pid: u32) -> io::Result<Namespace> {
        Namespace::open(&format!("/proc/{pid}/ns/net"))
    }

    /// A new namespace, with nothing in it but a loopback device that is down.
    pub(super) async fn create() -> io::Result<Namespace> {
        on_own_thread(Namespace::enter_new).await
    }

    /// As [`Namespace::create`], but the calling thread stays inside.
    pub(super) fn enter_new() -> io::Result<Namespace> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Namespace::open("/proc/thread-self/ns/net")
    }

    /// Runs `work` inside. It runs to its end even if the future is dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let namespace = self.clone();
        on_own_thread(move || namespace.enter(work)).await
    }

    /// Runs `work` inside while the calling thread waits.
    pub fn run_blocking<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        thread::scope(|scope| {
            builder()
                .spawn_scoped(scope, || self.enter(work))?
                .join()
                .map_err(|_| panicked())?
        })
    }

    /// Starts `work` inside, and does not wait for it.
    pub(super) fn run_detached(
        &self,
        work: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let namespace = self.clone();
        spawn(Box::new(move || drop(namespace.enter(work))))
    }

    fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(self, CloneFlags::CLONE_NEWNET)?;
        work()
    }

    fn open(path: &str) -> io::Result<Namespace> {
        Ok(OwnedFd::from(File::open(path)?).into())
    }
}

impl From<OwnedFd> for Namespace {
    fn from(descriptor: OwnedFd) -> Namespace {
        Namespace(Arc::new(descriptor))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = oneshot::channel();
    spawn(Box::new(move || drop(sender.send(work()))))?;
    receiver.await.map_err(|_| panicked())?
}

/// Takes a box, so that the code that starts a thread is compiled once.
fn spawn(work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    builder().spawn(work).map(drop)
}

fn builder() -> thread::Builder {
    thread::Builder::new().name("namespace".into())
}

fn panicked() -> io::Error {
    io::Error::other("work in a network namespace panicked")
}

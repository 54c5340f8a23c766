//! E2B's filesystem service and `/files`.
//!
//! As with E2B, the work is done with root's rights, which a caller could ask for anyway. The user
//! decides where relative paths start and who owns what is made.

mod caller;
mod calls;
mod changes;
mod entry;
mod listing;
mod transfer;
mod watch;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use tokio::sync::Semaphore;

pub(crate) use calls::Call;
pub(crate) use transfer::{download, upload};

use crate::rpc::{Code, Error};
use watch::Watchers;

/// Together well under the runtime's 512 threads, so that a hung mount cannot take them all.
const CALL_THREADS: usize = 64;
const TRANSFER_THREADS: usize = 128;

pub(crate) struct Filesystem {
    calls: Threads,
    /// These wait for their client, and so must not keep the calls waiting.
    transfers: Threads,
    watchers: Watchers,
}

impl Filesystem {
    pub(crate) fn new() -> Filesystem {
        let calls = Threads(Arc::new(Semaphore::new(CALL_THREADS)));
        Filesystem {
            watchers: Watchers::new(calls.clone()),
            calls,
            transfers: Threads(Arc::new(Semaphore::new(TRANSFER_THREADS))),
        }
    }
}

/// Runs blocking work off the agent's own thread. Work beyond the limit waits for its turn.
#[derive(Clone)]
struct Threads(Arc<Semaphore>);

impl Threads {
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.0.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        done.await
            .unwrap_or_else(|error| Err(Error::new(Code::Internal, error)))
    }
}

/// Says what could not be done to which path.
fn failed<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| {
        let message = format!("cannot {action} {}: {error}", path.display());
        Error::new(code_for(&error), message)
    }
}

/// As `failed`, for a path that should exist: a file among its parents means that it does not.
fn not_reached<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => {
            Error::new(Code::NotFound, format!("{} does not exist", path.display()))
        }
        _ => failed(action, path)(error),
    }
}

fn code_for(error: &io::Error) -> Code {
    match error.kind() {
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Code::DiskFull
        }
        ErrorKind::OutOfMemory => Code::ResourceExhausted,
        _ if error.raw_os_error() == Some(libc::EIO) => Code::Internal,
        _ => Code::InvalidArgument,
    }
}

fn require_folder(action: &str, path: &Path) -> Result<(), Error> {
    match path.metadata().map_err(not_reached(action, path))?.is_dir() {
        true => Ok(()),
        false => Err(failed(action, path)(ErrorKind::NotADirectory.into())),
    }
}

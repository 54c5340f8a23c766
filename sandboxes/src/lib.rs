//! Sandbox lifecycle and versions: joins a worker, a network and a policy.
//!
//! [`Sandboxes`] is the registry. Each [`Sandbox`] has one owner task that performs all of its
//! transitions in turn; everything else asks that task, or takes a lease on the current run.

mod agent;
mod door;
mod error;
mod host;
mod imaging;
mod metrics;
mod names;
mod owner;
mod policies;
mod registry;
mod run;
mod sandbox;
mod secrets;
mod settings;
mod versions;

pub use error::{Context, Error, Result};
pub use host::{Host, HostConfig};
pub use imaging::BootFiles;
pub use policies::{GatewayPolicy, Policies, PolicyChoice, PolicyListing};
pub use postern_broker::{SecretSource, VaultSource};
pub use postern_vmm_worker::{Machine, WorkerKind};
pub use registry::{Guarded, NewSandbox, Sandboxes};
pub use sandbox::{Sandbox, State};
pub use secrets::{SecretListing, Secrets};
pub use settings::{Deadline, OnTimeout, Settings, VmSettings};

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let task = tokio::task::spawn_blocking(work);
    task.await.context("a background task failed")
}

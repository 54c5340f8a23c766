//! Sandbox lifecycle and versions: joins a worker, a network and a policy.
//!
//! [`Sandboxes`] is the registry. Each [`Sandbox`] has one actor that performs all of its
//! transitions in turn; everything else asks that actor, or takes a lease on the current run.

mod accounts;
mod actor;
mod admission;
mod agent;
mod build_vm;
mod builds;
mod console;
mod copies;
mod directory;
mod door;
mod error;
mod fence;
mod guard_record;
mod host;
mod imaging;
mod metrics;
mod names;
mod network;
mod node;
mod policies;
mod pressure;
mod pulls;
mod reach;
mod registry;
mod run;
mod sandbox;
mod saving;
mod secrets;
mod set_aside;
mod settings;
mod versions;
mod watching;

pub use accounts::{Accounts, Amounts, Caps, Limits, Prices, Statement, Usage};
pub use actor::Retention;
pub use admission::{Reserves, Shortage};
pub use agent::{Command, Event, Events, Failure, Upload, envelope, upload_bytes, upload_file};
pub use build_vm::BuildVm;
pub use builds::{BUILD_PREFIX, Build, BuildSpec, Builds, Requester, RunningBuild};
pub use copies::{MAX_FORKS, Portable};
pub use directory::{Direction, Position};
pub use error::{Context, Error, Result};
pub use host::{Host, HostConfig};
pub use imaging::{BootFiles, Charge};
pub use names::{DEFAULT_OWNER, check_name, new_id, owner_and_name, qualify};
pub use network::{HeaderSettings, Narrowing, Restrictions};
pub use node::{Bucket, FencingDeadline, Membership, Recovery, unless_database_hangs, uptime};
pub use policies::{GatewayPolicy, Policies, PolicyChoice, PolicyListing, no_policy};
pub use postern_broker::{SecretSource, VaultSource};
pub use postern_vmm_worker::{Keep, Machine, Platform, WorkerKind};
pub use pressure::{WaitCause, Waiting};
pub use pulls::Pull;
pub use registry::{Guarded, NewSandbox, Sandboxes};
pub use sandbox::{Change, Sandbox, State};
pub use secrets::{SecretChange, SecretListing, Secrets};
pub use set_aside::set_aside_in;
pub use settings::{Deadline, Defaults, Lifecycle, OnTimeout, Pausing, Settings, VmSettings};
pub use versions::{
    Chain, Checksum, Checksums, Details, Layer, Version, VersionKind, for_each_block,
};
pub use watching::{Listener, Sample};

/// Runs file work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let task = tokio::task::spawn_blocking(work);
    task.await.context("a background task failed")
}

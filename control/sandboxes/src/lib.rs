//! Sandbox lifecycle: joins a worker, a network and a policy.
//!
//! [`Sandboxes`] is the registry. Each local [`Sandbox`] has one actor that performs all of its
//! transitions in turn; everything else asks that actor, or takes a [`Lease`] on the current run.

mod actor;
mod asking;
mod builds;
mod directory;
mod guard_record;
mod host;
mod metrics;
mod ownership;
mod registry;
mod run;
mod samples;
mod sandbox;
mod services;
mod settings;
mod shared;
mod state;
mod waiting;

pub use builds::{
    BUILD_PREFIX, Build, BuildSpec, BuildVm, Builds, Command, Pull, Requester, RunningBuild,
};
pub use directory::{Direction, Position};
pub use host::{Host, Reserves, Shortage};
pub use metrics::Metrics;
pub use ownership::{Ownership, SoleOwner, shutting_down};
pub use registry::{Elsewhere, Guarded, MAX_FORKS, NewSandbox, Sandboxes, for_each};
pub use run::{Lease, discard, last_console_lines};
pub use samples::Sample;
pub use sandbox::{Change, Location, Sandbox};
pub use services::{Retention, Services};
pub use settings::{Deadline, Defaults, Lifecycle, OnTimeout, Pausing, Settings, VmSettings};
pub use shared::{Nodes, SharedVolumes, connect_to_peer};
pub use state::State;
pub use waiting::{WaitCause, Waiting};

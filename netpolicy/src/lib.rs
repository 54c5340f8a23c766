//! Egress policy: the language, the decision, its log, and the sandbox's network.

mod address;
mod decision;
mod host;
mod language;
mod record;
mod target;
mod text;

pub use address::is_internal;
pub use decision::{Denial, KernelPlan, Limits, Permit, Rules, UploadLimit};
pub use host::{Host, HostError, Hostname};
pub use language::{Credential, CredentialKind, Origin, Policy, PolicyError, Position};
pub use record::{Layer, Record, Verdict};
pub use target::{Destination, NameSource, Protocol, Target, TargetError};

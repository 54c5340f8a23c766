//! Egress policy: the language, the decision, its log, and the sandbox's network.

mod address;
mod decision;
mod dns;
#[doc(hidden)]
pub mod fuzzing;
mod git;
mod host;
mod language;
mod log;
mod network;
mod operation;
mod record;
mod suggestion;
mod target;
mod tasks;
mod text;
mod tools;

pub use address::{is_internal, is_stand_in};
pub use decision::{
    Approval, Denial, Depth, HeaderRule, HeaderRules, HeaderTemplate, KernelPlan, Limits, Permit,
    Piece, Rules, UploadLimit, Workload,
};
pub use dns::{ResolveError, Resolver};
pub use git::{InvalidRef, RECEIVE_PACK, RefUpdate};
pub use host::{Host, HostError, Hostname};
pub use language::{
    Aws, AwsRole, Credential, CredentialKind, Gcp, GitHubApp, GrantEntry, GrantType, Login,
    NamePattern, OAuth2, Origin, PLACEHOLDER, Policy, PolicyError, Position, Proof, SECRET_SLOT,
    TokenUrl,
};
pub use log::{
    DecisionLog, Grouping, LogConfig, LogCursor, LogFormat, LogQuery, Sums, Tallies, Tally,
    TallyQuery,
};
pub use network::{
    GATEWAY_MAC, GATEWAY_V4, GATEWAY_V6, GUEST_MAC, GUEST_V4, GUEST_V6, HostAddresses, Link,
    Namespace, Network, NetworkError, PeerConnection, Peers, SavedNames, Services, Spares,
    VOLUME_PORT, peer_host,
};
pub use operation::{Call, CallKind, Dialect, InvalidCall, Operation};
pub use record::{Attribution, Layer, Record, Verdict};
pub use target::{Destination, NameSource, Protocol, Target, TargetError};
pub use tools::{
    Diff, Effect, Explanation, Replay, Replayed, Ruling, Stage, Step, TestReport, TestResult,
    TrafficChange, Warning, WarningKind, diff, explain, explain_target, grant_obstacle, learn,
    learn_from, outcome_of, replay, run_tests,
};

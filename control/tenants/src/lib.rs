//! Owners and what is theirs: keys, quotas, secrets and stored policies. Nothing here knows of a VM.

mod accounts;
mod approvals;
mod entries;
mod idempotency;
mod issuer;
mod keys;
mod narrowing;
mod policies;
mod request_quotas;
mod secrets;

pub use accounts::{
    Accounts, Amounts, Caps, Charge, Limits, Prices, SandboxQuota, Size, Statement, Usage, VmQuota,
};
pub use approvals::{ApprovalRequest, Approvals, Grant};
pub use entries::{MAX_ENTRIES, check_entries};
pub use idempotency::Creations;
pub use issuer::{Issuer, KeyRing, Rotation};
pub use keys::{ADMIN_KEY, ApiKeys, Key, Scope};
pub use narrowing::{HeaderSettings, Narrowing, Restrictions};
pub use policies::{
    DocumentReservation, GatewayPolicy, Policies, PolicyChoice, PolicyListing, PolicyWrite,
    no_policy,
};
pub use request_quotas::{Permit, Quotas, Resource};
pub use secrets::{SecretChange, SecretListing, Secrets};

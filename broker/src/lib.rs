//! Outbound connections: the relay, TLS interception and credentials.
//!
//! A [`Broker`] is shared by all sandboxes; each gets an [`Egress`]. A connection that the
//! sandbox's kernel rules admit passes through these modules in order:
//!
//! 1. `sniff` tells TLS, HTTP and protocols without a name apart.
//! 2. `gate` judges it and issues a pass, which a later policy can revoke. Where the policy says
//!    so, `asking` first holds it until a person answers.
//! 3. `dial` opens the upstream socket, to the address on the pass and no other.
//! 4. `relay` copies the bytes, or `tls` and `http` judge each request, or `postgres` logs in.
//! 5. `credentials` adds a secret to a request, and `mask` keeps it out of the response.

mod asking;
mod broker;
mod call;
mod credentials;
mod dial;
mod egress;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod gate;
mod http;
mod identity;
mod journal;
mod mask;
mod postgres;
mod relay;
mod sandbox;
mod secrets;
mod sniff;
mod socket;
mod tls;
mod upstream_proxy;

pub use self::http::Content;
pub use asking::{Answer, Approver, Question, Submitted};
pub use broker::{Broker, BrokerConfig, VolumeServer};
pub use egress::{Egress, EgressState};
pub use error::BrokerError;
pub use identity::{Issuer, SigningKey};
pub use secrets::{
    Secret, SecretError, SecretSource, Secrets, StoredSecret, StoredTokens, VaultSource,
};
pub use tls::Authority;
pub use upstream_proxy::{InvalidProxy, UpstreamProxy};

//! Small primitives that several crates need.

mod access;
mod clock;
mod error;
mod keyed_mutex;
pub mod names;
mod rate_limiter;
mod released;
mod shards;
pub mod size;
pub mod text;
mod tls;
mod token;

pub use access::{Access, Ingress};
pub use clock::{Clock, uptime};
pub use error::{Context, Error, Result, blocking, with_causes};
pub use keyed_mutex::KeyedMutex;
pub use rate_limiter::{KeyedRateLimiter, RateLimiter};
pub use released::once_released;
pub use shards::Shards;
pub use tls::tls_provider;
pub use token::Token;

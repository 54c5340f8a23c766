//! Small primitives that several crates need.

mod clock;
mod keyed_mutex;
mod shards;
mod tls;

pub use clock::{Clock, uptime};
pub use keyed_mutex::KeyedMutex;
pub use shards::Shards;
pub use tls::tls_provider;

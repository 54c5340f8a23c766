//! Small primitives that several crates need.

mod clock;

pub use clock::{Clock, uptime};

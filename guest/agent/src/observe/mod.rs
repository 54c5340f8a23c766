//! What the machine is doing, as /proc tells it.

mod metrics;
mod ports;

pub(crate) use metrics::Meter;
pub(crate) use ports::listening_ports;

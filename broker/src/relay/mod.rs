//! Takes the connections and datagrams that the sandbox's kernel rules admit.

mod copy;
mod copy_half;
mod splice;
mod tcp;
mod udp;

pub(crate) use copy::copy_both_ways;
pub(crate) use tcp::serve_tcp;
pub(crate) use udp::serve_udp;

/// The pause after a failed accept or receive, which mostly means that descriptors ran out.
const RETRY_PAUSE: std::time::Duration = std::time::Duration::from_millis(100);

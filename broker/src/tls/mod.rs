//! TLS on both sides of an intercepted connection.

mod authority;
mod leaves;
mod origins;
mod port_urls;

pub use authority::Authority;
pub(crate) use leaves::Leaves;
pub(crate) use origins::Origins;

pub(crate) const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";

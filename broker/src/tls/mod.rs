//! TLS on both sides of an intercepted connection.

mod authority;
mod leaves;
mod origins;
mod port_urls;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

pub use authority::Authority;
pub(crate) use leaves::Leaves;
pub(crate) use origins::Origins;

pub(crate) const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but the front door builds on it too"
)]
fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    Arc::new(CryptoProvider {
        // The default puts P-384 first, which in ring costs several times the rest of a handshake.
        kx_groups: vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1],
        ..default_provider()
    })
}

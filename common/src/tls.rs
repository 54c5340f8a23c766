//! The cryptography of every TLS client and server in the gateway.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

#[expect(deprecated, reason = "ring is the provider that pingora builds on")]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    use rustls::crypto::ring::{default_provider, kx_group};
    Arc::new(CryptoProvider {
        // The default puts P-384 first, which in ring costs several times the rest of a handshake.
        kx_groups: vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1],
        ..default_provider()
    })
});

pub fn tls_provider() -> Arc<CryptoProvider> {
    PROVIDER.clone()
}

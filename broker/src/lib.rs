//! Outbound connections: relay, TLS interception and credentials.

//! What one key can make the gateway hold.

//! Scoped keys and owners.

//! The E2B SDKs, unchanged.

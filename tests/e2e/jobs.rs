//! Detached commands, and a guest that has filled its own disk.

//! The commands that reach into a sandbox.

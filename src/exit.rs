//! The exit codes that are Postern's own, and not those of a command that it ran.

pub const INVALID_INPUT: u8 = 2;
pub const TIMED_OUT: u8 = 124;
/// For the commands that pass on another's code, whose own failure needs a rare one.
pub const OWN_FAILURE: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// An error that ends `postern` with this code.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Stopped {
    pub code: u8,
    pub message: String,
}

//! The decision log's bounds and outputs.

use std::path::PathBuf;
use std::time::Duration;

use postern_common::Clock;

#[derive(Clone, Debug)]
pub struct LogConfig {
    /// A JSON Lines file for a SIEM to follow.
    pub siem_file: Option<PathBuf>,
    pub siem_format: LogFormat,
    /// The most that this file and its one predecessor, `NAME.1`, hold together.
    pub siem_bytes: u64,
    pub total_bytes: u64,
    pub sandbox_bytes: u64,
    /// Past this many, the owner with the most loses the records of its quietest sandbox.
    pub max_sandboxes: usize,
    /// The memory for records that wait while the disk is full.
    pub backlog_bytes: u64,
    pub max_age: Duration,
    /// Says how old records are.
    pub clock: Clock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Postern,
    Ocsf,
}

impl Default for LogConfig {
    fn default() -> LogConfig {
        LogConfig {
            siem_file: None,
            siem_format: LogFormat::Postern,
            siem_bytes: 256 << 20,
            total_bytes: 1 << 30,
            sandbox_bytes: 16 << 20,
            max_sandboxes: 10_000,
            backlog_bytes: 64 << 20,
            max_age: Duration::from_secs(30 * 24 * 60 * 60),
            clock: Clock::default(),
        }
    }
}

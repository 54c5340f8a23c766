//! How fast a guest may use its disk.

use serde::{Deserialize, Serialize};

/// Each is for one second, and above zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskRates {
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub requests: u64,
}

impl Default for DiskRates {
    /// Most reads come from the host's cache. Writes all reach its disk, and delay everyone's syncs.
    fn default() -> Self {
        Self {
            read_bytes: 2048 << 20,
            written_bytes: 100 << 20,
            requests: 20_000,
        }
    }
}

//! Why the gateway keeps a sandbox from running. A full disk or full memory stops work and loses none.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// The gateway keeps a sandbox from running. Its deadline and its memory's expiry wait too.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Waiting {
    pub cause: WaitCause,
    pub since: DateTime<Utc>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitCause {
    HostDisk,
    HostMemory,
    StoredCap,
    BurstCap,
    Budget,
    Incompatible,
    Damaged,
}

impl WaitCause {
    pub(crate) const ALL: [WaitCause; 7] = [
        WaitCause::HostDisk,
        WaitCause::HostMemory,
        WaitCause::StoredCap,
        WaitCause::BurstCap,
        WaitCause::Budget,
        WaitCause::Incompatible,
        WaitCause::Damaged,
    ];

    /// Whether it pauses a VM.
    pub(crate) fn holds(self) -> bool {
        matches!(
            self,
            WaitCause::HostDisk | WaitCause::HostMemory | WaitCause::StoredCap
        )
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            WaitCause::HostDisk => "host_disk",
            WaitCause::HostMemory => "host_memory",
            WaitCause::StoredCap => "stored_cap",
            WaitCause::BurstCap => "burst_cap",
            WaitCause::Budget => "budget",
            WaitCause::Incompatible => "incompatible",
            WaitCause::Damaged => "damaged",
        }
    }
}

impl fmt::Display for WaitCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            WaitCause::HostDisk => {
                "the host's disk has no room for its writes (--reserve-disk); it goes on once there is"
            }
            WaitCause::HostMemory => {
                "the host ran short of memory (--reserve-memory); it goes on once there is enough"
            }
            WaitCause::StoredCap => {
                "its owner's disks have reached the cap on stored bytes; delete sandboxes or \
                 versions, or ask an admin to raise it with `postern limit`"
            }
            WaitCause::BurstCap => {
                "its owner's bursts together passed the cap on memory; it goes on once they are \
                 below half of it"
            }
            WaitCause::Budget => {
                "its owner's budget was used up; an admin can add to it with `postern limit`"
            }
            WaitCause::Incompatible => {
                "its memory cannot be resumed on this host, and `postern wake` says why; \
                 `postern reset` boots its disk and keeps that memory as a snapshot"
            }
            WaitCause::Damaged => {
                "its row in the database is damaged, and `postern doctor` says how; mend the row \
                 and restart the gateway, or kill it"
            }
        })
    }
}

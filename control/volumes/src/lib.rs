//! Files that several sandboxes mount at once, and that outlive them.
//!
//! A volume is a folder, `OWNER/NAME`, which the nodes of a cluster may share:
//!
//! | In it | Holds |
//! |---|---|
//! | `volume.json` | Its record, with the format of all this |
//! | `files/` | Its content: only files and folders, which are the gateway's own. See `entry` |
//! | `held/` | Files that were deleted while open, and uploads that are under way |
//! | `ledger` | The bytes in use. Whoever changes the volume holds a lock on it |

mod catalog;
mod changes;
mod entry;
mod files;
mod fuse;
#[doc(hidden)]
pub mod fuzzing;
mod held;
mod index;
mod paths;
#[cfg(test)]
mod tests;
mod tree;

pub use catalog::{Location, Volume, Volumes, no_volume};
pub use entry::{Entry, Ownership};
pub use files::Files;
pub use fuse::Greeted;
pub use paths::VolumePath;
pub use tree::Fidelity;

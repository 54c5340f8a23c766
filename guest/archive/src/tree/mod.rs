//! A file or a folder with all that it holds, as a tar stream between a host and a guest.
//!
//! Unlike the rest of this crate, it needs no root and no confinement. The first entry is `.`, and
//! the others follow depth first.

mod draft;
mod receive;
mod send;

pub use draft::DraftKind;
pub use receive::{EntryKind, Owner, Receiver, make_folders, plain_name, read_entries};
pub use send::{measure, send};

/// The type of a last entry whose content says why the sender gave up.
const FAILURE: u8 = b'E';
/// The receiver holds a descriptor for each level.
const MAX_DEPTH: usize = 256;
/// Without setuid, setgid and sticky.
const PERMISSIONS: u32 = 0o777;

fn too_deep() -> std::io::Error {
    std::io::Error::other(format!("folders are nested more than {MAX_DEPTH} deep"))
}

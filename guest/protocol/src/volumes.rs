//! Volumes: the kernel's FUSE messages, carried over TCP to the gateway.
//!
//! Every message starts with its whole length in 32 bits, little-endian. A connection opens with a
//! [`Hello`], which the gateway answers with one byte. It keeps nothing that a mount needs, so the
//! next connection goes on where one was cut, after a freeze or with another gateway.

use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;
pub const ACCEPTED: u8 = 1;
/// For good. After a failure that may pass, the gateway closes the connection instead.
pub const REFUSED: u8 = 0;

/// The most that one request reads or writes.
pub const MAX_DATA_BYTES: usize = 1 << 20;
pub const MAX_MESSAGE_BYTES: usize = MAX_DATA_BYTES + 4096;
pub const REQUEST_HEADER_BYTES: usize = 40;
pub const REPLY_HEADER_BYTES: usize = 16;
/// A byte of a request's padding. It is set on one that an earlier connection left unanswered.
pub const REPEATED_AT: usize = REQUEST_HEADER_BYTES - 1;

/// From linux/fuse.h.
pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(
    feature = "client",
    derive(schemars::JsonSchema),
    serde(deny_unknown_fields)
)]
pub struct VolumeMount {
    pub name: String,
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hello {
    pub format: u32,
    pub volume: String,
    /// The nodes that are open. Each is released once, when the last of its users closes it.
    pub open: Vec<u64>,
    /// For a guarded command, which has one user and group: every file is shown as theirs.
    pub sole_owner: Option<(u32, u32)>,
}

/// What starts a request.
#[derive(Clone, Copy)]
pub struct Header {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
}

impl Header {
    pub fn of(request: &[u8]) -> Option<Header> {
        let header = request.get(..REQUEST_HEADER_BYTES)?;
        let short = |at: usize| Some(u32::from_le_bytes(*header[at..].first_chunk()?));
        let long = |at: usize| Some(u64::from_le_bytes(*header[at..].first_chunk()?));
        Some(Header {
            opcode: short(4)?,
            unique: long(8)?,
            node: long(16)?,
            uid: short(24)?,
            gid: short(28)?,
        })
    }
}

/// What starts a reply with `length` more bytes. `status` is zero or a negative errno.
pub fn reply_header(unique: u64, status: i32, length: usize) -> Vec<u8> {
    let length = (REPLY_HEADER_BYTES + length) as u32;
    [
        &length.to_le_bytes()[..],
        &status.to_le_bytes(),
        &unique.to_le_bytes(),
    ]
    .concat()
}

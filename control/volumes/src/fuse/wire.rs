//! The bodies of FUSE 7.31's messages, as linux/fuse.h lays them out.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use bytes::{Buf, BufMut};
use postern_protocol::volumes::{MAX_DATA_BYTES, reply_header};
use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use crate::changes::BLOCK;
use crate::entry::{Entry, Ownership};

/// How long a guest may keep a name or a file's attributes.
const VALID_SECONDS: u64 = 1;
const READ_AHEAD_BYTES: u32 = 4 << 20;
/// ASYNC_READ, BIG_WRITES, AUTO_INVAL_DATA, DO_READDIRPLUS, ASYNC_DIO, PARALLEL_DIROPS and MAX_PAGES.
/// Writes are not cached, so that a saved guest has none to bring back.
const FEATURES: u32 = 1 | 1 << 5 | 1 << 12 | 1 << 13 | 1 << 15 | 1 << 18 | 1 << 22;
const NOTIFY_INVALIDATE_INODE: i32 = 2;
/// What programs take for a good size of a read or write.
const BUFFER_BYTES: u32 = 128 << 10;
const ENTRY_BYTES: usize = 128;

/// What is left of a request.
pub(super) struct Fields<'a>(pub &'a [u8]);

/// What SETATTR asks for.
pub(super) struct NewAttributes {
    pub length: Option<u64>,
    pub ownership: Option<Ownership>,
    pub times: Option<Timestamps>,
}

impl<'a> Fields<'a> {
    pub fn shorts<const N: usize>(&mut self) -> io::Result<[u32; N]> {
        let mut bytes = self.bytes(4 * N)?;
        Ok(std::array::from_fn(|_| bytes.get_u32_le()))
    }

    pub fn longs<const N: usize>(&mut self) -> io::Result<[u64; N]> {
        let mut bytes = self.bytes(8 * N)?;
        Ok(std::array::from_fn(|_| bytes.get_u64_le()))
    }

    pub fn bytes(&mut self, length: usize) -> io::Result<&'a [u8]> {
        Ok(self.0.split_off(..length).ok_or(Errno::INVAL)?)
    }

    pub fn name(&mut self) -> io::Result<&'a OsStr> {
        let length = self
            .0
            .iter()
            .position(|byte| *byte == 0)
            .ok_or(Errno::INVAL)?;
        Ok(OsStr::from_bytes(&self.bytes(length + 1)?[..length]))
    }

    pub fn new_attributes(&mut self) -> io::Result<NewAttributes> {
        let [valid, _] = self.shorts()?;
        let [_, length, _, accessed, modified, _] = self.longs()?;
        let [accessed_nanos, modified_nanos, _, mode, _, uid, gid] = self.shorts()?;
        let has = |bit: u32| valid >> bit & 1 == 1;
        // Now is by the gateway's clock, as for a write.
        let time = |bit, now_bit, seconds: u64, nanos: u32| Timespec {
            tv_sec: seconds.cast_signed(),
            tv_nsec: match (has(bit), has(now_bit)) {
                (false, _) => UTIME_OMIT,
                (true, true) => UTIME_NOW,
                (true, false) => nanos.into(),
            },
        };
        Ok(NewAttributes {
            length: has(3).then_some(length),
            ownership: (has(0) || has(1) || has(2)).then_some(Ownership {
                mode: has(0).then_some(mode),
                uid: has(1).then_some(uid),
                gid: has(2).then_some(gid),
            }),
            times: (has(4) || has(5)).then(|| Timestamps {
                last_access: time(4, 7, accessed, accessed_nanos),
                last_modification: time(5, 8, modified, modified_nanos),
            }),
        })
    }
}

/// The body of a reply.
#[derive(Default)]
pub(super) struct Body(pub Vec<u8>);

impl Body {
    pub fn shorts<const N: usize>(mut self, numbers: [u32; N]) -> Body {
        numbers.into_iter().for_each(|it| self.0.put_u32_le(it));
        self
    }

    pub fn longs<const N: usize>(mut self, numbers: [u64; N]) -> Body {
        numbers.into_iter().for_each(|it| self.0.put_u64_le(it));
        self
    }

    pub fn init(offered: u32) -> Body {
        let (background, congestion) = (16, 12);
        let pages = (MAX_DATA_BYTES as u64 / BLOCK) as u32;
        let limits = [
            background | congestion << 16,
            MAX_DATA_BYTES as u32,
            1,
            pages,
        ];
        Body::default()
            .shorts([7, 31, READ_AHEAD_BYTES, FEATURES & offered])
            .shorts(limits)
            .shorts([0; 8])
    }

    pub fn usage(size: u64, used: u64) -> Body {
        let [all, free] = [size, size.saturating_sub(used)].map(|bytes| bytes / BLOCK);
        Body::default()
            .longs([all, free, free, all, free])
            .shorts([BLOCK as u32, 255, BLOCK as u32])
            .shorts([0; 7])
    }

    pub fn entry(self, entry: &Entry, owner: (u32, u32)) -> Body {
        self.longs([entry.node(), 0, VALID_SECONDS, VALID_SECONDS, 0])
            .stat(entry, owner)
    }

    pub fn attributes(entry: &Entry, owner: (u32, u32)) -> Body {
        Body::default().longs([VALID_SECONDS, 0]).stat(entry, owner)
    }

    /// Without an entry it is `.` or `..`, which the kernel knows.
    pub fn listed(name: &[u8], next: u64, entry: Option<(&Entry, (u32, u32))>) -> Body {
        let (body, node, mode) = match entry {
            Some((entry, owner)) => (
                Body::default().entry(entry, owner),
                entry.node(),
                entry.attributes.mode,
            ),
            None => (
                Body(vec![0; ENTRY_BYTES]),
                1,
                rustix::fs::FileType::Directory.as_raw_mode(),
            ),
        };
        let mut body = body
            .longs([node, next])
            .shorts([name.len() as u32, mode >> 12]);
        body.0.extend(name);
        body.0.resize(body.0.len().next_multiple_of(8), 0);
        body
    }

    /// `status` is zero, a negative errno, or with no request the kind of a notice.
    pub fn message(self, unique: u64, status: i32) -> Vec<u8> {
        [reply_header(unique, status, self.0.len()), self.0].concat()
    }

    fn stat(self, entry: &Entry, (uid, gid): (u32, u32)) -> Body {
        let it = &entry.metadata;
        let links = if entry.is_held() {
            0
        } else {
            it.nlink() as u32
        };
        self.longs([entry.node(), it.len(), it.len().div_ceil(512)])
            .longs([it.atime(), it.mtime(), it.ctime()].map(i64::cast_unsigned))
            .shorts([it.atime_nsec(), it.mtime_nsec(), it.ctime_nsec()].map(|it| it as u32))
            .shorts([entry.attributes.mode, links, uid, gid, 0, BUFFER_BYTES, 0])
    }
}

/// Has the guest forget a file's attributes.
pub(super) fn invalidation(node: u64) -> Vec<u8> {
    Body::default()
        .longs([node, u64::MAX, 0])
        .message(0, NOTIFY_INVALIDATE_INODE)
}

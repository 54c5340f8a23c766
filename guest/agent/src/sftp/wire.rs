//! SFTP's packets. Names stay bytes, so that every file can be reached.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Buf;
use nix::sys::statvfs::Statvfs;

use crate::users::Names;

/// From draft-ietf-secsh-filexfer-02.
pub(super) mod kind {
    pub const INIT: u8 = 1;
    pub const VERSION: u8 = 2;
    pub const OPEN: u8 = 3;
    pub const CLOSE: u8 = 4;
    pub const READ: u8 = 5;
    pub const WRITE: u8 = 6;
    pub const LSTAT: u8 = 7;
    pub const FSTAT: u8 = 8;
    pub const SETSTAT: u8 = 9;
    pub const FSETSTAT: u8 = 10;
    pub const OPENDIR: u8 = 11;
    pub const READDIR: u8 = 12;
    pub const REMOVE: u8 = 13;
    pub const MKDIR: u8 = 14;
    pub const RMDIR: u8 = 15;
    pub const REALPATH: u8 = 16;
    pub const STAT: u8 = 17;
    pub const RENAME: u8 = 18;
    pub const READLINK: u8 = 19;
    pub const SYMLINK: u8 = 20;
    pub const STATUS: u8 = 101;
    pub const HANDLE: u8 = 102;
    pub const DATA: u8 = 103;
    pub const NAME: u8 = 104;
    pub const ATTRS: u8 = 105;
    pub const EXTENDED: u8 = 200;
    pub const EXTENDED_REPLY: u8 = 201;
}

/// The flags for a size, an owner, a mode and times.
const ALL_ATTRIBUTES: u32 = 0b1111;

/// What is left of a request.
pub(super) struct Fields<'a>(pub &'a [u8]);

pub(super) struct Attributes {
    pub size: Option<u64>,
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
    /// Of the last access and the last change.
    pub times: Option<[u32; 2]>,
}

/// A reply, without its id.
pub(super) struct Packet(u8, Vec<u8>);

impl<'a> Fields<'a> {
    pub fn number(&mut self) -> io::Result<u32> {
        self.0.try_get_u32().map_err(io::Error::other)
    }

    pub fn long(&mut self) -> io::Result<u64> {
        self.0.try_get_u64().map_err(io::Error::other)
    }

    pub fn bytes(&mut self) -> io::Result<&'a [u8]> {
        let length = self.number()? as usize;
        Ok(self.0.split_off(..length).ok_or(ErrorKind::InvalidData)?)
    }

    pub fn path(&mut self) -> io::Result<&'a Path> {
        Ok(Path::new(OsStr::from_bytes(self.bytes()?)))
    }

    pub fn handle(&mut self) -> io::Result<u32> {
        Fields(self.bytes()?).number()
    }

    pub fn attributes(&mut self) -> io::Result<Attributes> {
        let flags = self.number()?;
        let has = |bit: u32| flags >> bit & 1 == 1;
        Ok(Attributes {
            size: has(0).then(|| self.long()).transpose()?,
            owner: has(1).then(|| self.pair()).transpose()?.map(Into::into),
            mode: has(2).then(|| self.number()).transpose()?,
            times: has(3).then(|| self.pair()).transpose()?,
        })
    }

    fn pair(&mut self) -> io::Result<[u32; 2]> {
        Ok([self.number()?, self.number()?])
    }
}

impl Packet {
    pub fn new(kind: u8) -> Packet {
        Packet(kind, Vec::new())
    }

    pub fn success() -> Packet {
        Packet::status(0, "Success")
    }

    pub fn failure(error: io::Error) -> Packet {
        let code = match error.kind() {
            ErrorKind::UnexpectedEof => 1,
            ErrorKind::NotFound | ErrorKind::NotADirectory => 2,
            ErrorKind::PermissionDenied => 3,
            ErrorKind::Unsupported => 8,
            _ => 4,
        };
        Packet::status(code, &error.to_string())
    }

    pub fn path(path: PathBuf) -> Packet {
        let path = path.as_os_str().as_bytes();
        Packet::new(kind::NAME)
            .number(1)
            .bytes(path)
            .bytes(path)
            .number(0)
    }

    pub fn space(disk: &Statvfs) -> Packet {
        // Of the flags, only read-only and nosuid are defined.
        let numbers = [
            disk.block_size(),
            disk.fragment_size(),
            disk.blocks(),
            disk.blocks_free(),
            disk.blocks_available(),
            disk.files(),
            disk.files_free(),
            disk.files_available(),
            disk.filesystem_id(),
            disk.flags().bits() & 0b11,
            disk.name_max(),
        ];
        Packet(kind::EXTENDED_REPLY, numbers.map(u64::to_be_bytes).concat())
    }

    pub fn number(mut self, number: u32) -> Packet {
        self.1.extend(number.to_be_bytes());
        self
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Packet {
        self = self.number(bytes.len() as u32);
        self.1.extend(bytes);
        self
    }

    pub fn attributes(self, file: &Metadata) -> Packet {
        let size = [file.len() >> 32, file.len()].map(|half| half as u32);
        let times = [file.atime(), file.mtime()].map(|seconds| seconds as u32);
        let numbers = [
            &[ALL_ATTRIBUTES][..],
            &size,
            &[file.uid(), file.gid(), file.mode()],
            &times,
        ];
        numbers.concat().into_iter().fold(self, Packet::number)
    }

    pub fn finish(self, id: u32) -> Vec<u8> {
        let length = (1 + size_of_val(&id) + self.1.len()) as u32;
        [
            &length.to_be_bytes()[..],
            &[self.0],
            &id.to_be_bytes(),
            &self.1,
        ]
        .concat()
    }

    fn status(code: u32, message: &str) -> Packet {
        Packet::new(kind::STATUS)
            .number(code)
            .bytes(message.as_bytes())
            .bytes(b"en")
    }
}

/// As a line of `ls -l` starts.
pub(super) fn listing(file: &Metadata, users: &Names, groups: &Names) -> String {
    let kind = b"?pc?d?b?-?l?s???"[file.mode() as usize >> 12 & 15] as char;
    let allowed = |(bit, letter)| {
        if file.mode() << bit & 0o400 == 0 {
            '-'
        } else {
            letter
        }
    };
    let mode = String::from_iter("rwxrwxrwx".chars().enumerate().map(allowed));
    let changed = UNIX_EPOCH + Duration::from_secs((file.mtime() as u32).into());
    let changed = humantime::format_rfc3339_seconds(changed);
    let (user, group) = (users.of(file.uid()), groups.of(file.gid()));
    format!(
        "{kind}{mode} {:4} {user:8} {group:8} {:8} {changed} ",
        file.nlink(),
        file.len()
    )
}

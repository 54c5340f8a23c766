//! One file or folder of a volume, opened.
//!
//! What guests see of its type, mode and owner is text in an extended attribute, and a symbolic link
//! is a file that holds its target. So the host never gets a link, a device or a set-id program, and
//! the gateway needs no right to change owners.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use postern_common::names::random_bytes;
use rustix::fs::{FileType, XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;

const ATTRIBUTE: &str = "user.postern";
/// The `base` template's user and group.
const USUAL_ID: u32 = 1000;
const PERMISSIONS: u32 = 0o7777;
pub(crate) const MAX_TARGET_BYTES: usize = 4095;

pub(crate) const CONTENT: &str = "files";
pub(crate) const HELD: &str = "held";
/// FUSE's number for it.
pub(crate) const ROOT_NODE: u64 = 1;
/// FUSE gives this number to no node.
pub(crate) const HELD_NODE: u64 = 0;

pub struct Entry {
    pub file: File,
    pub metadata: Metadata,
    pub(crate) attributes: Attributes,
    /// From the volume's own folder.
    pub(crate) path: PathBuf,
}

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    /// With the type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Tells the file from an earlier one with its inode.
    generation: u64,
}

/// What is left out stays as it is, or gets the usual value.
#[derive(Clone, Copy, Default)]
pub struct Ownership {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl Entry {
    pub(crate) fn new(file: File, path: PathBuf) -> io::Result<Entry> {
        let metadata = file.metadata()?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(Errno::NOENT.into());
        }
        let mut text = [0; 64];
        let stored = match fgetxattr(&file, ATTRIBUTE, &mut text) {
            Err(Errno::NODATA) => None,
            length => Attributes::parse(&text[..length?]),
        };
        // The operator has put it there.
        let plain = Attributes {
            mode: metadata.mode(),
            uid: USUAL_ID,
            gid: USUAL_ID,
            generation: 0,
        };
        let attributes = stored.unwrap_or(plain);
        Ok(Entry {
            file,
            metadata,
            attributes,
            path,
        })
    }

    /// The same for every gateway, for as long as the file exists.
    pub(crate) fn node(&self) -> u64 {
        match self.path.to_str() {
            Some(CONTENT) => ROOT_NODE,
            Some(HELD) => HELD_NODE,
            _ => (self.attributes.generation ^ self.metadata.ino()).max(ROOT_NODE + 1),
        }
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.attributes.mode)
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileType::RegularFile
    }

    pub(crate) fn is_held(&self) -> bool {
        self.path.starts_with(HELD)
    }

    pub fn permissions(&self) -> u32 {
        self.attributes.mode & PERMISSIONS
    }

    pub fn owner(&self) -> (u32, u32) {
        (self.attributes.uid, self.attributes.gid)
    }

    /// `None` unless it is a symbolic link.
    pub fn target(&self) -> io::Result<Option<Vec<u8>>> {
        if self.kind() != FileType::Symlink {
            return Ok(None);
        }
        let mut target = vec![0; MAX_TARGET_BYTES.min(self.metadata.len() as usize)];
        self.file
            .read_exact_at(&mut target, 0)
            .map(|()| Some(target))
    }

    /// Fails unless it is an ordinary file.
    pub(crate) fn regular(self) -> io::Result<Entry> {
        match self.kind() {
            FileType::RegularFile => Ok(self),
            FileType::Directory => Err(Errno::ISDIR.into()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    pub(crate) fn refreshed(self) -> io::Result<Entry> {
        Entry::new(self.file, self.path)
    }
}

impl Attributes {
    pub fn new(kind: FileType, ownership: Ownership) -> Attributes {
        let permissions = match kind {
            FileType::Directory => 0o755,
            FileType::Symlink => 0o777,
            _ => 0o644,
        };
        let usual = Attributes {
            mode: kind.as_raw_mode() | permissions,
            uid: USUAL_ID,
            gid: USUAL_ID,
            generation: u64::from_le_bytes(random_bytes()),
        };
        usual.with(ownership)
    }

    pub fn with(self, Ownership { uid, gid, mode }: Ownership) -> Attributes {
        Attributes {
            mode: self.mode & !PERMISSIONS | mode.unwrap_or(self.mode) & PERMISSIONS,
            uid: uid.unwrap_or(self.uid),
            gid: gid.unwrap_or(self.gid),
            ..self
        }
    }

    pub fn store(self, file: &File) -> io::Result<()> {
        let text = format!(
            "{:o} {} {} {:x}",
            self.mode, self.uid, self.gid, self.generation
        );
        Ok(fsetxattr(
            file,
            ATTRIBUTE,
            text.as_bytes(),
            XattrFlags::empty(),
        )?)
    }

    fn parse(text: &[u8]) -> Option<Attributes> {
        let mut words = str::from_utf8(text).ok()?.split(' ');
        Some(Attributes {
            mode: u32::from_str_radix(words.next()?, 8).ok()?,
            uid: words.next()?.parse().ok()?,
            gid: words.next()?.parse().ok()?,
            generation: u64::from_str_radix(words.next()?, 16).ok()?,
        })
    }
}

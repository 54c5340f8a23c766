//! A volume that is open, and the ways to read it. The kernel resolves each path beneath its folder.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Dir, DirEntry, Mode, OFlags, ResolveFlags, openat2, statat};
use rustix::io::Errno;
use tokio::sync::Semaphore;

use crate::changes::Ledger;
use crate::entry::Entry;
use crate::held::Holders;
use crate::index::Index;

const MAX_NAME_BYTES: usize = 255;
/// With the depth, it keeps every file within reach of one path, and of a walk that recurses.
const MAX_PATH_BYTES: usize = 4000;
const MAX_DEPTH: usize = 200;
/// So that a volume which is stuck does not take all of the gateway's threads.
const REQUESTS_AT_ONCE: usize = 8;

/// All its methods block.
pub struct Files {
    pub(crate) folder: File,
    pub(crate) size: u64,
    /// What must stay free of the filesystem.
    pub(crate) reserve: u64,
    pub(crate) ledger: Mutex<Ledger>,
    pub(crate) index: Mutex<Index>,
    pub(crate) holders: Mutex<Holders>,
    pub(crate) turns: Arc<Semaphore>,
}

impl Files {
    pub(crate) fn open(folder: &Path, size: u64, reserve: u64) -> io::Result<Files> {
        Ok(Files {
            ledger: Ledger::open(folder)?.into(),
            folder: File::open(folder)?,
            size,
            reserve,
            index: Mutex::default(),
            holders: Mutex::default(),
            turns: Semaphore::new(REQUESTS_AT_ONCE).into(),
        })
    }

    pub(crate) fn at(&self, path: impl Into<PathBuf>) -> io::Result<Entry> {
        self.open_with(path.into(), OFlags::RDONLY)
    }

    pub(crate) fn open_with(&self, path: PathBuf, access: OFlags) -> io::Result<Entry> {
        let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        match openat2(&self.folder, &path, flags, Mode::empty(), within) {
            // A link or a socket of the operator's.
            Err(Errno::LOOP | Errno::NXIO) => Err(Errno::NOENT.into()),
            file => Entry::new(file?.into(), path),
        }
    }

    pub(crate) fn child(&self, parent: &Entry, name: &OsStr) -> io::Result<Entry> {
        self.at(child_path(parent, name)?)
    }

    pub(crate) fn child_if_any(&self, parent: &Entry, name: &OsStr) -> io::Result<Option<Entry>> {
        match self.child(parent, name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// Visits what `top` holds, each folder before its content, and with its parent.
    /// `visit` says whether to enter it.
    pub(crate) fn walk(
        &self,
        top: &Entry,
        visit: &mut dyn FnMut(&Entry, &Entry) -> io::Result<bool>,
    ) -> io::Result<()> {
        for name in names_in(top)? {
            if let Some(child) = self.child_if_any(top, &name?)?
                && visit(top, &child)?
                && child.metadata.is_dir()
            {
                self.walk(&child, visit)?;
            }
        }
        Ok(())
    }
}

/// As they are read, since a folder may have millions. `HEAD` comes first:
/// `postern cp` must know a repository for one before its settings come.
pub(crate) fn names_in(
    folder: &Entry,
) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
    let has_head = statat(&folder.file, "HEAD", AtFlags::SYMLINK_NOFOLLOW).is_ok();
    let name = |entry: DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
    let names = Dir::read_from(&folder.file)?.map(move |entry| Ok(name(entry?)));
    let is_other = |name: &OsString| name != "HEAD" && !is_dots(name.as_bytes());
    let others = names.filter(move |name| name.as_ref().map_or(true, is_other));
    Ok(has_head
        .then(|| Ok("HEAD".into()))
        .into_iter()
        .chain(others))
}

pub(crate) fn is_dots(name: &[u8]) -> bool {
    matches!(name, b"." | b"..")
}

/// The one place where a name from outside joins a path.
pub(crate) fn child_path(parent: &Entry, name: &OsStr) -> io::Result<PathBuf> {
    let bytes = name.as_bytes();
    if bytes.is_empty() || is_dots(bytes) || bytes.contains(&b'/') {
        return Err(Errno::INVAL.into());
    }
    if !parent.metadata.is_dir() {
        return Err(Errno::NOTDIR.into());
    }
    if bytes.len() > MAX_NAME_BYTES {
        return Err(Errno::NAMETOOLONG.into());
    }
    let path = parent.path.join(name);
    check_length(&path).map(|()| path)
}

pub(crate) fn check_length(path: &Path) -> io::Result<()> {
    if path.as_os_str().len() > MAX_PATH_BYTES || path.components().count() > MAX_DEPTH {
        return Err(Errno::NAMETOOLONG.into());
    }
    Ok(())
}

//! Changes to a volume. Each is made under the lock on its ledger, so sizes hold across nodes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Instant;

use parking_lot::MutexGuard;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, fstatvfs, linkat, mkdirat, openat, renameat, unlinkat,
};
use rustix::io::Errno;

use crate::entry::{Attributes, Entry, Ownership};
use crate::files::{Files, check_length, child_path};

/// What a name takes, and the unit of a file's length. Holes count, since a copy may fill them.
pub(crate) const BLOCK: u64 = 4096;
pub(crate) const LEDGER: &str = "ledger";
/// Where a new entry gets its attributes, before anyone can see it.
const DRAFT: &str = "draft";
const MAX_LINKS: u64 = 1000;

pub(crate) struct Ledger {
    file: File,
    /// Scans are spaced, since a guest can ask for any number.
    pub next_scan: Instant,
}

/// As the ledger's file has them.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Counts {
    pub used: u64,
    /// Of names. It tells a node whether another has made its index incomplete.
    pub changes: u64,
}

pub(crate) struct Changes<'a> {
    pub files: &'a Files,
    pub ledger: MutexGuard<'a, Ledger>,
    pub counts: Counts,
    stored: Counts,
}

impl Ledger {
    pub fn open(volume: &Path) -> io::Result<Ledger> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        Ok(Ledger {
            file: options.open(volume.join(LEDGER))?,
            next_scan: Instant::now(),
        })
    }

    pub fn read(&self) -> io::Result<Counts> {
        let mut bytes = [[0; 8]; 2];
        self.file.read_at(bytes.as_flattened_mut(), 0)?;
        let [used, changes] = bytes.map(u64::from_le_bytes);
        Ok(Counts { used, changes })
    }
}

impl Files {
    pub(crate) fn change(&self) -> io::Result<Changes<'_>> {
        let ledger = self.ledger.lock();
        ledger.file.lock()?;
        let counts = ledger.read().inspect_err(|_| drop(ledger.file.unlock()))?;
        Ok(Changes {
            files: self,
            ledger,
            counts,
            stored: counts,
        })
    }
}

impl Changes<'_> {
    /// `content` is a link's target.
    pub fn make(
        &mut self,
        parent: &Entry,
        name: &OsStr,
        kind: FileType,
        ownership: Ownership,
        content: &[u8],
    ) -> io::Result<Entry> {
        let (files, path) = (self.files, child_path(parent, name)?);
        if files.child_if_any(parent, name)?.is_some() {
            return Err(Errno::EXIST.into());
        }
        let bytes = name_cost(parent) + in_blocks(content.len() as u64);
        self.admit(bytes)?;
        // Left by a failure.
        let _ = unlinkat(&files.folder, DRAFT, AtFlags::empty())
            .or_else(|_| unlinkat(&files.folder, DRAFT, AtFlags::REMOVEDIR));
        let access = if kind == FileType::Directory {
            mkdirat(&files.folder, DRAFT, Mode::RWXU)?;
            OFlags::RDONLY
        } else {
            OFlags::RDWR | OFlags::CREATE | OFlags::EXCL
        };
        let mut file = File::from(openat(
            &files.folder,
            DRAFT,
            access | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        )?);
        file.write_all(content)?;
        Attributes::new(kind, ownership).store(&file)?;
        self.within(&[parent], || {
            renameat(&files.folder, DRAFT, &parent.file, name)
        })?;
        self.counts.used += bytes;
        let entry = Entry::new(file, path)?;
        self.note(&entry, None, Some((parent, name)));
        Ok(entry)
    }

    pub fn link(&mut self, entry: &Entry, parent: &Entry, name: &OsStr) -> io::Result<()> {
        child_path(parent, name)?;
        if entry.metadata.nlink() >= MAX_LINKS {
            return Err(Errno::MLINK.into());
        }
        self.admit(name_cost(parent))?;
        let top = &self.files.folder;
        self.within(&[parent], || {
            linkat(top, &entry.path, &parent.file, name, AtFlags::empty())
        })?;
        self.counts.used += name_cost(parent);
        self.note(entry, None, Some((parent, name)));
        Ok(())
    }

    pub fn remove(&mut self, parent: &Entry, name: &OsStr, is_folder: bool) -> io::Result<()> {
        let entry = self.files.child(parent, name)?;
        let flags = if is_folder {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        self.drop_name(entry, &[parent], name, || {
            unlinkat(&parent.file, name, flags)
        })
    }

    pub fn rename(
        &mut self,
        from: (&Entry, &OsStr),
        to: (&Entry, &OsStr),
        may_replace: bool,
    ) -> io::Result<()> {
        let files = self.files;
        let entry = files.child(from.0, from.1)?;
        let path = child_path(to.0, to.1)?;
        let is_longer = path.as_os_str().len() > entry.path.as_os_str().len()
            || path.components().count() > entry.path.components().count();
        if is_longer && entry.metadata.is_dir() {
            let depth = entry.path.components().count();
            files.walk(&entry, &mut |_, within| {
                let moved = path
                    .components()
                    .chain(within.path.components().skip(depth));
                check_length(&std::path::PathBuf::from_iter(moved)).map(|()| true)
            })?;
        }
        let rename = || renameat(&from.0.file, from.1, &to.0.file, to.1);
        let folders = &[to.0, from.0][..if to.0.node() == from.0.node() { 1 } else { 2 }];
        match files.child_if_any(to.0, to.1)? {
            Some(_) if !may_replace => return Err(Errno::EXIST.into()),
            Some(other) if other.node() == entry.node() => return Ok(()),
            Some(other) => self.drop_name(other, folders, to.1, rename)?,
            None => {
                self.admit(name_cost(to.0).saturating_sub(name_cost(from.0)))?;
                self.within(folders, rename)?;
            }
        }
        self.counts.used = (self.counts.used + name_cost(to.0)).saturating_sub(name_cost(from.0));
        self.note(&entry, Some(from), Some(to));
        Ok(())
    }

    /// Without an offset, at its end.
    pub fn write(&mut self, file: &File, offset: Option<u64>, data: &[u8]) -> io::Result<()> {
        let length = file.metadata()?.len();
        let offset = offset.unwrap_or(length);
        let end = offset.saturating_add(data.len() as u64);
        // A hole has been charged to the volume, but takes the host's blocks only now.
        self.check_host_has(data.len() as u64)?;
        self.resize(file, length, end, || file.write_all_at(data, offset))
    }

    pub fn set_length(&mut self, file: &File, length: u64) -> io::Result<()> {
        self.resize(file, file.metadata()?.len(), length, || {
            file.set_len(length)
        })
    }

    pub fn set_ownership(&mut self, entry: &Entry, ownership: Ownership) -> io::Result<()> {
        entry.attributes.with(ownership).store(&entry.file)
    }

    fn resize(
        &mut self,
        file: &File,
        before: u64,
        end: u64,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.admit(in_blocks(end).saturating_sub(in_blocks(before)))?;
        let changed = change();
        let after = file.metadata()?.len();
        self.counts.used = (self.counts.used + in_blocks(after)).saturating_sub(in_blocks(before));
        changed
    }

    /// `unlink` takes the name in the first of `folders` away from `entry`.
    fn drop_name(
        &mut self,
        entry: Entry,
        folders: &[&Entry],
        name: &OsStr,
        unlink: impl FnOnce() -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let is_last = entry.metadata.is_file() && entry.metadata.nlink() == 1;
        let is_freed = is_last && (entry.is_held() || !self.hold(&entry)?);
        self.within(folders, unlink)?;
        let parent = folders[0];
        let content = if is_freed {
            in_blocks(entry.metadata.len())
        } else if entry.metadata.is_dir() {
            folder_cost(entry.metadata.len())
        } else {
            0
        };
        self.counts.used = self.counts.used.saturating_sub(name_cost(parent) + content);
        self.note(&entry, Some((parent, name)), None);
        Ok(())
    }

    fn admit(&self, bytes: u64) -> io::Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        if bytes > self.files.size.saturating_sub(self.counts.used) {
            return Err(Errno::NOSPC.into());
        }
        self.check_host_has(bytes)
    }

    fn check_host_has(&self, bytes: u64) -> io::Result<()> {
        let host = fstatvfs(&self.files.folder)?;
        if bytes > (host.f_bavail * host.f_frsize).saturating_sub(self.files.reserve) {
            return Err(Errno::NOSPC.into());
        }
        Ok(())
    }

    /// Charges `folders` for what `change` makes them grow by.
    fn within(
        &mut self,
        folders: &[&Entry],
        change: impl FnOnce() -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let cost = || -> io::Result<u64> {
            let charged = folders.iter().filter(|it| !it.is_held());
            charged
                .map(|it| Ok(folder_cost(it.file.metadata()?.len())))
                .sum()
        };
        let before = cost()?;
        change()?;
        self.counts.used = (self.counts.used + cost()?).saturating_sub(before);
        Ok(())
    }

    fn note(
        &mut self,
        entry: &Entry,
        lost: Option<(&Entry, &OsStr)>,
        gained: Option<(&Entry, &OsStr)>,
    ) {
        let mut index = self.files.index.lock();
        if let Some((parent, name)) = lost {
            index.remove(entry.node(), parent.node(), name);
        }
        if let Some((parent, name)) = gained {
            index.insert(entry, parent.node(), name);
        }
        index.follow(self.counts.changes);
        self.counts.changes = self.counts.changes.wrapping_add(1);
    }
}

impl Drop for Changes<'_> {
    fn drop(&mut self) {
        let Counts { used, changes } = self.counts;
        let bytes = [used, changes].map(u64::to_le_bytes);
        if self.counts != self.stored
            && let Err(error) = self.ledger.file.write_all_at(bytes.as_flattened(), 0)
        {
            tracing::warn!("cannot write a volume's ledger: {error}");
        }
        let _ = self.ledger.file.unlock();
    }
}

/// Nothing for what is only held, so that a full volume can delete a file that is open.
pub(crate) fn name_cost(parent: &Entry) -> u64 {
    if parent.is_held() { 0 } else { BLOCK }
}

/// Beyond the block of its name. On ext4 a folder that is emptied keeps its length.
pub(crate) fn folder_cost(length: u64) -> u64 {
    in_blocks(length).saturating_sub(BLOCK)
}

pub(crate) fn in_blocks(length: u64) -> u64 {
    length.div_ceil(BLOCK).saturating_mul(BLOCK)
}

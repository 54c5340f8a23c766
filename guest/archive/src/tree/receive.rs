//! Writes out a tree from a stream that may be hostile.
//!
//! No name from the stream is ever resolved as a path. Each is one component, used relative to the
//! descriptor of a folder that was itself opened without following links.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{Mode, SFlag, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, fchownat, symlinkat, unlinkat};
use tar::{Entry, EntryType, Header};

use super::{DraftKind, FAILURE, MAX_DEPTH, PERMISSIONS, too_deep};
use crate::at;
use crate::entries::{Bounded, for_each_entry};

const MAX_FAILURE: u64 = 8192;
/// With folders, for which the rename has its own error.
const REPLACEABLE: [u32; 3] = [
    SFlag::S_IFREG.bits(),
    SFlag::S_IFLNK.bits(),
    SFlag::S_IFDIR.bits(),
];
const WRITE_BYTES: u64 = 256 << 10;

/// A user and a group.
pub type Owner = (u32, u32);

#[derive(Clone, Copy, PartialEq)]
pub enum EntryKind {
    File,
    Folder,
    Symlink,
}

/// Where a tree goes, by the rules of `cp -R`.
pub struct Receiver<'a> {
    pub destination: &'a Path,
    /// What the tree is called if `destination` is a folder, or ends in a slash. With no name, a
    /// folder's content goes straight into it. This must not come from the sender.
    pub name: Option<&'a OsStr>,
    pub owner: Option<Owner>,
    /// Permissions that nothing is given, whatever the sender says.
    pub umask: u32,
    /// Called for each pipe, socket and device.
    pub left_out: &'a mut dyn FnMut(&Path),
    /// Whether to write an entry, given its real, absolute path. A folder is skipped whole.
    pub admits: &'a mut dyn FnMut(&Path, EntryKind) -> bool,
}

struct Folder {
    handle: File,
    /// Within the stream.
    name: PathBuf,
    /// Applied once it is filled. A folder that was already there keeps its own.
    attributes: Option<Attributes>,
}

struct Attributes {
    mode: u32,
    modified: Option<SystemTime>,
}

impl Receiver<'_> {
    /// Files that were already there are replaced one by one, each only when it has arrived whole.
    pub fn receive(mut self, stream: impl Read) -> io::Result<()> {
        let mut top: Option<PathBuf> = None;
        let mut open: Vec<Folder> = Vec::new();
        let mut skipped: Option<PathBuf> = None;
        read_entries(stream, |name, mut entry| {
            let Some(top) = &top else {
                let (path, folder) = self.write_top_entry(&mut entry, &name)?;
                if folder.is_none() && entry.header().entry_type().is_dir() {
                    skipped = Some(name);
                }
                open.extend(folder);
                top = Some(path);
                return Ok(());
            };
            if skipped.as_ref().is_some_and(|it| name.starts_with(it)) {
                return Ok(());
            }
            while let Some(done) = open.pop_if(|folder| Some(&*folder.name) != name.parent()) {
                done.finish().map_err(at(top))?;
            }
            let (Some(parent), Some(leaf)) = (open.last(), name.file_name()) else {
                return Err(misplaced(&name));
            };
            let path = top.join(&name);
            let outcome = self.write_entry(&mut entry, &parent.handle, leaf, &path);
            let folder = outcome.map_err(at(&path))?;
            match folder {
                Some(folder) => open.push(Folder { name, ..folder }),
                None if entry.header().entry_type().is_dir() => skipped = Some(name),
                None => {}
            }
            if open.len() > MAX_DEPTH {
                return Err(too_deep());
            }
            Ok(())
        })?;

        let top = top.ok_or_else(cut_off)?;
        let mut deepest_first = open.into_iter().rev();
        deepest_first.try_for_each(Folder::finish).map_err(at(&top))
    }

    fn write_top_entry(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        name: &Path,
    ) -> io::Result<(PathBuf, Option<Folder>)> {
        let kind = entry.header().entry_type();
        if name != "" || !(kind.is_file() || kind.is_dir()) {
            return Err(misplaced(name));
        }
        // Links in the path that the user gave are theirs to follow.
        let given = self.destination;
        let metadata = given.metadata();
        if metadata.is_ok_and(|it| !it.is_file() && !it.is_dir()) {
            return Err(at(given)(special_file()));
        }
        let real = given.canonicalize().unwrap_or_else(|_| given.to_owned());
        let is_folder = real.is_dir() || given.as_os_str().as_bytes().ends_with(b"/");
        let (folder, leaf) = match (is_folder, self.name, real.parent(), real.file_name()) {
            (true, Some(name), ..) => (&*real, name),
            (true, None, ..) => (&*real, ".".as_ref()),
            (false, _, Some(parent), Some(name)) => (parent, name),
            (false, ..) => return Err(at(given)(Errno::ENOENT.into())),
        };
        let folder = Path::new(".").join(folder);
        make_folders(&folder, self.owner).map_err(at(given))?;
        let real = folder.canonicalize().map_err(at(given))?;
        let path = PathBuf::from_iter(real.join(leaf).components());
        let mut options = File::options();
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY;
        let parent = options.read(true).custom_flags(flags.bits()).open(&folder);
        let outcome = self.write_entry(entry, &parent.map_err(at(given))?, leaf, &path);
        let folder = outcome.map_err(at(&path))?;
        Ok((path, folder))
    }

    /// Returns the entry if it is a folder that was admitted.
    fn write_entry(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        parent: &File,
        leaf: &OsStr,
        path: &Path,
    ) -> io::Result<Option<Folder>> {
        let kind = entry.header().entry_type();
        let admitted = match kind {
            EntryType::Directory => (self.admits)(path, EntryKind::Folder),
            EntryType::Regular => (self.admits)(path, EntryKind::File),
            EntryType::Symlink => (self.admits)(path, EntryKind::Symlink),
            _ => {
                (self.left_out)(path);
                false
            }
        };
        if !admitted {
            return Ok(None);
        }
        if kind.is_dir() {
            return self.enter(entry.header(), parent, leaf).map(Some);
        }
        let draft = match fstatat(parent, leaf, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Ok(found) if !REPLACEABLE.contains(&(found.st_mode & SFlag::S_IFMT.bits())) => {
                return Err(special_file());
            }
            Ok(_) => DraftKind::Replacement.fresh_name(),
            Err(_) => DraftKind::NewFile.fresh_name(),
        };
        let written = if kind.is_file() {
            self.write_file(entry, parent, &draft)
        } else {
            self.write_link(entry, parent, &draft)
        };
        let outcome = written.and_then(|()| Ok(renameat(parent, &*draft, parent, leaf)?));
        if outcome.is_err() {
            let _ = unlinkat(parent, &*draft, UnlinkatFlags::NoRemoveDir);
        }
        outcome.map(|()| None)
    }

    fn enter(&self, header: &Header, parent: &File, leaf: &OsStr) -> io::Result<Folder> {
        let is_new = match mkdirat(parent, leaf, Mode::S_IRWXU) {
            Err(Errno::EEXIST) => false,
            made => made.map(|()| true)?,
        };
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let handle = match openat(parent, leaf, flags, Mode::empty()) {
            Err(Errno::ENOTDIR | Errno::ELOOP) => {
                let reason = "a file or a link is in the way of this folder; remove it first";
                return Err(io::Error::new(io::ErrorKind::NotADirectory, reason));
            }
            handle => File::from(handle?),
        };
        if is_new {
            self.set_owner(&handle)?;
        }
        Ok(Folder {
            handle,
            name: PathBuf::new(),
            attributes: is_new
                .then(|| Attributes::of(header, self.umask))
                .transpose()?,
        })
    }

    fn write_file(
        &self,
        entry: &mut Entry<'_, impl Read>,
        parent: &File,
        name: &OsStr,
    ) -> io::Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = File::from(openat(parent, name, flags, Mode::S_IRUSR)?);
        let capacity = entry.size().min(WRITE_BYTES) as usize;
        let mut writer = BufWriter::with_capacity(capacity, &file);
        if io::copy(entry, &mut writer)? != entry.size() {
            return Err(cut_off());
        }
        writer.flush()?;
        self.set_owner(&file)?;
        Attributes::of(entry.header(), self.umask)?.apply(&file)
    }

    fn write_link(
        &self,
        entry: &Entry<'_, impl Read>,
        parent: &File,
        name: &OsStr,
    ) -> io::Result<()> {
        symlinkat(&*entry.link_name()?.unwrap_or_default(), parent, name)?;
        if let Some((user, group)) = self.owner {
            let (user, group) = (Some(user.into()), Some(group.into()));
            fchownat(parent, name, user, group, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    fn set_owner(&self, file: &File) -> io::Result<()> {
        let chown = |(user, group)| fchown(file, Some(user), Some(group));
        self.owner.map_or(Ok(()), chown)
    }
}

impl Folder {
    fn finish(self) -> io::Result<()> {
        let apply = |attributes: Attributes| attributes.apply(&self.handle);
        self.attributes.map_or(Ok(()), apply)
    }
}

impl Attributes {
    fn of(header: &Header, umask: u32) -> io::Result<Attributes> {
        let since_epoch = Duration::from_secs(header.mtime()?);
        Ok(Attributes {
            mode: header.mode()? & PERMISSIONS & !umask,
            modified: SystemTime::UNIX_EPOCH.checked_add(since_epoch),
        })
    }

    fn apply(&self, file: &File) -> io::Result<()> {
        file.set_permissions(Permissions::from_mode(self.mode))?;
        self.modified.map_or(Ok(()), |time| file.set_modified(time))
    }
}

/// Visits each entry of a stream with its name, which is relative and has no `..`. Fails unless the
/// stream is whole.
pub fn read_entries<R: Read>(
    mut stream: R,
    mut visit: impl FnMut(PathBuf, Entry<'_, Bounded<'_, &mut R>>) -> io::Result<()>,
) -> io::Result<()> {
    for_each_entry(&mut stream, |entry| {
        if entry.header().entry_type() == EntryType::new(FAILURE) {
            let mut reason = Vec::new();
            entry.take(MAX_FAILURE).read_to_end(&mut reason)?;
            return Err(io::Error::other(String::from_utf8_lossy(&reason)));
        }
        visit(plain_name(&entry.path()?)?, entry)
    })?;
    // `tar` takes any end between two entries for the proper one, which is two empty blocks.
    stream.read_exact(&mut [0; 512]).map_err(|_| cut_off())
}

/// As `mkdir -p`, with the folders that it makes going to `owner`.
pub fn make_folders(path: &Path, owner: Option<Owner>) -> io::Result<()> {
    let is_missing = |folder: &&Path| *folder != "" && !folder.is_dir();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    for folder in missing.into_iter().rev() {
        match (fs::create_dir(folder), owner) {
            (Ok(()), Some((user, group))) => lchown(folder, Some(user), Some(group))?,
            (Ok(()), None) => {}
            (Err(_), _) if folder.is_dir() => {}
            (Err(error), _) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(Errno::ENOTDIR.into());
            }
            (Err(error), _) => return Err(error),
        }
    }
    Ok(())
}

/// Without `.`. Fails if it is absolute or has `..`.
pub fn plain_name(name: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    let checked = parts.map(|part| match part {
        Component::Normal(part) => Ok(part),
        _ => Err(misplaced(name)),
    });
    checked.collect()
}

fn misplaced(name: &Path) -> io::Error {
    let message = format!("refused {name:?}, which is not within what is being copied");
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn special_file() -> io::Error {
    let message = "a device, pipe or socket is not replaced; copy to a file";
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

fn cut_off() -> io::Error {
    let message = "the copy was cut off, or a file shrank while it was being read";
    io::Error::new(io::ErrorKind::UnexpectedEof, message)
}

//! Writes a tar stream over what is already there.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use tar::{Entry, EntryType};

use crate::at;
use crate::entries::for_each_entry;

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

/// Where the stream of a `COPY` goes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    pub destination: PathBuf,
    /// The stream's one file becomes `destination`, unless that is a folder.
    pub may_rename: bool,
    /// In place of the stream's own user and group, as with `mode`.
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
}

/// Where the streams of a `RUN`'s mounts are unpacked. It is in the guest's memory.
pub const MOUNT_STAGING: &str = "/dev/shm/.postern-mounts";

/// Where a `RUN` sees such a stream.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// Within [`MOUNT_STAGING`]. `None` stands for an empty tmpfs.
    pub source: Option<PathBuf>,
    pub target: PathBuf,
    pub is_read_only: bool,
}

pub fn unpack(stream: impl Read, placement: &Placement) -> io::Result<()> {
    let destination = &placement.destination;
    let renames = placement.may_rename && !destination.is_dir();
    let parent = destination.parent().filter(|_| renames);
    let folder = parent.unwrap_or(destination);
    let missing = Vec::from_iter(folder.ancestors().take_while(|folder| !folder.exists()));
    fs::create_dir_all(folder).map_err(at(folder))?;
    for (made, (user, group)) in missing.iter().zip(placement.owner.iter().cycle()) {
        lchown(made, Some(*user), Some(*group))?;
    }
    for_each_entry(stream, |mut entry| {
        let name = relative(&entry.path()?)?;
        let path = if renames {
            destination.clone()
        } else {
            folder.join(&name)
        };
        // A link to a folder, such as /bin, stays one.
        let is_there = entry.header().entry_type().is_dir() && path.is_symlink() && path.is_dir();
        if name.as_os_str().is_empty()
            || is_there
            || !write_entry(&mut entry, folder, &path).map_err(at(&path))?
        {
            return Ok(());
        }
        if let Some((user, group)) = placement.owner {
            lchown(&path, Some(user), Some(group)).map_err(at(&path))?;
        }
        // A change of owner clears the setuid bit.
        if !path.is_symlink() {
            let mode = placement.mode.unwrap_or(entry.header().mode()?);
            fs::set_permissions(&path, Permissions::from_mode(mode)).map_err(at(&path))?;
        }
        Ok(())
    })
}

/// Applies one layer of an OCI image to `/`, with the deletions that it lists.
pub fn unpack_layer(stream: impl Read) -> io::Result<()> {
    let root = Path::new("/");
    // A whiteout hides only what lower layers put there.
    let mut own: HashSet<PathBuf> = HashSet::new();
    for_each_entry(stream, |mut entry| {
        let path = root.join(relative(&entry.path()?)?);
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(());
        };
        let name = name.to_string_lossy();
        let applied = match name.strip_prefix(WHITEOUT) {
            Some(_) if name == OPAQUE => clear(folder, &own),
            Some("" | "." | "..") => Err(io::Error::other("it is not a valid whiteout")),
            Some(hidden) if own.contains(&folder.join(hidden)) => Ok(()),
            Some(hidden) => remove(&folder.join(hidden)),
            None => {
                own.extend(path.ancestors().map(Path::to_owned));
                write_entry(&mut entry, root, &path).map(drop)
            }
        };
        applied.map_err(at(&path))
    })
}

fn relative(name: &Path) -> io::Result<PathBuf> {
    if name.components().any(|part| part == Component::ParentDir) {
        let error = io::Error::other("a name in the archive has `..` in it");
        return Err(at(name)(error));
    }
    let is_normal = |part: &Component| matches!(part, Component::Normal(_));
    Ok(name.components().filter(is_normal).collect())
}

/// False for what is left out: devices, which the guest's kernel provides, and pipes.
fn write_entry(entry: &mut Entry<'_, impl Read>, base: &Path, path: &Path) -> io::Result<bool> {
    use EntryType::{Continuous, Directory, GNUSparse, Link, Regular, Symlink};
    let kind = entry.header().entry_type();
    if !matches!(
        kind,
        Regular | Continuous | GNUSparse | Directory | Symlink | Link
    ) {
        return Ok(false);
    }
    fs::create_dir_all(path.parent().unwrap_or(base))?;
    if !(kind == Directory && path.symlink_metadata().is_ok_and(|old| old.is_dir())) {
        remove(path)?;
    }
    match (kind, entry.link_name()?) {
        (Link, Some(first)) => fs::hard_link(base.join(relative(&first)?), path)?,
        (Directory | Symlink, _) => drop(entry.unpack(path)?),
        _ => entry
            .unpack(path)
            .and_then(|_| set_attributes(entry, path))?,
    }
    Ok(true)
}

/// Leaves out those that the filesystem or this user cannot hold, such as a Mac's or SELinux's.
fn set_attributes(entry: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let Some(name) = extension.key_bytes().strip_prefix(b"SCHILY.xattr.") else {
            continue;
        };
        match xattr::set(path, OsStr::from_bytes(name), extension.value_bytes()) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Unsupported | ErrorKind::PermissionDenied
                ) => {}
            set => set?,
        }
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(old) if old.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn clear(folder: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    for child in fs::read_dir(folder).into_iter().flatten() {
        let child = child?;
        if !own.contains(&child.path()) {
            remove(&child.path())?;
        } else if child.file_type()?.is_dir() {
            clear(&child.path(), own)?;
        }
    }
    Ok(())
}

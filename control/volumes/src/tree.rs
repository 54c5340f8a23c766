//! A volume's content as a tar stream, in the form that `postern cp` uses.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use postern_archive::append_symlink;
use postern_archive::tree::{plain_name, read_entries};
use rustix::fs::FileType;
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use crate::entry::{Entry, MAX_TARGET_BYTES, Ownership};
use crate::files::Files;
use crate::paths::VolumePath;

const MAX_LEFT_OUT: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Fidelity {
    /// As `cp` copies. Writers go on meanwhile.
    Copy,
    /// With owners, hard links and pipes, as of one moment: writers wait.
    Backup,
}

struct Packer<W: Write> {
    builder: Builder<W>,
    fidelity: Fidelity,
    /// The first name of each file that has several.
    linked: HashMap<u64, PathBuf>,
}

impl Files {
    /// After a failure the stream lacks its end.
    pub fn pack(
        &self,
        path: &VolumePath,
        fidelity: Fidelity,
        into: &mut dyn Write,
    ) -> io::Result<()> {
        let _still = (fidelity == Fidelity::Backup)
            .then(|| self.change())
            .transpose()?;
        let top = self.entry(path)?;
        let mut packer = Packer {
            builder: Builder::new(into),
            fidelity,
            linked: HashMap::new(),
        };
        let mut packed = packer.append(&top, Path::new("."));
        if packed.is_ok() && top.metadata.is_dir() {
            let depth = top.path.iter().count();
            packed = self.walk(&top, &mut |_, entry| {
                packer
                    .append(entry, &PathBuf::from_iter(entry.path.iter().skip(depth)))
                    .map(|()| true)
            });
        }
        if packed.is_err() {
            // Dropping it would write the end.
            std::mem::forget(packer.builder);
            return packed;
        }
        packer.builder.into_inner()?.flush()
    }

    /// The tree becomes `path`, or else `name` within that folder. Returns what was left out.
    pub fn unpack(
        &self,
        path: &VolumePath,
        name: Option<&str>,
        fidelity: Fidelity,
        stream: impl Read,
    ) -> io::Result<Vec<PathBuf>> {
        let top = path.join(&plain_name(name.unwrap_or_default().as_ref())?);
        let (mut left_out, mut folders) = (Vec::new(), Vec::new());
        read_entries(stream, |name, mut entry| {
            let (path, header) = (top.join(&name), entry.header().clone());
            let id = |id: io::Result<u64>| {
                id.ok()?
                    .try_into()
                    .ok()
                    .filter(|_| fidelity == Fidelity::Backup)
            };
            let kept_bits = if fidelity == Fidelity::Backup {
                0o7777
            } else {
                0o777
            };
            let ownership = Ownership {
                uid: id(header.uid()),
                gid: id(header.gid()),
                mode: Some(header.mode()? & kept_bits),
            };
            let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
            let modified = modified.unwrap_or(SystemTime::UNIX_EPOCH);
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            let place = |kind, length: u64, content: &mut dyn Read| {
                let fill = |draft: &Entry| {
                    self.fill(draft, content)?;
                    if draft.file.metadata()?.len() != length {
                        return Err(io::Error::new(
                            io::ErrorKind::UnexpectedEof,
                            "the copy was cut off",
                        ));
                    }
                    Ok(())
                };
                self.place(&path, kind, ownership, true, fill)?;
                self.entry(&path)?.file.set_modified(modified)
            };
            let placed = match (header.entry_type(), fidelity) {
                (EntryType::Regular, _) => place(FileType::RegularFile, entry.size(), &mut entry),
                (EntryType::Symlink, _) if target.len() > MAX_TARGET_BYTES => {
                    Err(Errno::NAMETOOLONG.into())
                }
                (EntryType::Symlink, _) => {
                    place(FileType::Symlink, target.len() as u64, &mut &target[..])
                }
                (EntryType::Directory, Fidelity::Copy) => {
                    self.make_folder(&path, ownership, true).map(drop)
                }
                (EntryType::Directory, Fidelity::Backup) => {
                    folders.push((path.clone(), modified));
                    self.make_folder(&path, ownership, true)
                        .and_then(|_| self.set_ownership(&path, ownership))
                        .map(drop)
                }
                (EntryType::Fifo, Fidelity::Backup) => place(FileType::Fifo, 0, &mut io::empty()),
                (EntryType::Link, Fidelity::Backup) => {
                    let first = top.join(&plain_name(OsStr::from_bytes(&target).as_ref())?);
                    self.change()?.link_at(&self.entry(&first)?, &path)
                }
                _ => {
                    left_out.extend((left_out.len() < MAX_LEFT_OUT).then(|| name.clone()));
                    Ok(())
                }
            };
            placed.map_err(|error| {
                io::Error::new(error.kind(), format!("{}: {error}", name.display()))
            })
        })?;
        for (path, modified) in folders {
            self.entry(&path)?.file.set_modified(modified)?;
        }
        rustix::fs::syncfs(&self.folder)?;
        Ok(left_out)
    }
}

impl<W: Write> Packer<W> {
    fn append(&mut self, entry: &Entry, name: &Path) -> io::Result<()> {
        let (mut header, metadata) = (Header::new_gnu(), &entry.metadata);
        let (uid, gid) = entry.owner();
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        header.set_mode(entry.permissions());
        header.set_mtime(metadata.mtime().max(0).cast_unsigned());
        header.set_size(0);
        let is_backup = self.fidelity == Fidelity::Backup;
        if is_backup && entry.kind() == FileType::Socket {
            return Ok(());
        }
        if is_backup && metadata.is_file() && metadata.nlink() > 1 {
            let first = self
                .linked
                .entry(metadata.ino())
                .or_insert_with(|| name.into());
            if first != name {
                header.set_entry_type(EntryType::Link);
                return self.builder.append_link(&mut header, name, first);
            }
        }
        if let Some(target) = entry.target()? {
            return append_symlink(&mut self.builder, &mut header, name, &target);
        }
        let (kind, length) = match entry.kind() {
            FileType::RegularFile => (EntryType::Regular, metadata.len()),
            FileType::Directory => (EntryType::Directory, 0),
            _ => (EntryType::Fifo, 0),
        };
        header.set_entry_type(kind);
        header.set_size(length);
        let mut content = (&entry.file).take(length);
        self.builder.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other(format!(
                "{} shrank while it was being read",
                name.display()
            )));
        }
        Ok(())
    }
}

//! A volume's content by path, for the API. No symbolic link is followed.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::changes::Changes;
use crate::entry::{CONTENT, Entry, HELD, Ownership};
use crate::files::{Files, names_in};
use crate::held::upload_name;

const PIECE_BYTES: u64 = 1 << 20;

/// A path within a volume's content.
#[derive(Clone)]
pub struct VolumePath(pub(crate) PathBuf);

impl VolumePath {
    /// It starts at the volume's root, above which `..` does not lead.
    pub fn new(text: impl AsRef<Path>) -> VolumePath {
        let mut path = PathBuf::new();
        for part in text.as_ref().components() {
            match part {
                Component::Normal(name) => path.push(name),
                Component::ParentDir => _ = path.pop(),
                _ => {}
            }
        }
        VolumePath(Path::new(CONTENT).iter().chain(&path).collect())
    }

    /// `None` for the root.
    fn split(&self) -> Option<(VolumePath, &OsStr)> {
        let parent = self.0.parent().filter(|it| *it != "")?;
        Some((VolumePath(parent.into()), self.0.file_name()?))
    }

    pub(crate) fn join(&self, relative: &Path) -> VolumePath {
        VolumePath(self.0.iter().chain(relative).collect())
    }
}

impl Entry {
    /// From the volume's root, with a leading slash.
    pub fn shown_path(&self) -> PathBuf {
        Path::new("/")
            .iter()
            .chain(self.path.iter().skip(1))
            .collect()
    }
}

impl Files {
    pub fn entry(&self, path: &VolumePath) -> io::Result<Entry> {
        self.at(&path.0)
    }

    /// A `depth` of 1 is the folder's own entries.
    pub fn list(
        &self,
        path: &VolumePath,
        depth: usize,
        mut visit: impl FnMut(&Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let deepest = path.0.iter().count().saturating_add(depth);
        self.walk(&self.entry(path)?, &mut |_, entry| {
            visit(entry).map(|()| entry.path.iter().count() < deepest)
        })
    }

    /// With `and_parents`, it may exist already.
    pub fn make_folder(
        &self,
        path: &VolumePath,
        ownership: Ownership,
        and_parents: bool,
    ) -> io::Result<Entry> {
        let mut changes = self.change()?;
        if and_parents {
            return changes.ensure_folder(path, ownership);
        }
        let (parent, name) = path.split().ok_or(Errno::EXIST)?;
        changes.make(
            &self.entry(&parent)?,
            name,
            FileType::Directory,
            ownership,
            &[],
        )
    }

    /// Returns once it is on disk. With `force`, it makes folders and replaces a file.
    pub fn write_file(
        &self,
        path: &VolumePath,
        ownership: Ownership,
        force: bool,
        content: impl Read,
    ) -> io::Result<Entry> {
        // A file that is replaced keeps what the caller leaves out.
        let ownership = match self.entry(path).and_then(Entry::regular) {
            Ok(Entry {
                attributes: old, ..
            }) => {
                let kept = old.with(ownership);
                Ownership {
                    uid: Some(kept.uid),
                    gid: Some(kept.gid),
                    mode: Some(kept.mode),
                }
            }
            Err(_) => ownership,
        };
        let parent = self.place(path, FileType::RegularFile, ownership, force, |draft| {
            self.fill(draft, content)?;
            draft.file.sync_all()
        })?;
        parent.file.sync_all()?;
        self.entry(path)
    }

    pub fn set_ownership(&self, path: &VolumePath, ownership: Ownership) -> io::Result<Entry> {
        let mut changes = self.change()?;
        let entry = self.entry(path)?;
        changes.set_ownership(&entry, ownership)?;
        entry.refreshed()
    }

    /// With all that it holds. The root is only emptied.
    pub fn remove(&self, path: &VolumePath) -> io::Result<()> {
        let entry = self.entry(path)?;
        let is_folder = entry.metadata.is_dir();
        for name in is_folder
            .then(|| names_in(&entry))
            .transpose()?
            .into_iter()
            .flatten()
        {
            match self.remove(&path.join(name?.as_ref())) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
        let Some((parent, name)) = path.split() else {
            return Ok(());
        };
        self.change()?
            .remove(&self.entry(&parent)?, name, is_folder)
    }

    /// Nobody sees the new entry before `fill` has succeeded. Returns its folder.
    pub(crate) fn place(
        &self,
        path: &VolumePath,
        kind: FileType,
        ownership: Ownership,
        force: bool,
        fill: impl FnOnce(&Entry) -> io::Result<()>,
    ) -> io::Result<Entry> {
        let (parent, name) = path.split().ok_or(Errno::ISDIR)?;
        let (held, draft_name) = (self.at(HELD)?, upload_name());
        let draft = self
            .change()?
            .make(&held, &draft_name, kind, ownership, &[])?;
        let placed = fill(&draft).and_then(|()| {
            let mut changes = self.change()?;
            let of_folders = Ownership {
                mode: None,
                ..ownership
            };
            let parent = if force {
                changes.ensure_folder(&parent, of_folders)?
            } else {
                self.entry(&parent)?
            };
            changes
                .rename((&held, &draft_name), (&parent, name), force)
                .map(|()| parent)
        });
        if placed.is_err() {
            self.change()?.remove(&held, &draft_name, false)?;
        }
        placed
    }

    /// Locks only between reads, so that a slow sender holds nobody up.
    pub(crate) fn fill(&self, draft: &Entry, mut content: impl Read) -> io::Result<()> {
        let mut piece = Vec::new();
        while (&mut content).take(PIECE_BYTES).read_to_end(&mut piece)? > 0 {
            self.change()?.write(&draft.file, None, &piece)?;
            piece.clear();
        }
        Ok(())
    }
}

impl Changes<'_> {
    /// Those on the way to it get its owner.
    pub fn ensure_folder(&mut self, path: &VolumePath, ownership: Ownership) -> io::Result<Entry> {
        crate::files::check_length(&path.0)?;
        match (self.files.entry(path), path.split()) {
            (Ok(entry), _) if !entry.metadata.is_dir() => Err(Errno::NOTDIR.into()),
            (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
                let parent = self.ensure_folder(
                    &parent,
                    Ownership {
                        mode: None,
                        ..ownership
                    },
                )?;
                self.make(&parent, name, FileType::Directory, ownership, &[])
            }
            (found, _) => found,
        }
    }

    pub fn link_at(&mut self, entry: &Entry, path: &VolumePath) -> io::Result<()> {
        let (parent, name) = path.split().ok_or(Errno::EXIST)?;
        self.link(entry, &self.files.entry(&parent)?, name)
    }
}

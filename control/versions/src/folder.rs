//! The files of one version, and the proof that they are as they were written.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use postern_vmm_worker::{HOT_FILE, data_ranges, start_writing};
use serde::{Deserialize, Serialize};

const BLOCK: usize = 4096;
const BATCH: usize = 256 * BLOCK;

/// By file name.
pub type Checksums = BTreeMap<String, Checksum>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checksum {
    pub size: u64,
    /// Of the offset and content of each block that is not zero, so that holes make no difference.
    crc32: u32,
}

/// Deleted when the last reference goes, unless it is kept.
pub(crate) struct Folder {
    pub path: PathBuf,
    /// Held while it is uploaded or fetched.
    pub transfer: tokio::sync::Mutex<()>,
    is_kept: AtomicBool,
    /// What the files looked like from outside when they were last read whole.
    verified: Mutex<Vec<Stamp>>,
}

type Stamp = (u64, u64, i64, i64);

impl Folder {
    pub fn new(path: PathBuf, is_kept: bool) -> Folder {
        Folder {
            path,
            transfer: Default::default(),
            is_kept: is_kept.into(),
            verified: Mutex::default(),
        }
    }

    pub fn keep(&self, is_kept: bool) {
        self.is_kept.store(is_kept, Ordering::Relaxed);
    }

    /// Makes the folder durable and returns what it holds.
    pub fn seal(&self) -> io::Result<Checksums> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name != HOT_FILE {
                files.push((File::open(self.path.join(&name))?, name));
            }
        }
        // All at once and beside the checksums, so that one commit of the host's journal covers them.
        files.iter().for_each(|(file, _)| start_writing(file));
        let checksum = |(file, name): &(File, String)| Ok((name.clone(), Checksum::of(file)?));
        let checksums = files
            .iter()
            .map(checksum)
            .collect::<io::Result<Checksums>>()?;
        files.iter().try_for_each(|(file, _)| file.sync_all())?;
        File::open(&self.path)?.sync_all()?;
        File::open(self.path.join(".."))?.sync_all()?;
        *self.verified.lock() = self.stamps(&checksums)?;
        Ok(checksums)
    }

    /// For a folder that does not exist yet. `draft` is sealed.
    pub fn take_files_of(&self, draft: &Folder) -> io::Result<()> {
        *self.verified.lock() = draft.verified.lock().clone();
        fs::rename(&draft.path, &self.path)?;
        File::open(self.path.join(".."))?.sync_all()
    }

    /// Reads the files whole at their first use by this process, and after any change to them.
    pub fn verify(&self, checksums: &Checksums) -> io::Result<()> {
        let mut verified = self.verified.lock();
        let stamps = self.stamps(checksums)?;
        if *verified != stamps {
            for (name, expected) in checksums {
                if Checksum::of(&File::open(self.path.join(name))?)? != *expected {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        format!("{name} does not match its checksum"),
                    ));
                }
            }
            *verified = stamps;
        }
        Ok(())
    }

    fn stamps(&self, checksums: &Checksums) -> io::Result<Vec<Stamp>> {
        let stamp = |name: &String| {
            let named = |error: io::Error| io::Error::new(error.kind(), format!("{name}: {error}"));
            let file = fs::metadata(self.path.join(name)).map_err(named)?;
            Ok((file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
        };
        checksums.keys().map(stamp).collect()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            remove_folder(&self.path);
        }
    }
}

impl Checksum {
    pub fn of(file: &File) -> io::Result<Checksum> {
        let mut hasher = crc32fast::Hasher::new();
        for_each_block(file, |offset, block| {
            hasher.update(&offset.to_le_bytes());
            hasher.update(block);
            Ok(())
        })?;
        Ok(Checksum {
            size: file.metadata()?.len(),
            crc32: hasher.finalize(),
        })
    }
}

/// Visits, in order, the 4 KiB blocks of a file that are not zero. The last may be shorter.
pub fn for_each_block(
    file: &File,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (size, mut buffer, mut done) = (file.metadata()?.len(), vec![0; BATCH], 0);
    for range in data_ranges(file)? {
        let start = (range.start - range.start % BLOCK as u64).max(done);
        done = range.end.next_multiple_of(BLOCK as u64).min(size);
        for offset in (start..done).step_by(BATCH) {
            let batch = &mut buffer[..BATCH.min((done - offset) as usize)];
            file.read_exact_at(batch, offset)?;
            for (offset, block) in (offset..).step_by(BLOCK).zip(batch.chunks(BLOCK)) {
                if *block != [0; BLOCK][..block.len()] {
                    visit(offset, block)?;
                }
            }
        }
    }
    Ok(())
}

/// A folder that cannot be removed only wastes space, and the next start tries again.
pub fn remove_folder(path: &Path) {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
        _ => {}
    }
}

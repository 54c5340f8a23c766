//! Keeps the blocks of the write-ahead log, which SQLite deletes at a clean stop.
//!
//! The log has a second name, which outlasts that. SQLite's own persistent log would not do: it
//! would be replayed over a database that was restored meanwhile.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};

/// The 4 MiB between two checkpoints, and a large transaction.
const RESERVED_BYTES: i64 = 16 << 20;
const HEADER_BYTES: usize = 32;

pub(super) struct Wal {
    log: PathBuf,
    spare: PathBuf,
}

impl Wal {
    pub fn of(database: &Path) -> Wal {
        let beside = |suffix: &str| {
            let mut name = database.as_os_str().to_owned();
            name.push(suffix);
            PathBuf::from(name)
        };
        Wal {
            log: beside("-wal"),
            spare: beside("-reserve"),
        }
    }

    pub fn was_held(&self) -> bool {
        self.spare.exists()
    }

    /// Gives the blocks back to SQLite, as an empty log. Call before it opens the database.
    pub fn restore(&self) -> io::Result<()> {
        let Some(spare) = self.open_spare()? else {
            return Ok(());
        };
        spare.write_all_at(&[0; HEADER_BYTES], 0)?;
        spare.sync_data()?;
        fs::hard_link(&self.spare, &self.log)
    }

    /// Call once the database is closed, so that what was deleted from it is left nowhere.
    pub fn wipe(&self) -> io::Result<()> {
        if let Some(mut spare) = self.open_spare()? {
            let length = spare.metadata()?.len();
            io::copy(&mut io::repeat(0).take(length), &mut spare)?;
        }
        Ok(())
    }

    /// `None` unless the blocks are nobody's log.
    fn open_spare(&self) -> io::Result<Option<File>> {
        if self.log.try_exists()? || !self.was_held() {
            return Ok(None);
        }
        let spare = File::options().write(true).open(&self.spare)?;
        // Somebody moved the log away with its database, and may need it.
        if spare.metadata()?.nlink() > 1 {
            return fs::remove_file(&self.spare).map(|()| None);
        }
        Ok(Some(spare))
    }

    /// Call while the database is open.
    pub fn hold(&self) -> io::Result<()> {
        let log = File::options().write(true).open(&self.log)?;
        match fs::metadata(&self.spare) {
            Ok(spare) if spare.ino() == log.metadata()?.ino() => {}
            Ok(_) => {
                fs::remove_file(&self.spare)?;
                fs::hard_link(&self.log, &self.spare)?;
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::hard_link(&self.log, &self.spare)?;
            }
            Err(error) => return Err(error),
        }
        let keep_size = FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(&log, keep_size, 0, RESERVED_BYTES)?)
    }
}

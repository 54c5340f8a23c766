//! `POSTERN_HOME` and `POSTERN_CACHE`: where things are, and the files that only the gateway writes.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use zeroize::Zeroizing;

pub const ADMIN_KEY: &str = "admin.key";
pub const MASTER_KEY: &str = "master.key";
/// Tells this home from others, for a database that lies outside it.
pub const ID: &str = "home.id";
/// Where a CLI on this host finds the gateway.
pub const URL: &str = "url";
const LOCK: &str = "gateway.lock";
/// Folders in which the gateway deletes whatever it does not know.
const SWEPT: [&str; 4] = ["versions", "runs", "scratch", "log"];
const STICKY: u32 = 0o1000;
const SECTOR: usize = 512;

pub struct Home(PathBuf);

pub fn cache() -> PathBuf {
    folder_from("POSTERN_CACHE", "/var/cache/postern")
}

/// An empty variable counts as unset, as it does for most shell tools.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn folder_from(variable: &str, default: &str) -> PathBuf {
    let chosen = std::env::var_os(variable).filter(|path| !path.is_empty());
    let path = chosen.map_or_else(|| default.into(), PathBuf::from);
    std::path::absolute(&path).unwrap_or(path)
}

impl Home {
    pub fn from_environment() -> Home {
        Home(folder_from("POSTERN_HOME", "/var/lib/postern"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the home private and ours for as long as the returned file stays open.
    pub fn claim(&self) -> Result<File> {
        let home = self.0.display();
        let step = || format!("cannot use {home}; set POSTERN_HOME to a writable folder");
        if let Some(parent) = self.0.parent() {
            fs::create_dir_all(parent).with_context(step)?;
        }
        let mut folder = DirBuilder::new();
        folder
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .with_context(step)?;
        // Making a shared folder such as /tmp private, or sweeping a stranger's, would do harm.
        let shared = fs::metadata(&self.0)
            .with_context(step)?
            .permissions()
            .mode()
            & STICKY
            != 0;
        let occupied = SWEPT.iter().any(|name| self.0.join(name).exists());
        if !self.0.join(LOCK).exists() && (shared || occupied) {
            bail!("{home} is used by something else; set POSTERN_HOME to a folder of its own");
        }
        fs::set_permissions(&self.0, Permissions::from_mode(0o700)).with_context(step)?;
        let lock = File::create(self.0.join(LOCK)).with_context(step)?;
        match lock.try_lock() {
            Ok(()) => Ok(lock),
            Err(TryLockError::WouldBlock) => {
                bail!("another gateway is running in {home}; stop it, or set another POSTERN_HOME")
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(step),
        }
    }

    pub fn read(&self, name: &str) -> io::Result<Zeroizing<String>> {
        let text = Zeroizing::new(fs::read_to_string(self.0.join(name))?);
        Ok(text.trim().to_owned().into())
    }

    pub fn read_or_create(
        &self,
        name: &str,
        generate: fn() -> Zeroizing<String>,
    ) -> Result<Zeroizing<String>> {
        match self.read(name) {
            Ok(text) if !text.is_empty() => Ok(text),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot read {name}"))
            }
            _ => {
                let text = generate();
                self.write(name, &text)?;
                Ok(text)
            }
        }
    }

    /// Replaces a private file, so that a crash leaves the old one or the new one.
    pub fn write(&self, name: &str, line: &str) -> Result<()> {
        let (path, draft) = (self.0.join(name), self.0.join(format!("{name}.new")));
        let write = || -> io::Result<()> {
            let mut options = OpenOptions::new();
            options.write(true).create(true).truncate(true).mode(0o600);
            let mut file = options.open(&draft)?;
            writeln!(file, "{line}")?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.0)?.sync_all()
        };
        // On a full disk, the old file's own block takes a line that is written all at once.
        let overwrite = || -> io::Result<()> {
            let file = OpenOptions::new().write(true).open(&path)?;
            let width = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
            if width.max(line.len()) >= SECTOR {
                return Err(ErrorKind::StorageFull.into());
            }
            let padded = format!(
                "{line}{}",
                "\n".repeat(width.saturating_sub(line.len()).max(1))
            );
            file.write_all_at(padded.as_bytes(), 0)?;
            file.sync_data()
        };
        let written = write().or_else(|error| {
            let _ = fs::remove_file(&draft);
            match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => overwrite().or(Err(error)),
                _ => Err(error),
            }
        });
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Calls `act` with a path of the guard socket that is short enough for a socket address.
    pub fn with_guard_socket<T>(&self, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.0)?;
        act(format!("/proc/self/fd/{}/guard.sock", folder.as_raw_fd()).as_ref())
    }
}

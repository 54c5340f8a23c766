//! `POSTERN_HOME`, `POSTERN_CACHE` and a user's own folders: where things are, and the files that
//! only the gateway writes.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Pid;
use postern_common::once_released;
use zeroize::Zeroizing;

use crate::rootless;

pub const ADMIN_KEY: &str = "admin.key";
pub const MASTER_KEY: &str = "master.key";
pub const WEBHOOK_KEY: &str = "webhook.key";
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

/// Where a user's own files are.
#[derive(Clone, Copy)]
pub enum Xdg {
    Cache,
    Config,
    Data,
    State,
}

impl Xdg {
    pub const ALL: [Xdg; 4] = [Xdg::Cache, Xdg::Config, Xdg::Data, Xdg::State];

    pub fn folder(self) -> PathBuf {
        self.folder_of(&std::env::home_dir().unwrap_or("/nonexistent".into()))
    }

    pub fn folder_of(self, user_home: &Path) -> PathBuf {
        let (variable, default) = match self {
            Xdg::Cache => ("XDG_CACHE_HOME", ".cache"),
            Xdg::Config => ("XDG_CONFIG_HOME", ".config"),
            Xdg::Data => ("XDG_DATA_HOME", ".local/share"),
            Xdg::State => ("XDG_STATE_HOME", ".local/state"),
        };
        // The specification has a relative path ignored.
        let chosen = std::env::var_os(variable).map(PathBuf::from);
        let chosen = chosen.filter(|path| path.is_absolute());
        chosen.unwrap_or(user_home.join(default)).join("postern")
    }
}

pub fn cache() -> PathBuf {
    folder_from("POSTERN_CACHE", "/var/cache/postern", Xdg::Cache)
}

/// With its parents, for this user alone.
pub fn make_private_folder(folder: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))
}

/// An empty variable counts as unset, as it does for most shell tools.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn folder_from(variable: &str, of_root: &str, of_user: Xdg) -> PathBuf {
    let path = match std::env::var_os(variable).filter(|path| !path.is_empty()) {
        Some(chosen) => chosen.into(),
        None if rootless::is_ordinary_user() => of_user.folder(),
        None => PathBuf::from(of_root),
    };
    std::path::absolute(&path).unwrap_or(path)
}

impl Home {
    pub fn from_environment() -> Home {
        Home(folder_from("POSTERN_HOME", "/var/lib/postern", Xdg::Data))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_own(&self) -> bool {
        fs::metadata(&self.0).is_ok_and(|it| it.uid() == nix::unistd::geteuid().as_raw())
    }

    pub fn has_been_used(&self) -> bool {
        self.0.join(URL).exists()
    }

    /// Whether a gateway has it now.
    pub fn is_claimed(&self) -> bool {
        File::open(self.0.join(LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Makes it if need be, and makes it private.
    pub fn create(&self) -> Result<()> {
        let home = self.0.display();
        let step = || format!("cannot use {home}; set POSTERN_HOME to a writable folder");
        if let Some(parent) = self.0.parent() {
            fs::create_dir_all(parent).with_context(step)?;
        }
        make_private_folder(&self.0).with_context(step)?;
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
        self.lock_file(LOCK).map(drop).with_context(step)
    }

    /// Makes the home ours for as long as the returned file stays open.
    pub fn claim(&self) -> Result<File> {
        self.create()?;
        let lock = self.lock_file(LOCK).context(LOCK)?;
        // Waiting for one that answers could take the home from it as it upgrades.
        let running = self.running_gateway();
        let locked = match running {
            Some(_) => lock.try_lock(),
            None => once_released(|| lock.try_lock()),
        };
        match locked {
            Ok(()) => Ok(lock),
            Err(TryLockError::WouldBlock) => {
                let process = running.or_else(|| self.running_gateway());
                let process = process.map(|pid| format!(" as process {pid}"));
                bail!(
                    "another gateway is running in {}{}; stop it, or set another POSTERN_HOME",
                    self.0.display(),
                    process.unwrap_or_default()
                )
            }
            Err(TryLockError::Error(error)) => Err(error).context(LOCK),
        }
    }

    /// The socket alone proves nothing: a child can hold it past its gateway's crash or `exec`.
    fn running_gateway(&self) -> Option<u32> {
        let pid = gateway_pid(&self.connect().ok()?).ok()?;
        let has_ended = kill(Pid::from_raw(pid.cast_signed()), None) == Err(Errno::ESRCH);
        (pid != std::process::id() && !has_ended).then_some(pid)
    }

    pub fn lock_file(&self, name: &str) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false);
        options.open(self.0.join(name))
    }

    /// To the guard socket of the gateway that runs here.
    pub fn connect(&self) -> io::Result<UnixStream> {
        self.with_guard_socket(|path| UnixStream::connect(path))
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

pub fn gateway_pid(socket: &UnixStream) -> io::Result<u32> {
    Ok(getsockopt(socket, PeerCredentials)?.pid().cast_unsigned())
}

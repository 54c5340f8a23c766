//! What is kept of a run between its sessions, in a folder of its own.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::cli::project::registries::Registry;
use crate::home::{Xdg, make_private_folder};

const FORMAT: u32 = 1;
const FILE: &str = "run.json";
const LOCK: &str = "lock";

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The root of the working tree that it was copied from.
    pub repository: PathBuf,
    /// `None` for a native run.
    pub vm: Option<VmRecord>,
    /// What `--policy` last gave, so that resuming without it widens nothing.
    pub policy: Option<Box<RawValue>>,
    /// Submodules come before what holds them, and the repository itself last.
    pub parts: Vec<Part>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VmRecord {
    pub id: String,
    /// The home of the gateway that has it, or the address of one that is not the user's own.
    pub gateway: String,
    /// Of the copy. Empty until that is there.
    pub folder: String,
    /// What its own clients named, before any agent had run.
    pub registries: Vec<Registry>,
}

/// The repository, or one of its submodules.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// Below the root.
    pub path: String,
    /// `None` before the first commit.
    pub start_commit: Option<String>,
    /// With the user's uncommitted changes.
    pub start_tree: String,
    /// The objects that its branches and tags named, which tell the agent's from the user's.
    pub start_refs: Vec<String>,
    pub submodules: Vec<Submodule>,
    /// The branch that its work last arrived on, and the commit.
    pub delivered: Option<(String, String)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Submodule {
    /// Below the root of what holds it.
    pub path: String,
    /// Whether the user had it checked out.
    pub is_copied: bool,
}

/// A run's folder, which one process holds at a time.
pub struct Folder {
    pub name: String,
    path: PathBuf,
    _lock: File,
}

impl Record {
    pub fn new(repository: PathBuf, parts: Vec<Part>) -> Record {
        Record {
            version: FORMAT,
            repository,
            vm: None,
            policy: None,
            parts,
        }
    }

    /// `None` if there is no such run, or it was never set up whole.
    pub fn read(name: &str) -> Result<Option<Record>> {
        let path = all_runs().join(name).join(FILE);
        let step = || format!("cannot read {}", path.display());
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.with_context(step)?,
        };
        let record: Record = serde_json::from_slice(&text).with_context(step)?;
        ensure!(
            record.version == FORMAT,
            "{} is a newer release's",
            path.display()
        );
        Ok(Some(record))
    }
}

pub fn names() -> Vec<String> {
    let entries = fs::read_dir(all_runs()).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.flat_map(|it| it.file_name().into_string()));
    names.sort();
    names
}

fn all_runs() -> PathBuf {
    Xdg::State.folder().join("runs")
}

impl Folder {
    /// `None` if it exists.
    pub fn create(name: &str) -> Result<Option<Folder>> {
        make_private_folder(&all_runs())?;
        match fs::create_dir(all_runs().join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
            _ => Folder::open(name).map(Some),
        }
    }

    pub fn open(name: &str) -> Result<Folder> {
        let path = all_runs().join(name);
        make_private_folder(&path)?;
        let lock = File::create(path.join(LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "the run {name} is going on in another terminal; end it, or choose another --name"
                )
            }
            locked => locked?,
        }
        Ok(Folder {
            name: name.into(),
            path,
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A native run works in it. Nothing on the host may run git there, since it is the agent's.
    pub fn copy(&self) -> PathBuf {
        self.path.join("copy")
    }

    /// A native run's.
    pub fn home(&self) -> PathBuf {
        self.path.join("home")
    }

    /// The objects of the user's uncommitted changes, which their repository does not get.
    pub fn start_objects(&self) -> PathBuf {
        self.path.join("start")
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.path)?;
        draft.write_all(&serde_json::to_vec_pretty(record)?)?;
        draft.as_file().sync_data()?;
        Ok(draft.persist(self.path.join(FILE)).map(drop)?)
    }

    /// Leaves it as a new run's.
    pub fn empty(&self) -> Result<()> {
        let _ = fs::remove_file(self.path.join(FILE));
        let folders = fs::read_dir(&self.path)?
            .flatten()
            .map(|entry| entry.path());
        folders
            .filter(|it| it.is_dir())
            .try_for_each(|it| remove_tree(&it))
    }

    pub fn remove(self) -> Result<()> {
        self.empty()?;
        remove_tree(&self.path)
    }
}

pub fn remove_tree(folder: &Path) -> Result<()> {
    let removed = fs::remove_dir_all(folder).or_else(|_| {
        // Go's cache, for one, has folders that their owner may not write. No link is followed.
        Command::new("chmod")
            .args(["-R", "u+rwX"])
            .arg(folder)
            .output()?;
        fs::remove_dir_all(folder)
    });
    removed.with_context(|| format!("cannot remove {}", folder.display()))
}

//! Which volumes exist. Their folders are the only record, so every node sees the same.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_common::names::{Qualified, SandboxId, check_name, new_id};
use postern_common::{Context, Error, KeyedRateLimiter, Result};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::changes::Ledger;
use crate::entry::{Attributes, CONTENT, HELD, Ownership};
use crate::files::Files;
use crate::fuse::RecentReplies;

const FORMAT: u32 = 1;
const RECORD: &str = "volume.json";
/// No volume's name starts with a dot.
const DRAFT_PREFIX: &str = ".draft-";
const REMOVED_PREFIX: &str = ".removed-";
/// What a quiet sandbox may write at once.
const BURST: Duration = Duration::from_millis(100);
/// A draft that has been still for this long was left by a crash.
const DRAFT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    format: u32,
    pub id: String,
    pub name: Qualified,
    pub size: u64,
    pub created_at: DateTime<Utc>,
    /// The policy to which the key that made it was bound.
    pub binding: Option<Qualified>,
}

pub enum Location {
    /// Made when it is first needed.
    Own(PathBuf),
    /// It may be a mounted share, so it is used only while it has this file.
    Marked { folder: PathBuf, marker: PathBuf },
    /// Why there is none.
    Missing(String),
}

/// All its methods block.
pub struct Volumes {
    location: Location,
    /// What must stay free of the filesystem.
    reserve: u64,
    /// Bytes a second, for each sandbox.
    write_rate: u64,
    writes: Mutex<KeyedRateLimiter<SandboxId>>,
    /// By id.
    open: Mutex<HashMap<String, Weak<Files>>>,
    /// Those whose bytes this process has counted, since a crash can leave a ledger wrong.
    counted: Mutex<HashSet<String>>,
    pub(crate) replies: Arc<RecentReplies>,
}

impl Volume {
    pub fn new(name: Qualified, size: u64, binding: Option<Qualified>) -> Volume {
        Volume {
            format: FORMAT,
            id: new_id(),
            name,
            size,
            created_at: Utc::now(),
            binding,
        }
    }
}

impl Volumes {
    pub fn new(location: Location, reserve: u64, write_rate: u64) -> Volumes {
        Volumes {
            location,
            reserve,
            write_rate,
            writes: KeyedRateLimiter::new(BURST).into(),

            open: Mutex::default(),
            counted: Mutex::default(),
            replies: Arc::default(),
        }
    }

    /// How long a request of this length must wait, however many connections its sandbox has.
    pub(crate) fn pace(&self, sandbox: &SandboxId, bytes: usize) -> Option<Duration> {
        let cost = Duration::from_secs(bytes as u64).div_f64(self.write_rate.max(1) as f64);
        let (mut writes, now) = (self.writes.lock(), Instant::now());
        let wait = writes.wait(sandbox, Duration::ZERO, now);
        writes.spend(sandbox.clone(), cost, now);
        wait
    }

    /// It appears only once `fill` has succeeded.
    pub fn create(
        &self,
        volume: &Volume,
        fill: impl FnOnce(&Files) -> io::Result<()>,
    ) -> Result<()> {
        let folder = self.folder_of(&volume.name)?;
        let name = volume.name.bare();
        let taken = || {
            Error::Conflict(format!(
                "a volume named {name:?} already exists; choose another name"
            ))
        };
        if folder.exists() {
            return Err(taken());
        }
        let draft = folder.with_file_name(format!("{DRAFT_PREFIX}{}", volume.id));
        let made = lay_out(&draft, volume)
            .and_then(|()| fill(&Files::open(&draft, volume.size, self.reserve)?))
            .and_then(|()| fs::rename(&draft, &folder));
        if made.is_err() {
            let _ = fs::remove_dir_all(&draft);
        }
        match made {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Err(taken()),
            Err(error) if error.kind() == ErrorKind::Unsupported => Err(Error::Conflict(
                "volumes need a filesystem with extended attributes; give `postern up` a --volume-dir on one".into(),
            )),
            made => made.and_then(|()| folder.ancestors().skip(1).take(3).try_for_each(sync)).context("cannot make the volume"),
        }
    }

    pub fn get(&self, name: &Qualified) -> Result<Volume> {
        let folder = self.folder_of(name)?;
        let step = format!("cannot read the record of volume {:?}", name.bare());
        let text = match fs::read(folder.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(no_volume(name.bare()));
            }
            text => text.context(&step)?,
        };
        let volume: Volume = serde_json::from_slice(&text).context(&step)?;
        if volume.format != FORMAT {
            return Err(Error::Failed(format!(
                "{step}: it has format {}; use a newer Postern",
                volume.format
            )));
        }
        Ok(Volume {
            name: name.clone(),
            ..volume
        })
    }

    /// By its id or its name.
    pub fn find(&self, reference: &Qualified) -> Result<Volume> {
        let missing = match self.get(reference) {
            Err(missing @ Error::NotFound(_)) => missing,
            found => return found,
        };
        let mut own = self.list(Some(reference.owner()))?.into_iter();
        own.find(|it| it.id == reference.bare()).ok_or(missing)
    }

    /// One owner's or everyone's, by name. One whose record is damaged is left out.
    pub fn list(&self, owner: Option<&str>) -> Result<Vec<Volume>> {
        if let Location::Missing(_) = self.location {
            return Ok(Vec::new());
        }
        let mut volumes = Vec::new();
        let owners = names_in(self.folder()?)?.into_iter();
        for owner in owners.filter(|it| owner.is_none_or(|only| only == it)) {
            for name in names_in(&self.folder()?.join(&owner))? {
                volumes.extend(self.get(&Qualified::new(&owner, &name)).ok());
            }
        }
        Ok(volumes)
    }

    pub fn used_bytes(&self, volume: &Volume) -> u64 {
        let read = |folder: PathBuf| Ledger::open(&folder).and_then(|it| it.read()).ok();
        self.folder_of(&volume.name)
            .ok()
            .and_then(read)
            .unwrap_or_default()
            .used
    }

    pub fn open(&self, volume: &Volume) -> Result<Arc<Files>> {
        const STEP: &str = "cannot open the volume";
        let files = self.share(volume)?;
        if !self.counted.lock().contains(&volume.id) {
            files
                .change()
                .and_then(|mut it| it.scan(None))
                .context(STEP)?;
            self.counted.lock().insert(volume.id.clone());
        }
        Ok(files)
    }

    /// Returns the folder that now holds its files, for the caller or the next sweep to delete.
    pub fn remove(&self, volume: &Volume) -> Result<PathBuf> {
        const STEP: &str = "cannot delete the volume";
        let folder = self.folder_of(&volume.name)?;
        let removed = folder.with_file_name(format!("{REMOVED_PREFIX}{}", volume.id));
        fs::rename(&folder, &removed).context(STEP)?;
        sync(&folder.with_file_name("")).context(STEP)?;
        self.counted.lock().remove(&volume.id);
        Ok(removed)
    }

    /// Frees what crashes and ended sandboxes have left. `exists` takes a sandbox's id.
    pub fn sweep(&self, volumes: &[Volume], exists: &dyn Fn(&str) -> bool) -> Result<()> {
        self.replies.retain(exists);
        self.open.lock().retain(|_, files| files.strong_count() > 0);
        for volume in volumes {
            if let Err(error) = self
                .share(volume)
                .and_then(|it| it.sweep(exists).context("its deleted files stay"))
            {
                tracing::warn!("volume {}: {error}", volume.name);
            }
        }
        let Ok(folder) = self.folder() else {
            return Ok(());
        };
        for owner in names_in(folder)? {
            for name in names_in(&folder.join(&owner))? {
                let path = folder.join(&owner).join(&name);
                let is_old = || {
                    Some(
                        path.metadata()
                            .and_then(|it| it.modified())
                            .ok()?
                            .elapsed()
                            .ok()?
                            > DRAFT_TIMEOUT,
                    )
                };
                if name.starts_with(REMOVED_PREFIX)
                    || (name.starts_with(DRAFT_PREFIX) && is_old() == Some(true))
                {
                    let _ = fs::remove_dir_all(path);
                }
            }
        }
        Ok(())
    }

    fn share(&self, volume: &Volume) -> Result<Arc<Files>> {
        let opened = Files::open(&self.folder_of(&volume.name)?, volume.size, self.reserve);
        let opened = Arc::new(opened.context("cannot open the volume")?);
        let mut open = self.open.lock();
        let known = open.entry(volume.id.clone()).or_default();
        let files = known.upgrade().unwrap_or(opened);
        *known = Arc::downgrade(&files);
        Ok(files)
    }

    fn folder(&self) -> Result<&Path> {
        match &self.location {
            Location::Own(folder) => Ok(folder),
            Location::Marked { folder, marker } if marker.exists() => Ok(folder),
            Location::Marked { marker, .. } => Err(Error::Unavailable(format!(
                "the gateway's --volume-dir lacks the file {}, which marks the folder of its volumes; mount its share, or give the folder that has it",
                marker.file_name().unwrap_or_default().display()
            ))),
            Location::Missing(why) => Err(Error::Conflict(why.clone())),
        }
    }

    fn folder_of(&self, name: &Qualified) -> Result<PathBuf> {
        check_name("owner", name.owner())?;
        check_name("volume", name.bare())?;
        Ok(self.folder()?.join(name.owner()).join(name.bare()))
    }
}

/// `reference` is a name or an id.
pub fn no_volume(reference: &str) -> Error {
    Error::NotFound(format!(
        "volume {reference:?} was not found; `postern volume ls` lists the ones that exist"
    ))
}

fn lay_out(folder: &Path, volume: &Volume) -> io::Result<()> {
    for part in [CONTENT, HELD] {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder.join(part))?;
    }
    // Images differ in their users.
    let open_to_all = Ownership {
        mode: Some(0o777),
        ..Ownership::default()
    };
    let content = File::open(folder.join(CONTENT))?;
    Attributes::new(FileType::Directory, open_to_all).store(&content)?;
    content.sync_all()?;
    let mut record = File::create_new(folder.join(RECORD))?;
    record.write_all(&serde_json::to_vec(volume)?)?;
    record.sync_all()?;
    sync(folder)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Sorted. None if it is missing, or no folder.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied
            ) =>
        {
            return Ok(Vec::new());
        }
        entries => entries.context("cannot list the volumes")?,
    };
    let mut names = Vec::from_iter(
        entries
            .flatten()
            .flat_map(|it| it.file_name().into_string()),
    );
    names.sort();
    Ok(names)
}

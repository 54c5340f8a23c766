//! What the gateway finds in its home and cannot account for. It is moved, never deleted.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use postern_vmm_worker::Vm;

use crate::names::new_id;

const FOLDER: &str = "set-aside";
const BASE_LINK: &str = "base-version";
const SOURCES: [&str; 2] = ["versions", "runs"];

/// Moves `HOME/SOURCE/NAME` to `HOME/set-aside/SOURCE/NAME`. What cannot be moved stays.
pub(crate) fn set_aside(path: &Path, why: &str) {
    let moved = || -> io::Result<PathBuf> {
        let mut target = place_of(path).ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(target.parent().unwrap_or(&target))?;
        if target.exists() {
            target.add_extension(new_id());
        }
        fs::rename(path, &target).map(|()| target)
    };
    match moved() {
        Ok(target) => tracing::warn!("set {} aside, since {why}", target.display()),
        Err(error) => tracing::warn!("leaving {}, though {why}: {error}", path.display()),
    }
}

/// Undoes [`set_aside`] if `path` is missing. Returns whether it did.
pub(crate) fn bring_back(path: &Path) -> bool {
    let aside = place_of(path).filter(|_| !path.exists());
    let is_back = aside.is_some_and(|aside| fs::rename(aside, path).is_ok());
    if is_back {
        tracing::info!("brought {} back from {FOLDER}", path.display());
    }
    is_back
}

/// Notes the version that a run's disk lies on. A symbolic link takes no block of a full disk.
pub(crate) fn note_base(run_dir: &Path, version: &str) {
    let link = run_dir.join(BASE_LINK);
    let _ = fs::remove_file(&link);
    if let Err(error) = symlink(version, &link) {
        tracing::warn!("cannot write {}: {error}", link.display());
    }
}

/// Leaves at `run_dir` only a run whose disk lies on `version`, as far as that is known.
pub(crate) async fn match_run(run_dir: &Path, version: &str, is_database_current: bool) {
    let fits = |folder: &Path| {
        let base = fs::read_link(folder.join(BASE_LINK)).ok();
        base.is_none_or(|base| base == Path::new(version))
    };
    // A crash between a snapshot's commit and its note also leaves another base.
    if !is_database_current && !fits(run_dir) {
        set_run_aside(
            run_dir,
            "its disk lies on another version than the database says",
        )
        .await;
    }
    if place_of(run_dir).is_some_and(|aside| fits(&aside)) {
        bring_back(run_dir);
    }
}

/// Its VM is paused, so that it can go on when the right database is back.
pub(crate) async fn set_run_aside(run_dir: &Path, why: &str) {
    let mut why = why.to_owned();
    if let Ok(Some(vm)) = Vm::adopt(run_dir).await {
        let _ = vm.pause().await;
        why += &format!("; its VM is paused as process {}", vm.pid());
    }
    set_aside(run_dir, &why);
}

/// Everything that is set aside in this home.
pub fn set_aside_in(home: &Path) -> Vec<PathBuf> {
    let folders = SOURCES.map(|source| fs::read_dir(home.join(FOLDER).join(source)));
    let entries = folders.into_iter().flatten().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

fn place_of(path: &Path) -> Option<PathBuf> {
    let source = path.parent()?;
    let folder = source.parent()?.join(FOLDER).join(source.file_name()?);
    Some(folder.join(path.file_name()?))
}

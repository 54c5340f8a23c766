//! What the gateway finds in its home and cannot account for. It is moved, never deleted.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::names::new_id;

const FOLDER: &str = "set-aside";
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

/// Undoes [`set_aside`] if `path` is missing.
pub(crate) fn bring_back(path: &Path) {
    let aside = place_of(path).filter(|_| !path.exists());
    if aside.is_some_and(|aside| fs::rename(aside, path).is_ok()) {
        tracing::info!("brought {} back from {FOLDER}", path.display());
    }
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

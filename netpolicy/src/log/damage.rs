//! Files in the log's folder that it cannot account for. They stay where they are.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

const MAX_REPORTED: usize = 100;

#[derive(Clone, Default)]
pub(super) struct Damage(Arc<Mutex<BTreeMap<PathBuf, String>>>);

impl Damage {
    /// Each file is logged once.
    pub fn report(&self, path: &Path, cause: impl Display) {
        let mut files = self.lock();
        if files.len() < MAX_REPORTED && !files.contains_key(path) {
            let sentence = format!("the decision log leaves {path:?} alone: {cause}");
            tracing::warn!("{sentence}");
            files.insert(path.to_owned(), sentence);
        }
    }

    /// A sentence for each file that is still there.
    pub fn list(&self) -> Vec<String> {
        let mut files = self.lock();
        files.retain(|path, _| path.symlink_metadata().is_ok());
        files.values().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<PathBuf, String>> {
        self.0.lock()
    }
}

//! Files that are deleted while a sandbox has them open.
//!
//! Each stays as `held/SANDBOX.NODE`, one link for each such sandbox, so that it outlasts a freeze
//! and the gateway.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::time::Duration;

use postern_common::names::{SandboxId, new_id};
use rustix::io::Errno;

use crate::changes::Changes;
use crate::entry::{Entry, HELD};
use crate::files::{Files, names_in};

/// Of one mount.
pub(crate) const MAX_OPEN: usize = 32_768;
/// In place of a sandbox.
const UPLOAD: &str = "upload";
/// An upload that has been still for this long was left by a crash.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(3600);

/// The nodes that each connection has open, by a number of its own.
#[derive(Default)]
pub(crate) struct Holders {
    open: HashMap<u64, (SandboxId, HashSet<u64>)>,
    last_number: u64,
}

impl Files {
    /// Returns the connection's number. A fork gets links of its own to what its source holds.
    pub(crate) fn add_holder(&self, sandbox: &SandboxId, open: HashSet<u64>) -> io::Result<u64> {
        let held = self.at(HELD)?;
        if names_in(&held)?.next().is_some() {
            let mut changes = self.change()?;
            for name in names_in(&held)?.collect::<io::Result<Vec<_>>>()? {
                let Some((holder, Ok(node))) =
                    parts(&name).map(|(holder, node)| (holder, node.parse()))
                else {
                    continue;
                };
                if open.contains(&node) {
                    changes.hold_for(sandbox, &self.child(&held, &name)?)?;
                } else if holder == &**sandbox {
                    changes.remove(&held, &name, false)?;
                }
            }
        }
        let mut holders = self.holders.lock();
        holders.last_number += 1;
        let number = holders.last_number;
        holders.open.insert(number, (sandbox.clone(), open));
        Ok(number)
    }

    pub(crate) fn remove_holder(&self, number: u64) {
        self.holders.lock().open.remove(&number);
    }

    /// Says whether it had the node open already.
    pub(crate) fn note_open(&self, number: u64, node: u64) -> io::Result<bool> {
        let mut holders = self.holders.lock();
        match holders.open.get_mut(&number) {
            Some((_, open)) if open.len() < MAX_OPEN => Ok(!open.insert(node)),
            _ => Err(Errno::NFILE.into()),
        }
    }

    pub(crate) fn release(&self, number: u64, node: u64) -> io::Result<()> {
        let name = self
            .holders
            .lock()
            .open
            .get_mut(&number)
            .map(|(sandbox, open)| {
                open.remove(&node);
                held_name(sandbox, node)
            });
        let held = self.at(HELD)?;
        match name {
            Some(name) if self.child_if_any(&held, &name)?.is_some() => {
                self.change()?.remove(&held, &name, false)
            }
            _ => Ok(()),
        }
    }

    /// Frees what is held for sandboxes that are gone.
    pub(crate) fn sweep(&self, exists: &dyn Fn(&str) -> bool) -> io::Result<()> {
        let held = self.at(HELD)?;
        self.walk(&held, &mut |_, entry| {
            let name = entry.path.file_name().unwrap_or_default();
            let is_left = match parts(name) {
                Some((UPLOAD, _)) => entry
                    .metadata
                    .modified()?
                    .elapsed()
                    .is_ok_and(|it| it > UPLOAD_TIMEOUT),
                Some((sandbox, _)) => !exists(sandbox),
                None => false,
            };
            if is_left {
                self.change()?.remove(&held, name, false)?;
            }
            Ok(false)
        })
    }
}

impl Changes<'_> {
    /// For a file that is about to lose its last name. Says whether anyone holds it.
    pub fn hold(&mut self, entry: &Entry) -> io::Result<bool> {
        // Locked throughout, so that no release comes between the look and the link.
        let holders = self.files.holders.lock();
        let mut is_held = false;
        for (sandbox, _) in holders
            .open
            .values()
            .filter(|(_, open)| open.contains(&entry.node()))
        {
            self.hold_for(sandbox, entry)?;
            is_held = true;
        }
        Ok(is_held)
    }

    fn hold_for(&mut self, sandbox: &SandboxId, entry: &Entry) -> io::Result<()> {
        match self.link(
            entry,
            &self.files.at(HELD)?,
            &held_name(sandbox, entry.node()),
        ) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }
}

pub(crate) fn upload_name() -> OsString {
    format!("{UPLOAD}.{}", new_id()).into()
}

fn held_name(sandbox: &str, node: u64) -> OsString {
    format!("{sandbox}.{node}").into()
}

fn parts(name: &OsStr) -> Option<(&str, &str)> {
    name.to_str()?.split_once('.')
}

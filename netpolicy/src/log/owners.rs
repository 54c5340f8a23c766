//! Whose each sandbox is: for its records, and so that room is made at the cost of the owner who
//! takes the most.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Attribution;

/// In a sandbox's folder.
pub(super) const OWNER_FILE: &str = "owner.json";
const VERSION: u32 = 1;
/// Room for the most labels, with every character escaped.
const MAX_FILE_BYTES: u64 = 512 << 10;

#[derive(Serialize, Deserialize)]
struct OwnerFile {
    version: u32,
    #[serde(flatten)]
    attribution: Attribution,
}

pub(super) fn read(path: &Path) -> Option<Attribution> {
    let mut options = OpenOptions::new();
    let file: File = options
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .ok()?;
    let mut text = Vec::with_capacity(1024);
    file.take(MAX_FILE_BYTES).read_to_end(&mut text).ok()?;
    let stored: OwnerFile = serde_json::from_slice(&text).ok()?;
    (stored.version == VERSION).then_some(stored.attribution)
}

/// Leaves a file alone that says so already, so that no crash can empty it.
pub(super) fn write(path: &Path, attribution: &Attribution) -> io::Result<()> {
    if read(path).as_ref() == Some(attribution) {
        return Ok(());
    }
    let text = serde_json::to_vec(&OwnerFile {
        version: VERSION,
        attribution: attribution.clone(),
    })?;
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
    options.open(path)?.write_all(&text)
}

/// Of amounts by owner, the owner with the largest sum. Those of no known owner count as one.
pub(super) fn with_most<'a>(
    amounts: impl Iterator<Item = (Option<&'a str>, u64)>,
) -> Option<&'a str> {
    let mut sums = HashMap::<_, u64>::new();
    for (owner, amount) in amounts {
        *sums.entry(owner).or_default() += amount;
    }
    sums.into_iter()
        .max_by_key(|(owner, sum)| (*sum, *owner))?
        .0
}

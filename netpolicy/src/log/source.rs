//! Where a search finds records: a segment, or a batch that waits for the disk.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::damage::{Damage, is_shortage};
use super::owners;
use crate::Attribution;

/// What an attribution takes beside its labels.
const ATTRIBUTION_BYTES: usize = 256;

pub(super) struct Source {
    pub content: Content,
    pub owner: Owner,
    /// No record in it is later.
    pub newest: DateTime<Utc>,
}

pub(super) enum Content {
    /// With its length when the query began.
    File(Arc<Path>, u64),
    Memory(Arc<[u8]>),
}

pub(super) enum Owner {
    File(Arc<Path>),
    Known(Option<Arc<Attribution>>),
}

/// The owner files that were read lately.
#[derive(Default)]
pub(super) struct OwnerCache {
    by_path: HashMap<Arc<Path>, Option<Arc<Attribution>>>,
    bytes: usize,
}

impl OwnerCache {
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn get(&mut self, owner: &Owner) -> Option<Arc<Attribution>> {
        let path = match owner {
            Owner::Known(attribution) => return attribution.clone(),
            Owner::File(path) if let Some(known) = self.by_path.get(path) => return known.clone(),
            Owner::File(path) => path,
        };
        if self.bytes > OwnerCache::MAX_BYTES {
            *self = OwnerCache::default();
        }
        let attribution = owners::read(path).map(Arc::new);
        self.bytes += ATTRIBUTION_BYTES + attribution.as_ref().map_or(0, |it| it.label_bytes());
        self.by_path.insert(path.clone(), attribution.clone());
        attribution
    }

    /// About the most that it comes to for so many sources.
    pub fn footprint(sources: usize) -> usize {
        OwnerCache::MAX_BYTES.min(sources * ATTRIBUTION_BYTES)
    }
}

impl Content {
    pub fn len(&self) -> u64 {
        match self {
            Content::File(_, length) => *length,
            Content::Memory(text) => text.len() as u64,
        }
    }

    /// Replaces what `text` holds.
    pub fn read(&self, text: &mut Vec<u8>) -> io::Result<()> {
        text.clear();
        text.reserve(self.len() as usize);
        match self {
            Content::File(path, length) => {
                File::open(path)?.take(*length).read_to_end(text).map(drop)
            }
            Content::Memory(own) => own.as_ref().read_to_end(text).map(drop),
        }
    }

    /// Shows each range of bytes, given by its offset and length.
    pub fn read_parts(
        &self,
        ranges: impl Iterator<Item = (u32, u32)>,
        mut show: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        match self {
            Content::File(path, _) => {
                let file = File::open(path)?;
                let mut bytes = Vec::new();
                for (offset, length) in ranges {
                    bytes.resize(length as usize, 0);
                    file.read_exact_at(&mut bytes, offset.into())?;
                    show(&bytes);
                }
            }
            Content::Memory(text) => ranges
                .for_each(|(offset, length)| show(&text[offset as usize..][..length as usize])),
        }
        Ok(())
    }

    /// A file that is gone or unreadable costs a query only that file's records.
    pub fn skip_damaged(&self, read: io::Result<()>, damage: &Damage) -> io::Result<()> {
        match (read, self) {
            (Err(error), Content::File(path, _)) if !is_shortage(&error) => {
                // If it is not found, it was evicted since the query began.
                if error.kind() != io::ErrorKind::NotFound {
                    damage.report(path, error);
                }
                Ok(())
            }
            (read, _) => read,
        }
    }
}

//! A record with the work done that is the same each time it is logged.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use super::clean;
use crate::Record;

pub(crate) struct Prepared {
    pub(super) record: Record,
    /// Keyed hashes, which tell how new the record is.
    pub(super) destination: u64,
    pub(super) request: u64,
    /// Its line from the time on, once it has been repeated.
    pub(super) tail: OnceLock<Vec<u8>>,
}

impl Prepared {
    pub(super) fn new(record: Record, hasher: &RandomState) -> Prepared {
        let record = clean::record(record);
        let kind = (record.layer, record.verdict, &record.rule);
        Prepared {
            destination: hasher.hash_one((kind, destination_of(&record.target))),
            request: hasher.hash_one((kind, record.target.as_str())),
            tail: OnceLock::new(),
            record,
        }
    }
}

/// `GET https://host/path` gives `https://host`. Other targets are destinations already.
fn destination_of(target: &str) -> &str {
    let url = target.split_once(' ').map_or(target, |(_, url)| url);
    let authority = url.find("://").map_or(0, |scheme| scheme + 3);
    url[authority..]
        .find('/')
        .map_or(url, |path| &url[..authority + path])
}

//! A record as one line of JSON, in the archive and in the SIEM file alike.

use serde::{Deserialize, Serialize};

use crate::Record;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Line<R> {
    version: u32,
    /// Orders records of the same time.
    sequence: u64,
    #[serde(flatten)]
    record: R,
}

pub(super) fn encode(sequence: u64, record: &Record) -> Vec<u8> {
    let line = Line {
        version: VERSION,
        sequence,
        record,
    };
    let mut bytes = serde_json::to_vec(&line).expect("a record holds only text and numbers");
    bytes.push(b'\n');
    bytes
}

/// `None` for a line that a crash cut short, or that has another version.
pub(super) fn decode(bytes: &[u8]) -> Option<(u64, Record)> {
    let line: Line<Record> = serde_json::from_slice(bytes).ok()?;
    (line.version == VERSION).then_some((line.sequence, line.record))
}

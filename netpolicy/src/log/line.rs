//! A record as one line of JSON. In the archive it lacks its attribution.

use std::borrow::Cow;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::prepared::Prepared;
use crate::{Layer, Record, Verdict};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Line<R> {
    version: u32,
    /// Orders records of the same time.
    sequence: u64,
    #[serde(flatten)]
    record: R,
}

/// What a search orders by.
#[derive(Deserialize)]
pub(super) struct Head {
    version: u32,
    pub sequence: u64,
    pub time: DateTime<Utc>,
}

/// What a tally needs.
#[derive(Deserialize)]
pub(super) struct Brief<'line> {
    version: u32,
    pub time: DateTime<Utc>,
    #[serde(borrow)]
    pub sandbox: Cow<'line, str>,
    pub layer: Layer,
    #[serde(borrow)]
    pub target: Cow<'line, str>,
    pub verdict: Verdict,
    #[serde(borrow)]
    pub rule: Cow<'line, str>,
    #[serde(default)]
    pub bytes_up: u64,
    #[serde(default)]
    pub bytes_down: u64,
    #[serde(borrow, default)]
    pub outcome: Cow<'line, str>,
}

/// Lines, one after the other.
#[derive(Default)]
pub(super) struct Lines {
    pub bytes: Vec<u8>,
    /// The last time of a repeat, and its text. Repeats come in batches.
    time: (Option<DateTime<Utc>>, Vec<u8>),
}

impl Lines {
    pub fn push(&mut self, sequence: u64, time: DateTime<Utc>, prepared: &Prepared) {
        let bytes = &mut self.bytes;
        bytes.extend_from_slice(b"{\"version\":");
        put(bytes, &VERSION);
        bytes.extend_from_slice(b",\"sequence\":");
        put(bytes, &sequence);
        if time == prepared.record.time {
            // The record's fields go on where its own brace would be.
            let brace = bytes.len();
            put(bytes, &prepared.record);
            bytes[brace] = b',';
        } else {
            if self.time.0.replace(time) != Some(time) {
                self.time.1.clear();
                put(&mut self.time.1, &time);
            }
            bytes.extend_from_slice(b",\"time\":");
            bytes.extend_from_slice(&self.time.1);
            bytes.extend_from_slice(prepared.tail.get_or_init(|| tail(&prepared.record)));
        }
        bytes.push(b'\n');
    }
}

/// What follows the time, which is a record's first field and has no comma.
fn tail(record: &Record) -> Vec<u8> {
    let mut bytes = Vec::new();
    put(&mut bytes, record);
    let comma = bytes.iter().position(|&byte| byte == b',');
    bytes.split_off(comma.unwrap_or_default())
}

fn put(bytes: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(bytes, value).expect("a record holds only text and numbers");
}

pub(super) fn encode(sequence: u64, record: &Record) -> Vec<u8> {
    let mut bytes = Vec::new();
    put(
        &mut bytes,
        &Line {
            version: VERSION,
            sequence,
            record,
        },
    );
    bytes.push(b'\n');
    bytes
}

/// `None` for a line that a crash cut short, or that has another version.
pub(super) fn decode_head(bytes: &[u8]) -> Option<Head> {
    let head: Head = serde_json::from_slice(bytes).ok()?;
    (head.version == VERSION).then_some(head)
}

/// As [`decode_head`].
pub(super) fn decode_brief(bytes: &[u8]) -> Option<Brief<'_>> {
    let brief: Brief = serde_json::from_slice(bytes).ok()?;
    (brief.version == VERSION).then_some(brief)
}

/// For a line that one of those has taken.
pub(super) fn decode(bytes: &[u8]) -> Option<Record> {
    serde_json::from_slice(bytes).ok()
}

/// `None` unless it has the outline of a segment. A crash may leave half a line, and zeros.
pub(super) fn count(segment: &[u8]) -> Option<u64> {
    const START: &[u8] = b"{\"version\":";
    let mut lines = segment.split(|byte| *byte == b'\n');
    let tail = lines.next_back()?;
    let written = tail.iter().take_while(|byte| **byte != 0);
    let is_torn_line = written.zip(START).all(|(byte, expected)| byte == expected);
    let is_whole = |line: &[u8]| line.starts_with(START) && line.ends_with(b"}");
    let count = lines.try_fold(0, |count, line| is_whole(line).then_some(count + 1));
    count.filter(|_| is_torn_line)
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;

    #[test]
    fn a_repeat_differs_only_in_its_time_and_sequence() {
        let record = Record::denial("one", Layer::Dns, "a,\"b".into(), "default");
        let prepared = Prepared::new(record.clone(), &Default::default());
        for (sequence, seconds) in [(1, [0, 1, 1]), (u64::MAX, [2, 3, 0])] {
            let times = seconds.map(|later| record.time + TimeDelta::seconds(later));
            let mut lines = Lines::default();
            for time in times {
                lines.push(sequence, time, &prepared);
            }
            let decoded = lines
                .bytes
                .split_inclusive(|&byte| byte == b'\n')
                .map(|line| Some((decode_head(line)?.sequence, decode(line)?)));
            let expected = times.map(|time| {
                Some((
                    sequence,
                    Record {
                        time,
                        ..record.clone()
                    },
                ))
            });
            assert_eq!(Vec::from_iter(decoded), expected);
        }
    }
}

//! Answers a query from the stored segments, in bounded memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::{fs, io};

use super::archive::Segment;
use super::{LogQuery, line};
use crate::{Record, Verdict};

pub(super) fn run(mut segments: Vec<Segment>, query: &LogQuery) -> io::Result<Vec<Record>> {
    let limit = query.limit.unwrap_or(usize::MAX).min(LogQuery::MAX_RECORDS);
    let mut found = BTreeMap::new();
    // Newest first, so that the rest can go unread once enough is found.
    segments.sort_by_key(|segment| Reverse(segment.newest));
    for segment in segments {
        let oldest_kept = found.first_key_value().map(|((time, _), _)| *time);
        let horizon = oldest_kept.filter(|_| found.len() >= limit).or(query.since);
        if horizon.is_some_and(|horizon| segment.newest < horizon) {
            break;
        }
        let content = match fs::read(&segment.path) {
            Ok(content) => content,
            // Evicted since the query began.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        };
        for (sequence, record) in content
            .split(|byte| *byte == b'\n')
            .filter_map(line::decode)
        {
            if wanted(&record, query) {
                found.insert((record.time, sequence), record);
            }
            if found.len() > limit {
                found.pop_first();
            }
        }
    }
    Ok(found.into_values().collect())
}

fn wanted(record: &Record, query: &LogQuery) -> bool {
    (!query.denied || record.verdict == Verdict::Deny)
        && query.since.is_none_or(|since| record.time >= since)
}

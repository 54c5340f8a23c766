//! Makes a record safe to store and to print, whoever wrote it.

use postern_common::text::bounded_line;

use crate::Record;

const MAX_TARGET_BYTES: usize = 1024;
const MAX_TEXT_BYTES: usize = 400;
/// Keeps the folder that is named after a sandbox within a file name's limit.
const MAX_SANDBOX_BYTES: usize = 80;

pub(super) fn record(mut record: Record) -> Record {
    if let Some(query) = record.target.find(['?', '#']) {
        record.target.truncate(query);
    }
    record.target = bounded_line(record.target, MAX_TARGET_BYTES);
    record.sandbox = bounded_line(record.sandbox, MAX_SANDBOX_BYTES);
    record.rule = bounded_line(record.rule, MAX_TEXT_BYTES);
    let name = |name| bounded_line(name, MAX_TEXT_BYTES);
    record.credential = record.credential.map(name);
    record.operation = record.operation.map(name);
    let prose = |text, limit| bounded_line(without_queries(text), limit);
    record.suggestion = record.suggestion.map(|text| prose(text, MAX_TARGET_BYTES));
    record.outcome = record.outcome.map(|text| prose(text, MAX_TEXT_BYTES));
    record
}

/// An error message may quote a URL.
fn without_queries(text: String) -> String {
    if !text.contains('?') {
        return text;
    }
    let words = text
        .split(' ')
        .map(|word| word.split_once('?').map_or(word, |(kept, _)| kept));
    words.collect::<Vec<_>>().join(" ")
}

//! Makes a record safe to store and to print, whoever wrote it.

use crate::Record;

const MAX_TARGET_BYTES: usize = 1024;
const MAX_TEXT_BYTES: usize = 400;
/// Keeps the folder that is named after a sandbox within a file name's limit.
const MAX_SANDBOX_BYTES: usize = 80;

pub(super) fn record(mut record: Record) -> Record {
    if let Some(query) = record.target.find(['?', '#']) {
        record.target.truncate(query);
    }
    record.target = printable(record.target, MAX_TARGET_BYTES);
    record.sandbox = printable(record.sandbox, MAX_SANDBOX_BYTES);
    record.rule = printable(record.rule, MAX_TEXT_BYTES);
    record.credential = record
        .credential
        .map(|name| printable(name, MAX_TEXT_BYTES));
    let prose = |text, limit| printable(without_queries(text), limit);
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

fn printable(mut text: String, limit: usize) -> String {
    if text.contains(misleads) {
        text = text.replace(misleads, "\u{fffd}");
    }
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - '…'.len_utf8()));
        text.push('…');
        text.shrink_to_fit();
    }
    text
}

/// Control characters, and those that hide, break or reorder text on a screen.
fn misleads(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
        )
}

//! The `Range` header.

use std::ops::Range;

#[derive(Debug, PartialEq)]
pub(super) enum Wanted {
    Everything,
    Part(Range<u64>),
    PastTheEnd,
}

/// Anything but one well-formed range of bytes is ignored, as RFC 9110 allows.
pub(super) fn wanted(header: &str, length: u64) -> Wanted {
    match parse(header, length) {
        None => Wanted::Everything,
        Some(range) if range.is_empty() => Wanted::PastTheEnd,
        Some(range) => Wanted::Part(range),
    }
}

fn parse(header: &str, length: u64) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.trim().split_once('-')?;
    if first.is_empty() {
        return Some(length.saturating_sub(last.parse().ok()?)..length);
    }
    let first: u64 = first.parse().ok()?;
    let last = match last {
        "" => u64::MAX,
        _ => last.parse().ok().filter(|last| *last >= first)?,
    };
    Some(first..length.min(last.saturating_add(1)))
}

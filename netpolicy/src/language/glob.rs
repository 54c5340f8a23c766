//! Globs over path segments: `**` is any number of segments, `*` any text within one.
//! Every comparison takes at most the product of the two lengths.
//!
//! A list of segments is one string with a slash before each, so the empty string has none.

use std::collections::HashSet;

#[derive(Clone, Copy)]
struct Segments<'a>(&'a [u8]);

pub(super) fn matches(pattern: &str, path: &str) -> bool {
    list_matches(pattern, path, segment_matches)
}

/// As [`matches`], but a segment that spells out an encoded slash takes no further ones for a `*`.
pub(super) fn matches_narrowly(pattern: &str, path: &str) -> bool {
    list_matches(pattern, path, segment_matches_narrowly)
}

/// Whether `outer` matches all that `inner` does. May miss an exotic case, never invents one.
pub(super) fn covers(outer: &str, inner: &str) -> bool {
    list_matches(outer, inner, |outer, inner| {
        !is_any_depth(inner) && segment_matches_narrowly(outer, inner)
    })
}

/// Whether some path matches both.
pub(super) fn overlap(left: &str, right: &str) -> bool {
    let agree = |left: &[u8], right: &[u8]| {
        left.is_empty() == right.is_empty()
            && sequences_overlap(left.iter(), right.iter(), is_star, u8::eq)
    };
    sequences_overlap(segments(left), segments(right), is_any_depth, agree)
}

/// For a name that is no list, in which `*` is any text.
pub(crate) fn word_matches(pattern: &str, word: &str) -> bool {
    segment_matches(pattern.as_bytes(), word.as_bytes())
}

/// A pattern for some of the words that match both, if any do.
pub(crate) fn common_word(left: &str, right: &str) -> Option<String> {
    let same = |left: &u8, right: &u8| (left == right).then_some(*left);
    let mut dead_ends = HashSet::new();
    let mut word = common_reversed(
        [left.as_bytes(), right.as_bytes()],
        &is_star,
        &same,
        &mut dead_ends,
    )?;
    word.reverse();
    word.dedup_by(|a, b| is_star(a) && is_star(b));
    String::from_utf8(word).ok()
}

/// Likewise for lists.
pub(crate) fn common_list(left: &str, right: &str) -> Option<String> {
    let [left, right] = [left, right].map(|it| Vec::from_iter(it.split('/').map(String::from)));
    let merge = |left: &String, right: &String| common_word(left, right);
    let is_wild = |segment: &String| is_any_depth(segment.as_bytes());
    let mut list = common_reversed([&left, &right], &is_wild, &merge, &mut HashSet::new())?;
    list.reverse();
    list.dedup_by(|a, b| is_wild(a) && is_wild(b));
    Some(list.join("/"))
}

/// `dead_ends` holds the lengths that were tried in vain.
fn common_reversed<T: Clone>(
    [left, right]: [&[T]; 2],
    is_wild: &dyn Fn(&T) -> bool,
    merge: &dyn Fn(&T, &T) -> Option<T>,
    dead_ends: &mut HashSet<[usize; 2]>,
) -> Option<Vec<T>> {
    if !dead_ends.insert([left.len(), right.len()]) {
        return None;
    }
    // Each takes so many items from the left and the right, and may give one.
    let steps = match (left.first(), right.first()) {
        (None, None) => return Some(Vec::new()),
        (Some(a), Some(b)) if is_wild(a) => vec![(0, 1, Some(b.clone())), (1, 0, None)],
        (Some(a), Some(b)) if is_wild(b) => vec![(1, 0, Some(a.clone())), (0, 1, None)],
        (Some(a), Some(b)) => vec![(1, 1, Some(merge(a, b)?))],
        (Some(a), None) if is_wild(a) => vec![(1, 0, None)],
        (None, Some(b)) if is_wild(b) => vec![(0, 1, None)],
        _ => return None,
    };
    steps.into_iter().find_map(|(from_left, from_right, item)| {
        let rest = [&left[from_left..], &right[from_right..]];
        let mut common = common_reversed(rest, is_wild, merge, dead_ends)?;
        common.extend(item);
        Some(common)
    })
}

/// The lists of the first zero, one, two and so on up to all of these segments.
pub(super) fn prefixes(segments: &str) -> impl Iterator<Item = &str> {
    let bytes = segments.bytes().enumerate();
    let shorter = bytes.filter(|(_, byte)| *byte == b'/');
    shorter.map(|(end, _)| &segments[..end]).chain([segments])
}

/// Whether `**` stands beside something else in a segment.
pub(super) fn has_stray_stars(pattern: &str) -> bool {
    pattern.split('/').any(|it| it.contains("**") && it != "**")
}

fn list_matches(pattern: &str, path: &str, fits: impl Fn(&[u8], &[u8]) -> bool) -> bool {
    sequence_matches(segments(pattern), segments(path), is_any_depth, fits)
}

fn segments(list: &str) -> Segments<'_> {
    Segments(list.as_bytes())
}

impl<'a> Iterator for Segments<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let (_, rest) = self.0.split_first()?;
        let end = rest.iter().position(|byte| *byte == b'/');
        let (segment, later) = rest.split_at(end.unwrap_or(rest.len()));
        self.0 = later;
        Some(segment)
    }
}

impl DoubleEndedIterator for Segments<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        let slash = self.0.iter().rposition(|byte| *byte == b'/')?;
        let (earlier, last) = self.0.split_at(slash);
        self.0 = earlier;
        Some(&last[1..])
    }
}

fn is_any_depth(segment: &[u8]) -> bool {
    segment == b"**"
}

fn is_star(byte: &u8) -> bool {
    *byte == b'*'
}

fn segment_matches(glob: &[u8], text: &[u8]) -> bool {
    // `/files/*` means a file, not the listing at `/files/`.
    glob.is_empty() == text.is_empty()
        && sequence_matches(glob.iter(), text.iter(), is_star, u8::eq)
}

fn segment_matches_narrowly(glob: &[u8], text: &[u8]) -> bool {
    let slashes = |segment: &[u8]| segment.iter().filter(|byte| **byte == b'\\').count();
    segment_matches(glob, text) && (slashes(glob) == 0 || slashes(glob) == slashes(text))
}

fn sequence_matches<T: Copy, I: Iterator<Item = T> + Clone>(
    mut pattern: I,
    mut text: I,
    is_wild: impl Fn(T) -> bool,
    fits: impl Fn(T, T) -> bool,
) -> bool {
    let mut retry: Option<(I, I)> = None;
    loop {
        let unread = text.clone();
        let Some(next) = text.next() else {
            return pattern.all(is_wild);
        };
        match pattern.next() {
            Some(item) if is_wild(item) => {
                text = unread;
                retry = Some((pattern.clone(), text.clone()));
            }
            Some(item) if fits(item, next) => {}
            _ => {
                let Some((after_wild, tried)) = &mut retry else {
                    return false;
                };
                tried.next();
                pattern = after_wild.clone();
                text = tried.clone();
            }
        }
    }
}

/// With a wildcard on both sides, only the fixed heads and tails can disagree.
fn sequences_overlap<T: Copy, I: DoubleEndedIterator<Item = T> + Clone>(
    left: I,
    right: I,
    is_wild: impl Fn(T) -> bool + Copy,
    agree: impl Fn(T, T) -> bool + Copy,
) -> bool {
    match (left.clone().any(is_wild), right.clone().any(is_wild)) {
        (true, true) => {
            let fixed = |&(a, b): &(T, T)| !is_wild(a) && !is_wild(b);
            let heads = left.clone().zip(right.clone()).take_while(fixed);
            let tails = left.rev().zip(right.rev()).take_while(fixed);
            heads.chain(tails).all(|(a, b)| agree(a, b))
        }
        (true, false) => sequence_matches(left, right, is_wild, agree),
        (false, _) => sequence_matches(right, left, is_wild, agree),
    }
}

//! Globs over path segments: `**` is any number of segments, `*` any text within one.
//! Every comparison takes at most the product of the two lengths.

pub(super) fn matches(pattern: &[String], path: &[String]) -> bool {
    sequence_matches(pattern, path, is_any_depth, |glob, text| {
        segment_matches(glob, text)
    })
}

/// Whether `outer` matches all that `inner` does. May miss an exotic case, never invents one.
pub(super) fn covers(outer: &[String], inner: &[String]) -> bool {
    sequence_matches(outer, inner, is_any_depth, |outer, inner| {
        !is_any_depth(inner) && segment_matches(outer, inner)
    })
}

/// Whether some path matches both.
pub(super) fn overlap(left: &[String], right: &[String]) -> bool {
    sequences_overlap(left, right, is_any_depth, |left, right| {
        left.is_empty() == right.is_empty()
            && sequences_overlap(left.as_bytes(), right.as_bytes(), is_star, u8::eq)
    })
}

fn is_any_depth(segment: &impl AsRef<str>) -> bool {
    segment.as_ref() == "**"
}

fn is_star(byte: &u8) -> bool {
    *byte == b'*'
}

fn segment_matches(glob: &str, text: &str) -> bool {
    // `/files/*` means a file, not the listing at `/files/`.
    glob.is_empty() == text.is_empty()
        && sequence_matches(glob.as_bytes(), text.as_bytes(), is_star, u8::eq)
}

fn sequence_matches<T>(
    pattern: &[T],
    text: &[T],
    is_wild: impl Fn(&T) -> bool,
    fits: impl Fn(&T, &T) -> bool,
) -> bool {
    let (mut p, mut t) = (0, 0);
    let mut retry = None;
    while t < text.len() {
        match (pattern.get(p), retry) {
            (Some(item), _) if is_wild(item) => {
                p += 1;
                retry = Some((p, t));
            }
            (Some(item), _) if fits(item, &text[t]) => (p, t) = (p + 1, t + 1),
            (_, Some((after_wild, tried))) => {
                (p, t) = (after_wild, tried + 1);
                retry = Some((p, t));
            }
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(is_wild)
}

/// With a wildcard on both sides, only the fixed heads and tails can disagree.
fn sequences_overlap<T>(
    left: &[T],
    right: &[T],
    is_wild: impl Fn(&T) -> bool + Copy,
    agree: impl Fn(&T, &T) -> bool + Copy,
) -> bool {
    match (left.iter().any(is_wild), right.iter().any(is_wild)) {
        (true, true) => {
            let fixed = |(a, b): &(&T, &T)| !is_wild(a) && !is_wild(b);
            let heads = left.iter().zip(right).take_while(fixed);
            let tails = left.iter().rev().zip(right.iter().rev()).take_while(fixed);
            heads.chain(tails).all(|(a, b)| agree(a, b))
        }
        (true, false) => sequence_matches(left, right, is_wild, agree),
        (false, _) => sequence_matches(right, left, is_wild, agree),
    }
}

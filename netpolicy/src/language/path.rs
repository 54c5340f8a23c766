//! Request paths and the patterns that match them.
//!
//! Servers disagree on what a path means, so it is read in several ways: an allow rule must match
//! with `%2F` both kept and decoded, and a deny rule needs to match in only one reading.

use super::error::Problem;
use super::glob;
use crate::text::quoted;

const MAX_PATTERN: usize = 1024;
/// How many layers of percent-encoding are searched for a dot segment.
const MAX_DECODINGS: usize = 4;

/// The readings of one path, each as its segments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Readings {
    /// Decoded, but split only at literal slashes.
    kept: Vec<String>,
    decoded: Vec<String>,
    /// As the most forgiving server sees it: no case, no `;parameters`, no empty segments.
    loose: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PathPattern {
    text: String,
    readings: Readings,
}

impl Readings {
    /// The error says what makes the path unfit to be judged.
    pub fn of(path: &str) -> Result<Readings, &'static str> {
        let path = path.split('?').next().unwrap_or_default();
        let path = path
            .strip_prefix('/')
            .ok_or("does not start with a slash")?;
        if path.contains('#') {
            return Err("contains a `#`");
        }
        let escapes_are_whole =
            (path.split('%').skip(1)).all(|rest| hex_pair(rest.as_bytes()).is_some());
        let kept: Option<Vec<String>> = path.split('/').map(decode).collect();
        let kept = kept
            .filter(|_| escapes_are_whole)
            .ok_or("has an invalid percent escape")?;
        let decoded = kept.join("/");
        let bare = decode_fully(decoded.clone()).ok_or("is percent-encoded too many times")?;
        if bare.contains('\\') {
            return Err("contains a backslash");
        }
        if bare.contains(char::is_control) {
            return Err("contains a control character");
        }
        let loose: Vec<String> = (bare.split('/'))
            .map(|segment| {
                segment
                    .split(';')
                    .next()
                    .unwrap_or_default()
                    .trim()
                    .to_lowercase()
            })
            .filter(|segment| !segment.is_empty())
            .collect();
        if loose
            .iter()
            .any(|segment| segment == "." || segment == "..")
        {
            return Err("contains a dot segment");
        }
        Ok(Readings {
            decoded: decoded.split('/').map(String::from).collect(),
            kept,
            loose,
        })
    }

    pub fn last(&self) -> &str {
        self.decoded.last().map_or("", String::as_str)
    }

    /// Every pattern that matches this path has a prefix of these segments for its `stem`.
    pub fn stem(&self) -> &[String] {
        &self.loose
    }
}

fn hex_pair(bytes: &[u8]) -> Option<u8> {
    let digit = |index: usize| char::from(*bytes.get(index)?).to_digit(16);
    u8::try_from(digit(0)? * 16 + digit(1)?).ok()
}

/// One round of percent-decoding. `None` unless the result is UTF-8, which bars overlong dots.
fn decode(text: &str) -> Option<String> {
    let mut bytes = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    while let Some((&byte, tail)) = rest.split_first() {
        let escaped = if byte == b'%' { hex_pair(tail) } else { None };
        bytes.push(escaped.unwrap_or(byte));
        rest = if escaped.is_some() { &tail[2..] } else { tail };
    }
    String::from_utf8(bytes).ok()
}

fn decode_fully(mut text: String) -> Option<String> {
    for _ in 0..MAX_DECODINGS {
        match decode(&text)? {
            same if same == text => return Some(text),
            decoded => text = decoded,
        }
    }
    None
}

impl PathPattern {
    pub fn parse(text: &str) -> Result<PathPattern, Problem> {
        let fail = |reason: &str| Problem::new(format!("the path {} {reason}", quoted(text)));
        if text.len() > MAX_PATTERN {
            return Err(fail("is longer than 1024 bytes").help("end it earlier, with `/**`"));
        }
        if text.contains('?') {
            return Err(fail("has a query").help("queries are not matched: remove it"));
        }
        if text.contains(char::is_whitespace) {
            return Err(
                fail("contains a space").help("list paths one by one; write a space as %20")
            );
        }
        if text.contains(",/") {
            return Err(fail("looks like a list").help("write `[/a, /b]`, or the comma as %2C"));
        }
        let readings = Readings::of(text).map_err(|reason| {
            fail(reason).help("write it like \"/repos/acme/**\": * is one segment, ** any number")
        })?;
        let stars = |segments: &[String]| {
            segments
                .iter()
                .map(|s| s.matches('*').count())
                .sum::<usize>()
        };
        let written = text.matches('*').count();
        if stars(&readings.kept) > written || stars(&readings.loose) > written {
            return Err(fail("has an encoded `*`").help("write `*`, which also matches a star"));
        }
        if readings
            .kept
            .iter()
            .any(|segment| segment.contains("**") && segment != "**")
        {
            return Err(
                fail("has `**` inside a segment").help("put `**` between slashes, or use `*`")
            );
        }
        Ok(PathPattern {
            text: text.into(),
            readings,
        })
    }

    /// The narrowest pattern for a path that a guest sent, whose stars must not become `**`.
    pub fn for_request(path: &str) -> Option<PathPattern> {
        let starred = |segment: &str| decode_fully(segment.into()).is_some_and(|s| s.contains('*'));
        let segments = path
            .split('/')
            .map(|segment| if starred(segment) { "*" } else { segment });
        let pattern = PathPattern::parse(&segments.collect::<Vec<_>>().join("/")).ok()?;
        PathPattern::admit(std::slice::from_ref(&pattern), &Readings::of(path).ok()?)
            .then_some(pattern)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The segments before the first wildcard, by which rules are indexed.
    pub fn stem(&self) -> &[String] {
        let loose = &self.readings.loose;
        // A `;*` vanishes from the loose reading, yet can match an encoded slash in another.
        if self
            .readings
            .kept
            .iter()
            .any(|segment| segment.contains(';') && segment.contains('*'))
        {
            return &[];
        }
        &loose[..loose
            .iter()
            .take_while(|segment| !segment.contains('*'))
            .count()]
    }

    /// Whether an allow rule with these patterns matches.
    pub fn admit(patterns: &[PathPattern], path: &Readings) -> bool {
        (patterns.iter()).any(|own| glob::matches(&own.readings.kept, &path.kept))
            && (patterns.iter()).any(|own| glob::matches(&own.readings.decoded, &path.decoded))
    }

    /// Whether a deny rule with these patterns matches.
    pub fn catch(patterns: &[PathPattern], path: &Readings) -> bool {
        patterns.iter().any(|PathPattern { readings, .. }| {
            glob::matches(&readings.kept, &path.kept)
                || glob::matches(&readings.decoded, &path.decoded)
                || glob::matches(&readings.loose, &path.loose)
        })
    }

    pub fn overlaps(&self, other: &PathPattern) -> bool {
        glob::overlap(&self.readings.decoded, &other.readings.decoded)
    }

    pub fn covers(&self, other: &PathPattern) -> bool {
        glob::covers(&self.readings.kept, &other.readings.kept)
            && glob::covers(&self.readings.decoded, &other.readings.decoded)
    }
}

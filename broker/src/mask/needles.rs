//! The spellings of a secret, and how to blank them in bytes that arrive in pieces.

use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use memchr::{memchr_iter, memmem};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use postern_netpolicy::{CredentialKind, SECRET_SLOT};
use serde_json::Value;

use crate::Secret;

/// What is escaped in a URL: all but RFC 3986's unreserved characters.
pub(crate) const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// The same for a secret in a path, where a server may not decode these.
pub(crate) const NOT_IN_PATH: &AsciiSet = &RESERVED
    .remove(b'/')
    .remove(b':')
    .remove(b'@')
    .remove(b'=')
    .remove(b'+');
/// One for each byte, so that lengths stated elsewhere stay true.
const BLANK: u8 = b'*';
const KEY_SYMBOLS: &[u8] = b"%+-./=\\_~";

#[derive(Default)]
pub(crate) struct Needles(Vec<Needle>);

struct Needle {
    text: Secret,
    /// The rest is only context, and stays.
    secret: Range<usize>,
}

impl Needles {
    /// Adds a credential's secret. A short one counts only where the credential has put it.
    pub fn add_credential(&mut self, kind: &CredentialKind, secret: &Secret) {
        let value = secret.expose();
        match kind {
            CredentialKind::Header { header, value } => {
                let (before, _) = value.split_once(SECRET_SLOT).unwrap_or_default();
                self.add_in_header(header, before, secret);
            }
            // A signing key is not sent, so it cannot come back.
            CredentialKind::Aws(_) | CredentialKind::Postgres(_) => {}
            _ if !secret.is_short() => self.add(value),
            // The encoded pair is added by itself.
            CredentialKind::Basic { .. } => {}
            CredentialKind::Bearer
            | CredentialKind::OAuth2(_)
            | CredentialKind::GitHubApp(_)
            | CredentialKind::Gcp(_) => self.add_after("Bearer ", value),
            CredentialKind::Query { parameter } => {
                for mark in ["?", "&", "&amp;", r"\u0026"] {
                    self.add_after(&format!("{mark}{parameter}="), value);
                }
            }
            CredentialKind::Path { prefix } => {
                let (before, after) = prefix.split_once(SECRET_SLOT).unwrap_or_default();
                self.add_between(before, value, after);
            }
        }
    }

    /// Adds a secret that follows `before` in a header.
    pub fn add_in_header(&mut self, header: &str, before: &str, secret: &Secret) {
        if !secret.is_short() {
            return self.add(secret.expose());
        }
        if !before.is_empty() {
            return self.add_after(before, secret.expose());
        }
        // The ways in which servers list the headers that they got.
        let capitalised = |word: &str| {
            let (first, rest) = word.split_at(word.len().min(1));
            first.to_uppercase() + rest
        };
        let title = Vec::from_iter(header.split('-').map(capitalised)).join("-");
        for name in [header, &title] {
            for link in [": ", "\":\"", "\": \"", "\":[\""] {
                self.add_after(&format!("{name}{link}"), secret.expose());
            }
        }
    }

    /// Adds the value as it is, and as a URL, a JSON string and base64 would hold it.
    pub fn add(&mut self, value: &[u8]) {
        self.add_after("", value);
    }

    fn add_after(&mut self, before: &str, value: &[u8]) {
        self.add_between(before, value, "");
    }

    fn add_between(&mut self, before: &str, value: &[u8], after: &str) {
        // An origin drops the spaces around a header's value.
        let value = value.trim_ascii();
        let quoted = Value::from(String::from_utf8_lossy(value)).to_string();
        let in_json = &quoted[1..quoted.len() - 1];
        let [in_query, in_path] =
            [RESERVED, NOT_IN_PATH].map(|set| percent_encode(value, set).to_string());
        let forms = [
            in_json.replace('/', r"\/"),
            in_json.into(),
            in_query,
            in_path,
            STANDARD_NO_PAD.encode(value),
        ];
        for form in forms.map(Secret::of).into_iter().chain([Secret::of(value)]) {
            let text = Secret::of([before.as_bytes(), form.expose(), after.as_bytes()].concat());
            if !form.expose().is_empty() && self.all().all(|known| known != text.expose()) {
                let secret = before.len()..before.len() + form.expose().len();
                self.0.push(Needle { text, secret });
            }
        }
    }

    pub fn occur_in(&self, bytes: &[u8]) -> bool {
        self.all()
            .any(|needle| memmem::find(bytes, needle).is_some())
    }

    pub fn blank(&self, bytes: &[u8]) -> Vec<u8> {
        let mut blanked = bytes.to_vec();
        for Needle { text, secret } in &self.0 {
            let (needle, mut from) = (text.expose(), 0);
            // Byte by byte, since one occurrence can begin inside another.
            while let Some(offset) = memmem::find(&bytes[from..], needle) {
                blanked[from + offset..][secret.clone()].fill(BLANK);
                from += offset + 1;
            }
        }
        blanked
    }

    pub fn blank_fields(&self, fields: &mut HeaderMap) {
        // Names arrive in lower case here, but go out as the origin wrote them.
        let holds = |name: &HeaderName, needle: &[u8]| {
            let mut windows = name.as_str().as_bytes().windows(needle.len());
            windows.any(|window| window.eq_ignore_ascii_case(needle))
        };
        let reveals_secret = |name: &&HeaderName| self.all().any(|needle| holds(name, needle));
        for name in Vec::from_iter(fields.keys().filter(reveals_secret).cloned()) {
            fields.remove(name);
        }
        let values = fields.values_mut();
        for value in values.filter(|value| self.occur_in(value.as_bytes())) {
            let blanked = HeaderValue::from_bytes(&self.blank(value.as_bytes()));
            *value = blanked.unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// How many bytes at the end look like part of some key. It covers [`Needles::doubtful`], but
    /// does not depend on the order of a secret's bytes, so a guest learns nothing from it.
    fn key_like(&self, bytes: &[u8]) -> usize {
        let fits = |byte: &&u8| {
            byte.is_ascii_alphanumeric()
                || KEY_SYMBOLS.contains(byte)
                || self.all().any(|needle| needle.contains(byte))
        };
        let longest = self.all().map(<[u8]>::len).max().unwrap_or(0);
        let tail = bytes.iter().rev().take(longest.next_multiple_of(256));
        tail.take_while(fits).count()
    }

    /// How many bytes at the end could turn out to begin a needle.
    fn doubtful(&self, bytes: &[u8]) -> usize {
        let longest = self.all().filter_map(|needle| {
            let tail = &bytes[bytes.len().saturating_sub(needle.len() - 1)..];
            let start = memchr_iter(needle[0], tail).find(|&at| needle.starts_with(&tail[at..]));
            Some(tail.len() - start?)
        });
        longest.max().unwrap_or(0)
    }

    fn all(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|needle| needle.text.expose())
    }
}

/// Holds back an unfinished word. Lines pass at once, unless a secret has several.
pub(crate) struct Masker {
    needles: Arc<Needles>,
    held: Vec<u8>,
    /// `held` as it will be released, unless more of it gets blanked.
    held_blanked: Vec<u8>,
    has_found: bool,
}

impl Masker {
    pub fn new(needles: Arc<Needles>) -> Masker {
        Masker {
            needles,
            held: Vec::new(),
            held_blanked: Vec::new(),
            has_found: false,
        }
    }

    pub fn pass(&mut self, piece: Bytes) -> Bytes {
        let raw = if self.held.is_empty() {
            piece
        } else {
            [&self.held[..], &piece].concat().into()
        };
        let is_found = self.needles.occur_in(&raw);
        self.has_found |= is_found;
        let mut shown = raw.clone();
        if is_found || self.held != self.held_blanked {
            let mut blanked = self.needles.blank(&raw);
            for (byte, earlier) in blanked.iter_mut().zip(&self.held_blanked) {
                *byte = if *earlier == BLANK { BLANK } else { *byte };
            }
            shown = blanked.into();
        }
        let settled = raw.len() - self.needles.key_like(&raw);
        self.held = raw[settled..].to_vec();
        self.held_blanked = shown.split_off(settled).to_vec();
        shown
    }

    /// For the last piece of a body, of which nothing need be held back.
    pub fn pass_last(&mut self, piece: Bytes) -> Bytes {
        if self.held.is_empty() && !self.needles.occur_in(&piece) {
            return piece;
        }
        [self.pass(piece), self.release()].concat().into()
    }

    /// For a stream that has fallen silent: all but what may be the start of a secret.
    pub fn release_harmless(&mut self) -> Bytes {
        let harmless = self.held.len() - self.needles.doubtful(&self.held);
        self.held.drain(..harmless);
        self.held_blanked.drain(..harmless).collect()
    }

    /// At the end of a body or message.
    pub fn release(&mut self) -> Bytes {
        self.held.clear();
        std::mem::take(&mut self.held_blanked).into()
    }

    pub fn has_found(&self) -> bool {
        self.has_found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cuts_between_pieces_change_nothing() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..3000 {
            let mut text = |length| -> Vec<u8> {
                let length = random.usize(1..length);
                (0..length)
                    .map(|_| *random.choice(b"aab/").unwrap())
                    .collect()
            };
            let (secret, body) = (text(6), text(40));
            let mut needles = Needles::default();
            needles.add(&secret);
            let whole = needles.blank(&body);
            assert!(!needles.occur_in(&whole));
            let mut masker = Masker::new(needles.into());
            let (start, last) = body.split_at(random.usize(..=body.len()));
            let pieces = start.chunks(random.usize(1..8));
            let mut shown: Vec<u8> = pieces
                .flat_map(|piece| masker.pass(piece.to_vec().into()))
                .collect();
            shown.extend(masker.pass_last(last.to_vec().into()));
            assert_eq!(shown, whole, "{secret:?} in {body:?}");
        }
    }

    #[test]
    fn what_is_held_back_tells_a_right_guess_from_no_wrong_one() {
        let mut needles = Needles::default();
        needles.add(b"sk-1/2 ");
        let mut masker = Masker::new(needles.into());
        assert_eq!(masker.pass("data: sk-\n\n".into()), "data: sk-\n\n");
        for guess in ["sk-2", "sk-1"] {
            assert_eq!(masker.pass(format!("is {guess}").into()), "is ");
            assert_eq!(masker.release(), guess);
        }
        assert_eq!(masker.pass("ask-".into()), "");
        assert_eq!(masker.release_harmless(), "a");
        assert_eq!(
            masker.pass(r"1/2 sk-1%2F2 sk-1\/2!".into()),
            "****** ******** *******!"
        );
    }
}

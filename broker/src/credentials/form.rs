//! Keys in a request's body: filling the credential's `form_field` in, and refusing any other.

use std::sync::Arc;

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use memchr::memmem;
use serde_json::value::RawValue;
use zeroize::Zeroizing;

use super::other_keys::OtherKeys;
use super::query;
use crate::Secret;
use crate::gate::Reason;
use crate::http::head::tokens;

const FORM: &str = "application/x-www-form-urlencoded";
/// Longer than any key's name with every byte escaped.
const MAX_NAME: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BodyKind {
    Form,
    Json,
    Multipart,
}

/// Follows a form on its way out, and fails before the value of a key leaves.
pub(crate) struct FormWatch {
    keys: Arc<OtherKeys>,
    /// `None` within a value.
    name: Option<Vec<u8>>,
}

impl BodyKind {
    /// `None` for a body from which servers take no parameters.
    pub fn of(headers: &HeaderMap) -> Result<Option<BodyKind>, Reason> {
        let mut types = headers.get_all(CONTENT_TYPE).iter();
        let (stated, None) = (types.next(), types.next()) else {
            return Err(Reason::Malformed(
                "the request has several Content-Type headers",
            ));
        };
        let stated = stated
            .map_or(&[][..], |it| it.as_bytes())
            .to_ascii_lowercase();
        let has = |part: &str| memmem::find(&stated, part.as_bytes()).is_some();
        let kinds = [
            (FORM, BodyKind::Form),
            ("multipart/", BodyKind::Multipart),
            ("json", BodyKind::Json),
        ];
        let essence = |(name, _): &&(&str, _)| stated.trim_ascii().starts_with(name.as_bytes());
        let kind = kinds
            .iter()
            .find(essence)
            .or(kinds.last().filter(|(name, _)| has(name)));
        Ok(kind.map(|(_, kind)| *kind))
    }
}

/// The body with the secret in its field, if the guest sent that field in a form.
pub(super) fn fill(
    headers: &HeaderMap,
    body: &[u8],
    (field, secret): (&str, &Secret),
    keys: &OtherKeys,
) -> Result<Option<Zeroizing<Vec<u8>>>, Reason> {
    if tokens(headers, CONTENT_ENCODING.as_str()).any(|coding| coding != "identity") {
        return Err(Reason::Malformed(
            "a compressed body cannot be checked for `form_field`",
        ));
    }
    let other_key = match BodyKind::of(headers)? {
        Some(BodyKind::Form) => return Ok(fill_form(body, field, secret, keys)),
        Some(BodyKind::Json) => has_json_key(body, field, keys),
        Some(BodyKind::Multipart) => has_part(body, field, keys),
        None => false,
    };
    if other_key {
        return Err(Reason::OtherKey(field.into()));
    }
    Ok(None)
}

fn fill_form(
    body: &[u8],
    field: &str,
    secret: &Secret,
    keys: &OtherKeys,
) -> Option<Zeroizing<Vec<u8>>> {
    query::pairs(body).find(|(name, _)| keys.is_parameter(name))?;
    let has_field = query::pairs(body).any(|(name, _)| name == field);
    let added = has_field.then_some((field, secret));
    Some(query::edit(body, |name| keys.is_parameter(name), added))
}

/// A placeholder there opens no account, so it passes as it is.
fn has_json_key(body: &[u8], field: &str, keys: &OtherKeys) -> bool {
    struct Finder<'a>(&'a str, &'a OtherKeys);

    impl<'de> serde::de::Visitor<'de> for Finder<'_> {
        type Value = bool;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object")
        }

        // A map would keep only one of two equal keys.
        fn visit_map<A: serde::de::MapAccess<'de>>(self, mut map: A) -> Result<bool, A::Error> {
            let mut is_found = false;
            while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
                let value = value.get().trim_matches('"').as_bytes();
                is_found |= name.eq_ignore_ascii_case(self.0) && !self.1.is_placeholder(value);
            }
            Ok(is_found)
        }
    }

    if body
        .trim_ascii_start()
        .first()
        .is_none_or(|first| *first == b'[')
    {
        return false;
    }
    let mut reader = serde_json::Deserializer::from_slice(body);
    // What cannot be read here, a more lenient server might.
    serde::Deserializer::deserialize_map(&mut reader, Finder(field, keys)).unwrap_or(true)
}

/// Reads every line that could be a part's header, whatever the boundary.
fn has_part(body: &[u8], field: &str, keys: &OtherKeys) -> bool {
    let names_field = |line: &[u8]| {
        let start = line.get(..19).unwrap_or_default();
        start.eq_ignore_ascii_case(b"content-disposition")
            && line.split(|byte| *byte == b';').any(|part| {
                let plain = Vec::from_iter(
                    part.iter()
                        .copied()
                        .filter(|it| !b" \t\"'\\\r".contains(it)),
                );
                plain.eq_ignore_ascii_case(format!("name={field}").as_bytes())
            })
    };
    let mut lines = body.split(|byte| *byte == b'\n');
    while lines.any(names_field) {
        let mut value = lines
            .by_ref()
            .skip_while(|line| !line.trim_ascii().is_empty());
        if !value
            .nth(1)
            .is_some_and(|line| keys.is_placeholder(line.trim_ascii()))
        {
            return true;
        }
    }
    false
}

impl FormWatch {
    pub(super) fn new(keys: Arc<OtherKeys>) -> FormWatch {
        FormWatch {
            keys,
            name: Some(Vec::new()),
        }
    }

    pub fn see(&mut self, mut bytes: &[u8]) -> Result<(), Reason> {
        while let Some((&byte, rest)) = bytes.split_first() {
            let Some(name) = &mut self.name else {
                let Some(end) = memchr::memchr(b'&', bytes) else {
                    break;
                };
                (self.name, bytes) = (Some(Vec::new()), &bytes[end + 1..]);
                continue;
            };
            bytes = rest;
            match byte {
                b'&' => name.clear(),
                b'=' => {
                    let decoded = query::pairs(name).next().map(|(name, _)| name.into_owned());
                    if let Some(name) =
                        decoded.filter(|it| is_word(it) && self.keys.is_parameter(it))
                    {
                        return Err(Reason::OtherKey(name));
                    }
                    self.name = None;
                }
                // Servers skip the spaces before a name.
                b' ' | b'+' if name.is_empty() => {}
                _ if name.len() < MAX_NAME => name.push(byte),
                _ => self.name = None,
            }
        }
        Ok(())
    }
}

/// Tools such as curl call any upload a form, so a line of a script must not pass for a field.
fn is_word(name: &str) -> bool {
    let mut bytes = name.trim().bytes();
    bytes.all(|byte| byte.is_ascii_alphanumeric() || b"-_.[]".contains(&byte))
}

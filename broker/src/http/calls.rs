//! Finds the MCP or GraphQL calls in a request. What a server could read otherwise is refused.

use std::fmt;

use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_TYPE, UPGRADE};
use http::{Method, request};
use postern_netpolicy::{Dialect, Operation};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::head::has_token;
use super::{graphql, mcp};

pub(super) const MAX_BODY: usize = 8 << 20;
/// In one request, and so in one batch.
pub(super) const MAX_CALLS: usize = 100;
const MAX_KEYS: usize = 32;

/// Why a request cannot be judged, as the end of a sentence.
pub(crate) type Obstacle = String;

pub(crate) struct Reading {
    pub dialect: Dialect,
    /// Each once. None for a request that only opens a stream or ends a session.
    pub operations: Vec<Operation>,
    /// The ids of the MCP requests, which a refusal must repeat.
    pub ids: Vec<Box<RawValue>>,
    pub is_batch: bool,
}

/// A JSON object whose keys every parser reads alike: plain ASCII, and distinct however loosely
/// they are compared. Go's ignores case, and others keep the first or the last of two.
pub(super) struct Object<'a>(pub Vec<(&'a str, &'a RawValue)>);

/// One object, or an array of them.
pub(super) struct Batch<'a> {
    pub objects: Vec<Object<'a>>,
    pub is_array: bool,
}

/// By the first of `dialects` in which it can be read. No body can be read in both.
pub(crate) fn read(
    dialects: &[Dialect],
    head: &request::Parts,
    body: &[u8],
) -> Result<Reading, Obstacle> {
    if head.headers.contains_key(UPGRADE) {
        return Err("the calls inside a WebSocket would go unread; send them by POST".into());
    }
    match head.method {
        Method::POST => check_type(head)?,
        Method::GET | Method::HEAD | Method::DELETE | Method::OPTIONS if body.is_empty() => {}
        _ => return Err("a call with a body must be a POST".into()),
    }
    let body = str::from_utf8(body).map_err(|_| "its body is not UTF-8")?;
    let mut outcome = Err(Obstacle::new());
    // GraphQL first, since it alone has calls in a URL.
    for dialect in dialects.iter().rev() {
        outcome = match dialect {
            Dialect::Mcp => mcp::read(head, body),
            Dialect::GraphQl => graphql::read(head, body),
        };
        if outcome.is_ok() || head.method != Method::POST {
            break;
        }
    }
    let mut reading = outcome?;
    reading.operations.sort_unstable();
    reading.operations.dedup();
    if reading.operations.len() > MAX_CALLS {
        return Err(format!("it makes more than {MAX_CALLS} calls"));
    }
    Ok(reading)
}

fn check_type(head: &request::Parts) -> Result<(), Obstacle> {
    if head.headers.contains_key(CONTENT_ENCODING) {
        return Err("its body is compressed".into());
    }
    let mut types = head.headers.get_all(CONTENT_TYPE).iter();
    let stated = types
        .next()
        .and_then(|it| it.to_str().ok())
        .unwrap_or_default()
        .to_ascii_lowercase();
    let parts = Vec::from_iter(stated.split(';').map(str::trim));
    // It would be removed on the way, and some servers read an untyped body as a form.
    let is_hop_by_hop = has_token(&head.headers, CONNECTION, CONTENT_TYPE.as_str());
    match (&parts[..], types.next()) {
        (
            ["application/json"] | ["application/json", "charset=utf-8" | "charset=\"utf-8\""],
            None,
        ) if !is_hop_by_hop => Ok(()),
        _ => Err("its Content-Type must be application/json, in UTF-8".into()),
    }
}

impl Reading {
    pub fn empty(dialect: Dialect) -> Reading {
        Reading {
            dialect,
            operations: Vec::new(),
            ids: Vec::new(),
            is_batch: false,
        }
    }
}

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Result<Object<'a>, Obstacle> {
        serde_json::from_str(text).map_err(unreadable)
    }

    /// `None` also for a null.
    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        let entry = self.0.iter().find(|(own, _)| *own == key);
        entry
            .map(|(_, value)| *value)
            .filter(|it| it.get() != "null")
    }

    pub fn text(&self, key: &str) -> Result<Option<String>, Obstacle> {
        let parse = |value: &RawValue| {
            serde_json::from_str(value.get())
                .map_err(|_| format!("its `{key}` is not a valid string"))
        };
        self.get(key).map(parse).transpose()
    }

    pub fn check_keys(&self, known: &[&str]) -> Result<(), Obstacle> {
        match self.0.iter().find(|(key, _)| !known.contains(key)) {
            Some((key, _)) => Err(format!(
                "it has the key `{key:.40}`, and only {} are understood",
                known.join(", ")
            )),
            None => Ok(()),
        }
    }
}

impl<'a> Batch<'a> {
    pub fn parse(text: &'a str) -> Result<Batch<'a>, Obstacle> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let batch = reader.deserialize_any(BatchVisitor);
        batch
            .and_then(|it| reader.end().map(|()| it))
            .map_err(unreadable)
    }
}

/// The parser's own message could quote the body, which the log must not hold.
fn unreadable(error: serde_json::Error) -> Obstacle {
    format!(
        "its JSON is invalid at column {}, or has a key that is repeated, escaped or not ASCII, or over {MAX_KEYS} keys or {MAX_CALLS} calls",
        error.column()
    )
}

/// A key without what some parser ignores in one.
pub(super) fn loose(key: &str) -> impl Iterator<Item = u8> {
    key.bytes()
        .filter(u8::is_ascii_alphanumeric)
        .map(|byte| byte.to_ascii_lowercase())
}

struct ObjectVisitor;
struct BatchVisitor;

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Object<'a>, D::Error> {
        deserializer.deserialize_map(ObjectVisitor)
    }
}

impl<'a> Visitor<'a> for ObjectVisitor {
    type Value = Object<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Object<'a>, A::Error> {
        let mut entries: Vec<(&str, &RawValue)> = Vec::new();
        // Only a key without escapes can be borrowed.
        while let Some((key, value)) = map.next_entry::<&str, _>()? {
            let is_repeated = entries
                .iter()
                .any(|(earlier, _)| loose(earlier).eq(loose(key)));
            if is_repeated
                || !key.bytes().all(|byte| byte.is_ascii_graphic())
                || entries.len() == MAX_KEYS
            {
                return Err(A::Error::custom("an ambiguous key"));
            }
            entries.push((key, value));
        }
        Ok(Object(entries))
    }
}

impl<'a> Visitor<'a> for BatchVisitor {
    type Value = Batch<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object, or an array of objects")
    }

    fn visit_map<A: MapAccess<'a>>(self, map: A) -> Result<Batch<'a>, A::Error> {
        Ok(Batch {
            objects: vec![ObjectVisitor.visit_map(map)?],
            is_array: false,
        })
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Batch<'a>, A::Error> {
        let mut objects = Vec::new();
        while objects.len() <= MAX_CALLS
            && let Some(object) = items.next_element()?
        {
            objects.push(object);
        }
        if !(1..=MAX_CALLS).contains(&objects.len()) {
            return Err(A::Error::custom("an empty or long batch"));
        }
        Ok(Batch {
            objects,
            is_array: true,
        })
    }
}

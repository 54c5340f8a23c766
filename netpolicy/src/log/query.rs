//! Which records a search is for.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, Utc};
use memchr::memmem;
use postern_common::names::Qualified;
use serde::{Deserialize, Serialize};

use crate::{Attribution, Host, NamePattern, Record, Verdict};

/// No string can hold these, since its quotes are escaped.
const SECRET_FIELD: &[u8] = b"\"secret\":\"";
const DENIED_FIELD: &[u8] = b"\"verdict\":\"deny\"";

/// A record must meet all that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogQuery {
    /// `None` for all.
    pub sandboxes: Option<HashSet<String>>,
    /// This owner's sandboxes count as listed too.
    pub and_those_of: Option<String>,
    pub owner: Option<String>,
    pub key: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// A name, a wildcard as in a rule, or an address, as [`LogQuery::parse_host`] spells it.
    pub host: Option<String>,
    /// Of any owner, unless it is `OWNER/NAME`.
    pub secret: Option<String>,
    /// Part of the target or the rule, in the same case.
    pub text: Option<String>,
    /// Only records whose verdict is `deny`.
    pub denied: bool,
    /// Only records of this time or later.
    pub since: Option<DateTime<Utc>>,
    /// Only earlier ones.
    pub until: Option<DateTime<Utc>>,
    /// Only the newest so many. There are never more than [`LogQuery::MAX_RECORDS`].
    pub limit: Option<usize>,
}

impl LogQuery {
    /// More than one sandbox can hold under the default bounds.
    pub const MAX_RECORDS: usize = 200_000;

    pub fn parse_host(text: &str) -> Option<String> {
        match text.parse() {
            Ok(Host::Address(address)) => Some(address.to_string()),
            _ => NamePattern::parse(text).map(|names| names.to_string()),
        }
    }

    pub fn matches(&self, record: &Record) -> bool {
        let attribution = record.attribution.as_deref();
        self.takes_sandbox(
            self.lists(&record.sandbox),
            attribution.map(|it| &*it.owner),
        ) && self.takes_attribution(attribution)
            && self.takes_time(record.time)
            && (!self.denied || record.verdict == Verdict::Deny)
            && self.takes_secrets(record.secret.as_deref().unwrap_or_default())
            && self.takes_content(record)
    }

    pub(super) fn lists(&self, sandbox: &str) -> bool {
        self.sandboxes
            .as_ref()
            .is_some_and(|ids| ids.contains(sandbox))
    }

    pub(super) fn takes_sandbox(&self, is_listed: bool, owner: Option<&str>) -> bool {
        let is_of = |wanted: &String| owner == Some(wanted);
        (self.sandboxes.is_none() || is_listed || self.and_those_of.as_ref().is_some_and(is_of))
            && self.owner.as_ref().is_none_or(is_of)
    }

    pub(super) fn needs_attribution(&self) -> bool {
        self.key.is_some() || !self.labels.is_empty()
    }

    pub(super) fn takes_attribution(&self, attribution: Option<&Attribution>) -> bool {
        let has_label = |(key, value)| attribution.and_then(|it| it.labels.get(key)) == Some(value);
        (self.key.is_none() || self.key.as_ref() == attribution.and_then(|it| it.key.as_ref()))
            && self.labels.iter().all(has_label)
    }

    pub(super) fn takes_time(&self, time: DateTime<Utc>) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time < until)
    }

    /// Text that each matching line has, so that no other need be parsed.
    pub(super) fn needle(&self) -> Option<&[u8]> {
        let host = self
            .host
            .as_ref()
            .and_then(|it| it.trim_end_matches('.').rsplit('*').next());
        let secret = self.secret.as_ref().map(|_| SECRET_FIELD);
        let is_verbatim = |text: &&String| !text.contains(['"', '\\']);
        secret
            .or(self.text.as_ref().filter(is_verbatim).map(String::as_bytes))
            .or(host.map(str::as_bytes))
            .or(self.denied.then_some(DENIED_FIELD))
    }

    /// Judges its secrets and its verdict without parsing it.
    pub(super) fn takes_line(&self, line: &[u8], from_needle: &[u8]) -> bool {
        let secrets = from_needle
            .strip_prefix(SECRET_FIELD)
            .and_then(|it| it.split(|byte| *byte == b'"').next());
        self.takes_secrets(
            secrets
                .and_then(|it| str::from_utf8(it).ok())
                .unwrap_or_default(),
        ) && (!self.denied || memmem::find(line, DENIED_FIELD).is_some())
    }

    pub(super) fn needs_content(&self) -> bool {
        self.host.is_some() || self.text.is_some()
    }

    pub(super) fn takes_content(&self, record: &Record) -> bool {
        let has = |text: &String| record.target.contains(text) || record.rule.contains(text);
        self.text.as_ref().is_none_or(has) && self.takes_host(record)
    }

    fn takes_host(&self, record: &Record) -> bool {
        let Some(wanted) = &self.host else {
            return true;
        };
        let is_address = |address: std::net::IpAddr| address.to_string() == *wanted;
        record.address.is_some_and(is_address)
            || match record.host() {
                Some(Host::Name(name)) if wanted.contains('*') => {
                    NamePattern::parse(wanted).is_some_and(|it| it.matches(&name))
                }
                Some(Host::Name(name)) => name.as_str() == wanted.trim_end_matches('.'),
                Some(Host::Address(address)) => is_address(address),
                None => false,
            }
    }

    fn takes_secrets(&self, secrets: &str) -> bool {
        let Some(wanted) = &self.secret else {
            return true;
        };
        secrets
            .split(',')
            .any(|secret| match wanted.split_once('/') {
                Some((owner, name)) => *Qualified::new(owner, name) == *secret,
                None => secret.rsplit('/').next() == Some(wanted),
            })
    }
}

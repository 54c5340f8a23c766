//! What outlasts a restart of a secret's minted tokens, and what the nodes of a cluster share.

use std::net::IpAddr;
use std::time::Duration;

use chrono::Utc;
use postern_netpolicy::Destination;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Secret;

const FORMAT: u32 = 1;
/// A node may still have the secret's last value, and must not displace the new one's successor.
const MAX_ORIGINS: usize = 4;
const MAX_TOKEN_BYTES: usize = 64 << 10;
/// What a token takes besides its value, roughly.
const OVERHEAD_BYTES: usize = 512;
/// A token from further in the future was stamped by a clock that is wrong, so its age is unknown.
const MAX_SKEW_MS: i64 = 60_000;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    /// The latest first.
    origins: Vec<Origin>,
}

/// All that stems from one value of the secret.
#[derive(Default, Serialize, Deserialize)]
struct Origin {
    fingerprint: String,
    /// The refresh token that has taken the value's place.
    successor: Option<Text>,
    /// The latest first.
    tokens: Vec<AccessToken>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct AccessToken {
    /// A fingerprint of the request that bought it.
    request: String,
    value: Text,
    /// The addresses that were asked, and whether each was the host's own.
    tried: Vec<(IpAddr, bool)>,
    asked_at_ms: i64,
    lasts: Duration,
}

struct Text(Secret);

impl Record {
    /// With the value that has this fingerprint as the current one.
    pub fn read(content: Option<&[u8]>, fingerprint: &str) -> Result<Record, String> {
        let mut origins = Vec::new();
        if let Some(content) = content {
            let stored = serde_json::from_slice::<Record>(content).ok();
            let stored = stored.filter(|record| record.format == FORMAT);
            let stored = stored.ok_or("its stored tokens need a newer Postern")?;
            origins = stored.origins;
        }
        let known = origins.iter().position(|it| it.fingerprint == fingerprint);
        let current = known.map(|index| origins.remove(index));
        origins.truncate(MAX_ORIGINS - 1);
        origins.insert(0, current.unwrap_or_default());
        origins[0].fingerprint = fingerprint.into();
        Ok(Record {
            format: FORMAT,
            origins,
        })
    }

    /// The same record, padded to the size that a new refresh token and access token can give it.
    pub fn with_room(&self) -> Secret {
        // JSON can double a token's length.
        let padding = vec![b' '; 4 * Secret::MAX_BYTES + 2 * OVERHEAD_BYTES];
        Secret::of([self.to_secret().expose(), &padding].concat())
    }

    pub fn to_secret(&self) -> Secret {
        Secret::of(serde_json::to_vec(self).expect("it has no map"))
    }

    pub fn successor(&self) -> Option<&Secret> {
        self.origins[0].successor.as_ref().map(|text| &text.0)
    }

    pub fn set_successor(&mut self, token: Secret) {
        self.origins[0].successor = Some(Text(token));
    }

    pub fn token(&self, request: &str) -> Option<&AccessToken> {
        let mut tokens = self.origins[0].tokens.iter();
        tokens.find(|token| token.request == request && !token.left().is_zero())
    }

    pub fn add_token(&mut self, token: AccessToken) {
        let tokens = &mut self.origins[0].tokens;
        tokens.retain(|other| other.request != token.request && !other.left().is_zero());
        tokens.insert(0, token);
        let mut bytes = 0;
        for origin in &mut self.origins {
            origin.tokens.retain(|token| {
                bytes += token.value().expose().len() + OVERHEAD_BYTES;
                bytes <= MAX_TOKEN_BYTES
            });
        }
    }
}

impl AccessToken {
    /// `lasts` is the time from now until it is to be renewed.
    pub fn new(request: String, value: &Secret, tried: &[Destination], lasts: Duration) -> Self {
        AccessToken {
            request,
            value: Text(Secret::of(value.expose())),
            tried: tried.iter().map(|it| (it.ip, it.host_owned)).collect(),
            asked_at_ms: Utc::now().timestamp_millis(),
            lasts,
        }
    }

    pub fn value(&self) -> &Secret {
        &self.value.0
    }

    pub fn tried(&self) -> Vec<Destination> {
        let address = |&(ip, host_owned)| Destination { ip, host_owned };
        self.tried.iter().map(address).collect()
    }

    /// Until it is to be renewed.
    pub fn left(&self) -> Duration {
        let now_ms = Utc::now().timestamp_millis();
        let age_ms = now_ms.saturating_sub(self.asked_at_ms);
        if age_ms < -MAX_SKEW_MS {
            return Duration::ZERO;
        }
        let age = Duration::from_millis(age_ms.try_into().unwrap_or(0));
        self.lasts.saturating_sub(age)
    }
}

/// Tokens come from JSON, so they are UTF-8.
impl Serialize for Text {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&String::from_utf8_lossy(self.0.expose()))
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Text, D::Error> {
        String::deserialize(from).map(|text| Text(Secret::of(text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reread(record: &Record, fingerprint: &str) -> Record {
        Record::read(Some(record.to_secret().expose()), fingerprint).unwrap()
    }

    #[test]
    fn a_node_with_an_outdated_value_does_not_displace_the_new_one_s_successor() {
        let mut record = Record::read(None, "new").unwrap();
        record.set_successor(Secret::of("of the new"));
        let mut outdated = reread(&record, "old");
        assert!(outdated.successor().is_none());
        outdated.set_successor(Secret::of("of the old"));
        let record = reread(&outdated, "new");
        assert_eq!(record.successor().unwrap().expose(), b"of the new");
    }

    #[test]
    fn a_record_stays_small_and_keeps_the_latest_token() {
        let large = || Secret::of(vec![b'x'; 16 << 10]);
        let mut record = Record::read(None, "").unwrap();
        for number in (0..40).map(|number| number.to_string()) {
            record = reread(&record, &number[..1]);
            record.set_successor(large());
            let lasts = Duration::from_secs(3600);
            record.add_token(AccessToken::new(number.clone(), &large(), &[], lasts));
            assert!(record.token(&number).is_some());
            assert!(record.to_secret().expose().len() < 130 << 10);
        }
    }
}

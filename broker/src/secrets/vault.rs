//! Reads a value from the KV engine, version 1 or 2, of Vault or OpenBao.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use http::{Request, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Secret, read_file};
use crate::Broker;
use crate::call::Chooser;
use crate::credentials::sensitive;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VaultSource {
    /// Of the entry, such as `https://vault.example.com:8200/v1/secret/data/github`.
    pub url: String,
    pub field: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Read in place of a stored token, as Vault Agent writes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_file: Option<PathBuf>,
    /// With 0, every request asks Vault.
    #[serde(default)]
    pub cache_seconds: u32,
}

#[derive(Default)]
pub(crate) struct VaultCache(Mutex<Vec<Cached>>);

struct Cached {
    source: VaultSource,
    token: Secret,
    value: Secret,
    until: Instant,
}

impl VaultSource {
    pub(super) async fn read(&self, broker: &Broker, stored_token: Secret) -> io::Result<Secret> {
        let token = match &self.token_file {
            Some(path) => (read_file(path).await)
                .map_err(|error| io::Error::other(format!("its token file: {error}")))?,
            None => stored_token,
        };
        if let Some(value) = broker.vault_cache.get(self, &token) {
            return Ok(value);
        }
        let value = self.fetch(broker, &token).await?;
        if self.cache_seconds > 0 {
            let mut entries = broker.vault_cache.0.lock();
            entries.retain(|entry| entry.source != *self);
            entries.push(Cached {
                source: self.clone(),
                token,
                value: Secret::of(value.expose()),
                until: Instant::now() + Duration::from_secs(self.cache_seconds.into()),
            });
        }
        Ok(value)
    }

    async fn fetch(&self, broker: &Broker, token: &Secret) -> io::Result<Secret> {
        let token =
            sensitive(&[token.expose()]).ok_or(io::Error::other("the token is not text"))?;
        let mut request = Request::get(&self.url).header("x-vault-token", token);
        if let Some(namespace) = &self.namespace {
            request = request.header("x-vault-namespace", namespace);
        }
        // An admin chose the server, and it is usually an internal one.
        let (status, reply) = broker
            .call(request, Secret::of(""), Chooser::Admin, |_| true)
            .await?;
        let problem = match (status, field_of(&reply, &self.field)) {
            (StatusCode::OK, Some(value)) => return Ok(Secret::from_text(value.as_bytes())),
            (StatusCode::OK, None) => {
                format!("the entry has no text in the field {:?}", self.field)
            }
            (StatusCode::NOT_FOUND, _) => {
                "there is no such entry; under KV version 2, `data/` follows the mount".into()
            }
            (StatusCode::FORBIDDEN, _) => "the token has expired, or may not read the entry".into(),
            (other, _) => format!("it answered {other}"),
        };
        Err(io::Error::other(problem))
    }
}

impl VaultCache {
    fn get(&self, source: &VaultSource, token: &Secret) -> Option<Secret> {
        let mut entries = self.0.lock();
        let now = Instant::now();
        entries.retain(|entry| entry.until > now);
        let is_same = |entry: &&Cached| entry.source == *source && entry.token.0 == token.0;
        Some(Secret::of(entries.iter().find(is_same)?.value.expose()))
    }
}

fn field_of<'a>(reply: &'a Value, field: &str) -> Option<&'a str> {
    let data = &reply["data"];
    let is_version_2 = data["metadata"].is_object() && data["data"].is_object();
    let entry = if is_version_2 { &data["data"] } else { data };
    entry[field].as_str()
}

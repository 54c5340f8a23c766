//! Secrets as the broker needs them: in memory, each bound to its hosts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use futures_util::future::BoxFuture;
use postern_broker::{Secret, SecretError, SecretSource, StoredSecret};
use postern_netpolicy::Hostname;
use postern_store::{SecretRow, Store};
use zeroize::Zeroizing;

use crate::names::check_name;
use crate::{Context, Error, Host, Result, lock};

const MOST_HOSTS: usize = 100;

pub struct Secrets {
    store: Arc<Store>,
    rows: Mutex<BTreeMap<String, (SecretRow, Arc<SecretSource>)>>,
    /// Keeps the database and `rows` in the same order of changes.
    writing: tokio::sync::Mutex<()>,
}

/// Everything about a secret but its value.
pub struct SecretListing {
    pub name: String,
    pub hosts: Vec<String>,
    pub source: SecretSource,
    pub updated_at: DateTime<Utc>,
}

impl Host {
    /// Creates or replaces a secret, if it can be read. The next request of every sandbox uses it.
    /// `sealed` is the value, or Vault's token, or empty.
    pub async fn set_secret(
        &self,
        name: &str,
        hosts: &[String],
        source: SecretSource,
        sealed: Zeroizing<Vec<u8>>,
    ) -> Result<()> {
        check_name("secret", name)?;
        if !(1..=MOST_HOSTS).contains(&hosts.len()) {
            return Err(Error::Invalid(format!(
                "a secret needs 1 to {MOST_HOSTS} hosts that it may be sent to, such as \
                 api.example.com"
            )));
        }
        check_source(&source, !sealed.is_empty()).map_err(|fault| Error::Invalid(fault.into()))?;
        let row = SecretRow {
            name: name.to_owned(),
            hosts: hosts.iter().map(|h| canonical(h)).collect::<Result<_>>()?,
            source: serde_json::to_string(&source).context("cannot describe the source")?,
            value: sealed,
            updated_at: Utc::now(),
        };
        let source = Arc::new(source);
        let trial = self.broker.read_secret(stored(&row, &source)).await;
        trial.map_err(|fault| Error::Invalid(format!("the secret's value {fault}")))?;
        let _writing = self.secrets.writing.lock().await;
        self.secrets.put(row, source).await
    }
}

impl Secrets {
    pub(crate) async fn load(store: Arc<Store>) -> Result<Secrets> {
        let mut rows = BTreeMap::new();
        for row in store.secrets().await? {
            let source = serde_json::from_str(&row.source);
            let source = source.context("a secret's source needs a newer Postern")?;
            rows.insert(row.name.clone(), (row, source));
        }
        Ok(Secrets {
            store,
            rows: Mutex::new(rows),
            writing: tokio::sync::Mutex::new(()),
        })
    }

    async fn put(&self, row: SecretRow, source: Arc<SecretSource>) -> Result<()> {
        self.store.put_secret(&row).await?;
        lock(&self.rows).insert(row.name.clone(), (row, source));
        Ok(())
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.store.delete_secret(name).await?;
        match lock(&self.rows).remove(name) {
            Some(_) => Ok(()),
            None => Err(Error::NotFound(format!(
                "secret {name:?} was not found; `postern secret ls` lists the ones that exist"
            ))),
        }
    }

    pub fn list(&self) -> Vec<SecretListing> {
        let listing = |(row, source): &(SecretRow, Arc<SecretSource>)| SecretListing {
            name: row.name.clone(),
            hosts: row.hosts.clone(),
            source: (**source).clone(),
            updated_at: row.updated_at,
        };
        lock(&self.rows).values().map(listing).collect()
    }

    pub fn contains(&self, name: &str) -> bool {
        lock(&self.rows).contains_key(name)
    }

    fn successor(&self, name: &str, old: &Secret, new: &Secret) -> Option<SecretRow> {
        let rows = lock(&self.rows);
        let (row, source) = rows.get(name)?;
        (**source == SecretSource::Store && *row.value == old.expose()).then(|| SecretRow {
            name: row.name.clone(),
            hosts: row.hosts.clone(),
            source: row.source.clone(),
            value: new.expose().to_vec().into(),
            updated_at: Utc::now(),
        })
    }
}

impl postern_broker::Secrets for Secrets {
    fn get(&self, name: &str, host: &Hostname) -> std::result::Result<StoredSecret, SecretError> {
        let rows = lock(&self.rows);
        let (row, source) = rows.get(name).ok_or(SecretError::Missing)?;
        if !row.hosts.iter().any(|pattern| covers(pattern, host)) {
            return Err(SecretError::NotForHost);
        }
        Ok(stored(row, source))
    }

    fn renew<'a>(&'a self, name: &'a str, old: &'a Secret, new: &'a Secret) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            let _writing = self.writing.lock().await;
            let Some(row) = self.successor(name, old, new) else {
                tracing::warn!("secret {name} has a new refresh token, which only memory holds");
                return false;
            };
            let kept = self.put(row, Arc::default()).await;
            kept.inspect_err(|error| tracing::error!("cannot store secret {name} anew: {error}"))
                .is_ok()
        })
    }
}

fn stored(row: &SecretRow, source: &Arc<SecretSource>) -> StoredSecret {
    StoredSecret {
        source: source.clone(),
        sealed: Secret::new(row.value.clone()),
    }
}

fn check_source(source: &SecretSource, has_value: bool) -> std::result::Result<(), &'static str> {
    let file = match source {
        SecretSource::Store => return Ok(()),
        SecretSource::File { path } => Some(path),
        SecretSource::Vault(vault) => {
            let has_scheme = ["https://", "http://"]
                .iter()
                .any(|scheme| vault.url.starts_with(scheme));
            if !has_scheme || !vault.url.contains("/v1/") || vault.url.contains(['@', '#']) {
                return Err(
                    "write Vault's URL like https://vault.example.com:8200/v1/secret/data/NAME",
                );
            }
            vault.token_file.as_ref()
        }
    };
    match (file, has_value) {
        (Some(path), _) if path.is_relative() => Err("a file's path must be absolute"),
        (Some(_), true) => Err("give a file or a value, not both"),
        (None, false) => Err("Vault needs a token, or a file that holds one"),
        _ => Ok(()),
    }
}

/// A name, or `*.` and a name, spelled as policies spell it.
fn canonical(pattern: &str) -> Result<String> {
    let (prefix, name) = match pattern.strip_prefix("*.") {
        Some(suffix) => ("*.", suffix),
        None => ("", pattern),
    };
    match name.parse::<Hostname>() {
        Ok(name) => Ok(format!("{prefix}{name}")),
        Err(_) => Err(Error::Invalid(format!(
            "{pattern:?} is not a host name; write it like api.example.com or *.example.com, \
             with no scheme, port or path"
        ))),
    }
}

fn covers(pattern: &str, host: &Hostname) -> bool {
    match pattern.strip_prefix('*') {
        Some(dotted_suffix) => host.as_str().ends_with(dotted_suffix),
        None => host.as_str() == pattern,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_match_as_they_do_in_policies() {
        let covered =
            |pattern, host: &str| covers(&canonical(pattern).unwrap(), &host.parse().unwrap());
        assert!(covered("API.Example.Test.", "api.example.test"));
        assert!(covered("*.example.test", "a.b.example.test"));
        assert!(!covered("*.example.test", "example.test"));
        assert!(!covered("*.example.test", "badexample.test"));
        assert!(!covered("example.test", "a.example.test"));
    }

    #[test]
    fn a_host_is_only_a_name() {
        for pattern in [
            "*",
            "",
            "https://a.example.test",
            "a.example.test:443",
            "a b",
        ] {
            assert!(canonical(pattern).is_err(), "{pattern}");
        }
    }
}

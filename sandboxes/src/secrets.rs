//! Secrets as the broker needs them: in memory, each bound to its hosts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use postern_broker::{Secret, SecretError};
use postern_netpolicy::Hostname;
use postern_store::{SecretRow, Store};
use zeroize::Zeroizing;

use crate::names::check_name;
use crate::{Error, Result, lock};

const LONGEST_VALUE: usize = 16 * 1024;
const MOST_HOSTS: usize = 100;

pub struct Secrets {
    store: Arc<Store>,
    rows: Mutex<BTreeMap<String, SecretRow>>,
    /// Keeps the database and `rows` in the same order of changes.
    writing: tokio::sync::Mutex<()>,
}

/// Everything about a secret but its value.
pub struct SecretListing {
    pub name: String,
    pub hosts: Vec<String>,
    pub updated_at: DateTime<Utc>,
}

impl Secrets {
    pub(crate) async fn load(store: Arc<Store>) -> Result<Secrets> {
        let rows = store.secrets().await?.into_iter();
        Ok(Secrets {
            store,
            rows: Mutex::new(rows.map(|row| (row.name.clone(), row)).collect()),
            writing: tokio::sync::Mutex::new(()),
        })
    }

    /// Creates or replaces a secret. The next request of every sandbox uses it.
    pub async fn set(&self, name: &str, hosts: &[String], value: Zeroizing<Vec<u8>>) -> Result<()> {
        check_name("secret", name)?;
        check_value(&value)?;
        if !(1..=MOST_HOSTS).contains(&hosts.len()) {
            return Err(Error::Invalid(format!(
                "a secret needs 1 to {MOST_HOSTS} hosts that it may be sent to, such as \
                 api.example.com"
            )));
        }
        let row = SecretRow {
            name: name.to_owned(),
            hosts: hosts.iter().map(|h| canonical(h)).collect::<Result<_>>()?,
            value,
            updated_at: Utc::now(),
        };
        let _writing = self.writing.lock().await;
        self.store.put_secret(&row).await?;
        lock(&self.rows).insert(row.name.clone(), row);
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
        let listing = |row: &SecretRow| SecretListing {
            name: row.name.clone(),
            hosts: row.hosts.clone(),
            updated_at: row.updated_at,
        };
        lock(&self.rows).values().map(listing).collect()
    }

    pub fn contains(&self, name: &str) -> bool {
        lock(&self.rows).contains_key(name)
    }
}

impl postern_broker::Secrets for Secrets {
    fn get(&self, name: &str, host: &Hostname) -> std::result::Result<Secret, SecretError> {
        let rows = lock(&self.rows);
        let row = rows.get(name).ok_or(SecretError::Missing)?;
        if !row.hosts.iter().any(|pattern| covers(pattern, host)) {
            return Err(SecretError::NotForHost);
        }
        Ok(Secret::new(row.value.clone()))
    }
}

fn check_value(value: &[u8]) -> Result<()> {
    let fault = if value.is_empty() {
        "is empty"
    } else if value.len() > LONGEST_VALUE {
        "is longer than 16 KiB"
    } else if value.iter().any(u8::is_ascii_control) {
        "has a line break or another control character, which no header can carry"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "the secret's value {fault}; give the key alone, on one line"
    )))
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

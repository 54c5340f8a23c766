//! Secrets, and the places that their values are read from.

mod vault;

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use postern_netpolicy::Hostname;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::Broker;
pub(crate) use vault::VaultCache;
pub use vault::VaultSource;

/// Deliberately lacks `Debug`, `Display`, `Clone` and `Serialize`.
pub struct Secret(Zeroizing<Vec<u8>>);

/// Where a value comes from. It holds nothing secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub enum SecretSource {
    #[default]
    Store,
    File {
        path: PathBuf,
    },
    Vault(VaultSource),
}

pub struct StoredSecret {
    pub source: Arc<SecretSource>,
    /// The value itself, or Vault's token, or nothing.
    pub sealed: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretError {
    #[error("is not set")]
    Missing,
    #[error("was not set for this host")]
    NotForHost,
    /// A guest reads this, so it names no path, server or value.
    #[error("{0}")]
    Unavailable(String),
}

pub trait Secrets: Send + Sync {
    /// Asked on every request, so it must answer from memory.
    fn get(&self, name: &str, host: &Hostname) -> Result<StoredSecret, SecretError>;

    /// As `get`, for a header rule, which may also use a secret that was set for no host.
    fn get_for_header(&self, name: &str, host: &Hostname) -> Result<StoredSecret, SecretError> {
        self.get(name, host)
    }

    /// Waits until no other node is renewing this secret's OAuth tokens. A guest reads the error.
    fn lock_tokens<'a>(
        &'a self,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Box<dyn StoredTokens>, String>>;
}

/// What is stored of a secret's OAuth tokens. No other node renews them until this is dropped.
pub trait StoredTokens: Send + Sync {
    fn content(&self) -> Option<&[u8]>;

    /// Durably. False if the secret was deleted, or the content replaced, meanwhile.
    fn replace<'a>(&'a self, content: &'a Secret) -> BoxFuture<'a, Result<bool, String>>;
}

impl Secret {
    pub const MAX_BYTES: usize = 16 * 1024;

    pub fn new(value: Zeroizing<Vec<u8>>) -> Secret {
        Secret(value)
    }

    /// Wiping covers this buffer only, so keep copies short-lived.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Whether it is text of a fitting size.
    pub fn check(&self) -> Result<(), SecretError> {
        let fault = if self.0.is_empty() {
            "is empty"
        } else if self.0.len() > Secret::MAX_BYTES {
            "is longer than 16 KiB"
        } else if (self.0.iter()).any(|byte| byte.is_ascii_control() && !b"\t\n".contains(byte)) {
            "has a control character"
        } else {
            return Ok(());
        };
        let remedy = "give the key alone, as UTF-8 text";
        Err(SecretError::Unavailable(format!("{fault}; {remedy}")))
    }

    /// Whether ordinary data could hold it by chance, as it does a word or a number.
    pub fn is_short(&self) -> bool {
        let digits = self.0.iter().filter(|byte| byte.is_ascii_digit()).count();
        self.0.len() < 8 || (self.0.len() < 16 && (digits == 0 || digits == self.0.len()))
    }

    /// Without the byte-order mark, the carriage returns and the last line end of an editor.
    pub fn from_text(text: &[u8]) -> Secret {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let end = text.iter().rposition(|byte| !b"\r\n".contains(byte));
        let text = &text[..end.map_or(0, |last| last + 1)];
        let mut value = Zeroizing::new(Vec::with_capacity(text.len()));
        for line in text.split_inclusive(|byte| *byte == b'\n') {
            match line.strip_suffix(b"\r\n") {
                Some(line) => value.extend(line.iter().chain(b"\n")),
                None => value.extend(line),
            }
        }
        Secret(value)
    }

    pub(crate) fn of(bytes: impl Into<Vec<u8>>) -> Secret {
        Secret(Zeroizing::new(bytes.into()))
    }
}

impl Broker {
    /// The value as of now, wherever it is kept.
    pub async fn read_secret(&self, stored: StoredSecret) -> Result<Secret, SecretError> {
        let value =
            match &*stored.source {
                SecretSource::Store => stored.sealed,
                SecretSource::File { path } => read_file(path).await.map_err(|error| {
                    SecretError::Unavailable(format!("cannot be read from its file: {error}"))
                })?,
                SecretSource::Vault(vault) => Box::pin(vault.read(self, stored.sealed))
                    .await
                    .map_err(|error| {
                        SecretError::Unavailable(format!("cannot be read from Vault: {error}"))
                    })?,
            };
        value.check()?;
        Ok(value)
    }
}

async fn read_file(path: &Path) -> io::Result<Secret> {
    let path = path.to_owned();
    let read = move || {
        // Opening a pipe would otherwise wait for a writer.
        let mut options = std::fs::File::options();
        let file = options
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Zeroizing::new(Vec::with_capacity(2 * Secret::MAX_BYTES));
        file.take(2 * Secret::MAX_BYTES as u64)
            .read_to_end(&mut bytes)?;
        Ok(Secret::of(Secret::from_text(&bytes).expose().trim_ascii()))
    };
    tokio::task::spawn_blocking(read).await?
}

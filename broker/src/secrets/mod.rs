//! Secrets, and the places that their values are read from.

mod read;
mod secret;
mod vault;

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use postern_netpolicy::Hostname;
use serde::{Deserialize, Serialize};

pub use secret::{Secret, SecretError};
pub(crate) use vault::VaultCache;
pub use vault::VaultSource;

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

pub trait Secrets: Send + Sync {
    /// Asked on every request, so it must answer from memory.
    fn get(&self, name: &str, host: &Hostname) -> Result<StoredSecret, SecretError>;

    /// As `get`, for a header rule, which may also use a secret that was set for no host.
    fn get_for_header(&self, name: &str, host: &Hostname) -> Result<StoredSecret, SecretError> {
        self.get(name, host)
    }

    /// Waits until no other node is renewing this secret's minted tokens. A guest reads the error.
    fn lock_tokens<'a>(
        &'a self,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Box<dyn StoredTokens>, String>>;
}

/// What is stored of a secret's minted tokens. No other node renews them until this is dropped.
pub trait StoredTokens: Send + Sync {
    fn content(&self) -> Option<&[u8]>;

    /// Durably. False if the secret was deleted, or the content replaced, meanwhile.
    fn replace<'a>(&'a self, content: &'a Secret) -> BoxFuture<'a, Result<bool, String>>;
}

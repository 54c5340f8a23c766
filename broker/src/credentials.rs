//! Secrets, and how a credential is put on a request.

use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderValue};
use http::{Method, request};
use postern_netpolicy::{CredentialKind, Host, Hostname, Permit};
use zeroize::Zeroizing;

use crate::gate::{Reason, Refusal};

/// The value of a credential's `env` variable, for tools that insist on having a key.
pub const PLACEHOLDER: &str = "postern-placeholder";

/// Deliberately lacks `Debug`, `Display`, `Clone` and `Serialize`.
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    pub fn new(value: Zeroizing<Vec<u8>>) -> Secret {
        Secret(value)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretError {
    #[error("the secret is not set")]
    Missing,
    #[error("the secret was not set for this host")]
    NotForHost,
}

/// Asked on every request, so it must answer from memory.
pub trait Secrets: Send + Sync {
    fn get(&self, name: &str, host: &Hostname) -> Result<Secret, SecretError>;
}

/// A credential with its secret, ready for one request.
pub(crate) enum Injection {
    Authorization(HeaderValue),
}

impl Injection {
    /// What `permit` grants a request that is about to travel over verified TLS.
    pub fn prepare(
        permit: &Permit,
        host: &Host,
        method: &Method,
        secrets: &dyn Secrets,
    ) -> Result<Option<Injection>, Refusal> {
        let Some(credential) = permit.credential() else {
            return Ok(None);
        };
        let refuse = |reason| Refusal::under(permit, reason);
        if method.as_str().eq_ignore_ascii_case("TRACE") {
            return Err(refuse(Reason::Trace));
        }
        let found = match host {
            Host::Name(name) => secrets.get(&credential.secret, name),
            Host::Address(_) => Err(SecretError::NotForHost),
        };
        let secret = found.map_err(|error| {
            let (secret, host) = (credential.secret.clone(), host.to_string());
            refuse(match error {
                SecretError::Missing => Reason::SecretMissing { secret, host },
                SecretError::NotForHost => Reason::SecretNotForHost { secret, host },
            })
        })?;
        let injection = match credential.kind {
            CredentialKind::Bearer => header(b"Bearer ", &secret).map(Injection::Authorization),
        };
        let unusable = || refuse(Reason::SecretUnusable(credential.secret.clone()));
        injection.map(Some).ok_or_else(unusable)
    }

    /// Replaces whatever the guest sent in the credential's place.
    pub fn apply(self, head: &mut request::Parts) {
        match self {
            Injection::Authorization(value) => head.headers.insert(AUTHORIZATION, value),
        };
    }
}

fn header(prefix: &[u8], secret: &Secret) -> Option<HeaderValue> {
    let wiped_on_drop = Bytes::from_owner(Zeroizing::new([prefix, &secret.0].concat()));
    let mut value = HeaderValue::from_maybe_shared(wiped_on_drop).ok()?;
    // Keeps it out of Debug output and of HTTP/2's compression table.
    value.set_sensitive(true);
    Some(value)
}

//! Identity tokens, and the keys that sign JWTs.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use futures_util::future::BoxFuture;
use postern_common::names::random_bytes;
use postern_netpolicy::Workload;
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::rsa::{KeyPair, PublicKeyComponents};
use ring::signature::RSA_PKCS1_SHA256;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::Secret;

pub(crate) const LIFETIME: Duration = Duration::from_secs(300);
/// A verifier whose clock is a little behind must not find the token to be from its future.
const CLOCK_DRIFT: i64 = 30;

pub trait Issuer: Send + Sync {
    /// Where verifiers discover the keys.
    fn url(&self) -> &str;

    /// Asked on every request. A guest reads the error.
    fn signing_key(&self) -> BoxFuture<'_, Result<Arc<SigningKey>, String>>;
}

/// For a broker whose sandboxes have no identity.
impl Issuer for () {
    fn url(&self) -> &str {
        ""
    }

    fn signing_key(&self) -> BoxFuture<'_, Result<Arc<SigningKey>, String>> {
        Box::pin(async { Err("it has no keys".into()) })
    }
}

/// Signs with RS256, which every verifier takes.
pub struct SigningKey {
    pair: KeyPair,
    id: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Claims {
    pub issuer: String,
    pub audience: String,
    pub sandbox: String,
    pub workload: Workload,
}

impl SigningKey {
    /// Its id is its thumbprint (RFC 7638).
    pub fn from_pkcs8(der: &[u8]) -> Option<SigningKey> {
        let pair = KeyPair::from_pkcs8(der).ok()?;
        let [e, n] = components(&pair);
        let members = format!(r#"{{"e":"{e}","kty":"RSA","n":"{n}"}}"#);
        let id = Some(URL_SAFE_NO_PAD.encode(digest(&SHA256, members.as_bytes())));
        Some(SigningKey { pair, id })
    }

    pub(crate) fn from_pem(pem: &[u8]) -> Option<SigningKey> {
        let pair = match PrivateKeyDer::from_pem_slice(pem).ok()? {
            PrivateKeyDer::Pkcs1(key) => KeyPair::from_der(key.secret_pkcs1_der()),
            other => KeyPair::from_pkcs8(other.secret_der()),
        };
        pair.ok().map(|pair| SigningKey { pair, id: None })
    }

    pub(crate) fn known_as(self, id: Option<String>) -> SigningKey {
        SigningKey { id, ..self }
    }

    pub fn id(&self) -> &str {
        self.id.as_deref().unwrap_or_default()
    }

    /// The public half.
    pub fn jwk(&self) -> Value {
        let [e, n] = components(&self.pair);
        json!({"kty": "RSA", "use": "sig", "alg": "RS256", "kid": self.id, "n": n, "e": e})
    }

    pub(crate) fn sign(&self, claims: &Value) -> Result<Secret, String> {
        let mut header = json!({"alg": "RS256", "typ": "JWT"});
        if let Some(id) = &self.id {
            header["kid"] = json!(id);
        }
        let parts = [&header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        let mut token = parts.join(".");
        let mut signature = vec![0; self.pair.public().modulus_len()];
        let random = SystemRandom::new();
        let signed = (self.pair).sign(&RSA_PKCS1_SHA256, &random, token.as_bytes(), &mut signature);
        signed.map_err(|_| "its key cannot sign")?;
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(signature, &mut token);
        Ok(Secret::of(token))
    }
}

/// The exponent and the modulus.
fn components(pair: &KeyPair) -> [String; 2] {
    let PublicKeyComponents::<Vec<u8>> { n, e } = pair.public().into();
    [e, n].map(|number| URL_SAFE_NO_PAD.encode(number))
}

impl Claims {
    pub fn at(&self, now: DateTime<Utc>) -> Value {
        let (now, workload) = (now.timestamp(), &self.workload);
        let mut claims = json!({
            "iss": self.issuer,
            "sub": self.subject(),
            "aud": self.audience,
            "iat": now - CLOCK_DRIFT,
            "exp": now.saturating_add_unsigned(LIFETIME.as_secs()),
            "jti": hex::encode(random_bytes::<16>()),
            "sandbox_id": self.sandbox,
            "owner": workload.owner,
        });
        let optional = [
            ("policy", &workload.policy),
            ("policy_digest", &workload.policy_digest),
        ];
        for (name, value) in optional.into_iter().filter(|(_, value)| value.is_some()) {
            claims[name] = json!(value);
        }
        claims
    }

    /// A SPIFFE id. It has the policy too, since AWS can trust nothing but `sub` and `aud`.
    fn subject(&self) -> String {
        let url: http::Uri = self.issuer.parse().unwrap_or_default();
        let domain = url.host().unwrap_or_default().to_lowercase();
        let Workload { owner, policy, .. } = &self.workload;
        let policy = policy
            .as_ref()
            .map(|name| format!("/policy/{name}"))
            .unwrap_or_default();
        format!(
            "spiffe://{domain}/owner/{owner}{policy}/sandbox/{}",
            self.sandbox
        )
    }
}

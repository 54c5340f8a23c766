//! One token that is wanted, and the means of asking for it that all kinds share.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, Utc};
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode, request};
use parking_lot::Mutex;
use postern_netpolicy::{CredentialKind, Destination, Rules};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::cache::Minted;
use super::{aws_role, gcp, github, oauth};
use crate::call::UrlSource;
use crate::identity::{Claims, LIFETIME};
use crate::sandbox::Sandbox;
use crate::{Broker, Secret, SigningKey};

pub(super) const FORM: &str = "application/x-www-form-urlencoded";

pub(super) struct Order {
    pub broker: Arc<Broker>,
    rules: Arc<Rules>,
    pub sandbox: String,
    pub kind: CredentialKind,
    pub evidence: Evidence,
    /// The secret with whose stored tokens it is kept, unless it is for this sandbox alone.
    pub shared_as: Option<String>,
    /// The addresses that were asked.
    pub tried: Mutex<Vec<Destination>>,
}

pub(super) enum Evidence {
    Secret {
        secret: Secret,
        second: Option<Secret>,
    },
    Identity {
        key: Arc<SigningKey>,
        claims: Claims,
    },
}

pub(super) struct Bought {
    pub value: Secret,
    pub lifetime: Duration,
}

impl Evidence {
    /// Of what all tokens of an account stem from.
    pub fn fingerprint(&self) -> String {
        match self {
            Evidence::Secret { secret, .. } => fingerprint(secret),
            Evidence::Identity { key, .. } => key.id().into(),
        }
    }

    /// What else tells two tokens of one kind apart.
    pub fn particulars(&self) -> Option<String> {
        match self {
            Evidence::Secret { second, .. } => second.as_ref().map(fingerprint),
            Evidence::Identity { claims, .. } => Some(format!("{claims:?}")),
        }
    }

    /// The secret, or a new identity token, since servers may take each only once.
    pub fn present(&self) -> Result<Secret, String> {
        match self {
            Evidence::Secret { secret, .. } => Ok(Secret::of(secret.expose())),
            Evidence::Identity { key, claims } => key.sign(&claims.at(Utc::now())),
        }
    }

    pub fn second(&self) -> Option<&Secret> {
        match self {
            Evidence::Secret { second, .. } => second.as_ref(),
            Evidence::Identity { .. } => None,
        }
    }

    pub fn is_identity(&self) -> bool {
        matches!(self, Evidence::Identity { .. })
    }
}

impl Order {
    pub fn new(sandbox: &Sandbox, kind: &CredentialKind, evidence: Evidence) -> Order {
        Order {
            broker: sandbox.broker.clone(),
            rules: sandbox.gate.rules(),
            sandbox: sandbox.id.clone(),
            kind: kind.clone(),
            evidence,
            shared_as: None,
            tried: Mutex::default(),
        }
    }

    pub fn is_for(&self, minted: &Minted) -> bool {
        minted.asked == self.kind && minted.particulars == self.evidence.particulars()
    }

    /// Stays the same across releases and nodes.
    pub fn fingerprint(&self) -> String {
        let request = match &self.kind {
            CredentialKind::OAuth2(oauth) => oauth::terms(oauth, self.evidence.particulars()),
            CredentialKind::GitHubApp(app) => github::terms(app),
            CredentialKind::Gcp(gcp) => json!(["gcp", gcp.token_url.to_string(), gcp.scopes]),
            _ => Value::Null,
        };
        fingerprint(&Secret::of(request.to_string()))
    }

    /// `refresh_token` is presented in the secret's place, and replaced if the server sends another.
    pub async fn place(&self, refresh_token: &mut Option<Secret>) -> Result<Bought, String> {
        let proof = match refresh_token {
            Some(token) => Secret::of(token.expose()),
            None => self.evidence.present()?,
        };
        match &self.kind {
            CredentialKind::OAuth2(oauth) => oauth::ask(self, oauth, &proof, refresh_token).await,
            CredentialKind::GitHubApp(app) => github::ask(self, app, &proof).await,
            CredentialKind::Gcp(gcp) => gcp::ask(self, gcp, &proof).await,
            CredentialKind::Aws(aws) => aws_role::ask(self, aws, proof).await,
            _ => Ok(Bought {
                value: proof,
                lifetime: LIFETIME,
            }),
        }
    }

    pub fn may_dial_all(&self, addresses: &[Destination]) -> bool {
        addresses.iter().all(|&address| self.may_dial(address))
    }

    fn may_dial(&self, address: Destination) -> bool {
        let url = self.kind.token_url();
        url.is_some_and(|url| self.rules.opens_token_url(url, address, Utc::now()))
    }

    pub async fn call(
        &self,
        request: request::Builder,
        body: Secret,
    ) -> Result<(StatusCode, Secret), String> {
        let may_dial = |address| {
            let is_open = self.may_dial(address);
            self.tried.lock().extend(is_open.then_some(address));
            is_open
        };
        let calling = (self.broker).call_for_bytes(request, body, UrlSource::Tenant, &may_dial);
        calling.await.map_err(|error| error.to_string())
    }

    /// The reply is null unless it is JSON.
    pub async fn call_for_json(
        &self,
        request: request::Builder,
        body: Secret,
    ) -> Result<(StatusCode, Value), String> {
        let request = request.header(http::header::ACCEPT, "application/json");
        let (status, reply) = self.call(request, body).await?;
        Ok((
            status,
            serde_json::from_slice(reply.expose()).unwrap_or_default(),
        ))
    }
}

impl Bought {
    /// `expiry` is in RFC 3339.
    pub fn until(value: Option<Secret>, expiry: Option<&str>) -> Result<Bought, String> {
        let expiry = expiry.and_then(|it| DateTime::parse_from_rfc3339(it).ok());
        let (value, expiry) = value.zip(expiry).ok_or("its reply has no usable token")?;
        let lifetime = (expiry.to_utc() - Utc::now()).to_std();
        let lifetime = lifetime.map_err(|_| "its token has expired; check the gateway's clock")?;
        Ok(Bought { value, lifetime })
    }
}

pub(super) fn post(url: impl ToString, content_type: &str) -> request::Builder {
    Request::post(url.to_string()).header(CONTENT_TYPE, content_type)
}

pub(super) fn form(fields: &[(&str, &[u8])]) -> Secret {
    let pair = |(name, value): &(&str, &[u8])| format!("{name}={}", *encoded(value));
    Secret::of(Zeroizing::new(Vec::from_iter(fields.iter().map(pair))).join("&"))
}

pub(super) fn encoded(value: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(form_urlencoded::byte_serialize(value).collect())
}

/// If it is one line that a header can carry.
pub(super) fn secret_in(text: Option<&str>) -> Option<Secret> {
    Some(Secret::of(text?))
        .filter(|secret| secret.check().is_ok() && !secret.expose().contains(&b'\n'))
}

fn fingerprint(secret: &Secret) -> String {
    STANDARD.encode(digest(&SHA256, secret.expose()))
}

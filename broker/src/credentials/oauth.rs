//! OAuth 2 access tokens: minted outside the sandbox, and once however many requests wait.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use chrono::Utc;
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use parking_lot::Mutex;
use postern_netpolicy::{Credential, Destination, Grant, Hostname, OAuth2, Rules};
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use zeroize::Zeroizing;

use super::{basic, secret_for, sensitive, unavailable};
use crate::gate::Reason;
use crate::sandbox::Sandbox;
use crate::{Broker, Secret};

/// For a server that does not say.
const USUAL_LIFETIME: u64 = 300;
const LONGEST_LIFETIME: u64 = 24 * 3600;
const RENEW_AHEAD: Duration = Duration::from_secs(60);
/// How long a failure is repeated, and the least time between two renewals that a 401 causes.
/// A guest can provoke both, and must not flood the token server that way.
const PAUSE: Duration = Duration::from_secs(2);
const MAX_TOKENS_PER_SECRET: usize = 64;
/// RFC 6749, section 5.2. Anything else in a refusal could quote the request.
const ERROR_CODES: [&str; 6] = [
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
];

/// By the secret's name, since two uses of one refresh token must take turns.
#[derive(Default)]
pub(crate) struct Tokens(Mutex<HashMap<String, Arc<AsyncMutex<Account>>>>);

pub(super) struct Token {
    pub value: Secret,
    is_rejected: AtomicBool,
}

#[derive(Default)]
struct Account {
    /// Of the value that all this stems from. Another value starts the account afresh.
    fingerprint: Vec<u8>,
    /// The newest refresh token, if the secret's source could not take it.
    successor: Option<Secret>,
    minted: Vec<Minted>,
}

struct Minted {
    asked: OAuth2,
    client_fingerprint: Option<Vec<u8>>,
    /// The addresses that were asked. Each sandbox's own rules must open them.
    tried: Vec<Destination>,
    outcome: Result<Arc<Token>, String>,
    until: Instant,
    /// Before this, a 401 does not end the token.
    safe_until: Instant,
}

struct Order {
    broker: Arc<Broker>,
    rules: Arc<Rules>,
    name: String,
    oauth: OAuth2,
    secret: Secret,
    client_secret: Option<Secret>,
}

impl Token {
    pub fn reject(&self) {
        self.is_rejected.store(true, Ordering::Relaxed);
    }
}

/// The secret must be set for both hosts: it goes to the one, and what it buys to the other.
pub(super) async fn token(
    sandbox: &Sandbox,
    credential: &Credential,
    oauth: &OAuth2,
    host: &Hostname,
) -> Result<Arc<Token>, Reason> {
    let (broker, name, issuer) = (&sandbox.broker, &credential.secret, &oauth.token_url.host);
    let is_for_host =
        || (broker.secrets.get(name, host)).map_err(|error| unavailable(name, host, error));
    is_for_host()?;
    let account = broker
        .tokens
        .0
        .lock()
        .entry(name.clone())
        .or_default()
        .clone();
    let mut account = account.lock_owned().await;
    is_for_host()?;
    // Only now, since the holder before may have replaced the refresh token.
    let secret = secret_for(broker, name, issuer).await?;
    let client_secret = match &oauth.grant {
        Grant::RefreshToken {
            client_secret: Some(name),
        } => Some(secret_for(broker, name, issuer).await?),
        _ => None,
    };
    if account.fingerprint != fingerprint(&secret) {
        *account = Account {
            fingerprint: fingerprint(&secret),
            ..Account::default()
        };
    }
    let order = Order {
        broker: broker.clone(),
        rules: sandbox.gate.rules(),
        name: name.clone(),
        oauth: oauth.clone(),
        secret,
        client_secret,
    };
    let known = account.minted.iter().find(|minted| order.is_for(minted));
    let outcome = match known.filter(|minted| {
        minted.is_current() && minted.tried.iter().all(|&address| order.may_dial(address))
    }) {
        Some(minted) => minted.outcome.clone(),
        // In a task of its own: a client that hangs up must not lose the new refresh token.
        None => {
            (tokio::spawn(order.fill(account)).await).unwrap_or_else(|error| Err(error.to_string()))
        }
    };
    outcome.map_err(|cause| {
        Reason::Token(format!(
            "{issuer} gave no token for {}: {cause}",
            credential.name
        ))
    })
}

impl Minted {
    fn is_rejected(&self) -> bool {
        (self.outcome.as_ref()).is_ok_and(|token| token.is_rejected.load(Ordering::Relaxed))
    }

    fn is_current(&self) -> bool {
        let now = Instant::now();
        now < self.until && (now < self.safe_until || !self.is_rejected())
    }
}

impl Order {
    fn is_for(&self, minted: &Minted) -> bool {
        minted.asked == self.oauth
            && minted.client_fingerprint == self.client_secret.as_ref().map(fingerprint)
    }

    fn may_dial(&self, address: Destination) -> bool {
        self.rules.opens_token_url(&self.oauth, address, Utc::now())
    }

    async fn fill(self, mut account: OwnedMutexGuard<Account>) -> Result<Arc<Token>, String> {
        let asked_at = Instant::now();
        let tried = Mutex::new(Vec::new());
        let may_dial = |address| {
            let is_open = self.may_dial(address);
            tried.lock().extend(is_open.then_some(address));
            is_open
        };
        let reply = self
            .ask(account.successor.as_ref().unwrap_or(&self.secret), may_dial)
            .await;
        let tried = tried.into_inner();
        // One sandbox's closed rules must not fail another's requests.
        if let (Err(cause), []) = (&reply, &tried[..]) {
            return Err(cause.clone());
        }
        if let (Ok(reply), Grant::RefreshToken { .. }) = (&reply, &self.oauth.grant)
            && let Some(next) = secret_in(&reply["refresh_token"])
            && next.expose() != self.secret.expose()
        {
            if self
                .broker
                .secrets
                .renew(&self.name, &self.secret, &next)
                .await
            {
                (account.fingerprint, account.successor) = (fingerprint(&next), None);
            } else {
                account.successor = Some(next);
            }
        }
        let (outcome, until) = match reply.and_then(|reply| access_token(&reply)) {
            Ok((token, lifetime)) => (
                Ok(token),
                asked_at + lifetime - RENEW_AHEAD.min(lifetime / 4),
            ),
            Err(cause) => (Err(cause), Instant::now() + PAUSE),
        };
        let follows_rejection =
            (account.minted.iter()).any(|minted| self.is_for(minted) && minted.is_rejected());
        account.minted.retain(|minted| !self.is_for(minted));
        account.minted.truncate(MAX_TOKENS_PER_SECRET - 1);
        let minted = Minted {
            client_fingerprint: self.client_secret.as_ref().map(fingerprint),
            asked: self.oauth,
            tried,
            outcome: outcome.clone(),
            until,
            safe_until: if follows_rejection {
                Instant::now() + PAUSE
            } else {
                asked_at
            },
        };
        account.minted.insert(0, minted);
        outcome
    }

    async fn ask(
        &self,
        secret: &Secret,
        may_dial: impl Fn(Destination) -> bool,
    ) -> Result<Value, String> {
        let oauth = &self.oauth;
        let scope = oauth.scopes.join(" ");
        let mut form: Vec<(&str, &[u8])> = Vec::new();
        let client_secret = match oauth.grant {
            Grant::ClientCredentials => {
                form.push(("grant_type", b"client_credentials"));
                Some(secret)
            }
            Grant::RefreshToken { .. } => {
                form.extend([
                    ("grant_type", &b"refresh_token"[..]),
                    ("refresh_token", secret.expose()),
                ]);
                self.client_secret.as_ref()
            }
        };
        form.extend((!scope.is_empty()).then_some(("scope", scope.as_bytes())));
        form.extend(
            oauth
                .audience
                .iter()
                .map(|audience| ("audience", audience.as_bytes())),
        );
        let mut request = Request::post(oauth.token_url.to_string())
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        match client_secret {
            Some(secret) if !oauth.client_in_body => {
                let pair = basic(
                    encoded(oauth.client_id.as_bytes()).as_bytes(),
                    encoded(secret.expose()).as_bytes(),
                );
                let value = sensitive(&[b"Basic ", pair.as_bytes()]);
                request = request.header(
                    AUTHORIZATION,
                    value.ok_or("the client's id fits no header")?,
                );
            }
            _ => {
                form.push(("client_id", oauth.client_id.as_bytes()));
                form.extend(client_secret.map(|secret| ("client_secret", secret.expose())));
            }
        }
        let pairs = form
            .iter()
            .map(|(name, value)| format!("{name}={}", *encoded(value)));
        let body = Secret::of(Zeroizing::new(Vec::from_iter(pairs)).join("&"));
        let called = self.broker.call(request, body, may_dial).await;
        let (status, reply) = called.map_err(|error| error.to_string())?;
        match ERROR_CODES.iter().find(|code| reply["error"] == **code) {
            Some(code) => Err(format!("it answered {status}, {code}")),
            None if !status.is_success() => Err(format!("it answered {status}")),
            None => Ok(reply),
        }
    }
}

fn access_token(reply: &Value) -> Result<(Arc<Token>, Duration), String> {
    let value = secret_in(&reply["access_token"]).ok_or("its reply has no usable access_token")?;
    let stated = &reply["expires_in"];
    let seconds = stated.as_u64().or_else(|| stated.as_str()?.parse().ok());
    let seconds = seconds.unwrap_or(USUAL_LIFETIME).clamp(1, LONGEST_LIFETIME);
    let is_rejected = AtomicBool::new(false);
    Ok((
        Arc::new(Token { value, is_rejected }),
        Duration::from_secs(seconds),
    ))
}

fn secret_in(value: &Value) -> Option<Secret> {
    Some(Secret::of(value.as_str()?)).filter(|secret| secret.check().is_ok())
}

fn encoded(value: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(form_urlencoded::byte_serialize(value).collect())
}

fn fingerprint(secret: &Secret) -> Vec<u8> {
    digest(&SHA256, secret.expose()).as_ref().to_vec()
}

//! OAuth 2 access tokens: minted outside the sandbox, and once however many requests wait.
//!
//! A renewal locks the secret's stored tokens for the whole cluster, takes another node's token if
//! there is one, and else asks for one. A new refresh token is stored before anything is used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::Utc;
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use parking_lot::Mutex;
use postern_netpolicy::{Credential, Destination, GrantType, Hostname, OAuth2, Rules};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::sync::OwnedMutexGuard;
use tokio::time::{sleep, timeout};
use zeroize::Zeroizing;

use super::fields::{basic, sensitive};
use super::lookup::{secret_for, unavailable};
use super::token_cache::{Account, Minted, Token};
use super::token_record::{AccessToken, Record};
use crate::call::{MayDial, UrlSource};
use crate::gate::Reason;
use crate::sandbox::Sandbox;
use crate::{Broker, Secret, StoredTokens};

/// For a server that does not say.
const USUAL_LIFETIME: u64 = 300;
const MAX_LIFETIME: u64 = 24 * 3600;
const RENEW_AHEAD: Duration = Duration::from_secs(60);
/// How long a failure is repeated, and the least time between two renewals that a 401 causes.
/// A guest can provoke both, and must not flood the token server that way.
const PAUSE: Duration = Duration::from_secs(2);
/// For another node's renewal and then our own. The renewal itself goes on.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const SECRET_CHANGED: &str = "its secret changed meanwhile; try again";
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

struct TokenRequest {
    broker: Arc<Broker>,
    rules: Arc<Rules>,
    name: String,
    oauth: OAuth2,
    secret: Secret,
    client_secret: Option<Secret>,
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
    let account = broker.tokens.account(name);
    let no_token = |cause: &str| {
        let credential = &credential.name;
        Reason::Token(format!("{issuer} gave no token for {credential}: {cause}"))
    };
    let is_slow = |_| no_token("its renewal is not finished; try again");
    let mut account = timeout(WAIT_TIMEOUT, account.lock_owned())
        .await
        .map_err(is_slow)?;
    is_for_host()?;
    let secret = secret_for(broker, name, issuer).await?;
    let client_secret = match &oauth.grant {
        GrantType::RefreshToken {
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
    let request = TokenRequest {
        broker: broker.clone(),
        rules: sandbox.gate.rules(),
        name: name.clone(),
        oauth: oauth.clone(),
        secret,
        client_secret,
    };
    let known = account.minted.iter().find(|minted| request.is_for(minted));
    let may_use = |minted: &&Minted| minted.is_current() && request.may_dial_all(&minted.tried);
    let outcome = match known.filter(may_use) {
        Some(minted) => minted.outcome.clone(),
        // In a task of its own: a client that hangs up must not lose the new refresh token.
        None => {
            let filled = timeout(WAIT_TIMEOUT, tokio::spawn(request.fill(account))).await;
            (filled.map_err(is_slow)?).unwrap_or_else(|error| Err(error.to_string()))
        }
    };
    outcome.map_err(|cause| no_token(&cause))
}

impl TokenRequest {
    fn is_for(&self, minted: &Minted) -> bool {
        minted.asked == self.oauth
            && minted.client_fingerprint == self.client_secret.as_ref().map(fingerprint)
    }

    fn may_dial(&self, address: Destination) -> bool {
        self.rules.opens_token_url(&self.oauth, address, Utc::now())
    }

    fn may_dial_all(&self, addresses: &[Destination]) -> bool {
        addresses.iter().all(|&address| self.may_dial(address))
    }

    /// Stays the same across releases and nodes.
    fn request_fingerprint(&self) -> String {
        let oauth = &self.oauth;
        let request = json!([
            oauth.token_url.to_string(),
            oauth.client_id,
            oauth.scopes,
            oauth.audience,
            oauth.grant == GrantType::ClientCredentials,
            self.client_secret.as_ref().map(fingerprint),
        ]);
        fingerprint(&Secret::of(request.to_string()))
    }

    async fn fill(self, mut account: OwnedMutexGuard<Account>) -> Result<Arc<Token>, String> {
        let (stored, record) = match self.lock_record(&account.fingerprint).await {
            Ok((stored, record)) => (Some(stored), record),
            // Asking twice costs no grant, so this one does without the database.
            Err(_) if self.oauth.grant == GrantType::ClientCredentials => {
                (None, Record::read(None, &account.fingerprint)?)
            }
            Err(cause) => return Err(cause),
        };
        let last = account.minted.iter().find(|minted| self.is_for(minted));
        let mut minted = match self.take_stored(&record, last) {
            Some(minted) => minted,
            None => self.renew(stored.as_deref(), record).await?,
        };
        if last.is_some_and(Minted::is_rejected) {
            minted.safe_until = Instant::now() + PAUSE;
        }
        let outcome = minted.outcome.clone();
        account.minted.retain(|minted| !self.is_for(minted));
        account.minted.truncate(MAX_TOKENS_PER_SECRET - 1);
        account.minted.insert(0, minted);
        outcome
    }

    async fn lock_record(&self, origin: &str) -> Result<(Box<dyn StoredTokens>, Record), String> {
        let stored = self.broker.secrets.lock_tokens(&self.name).await?;
        let record = Record::read(stored.content(), origin)?;
        Ok((stored, record))
    }

    /// The token of another node or an earlier start, unless it is the one that is being replaced.
    fn take_stored(&self, record: &Record, last: Option<&Minted>) -> Option<Minted> {
        let stored = record.token(&self.request_fingerprint())?;
        let (value, tried) = (stored.value().expose(), stored.tried());
        let last = last.and_then(|last| last.outcome.as_ref().ok());
        let is_new = last.is_none_or(|last| last.value.expose() != value);
        (is_new && self.may_dial_all(&tried)).then(|| {
            let token = Token::new(Secret::of(value));
            self.minted(tried, Ok(token), Instant::now() + stored.left())
        })
    }

    /// The outer error is for this request alone, and the inner one is repeated for a while.
    async fn renew(
        &self,
        stored: Option<&dyn StoredTokens>,
        mut record: Record,
    ) -> Result<Minted, String> {
        let asked_at = Instant::now();
        let tried = Mutex::new(Vec::new());
        let may_dial = |address| {
            let is_open = self.may_dial(address);
            tried.lock().extend(is_open.then_some(address));
            is_open
        };
        let is_refresh = self.oauth.grant != GrantType::ClientCredentials;
        // A full database must refuse now, and not once the refresh token is spent.
        if let Some(stored) = stored.filter(|_| is_refresh)
            && !stored.replace(&record.with_room()).await?
        {
            return Err(SECRET_CHANGED.into());
        }
        let presented = record.successor().filter(|_| is_refresh);
        let presented = presented.unwrap_or(&self.secret);
        let reply = self.ask(presented, &may_dial).await;
        let tried = tried.into_inner();
        // One sandbox's closed rules must not fail another's requests.
        if let (Err(cause), []) = (&reply, &tried[..]) {
            return Err(cause.clone());
        }
        let successor = (reply.as_ref().ok())
            .and_then(|reply| secret_in(&reply["refresh_token"]))
            .filter(|next| is_refresh && next.expose() != presented.expose());
        let has_rotated = successor.is_some();
        if let Some(successor) = successor {
            record.set_successor(successor);
        }
        let minted = match reply.and_then(|reply| access_token(&reply)) {
            Ok((token, lifetime)) => {
                let until = asked_at + lifetime - RENEW_AHEAD.min(lifetime / 4);
                let lasts = until.saturating_duration_since(Instant::now());
                let request = self.request_fingerprint();
                record.add_token(AccessToken::new(request, &token.value, &tried, lasts));
                self.minted(tried, Ok(token), until)
            }
            Err(cause) => self.minted(tried, Err(cause), Instant::now() + PAUSE),
        };
        match stored {
            Some(stored) if has_rotated => store_successor(stored, &record).await?,
            // If this fails, another node only has to ask for itself.
            Some(stored) if is_refresh || minted.outcome.is_ok() => {
                let _ = stored.replace(&record.to_secret()).await;
            }
            _ => {}
        }
        Ok(minted)
    }

    fn minted(
        &self,
        tried: Vec<Destination>,
        outcome: Result<Arc<Token>, String>,
        until: Instant,
    ) -> Minted {
        Minted {
            asked: self.oauth.clone(),
            client_fingerprint: self.client_secret.as_ref().map(fingerprint),
            tried,
            outcome,
            until,
            safe_until: Instant::now(),
        }
    }

    async fn ask(&self, secret: &Secret, may_dial: MayDial<'_>) -> Result<Value, String> {
        let oauth = &self.oauth;
        let scope = oauth.scopes.join(" ");
        let mut form: Vec<(&str, &[u8])> = Vec::new();
        let client_secret = match oauth.grant {
            GrantType::ClientCredentials => {
                form.push(("grant_type", b"client_credentials"));
                Some(secret)
            }
            GrantType::RefreshToken { .. } => {
                form.push(("grant_type", b"refresh_token"));
                form.push(("refresh_token", secret.expose()));
                self.client_secret.as_ref()
            }
        };
        form.extend((!scope.is_empty()).then_some(("scope", scope.as_bytes())));
        form.extend(oauth.audience.iter().map(|it| ("audience", it.as_bytes())));
        let mut request = Request::post(oauth.token_url.to_string())
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        match client_secret {
            Some(secret) if !oauth.client_in_body => {
                let id = encoded(oauth.client_id.as_bytes());
                let pair = basic(id.as_bytes(), encoded(secret.expose()).as_bytes());
                let value = sensitive(&[b"Basic ", pair.as_bytes()]);
                let value = value.ok_or("the client's id fits no header")?;
                request = request.header(AUTHORIZATION, value);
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
        let calling = self.broker.call(request, body, UrlSource::Tenant, may_dial);
        let (status, reply) = calling.await.map_err(|error| error.to_string())?;
        match ERROR_CODES.iter().find(|code| reply["error"] == **code) {
            Some(code) => Err(format!("it answered {status}, {code}")),
            None if !status.is_success() => Err(format!("it answered {status}")),
            None => Ok(reply),
        }
    }
}

/// Tries for as long as the database fails: this is the grant's only copy, and while the lock is
/// held nobody presents the spent token.
async fn store_successor(stored: &dyn StoredTokens, record: &Record) -> Result<(), String> {
    let content = record.to_secret();
    loop {
        match stored.replace(&content).await {
            Ok(true) => return Ok(()),
            Ok(false) => return Err(SECRET_CHANGED.into()),
            Err(_) => sleep(PAUSE).await,
        }
    }
}

fn access_token(reply: &Value) -> Result<(Arc<Token>, Duration), String> {
    let value = secret_in(&reply["access_token"]).ok_or("its reply has no usable access_token")?;
    let stated = &reply["expires_in"];
    let seconds = stated.as_u64().or_else(|| stated.as_str()?.parse().ok());
    let seconds = seconds.unwrap_or(USUAL_LIFETIME).clamp(1, MAX_LIFETIME);
    Ok((Token::new(value), Duration::from_secs(seconds)))
}

fn secret_in(value: &Value) -> Option<Secret> {
    Some(Secret::of(value.as_str()?))
        .filter(|secret| secret.check().is_ok() && !secret.expose().contains(&b'\n'))
}

fn encoded(value: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(form_urlencoded::byte_serialize(value).collect())
}

fn fingerprint(secret: &Secret) -> String {
    STANDARD.encode(digest(&SHA256, secret.expose()))
}

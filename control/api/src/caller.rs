//! Who is calling, and what that key may see.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use chrono::Utc;
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use postern_sandboxes::{DEFAULT_OWNER, Error, Sandbox, owner_and_name, qualify};
use postern_store::KeyHolder;
use tokio_util::task::AbortOnDropHandle;

use crate::{Api, ApiError, Reply, Scope, wire};

/// The id of the gateway's own key.
pub(crate) const ADMIN_KEY: &str = "admin";
const KEY_HINT: &str = "`sudo postern env` on its host prints the key";
/// A stream can outlast its key by twice this.
const RECHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Caller(Arc<wire::Key>);

/// The keys that were found to exist since a moment ago, so that a key's many streams ask the
/// database once.
pub(crate) struct LiveKeys(Mutex<(Instant, HashSet<String>)>);

impl Default for LiveKeys {
    fn default() -> LiveKeys {
        LiveKeys(Mutex::new((Instant::now(), HashSet::new())))
    }
}

impl LiveKeys {
    fn recent(&self) -> MutexGuard<'_, (Instant, HashSet<String>)> {
        let mut recent = self.0.lock();
        if recent.0.elapsed() >= RECHECK_EVERY {
            *recent = (Instant::now(), HashSet::new());
        }
        recent
    }
}

/// Whose things a list shows.
pub(crate) enum Owners {
    One(String),
    All,
}

impl Caller {
    pub fn admin() -> Caller {
        Caller(Arc::new(wire::Key {
            id: ADMIN_KEY.into(),
            name: None,
            owner: DEFAULT_OWNER.into(),
            scopes: Scope::ALL.into(),
            expires_at: None,
            sandboxes: None,
            policy: None,
            created_at: None,
            damaged: false,
        }))
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope)
    }

    /// `what` names the thing that needs the scope.
    pub fn require(&self, scope: Scope, what: &str) -> Reply<()> {
        match self.has(scope) {
            true => Ok(()),
            false => Err(ApiError::forbidden(format!(
                "{what} needs a key with the scope {scope}; an admin can make one with `postern key create --scope {scope}`"
            ))),
        }
    }

    pub fn require_no_grant(&self) -> Reply<()> {
        match self.sandboxes {
            None => Ok(()),
            Some(_) => Err(ApiError::forbidden(
                "this key is limited to certain sandboxes, and can only act on those",
            )),
        }
    }

    pub fn sees(&self, sandbox: &Sandbox) -> bool {
        let is_within_reach = match &self.sandboxes {
            Some(granted) => granted.contains(&sandbox.id),
            None => self.owner == sandbox.owner || self.has(Scope::Admin),
        };
        // A bound key could otherwise get out through a sandbox with a wider policy.
        is_within_reach
            && self
                .policy
                .as_deref()
                .is_none_or(|bound| sandbox.is_bound_to(bound))
    }

    /// Whether a list of these owners' sandboxes shows it. A grant shows whoever owns it.
    pub fn lists(&self, sandbox: &Sandbox, owners: &Owners) -> bool {
        (self.sandboxes.is_some() || owners.include(&sandbox.owner)) && self.sees(sandbox)
    }

    /// Whether it may know of what has ended, where only the owner is left to judge by.
    pub fn sees_all_of(&self, owner: &str) -> bool {
        self.has(Scope::Admin)
            || (self.owner == owner && self.sandboxes.is_none() && self.policy.is_none())
    }

    /// The stored name of what this caller calls `name`. An admin may say `OWNER/NAME`.
    pub fn qualified(&self, name: &str) -> Reply<String> {
        match name.split_once('/') {
            None => Ok(qualify(&self.owner, name)),
            Some((owner, bare))
                if !bare.contains('/') && (owner == self.owner || self.has(Scope::Admin)) =>
            {
                postern_sandboxes::check_name("owner", owner)?;
                Ok(qualify(owner, bare))
            }
            Some(_) => {
                Err(Error::NotFound(format!("{name:?} was not found; a name has no '/'")).into())
            }
        }
    }

    /// The reverse of [`Caller::qualified`].
    pub fn shown(&self, qualified: &str) -> String {
        match owner_and_name(qualified) {
            (owner, name) if owner == self.owner => name.into(),
            _ => qualified.into(),
        }
    }

    /// Even an admin's lists hold only its own owner's unless it asks, since scripts delete what
    /// they list.
    pub fn owners(&self, asked: Option<&str>) -> Reply<Owners> {
        match asked.filter(|owner| *owner != self.owner) {
            None => Ok(Owners::One(self.owner.clone())),
            Some(owner) => {
                self.require(Scope::Admin, "looking at another owner")?;
                Ok(if owner == "*" {
                    Owners::All
                } else {
                    Owners::One(owner.into())
                })
            }
        }
    }
}

impl Owners {
    pub fn include(&self, owner: &str) -> bool {
        match self {
            Owners::One(only) => only == owner,
            Owners::All => true,
        }
    }
}

impl From<wire::Key> for Caller {
    fn from(key: wire::Key) -> Caller {
        Caller(Arc::new(key))
    }
}

impl Deref for Caller {
    type Target = wire::Key;

    fn deref(&self) -> &wire::Key {
        &self.0
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Caller> {
        let caller = parts.extensions.get().cloned();
        caller.ok_or_else(|| ApiError::internal("the route checks no key"))
    }
}

impl Api {
    pub(crate) async fn identify(&self, headers: &HeaderMap) -> Reply<Caller> {
        let Some(presented) = presented_key(headers) else {
            let why = format!("this route needs an API key in X-API-Key; {KEY_HINT}");
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, why));
        };
        self.identify_key(presented).await
    }

    pub(crate) async fn identify_key(&self, presented: &[u8]) -> Reply<Caller> {
        let refuse = |why: String| Err(ApiError::new(StatusCode::UNAUTHORIZED, why));
        let store = &self.sandboxes.host.store;
        let mut holder = store.key_holder(presented).await;
        if holder.is_err() && self.outlasts_outage().await {
            holder = store.key_holder(presented).await;
        }
        match holder? {
            None => refuse(format!(
                "the API key is not valid for this gateway; {KEY_HINT}"
            )),
            Some(KeyHolder::Admin) => Ok(Caller::admin()),
            Some(KeyHolder::Scoped((id, details))) => {
                let Some(key) = self.decode_key(&id, &details) else {
                    return refuse(
                        "the API key's record is damaged; ask an admin for a new one".into(),
                    );
                };
                match key.expires_at.filter(|end| *end <= Utc::now()) {
                    Some(end) => refuse(format!(
                        "the API key expired at {end}; ask an admin for a new one"
                    )),
                    None => Ok(key.into()),
                }
            }
        }
    }

    /// Whether the caller's key still works.
    pub(crate) async fn is_live(&self, caller: &Caller) -> bool {
        let exists = async {
            match self.sandboxes.host.store.has_key(&caller.id).await {
                Ok(exists) => exists,
                Err(_) => self.outlasts_outage().await,
            }
        };
        caller.expires_at.is_none_or(|end| Utc::now() < end)
            && (caller.id == ADMIN_KEY || exists.await)
    }

    /// As [`Api::is_live`], but the answer may be a moment old.
    async fn was_just_live(&self, caller: &Caller) -> bool {
        let keys = &self.transient.live_keys;
        if keys.recent().1.contains(&caller.id) {
            return true;
        }
        let is_live = self.is_live(caller).await;
        if is_live {
            keys.recent().1.insert(caller.id.clone());
        }
        is_live
    }

    /// A node waits for a database that has failed, for as long as its sandboxes may run.
    async fn outlasts_outage(&self) -> bool {
        match self.cluster() {
            Some(cluster) => cluster.lease().outlasts_outage().await,
            None => false,
        }
    }

    /// Returns once the caller's key has been deleted or has expired.
    pub(crate) async fn revoked(&self, caller: &Caller) {
        if caller.id == ADMIN_KEY {
            return std::future::pending().await;
        }
        while self.was_just_live(caller).await {
            tokio::time::sleep(RECHECK_EVERY).await;
        }
    }

    /// The same for a key that was just checked, so that a short request costs no query. It is a
    /// task, since a stalled body is not polled, and would keep the database's connection.
    pub(crate) fn watch_key(self: &Arc<Api>, caller: &Caller) -> impl Future<Output = ()> + use<> {
        let api = self.clone();
        let caller = caller.clone();
        let watcher = tokio::spawn(async move {
            tokio::time::sleep(RECHECK_EVERY).await;
            api.revoked(&caller).await;
        });
        AbortOnDropHandle::new(watcher).map(drop)
    }

    /// Returns once that has happened, or the sandbox has left the policy that the key is bound to.
    pub(crate) async fn shut_out(&self, caller: &Caller, sandbox: &Sandbox) {
        while caller.sees(sandbox) && self.was_just_live(caller).await {
            tokio::time::sleep(RECHECK_EVERY).await;
        }
    }

    /// By id or name. One that the caller may not see is not found.
    pub(crate) fn sandbox(&self, caller: &Caller, reference: &str) -> Reply<Arc<Sandbox>> {
        let find = |key: &str| {
            self.sandboxes
                .find(key)
                .ok()
                .filter(|sandbox| caller.sees(sandbox))
        };
        let by_name = || match &caller.sandboxes {
            Some(granted) => granted
                .iter()
                .filter_map(|id| find(id))
                .find(|sandbox| sandbox.name.as_deref() == Some(reference)),
            None => find(&caller.qualified(reference).ok()?),
        };
        let found = find(reference)
            .filter(|sandbox| sandbox.id == reference)
            .or_else(by_name);
        Ok(found.ok_or_else(|| Error::no_sandbox(reference))?)
    }

    /// Newest first.
    pub(crate) fn sandboxes_of(&self, caller: &Caller, owners: &Owners) -> Vec<Arc<Sandbox>> {
        let mut all = self.sandboxes.list();
        all.retain(|sandbox| caller.lists(sandbox, owners));
        all
    }

    /// The id, owner and policy of a sandbox that has ended.
    pub(crate) async fn former(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Reply<(String, String, postern_sandboxes::PolicyChoice)> {
        for key in [caller.qualified(reference)?.as_str(), reference] {
            match self.sandboxes.recall(key).await {
                Ok(former) if caller.sees_all_of(&former.1) => return Ok(former),
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Error::no_sandbox(reference).into())
    }
}

/// Prometheus and most HTTP clients find a bearer token easier than a header of our own, and a
/// browser's WebSocket can send neither.
fn presented_key(headers: &HeaderMap) -> Option<&[u8]> {
    let value = |name| Some(headers.get::<header::HeaderName>(name)?.as_bytes());
    let bearer = || value(header::AUTHORIZATION)?.strip_prefix(b"Bearer ");
    let subprotocol = || {
        let mut offered = value(header::SEC_WEBSOCKET_PROTOCOL)?.split(|byte| *byte == b',');
        offered.find_map(|protocol| protocol.trim_ascii().strip_prefix(b"key."))
    };
    value(header::HeaderName::from_static("x-api-key"))
        .or_else(bearer)
        .or_else(subprotocol)
}
